"""Adapts envs written for any version of the ``gym`` package to Gymnasium's API."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
import warnings
from collections.abc import Mapping, MutableMapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from envloom._data.layout import ARRAY_SPACES, Space
from envloom._data.values import is_nothing
from envloom._envs.layers import layers

_ANY_KEYWORD = "**"


def modernise(env: Any) -> gymnasium.Env[Any, Any]:
    """``env`` itself if it has Gymnasium's API, else an adapter around it."""
    if isinstance(env, gymnasium.vector.VectorEnv) or not all(
        hasattr(env, name) for name in ("reset", "step", "observation_space", "action_space")
    ):
        raise TypeError(
            "expected one env, with reset, step, observation_space and action_space, got "
            f"{type(env).__name__}"
        )
    if isinstance(env, gymnasium.Env):
        keywords = _keywords(type(env).reset)
        if _ANY_KEYWORD in keywords or keywords >= {"seed", "options"}:
            return env
    return OldGym(env)


def specs() -> MutableMapping[str, Any]:
    """Old Gym's registry, by id. It is empty unless ``gym`` has been imported."""
    registry = getattr(sys.modules.get("gym.envs.registration"), "registry", {})
    return getattr(registry, "env_specs", registry)  # a plain dict from gym 0.24 on


def find(env_id: str) -> Any:
    """The spec of an id in old Gym's registry, or ``None``."""
    with contextlib.suppress(Exception):  # some versions raise for text that is not an id
        if env_id in specs():
            return specs()[env_id]
    return None


def make(env_id: str, /, **kwargs: Any) -> Any:
    return importlib.import_module("gym").make(env_id, **kwargs)


class OldGym(gymnasium.Env[Any, Any]):
    """Adapts ``seed()``, a ``reset`` that gives no info, a four-value ``step`` and ``gym.spaces``.

    Gym changed these in different releases, so each is detected separately. Checkpoints hold the
    names of this class and of its attributes.
    """

    envloom_adapter = True  # owns none of the env's attributes; see layers.owner

    def __init__(self, env: Any) -> None:
        self.env = env
        self.metadata = getattr(env, "metadata", None) or {}
        self.observation_space = convert_space(env.observation_space)
        self.action_space = convert_space(env.action_space)
        # Wrappers pass **kwargs on, so the first layer that names reset's keywords decides.
        for layer in layers(env):
            self._keywords = _keywords(type(layer).reset)
            if self._keywords != {_ANY_KEYWORD}:
                break
        seed_method = getattr(env, "seed", None)
        self._has_seed_method = "seed" not in self._keywords and callable(seed_method)
        self.seedable = self._has_seed_method or bool(self._keywords & {"seed", _ANY_KEYWORD})

    @property
    def unwrapped(self) -> gymnasium.Env[Any, Any]:
        return self.env.unwrapped if isinstance(self.env, gymnasium.Env) else self

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        keywords = self._keywords
        kwargs = {"options": options} if options and "options" in keywords else dict(options or {})
        if "return_info" in keywords:
            kwargs["return_info"] = True  # type: ignore[assignment]
        if seed is not None:
            kwargs.update(self._seed(seed))
        result = self.env.reset(**kwargs)
        return (result[0], result[1] or {}) if self._has_info(result) else (result, {})

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        # An action has the type that its space samples, which for gym's Discrete is a Python int.
        if type(action) is not np.ndarray and not isinstance(self.env.action_space, spaces.Space):
            action = _with_ints(self.action_space, action)
        result = self.env.step(action)
        if len(result) != 4:
            return result  # type: ignore[no-any-return]
        obs, reward, done, info = result
        info = {} if is_nothing(info) else info
        # Gym's TimeLimit sets the key to false when the env ended by itself on the last step.
        truncated = bool(done and info.get("TimeLimit.truncated", False))
        return obs, reward, False if truncated else done, truncated, info

    def render(self) -> Any:
        core = layers(self.env)[-1]
        if "mode" in _keywords(getattr(type(core), "render", None)):
            return self.env.render(mode="rgb_array")
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _seed(self, seed: int) -> dict[str, Any]:
        """Seeds the env, or returns the keyword with which ``reset`` will."""
        if self._has_seed_method:
            self.env.seed(seed)
            return {}
        if self.seedable:
            return {"seed": seed}
        warnings.warn(
            f"{type(self.env).__name__} cannot be seeded: it has no seed() or reset(seed=...)",
            stacklevel=2,
        )
        return {}

    def _has_info(self, result: Any) -> bool:
        """Whether ``reset`` returned ``(obs, info)``, and not the observation alone."""
        if not (isinstance(result, tuple) and len(result) == 2):
            return False
        space = self.observation_space
        if not isinstance(result[1], Mapping):
            return result[1] is None and isinstance(space, (*ARRAY_SPACES, spaces.Dict))
        if not (isinstance(space, spaces.Tuple) and len(space) == 2):
            return True
        last = space[1]  # the pair may be the observation itself
        return not (isinstance(last, spaces.Dict) and last.spaces.keys() == result[1].keys())


def _with_ints(space: Space, action: Any) -> Any:
    """``action``, with a Python int for each Discrete in it."""
    if isinstance(space, spaces.Discrete):
        return int(action) if isinstance(action, np.integer) else action
    if isinstance(space, spaces.Dict):
        return {key: _with_ints(space[key], part) for key, part in action.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_with_ints, space.spaces, action))
    if isinstance(space, spaces.Sequence):
        return tuple(_with_ints(space.feature_space, item) for item in action)
    return action


def convert_space(space: Any) -> Space:
    """A ``gym.spaces`` space as Gymnasium's. Goes by class names, so ``gym`` is not imported."""
    if isinstance(space, gymnasium.Space):
        return space
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Box" in kinds:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec, dtype=space.dtype)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Tuple" in kinds:
        return spaces.Tuple([convert_space(part) for part in space.spaces])
    if "Dict" in kinds:
        return spaces.Dict([(key, convert_space(part)) for key, part in space.spaces.items()])
    if "Text" in kinds:
        charset = "".join(sorted(getattr(space, "character_set", None) or space.charset))
        return spaces.Text(space.max_length, min_length=space.min_length, charset=charset)
    if "Sequence" in kinds:
        return spaces.Sequence(convert_space(space.feature_space))
    if "Space" in kinds:
        return _Foreign(space)
    raise TypeError(f"expected a Gymnasium or gym space, got {space!r:.80}")


class _Foreign(gymnasium.Space[Any]):
    """Any other ``gym`` space. Its values pass through as Python objects."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.space = space

    def seed(self, seed: int | None = None) -> Any:
        return self.space.seed(seed)

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        return self.space.sample()

    def contains(self, x: Any) -> bool:
        return bool(self.space.contains(x))

    def __repr__(self) -> str:
        return repr(self.space)


@functools.lru_cache(maxsize=128)
def _keywords(method: Any) -> frozenset[str]:
    """The names of a method's parameters after ``self``, with ``_ANY_KEYWORD`` for ``**``."""
    try:
        parameters = list(inspect.signature(method).parameters.values())[1:]
    except (TypeError, ValueError):  # compiled code may have no signature
        return frozenset({_ANY_KEYWORD})
    return frozenset(
        _ANY_KEYWORD if p.kind is p.VAR_KEYWORD else p.name
        for p in parameters
        if p.kind is not p.VAR_POSITIONAL
    )
