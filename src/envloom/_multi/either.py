"""Builds the batch that a name stands for, for callers that cannot know how many agents it has."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from envloom._batch.make import make_vec
from envloom._batch.vec_env import VecEnv
from envloom._envs import several_agents
from envloom._envs.catalogue import IMPORT_HINT
from envloom._multi.make import make_multi
from envloom._multi.multi_env import MultiEnv
from envloom._util.errors import EnvError, UsageError


def make_either(
    name: str,
    num_envs: int,
    env_kwargs: Mapping[str, Any],
    *,
    of_agents: Mapping[str, Any] | None = None,
    may_import: bool = False,
    drawn: bool = False,
    **arguments: Any,
) -> VecEnv | MultiEnv:
    """Calls ``make_vec``, or else ``make_multi``. Of a factory, only its env tells which is right.

    Args:
        of_agents: The arguments that only ``make_multi`` takes.
        may_import: The name may be that of any module. Otherwise it must be a known env's.
        drawn: Pictures will be asked for. PettingZoo's chess, for one, must know that when built.
    """
    if name not in several_agents.names():
        try:
            envs = make_vec(name, num_envs, env_kwargs=env_kwargs, **arguments)
        except UsageError as error:
            is_module = "." in name and IMPORT_HINT in str(error)
            has_agents = several_agents.USE_MAKE_MULTI in str(error)
            if not (has_agents or several_agents.is_named(name) or (may_import and is_module)):
                raise
        else:
            if not of_agents:
                return envs
            envs.close()
            raise UsageError(f"{name!r} has one agent, so it takes no {' or '.join(of_agents)}")
    arguments |= of_agents or {}
    if drawn and "render_mode" not in env_kwargs:
        with contextlib.suppress(EnvError):  # it takes no mode, or the next try says what is wrong
            told = {**env_kwargs, "render_mode": "rgb_array"}
            return make_multi(name, num_envs, env_kwargs=told, **arguments)
    return make_multi(name, num_envs, env_kwargs=env_kwargs, **arguments)
