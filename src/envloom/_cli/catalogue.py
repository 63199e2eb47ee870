"""``envloom list`` and ``envloom info``."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from envloom._cli import common
from envloom._envs.catalogue import list_envs
from envloom._multi.multi_env import MultiEnv
from envloom._util.errors import UsageError
from envloom._util.machine import installed


def list_(
    pattern: Annotated[str | None, typer.Argument(help="Part of a name, or a glob.")] = None,
    tag: Annotated[str | None, typer.Option(help="Only this family, such as mujoco.")] = None,
) -> None:
    """List the names of the envs that can be made."""
    with common.stdout_to_stderr():
        names = list_envs(pattern, tag)
        if tag is None:
            names = sorted({*names, *list_envs(pattern, "pettingzoo")})
    if not names:
        asked = [f"the pattern {pattern!r}"] * (pattern is not None)
        asked += [f"the tag {tag!r}"] * (tag is not None)
        package = {"atari": "ale_py", "pettingzoo": "pettingzoo"}.get(tag or "")
        advice = f": install the extra envloom[{tag}]" * bool(package and not installed(package))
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
    with common.stdout_to_stderr(), common.make_batch(env_id, num_envs, kwargs) as envs:
        if isinstance(envs, MultiEnv) and not envs.groups:
            envs.reset()  # the env makes up its agents, so only an episode shows any
        shown: dict[str, Any] = {
            "observation_space": envs.single_observation_space,
            "action_space": envs.single_action_space,
            "obs_shape": envs.obs_shape,
            "action_size": envs.action_size,
        }
        if isinstance(envs, MultiEnv):
            shown = {
                name: common.ByGroup(x) for name, x in {"agents": envs.groups, **shown}.items()
            }
            shown["state_space"] = envs.state_space
        settings = envs.describe()
        report = {"env": settings["env"], **shown, **settings}
    (common.print_json if as_json else common.print_fields)(report)
