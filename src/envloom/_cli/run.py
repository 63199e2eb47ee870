"""``envloom run``."""

from __future__ import annotations

import importlib
import time
from collections.abc import Callable
from typing import Annotated, Any

import typer

from envloom._cli import common
from envloom._errors import UsageError, summary
from envloom._make import make_vec
from envloom._step import Step


def run(
    env_id: common.EnvId,
    num_envs: common.NumEnvs = 8,
    steps: Annotated[int, typer.Option(min=1, help="Steps of the whole batch.")] = 1000,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes the run repeat.")] = None,
    policy: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:FUNCTION",
            help="Called with step.running; returns actions. By default they are random.",
        ),
    ] = None,
    env_kwargs: common.EnvKwargs = "{}",
    as_json: common.AsJson = False,
) -> None:
    """Step a batch, and report its episodes, mean return and speed."""
    kwargs = common.parse_kwargs(env_kwargs)
    episodes, total = 0, 0.0
    with common.chatter_to_stderr():
        act = None if policy is None else _load_policy(policy)
        with (
            make_vec(env_id, num_envs, seed=seed, env_kwargs=kwargs) as envs,
            common.progress_bar() as bar,
        ):
            step = envs.reset()
            start = time.perf_counter()
            for _ in bar.track(range(steps), description=env_id):
                step = envs.step(envs.sample_actions() if act is None else act(step.running))
                if step.episode_over.any():
                    returns = step.episode_return[step.episode_over]
                    episodes += len(returns)
                    total += float(returns.sum())
            seconds = time.perf_counter() - start
    mean = total / episodes if episodes else None
    rate = num_envs * steps / seconds
    if as_json:
        run = {"env": env_id, "num_envs": num_envs, "steps": steps, "seed": seed}
        results = {"episodes": episodes, "mean_return": mean, "steps_per_second": rate}
        common.print_json({**run, "env_steps": num_envs * steps, "seconds": seconds, **results})
    else:
        common.print_fields(
            {
                "env": f"{env_id} x {num_envs}, {steps:,} steps each",
                "episodes": f"{episodes:,}",
                "mean return": "none: no episode ended" if mean is None else f"{mean:.6g}",
                "steps per second": f"{rate:,.0f}",
            }
        )


def _load_policy(name: str) -> Callable[[Step], Any]:
    module, _, attribute = name.rpartition(":")
    if not module or not attribute:
        raise UsageError(f"--policy must have the form module:function, got {name!r}")
    try:
        function = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise UsageError(f"cannot load the policy {name}: {summary(error)}") from error
    if not callable(function):
        raise UsageError(f"the policy {name} is not a function")

    def act(running: Step) -> Any:
        try:
            return function(running)
        except Exception as error:
            raise UsageError(
                f"the policy {name}, which is given a Step, raised {summary(error)}"
            ) from error

    return act
