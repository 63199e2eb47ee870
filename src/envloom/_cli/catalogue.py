"""``envloom list`` and ``envloom info``."""

from __future__ import annotations

from typing import Annotated

import typer

from envloom._batch.make import make_vec
from envloom._cli import common
from envloom._envs.catalogue import list_envs
from envloom._util.errors import UsageError
from envloom._util.machine import installed


def list_(
    pattern: Annotated[str | None, typer.Argument(help="Part of a name, or a glob.")] = None,
    tag: Annotated[str | None, typer.Option(help="Only this family, such as mujoco.")] = None,
) -> None:
    """List the names of the envs that can be made."""
    with common.stdout_to_stderr():
        names = list_envs(pattern, tag)
    if not names:
        asked = [f"the pattern {pattern!r}"] * (pattern is not None)
        asked += [f"the tag {tag!r}"] * (tag is not None)
        lacking = tag == "atari" and not installed("ale_py")
        advice = ": install the extra envloom[atari]" * lacking
        raise UsageError(f"no env matches {' and '.join(asked)}{advice}")
    print("\n".join(names))


def info(
    env_id: common.EnvId,
    num_envs: common.NumEnvs = 1,
    env_kwargs: common.EnvKwargs = "{}",
    as_json: common.AsJson = False,
) -> None:
    """Show an env's spaces, and the settings that a batch of it gets."""
    kwargs = common.parse_kwargs(env_kwargs)
    with common.stdout_to_stderr(), make_vec(env_id, num_envs, env_kwargs=kwargs) as envs:
        settings = envs.describe()
        report = {
            "env": settings["env"],
            "observation_space": str(envs.single_observation_space),
            "action_space": str(envs.single_action_space),
            "obs_shape": envs.obs_shape,
            "action_size": envs.action_size,
            **settings,
        }
    (common.print_json if as_json else common.print_fields)(report)
