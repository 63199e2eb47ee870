"""Checks a request for a batch, so that a bad one is refused before any process starts."""

from __future__ import annotations

from typing import Any

from envloom._data import seeds as seeding
from envloom._data.levels import checked_levels
from envloom._http.server.bodies import json_object
from envloom._http.server.config import MAX_NAME, Config
from envloom._http.server.screening import screen, screen_id
from envloom._http.wire.values import with_floats
from envloom._util.arguments import positive
from envloom._util.errors import BadValue

_MEMBERS = ("id", "name", "num_envs", "seed", "autoreset", "levels", "env_kwargs")
_MAX_ID = 200  # characters


def read_spec(body: bytes, content_type: str, config: Config) -> dict[str, Any]:
    """Every member, with its default. A range of levels is a tuple of its three numbers."""
    defaults = {"num_envs": 1, "autoreset": True, "env_kwargs": {}}
    spec: dict[str, Any] = dict.fromkeys(_MEMBERS) | defaults
    spec |= json_object(body, content_type, _MEMBERS)
    if type(spec["id"]) is not str or not 0 < len(spec["id"]) <= _MAX_ID:
        raise BadValue(f'"id" must name an env, such as "CartPole-v1", got {spec["id"]!r:.80}')
    screen_id(spec["id"])
    if spec["name"] is not None:
        _check_name(spec["name"])
    count = positive(spec["num_envs"], "num_envs")
    if count <= config.max_envs:  # or the limit refuses it
        seeding.expand(spec["seed"], range(count if type(spec["seed"]) is list else 1))
    if type(spec["autoreset"]) is not bool:
        raise BadValue(f"autoreset must be true or false, got {spec['autoreset']!r:.80}")
    if type(spec["env_kwargs"]) is not dict:
        raise BadValue(f"env_kwargs must be an object, got {spec['env_kwargs']!r:.80}")
    screen(spec["env_kwargs"], "env_kwargs", config.trusted)
    return spec | {"levels": _levels(spec["levels"]), "env_kwargs": with_floats(spec["env_kwargs"])}


def _check_name(name: Any) -> None:
    fits = type(name) is str and 0 < len(name) <= MAX_NAME and name.isprintable()
    if not fits or "/" in name or name in (".", ".."):
        raise BadValue(
            f"name must be 1 to {MAX_NAME} printable characters with no slash, got {name!r:.80}"
        )


def _levels(given: Any) -> Any:
    if given is None or type(given) is list:
        checked_levels(given)
        return given
    ends = {"start": 0, "stop": None, "step": 1} | (given if type(given) is dict else {})
    numbers: Any = tuple(ends.values())
    if list(map(type, numbers)) != [int] * 3 or numbers[2] == 0:
        raise BadValue(
            f'levels must be a list, or a range such as {{"start": 0, "stop": 200}}, got '
            f"{given!r:.80}"
        )
    checked_levels(range(*numbers))
    return numbers
