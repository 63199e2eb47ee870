"""What the user has set for each env, kept in the caller so that it outlives a worker."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from envloom._util.errors import BadValue, UsageError
from envloom._util.frozen import Frozen, freeze


class EnvSettings:
    """Each env's reset options, and the attributes that ``set_attr`` gave it, frozen."""

    def __init__(self, num_envs: int) -> None:
        self.options: list[Frozen] = [None] * num_envs
        self.attributes: dict[int, dict[str, Frozen]] = {}

    def options_with(self, options: Any, ids: Sequence[int]) -> list[Frozen]:
        """Each env's options once ``options`` is applied: ``None`` keeps, ``{}`` clears."""
        if options is None or isinstance(options, Mapping):
            given = [options] * len(ids)
        elif isinstance(options, list | tuple) and len(options) == len(ids):
            given = list(options)
        else:
            raise UsageError(
                f"options must be a dict, or a list of {len(ids)} with one for each env, got "
                f"{options!r:.80}"
            )
        distinct = {id(one): one for one in given if one is not None}
        frozen = {key: _frozen_options(one) for key, one in distinct.items()}
        pairs = zip(given, ids, strict=True)
        return [self.options[i] if one is None else frozen[id(one)] for one, i in pairs]

    def keep_options(self, options: Sequence[Frozen], ids: Sequence[int]) -> None:
        for frozen, i in zip(options, ids, strict=True):
            self.options[i] = frozen

    def keep_attribute(self, env_id: int, name: str, value: Frozen) -> None:
        own = self.attributes.setdefault(env_id, {})
        own.pop(name, None)  # they are set again in the order of their last change
        own[name] = value


def frozen_argument(value: Any, name: str) -> Frozen:
    try:
        return freeze(value, name)
    except BadValue as error:
        raise UsageError(str(error)) from None


def _frozen_options(options: Any) -> Frozen:
    if not isinstance(options, Mapping):
        raise UsageError(f"an env's options must be a dict or None, got {options!r:.80}")
    return frozen_argument(dict(options), "options") if options else None
