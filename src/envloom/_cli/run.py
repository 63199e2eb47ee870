"""``envloom run``: steps a batch, and reports its returns and its speed."""

from __future__ import annotations

import time
from typing import Annotated, Any, cast

import typer

from envloom._cli import common
from envloom._cli.returns import Returns
from envloom._render.recording import Format, Record


def run(
    env_id: common.EnvId,
    num_envs: common.NumEnvs = 8,
    steps: Annotated[int, typer.Option(min=1, help="How many steps each env takes.")] = 1000,
    seed: common.Seed = None,
    policy: common.Policy = None,
    env_kwargs: common.EnvKwargs = "{}",
    save: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a checkpoint after the last step.")
    ] = None,
    resume: Annotated[
        str | None, typer.Option(metavar="FILE", help="Continue from this checkpoint.")
    ] = None,
    record: Annotated[
        str | None, typer.Option(metavar="DIR", help="Record env 0's episodes into this folder.")
    ] = None,
    record_format: Annotated[
        str, typer.Option(metavar="mp4|gif|png", help="The file format for --record.")
    ] = "mp4",
    as_json: common.AsJson = False,
    backend: common.Backend = "auto",
    workers: common.Workers = None,
) -> None:
    """Step a batch of envs, and report its mean return and speed."""
    kwargs = common.parse_kwargs(env_kwargs)
    recording = None if record is None else Record(record, format=cast("Format", record_format))
    where: dict[str, Any] = {"backend": backend, "workers": workers}
    arguments = {"seed": seed, "record": recording, "drawn": record is not None, **where}
    returns = Returns()
    with common.stdout_to_stderr():
        act = common.load_policy(policy)
        with (
            common.make_batch(env_id, num_envs, kwargs, **arguments) as envs,
            common.progress_bar() as bar,
        ):
            if resume is not None:
                envs.load(resume)
            step = envs.reset() if resume is None else envs.observe()
            start = time.perf_counter()
            for _ in bar.track(range(steps), description=env_id):
                step = envs.step(act(envs, step))
                returns.add(step)
            seconds = time.perf_counter() - start
            where = {name: envs.describe()[name] for name in where}  # with "auto" resolved
            if save is not None:
                envs.save(save)
    rate, episodes = num_envs * steps / seconds, returns.episodes
    if as_json:
        run = {"env": env_id, "num_envs": num_envs, "steps": steps, "seed": seed, **where}
        results = {"episodes": episodes, "mean_return": returns.mean(), "steps_per_second": rate}
        common.print_json({**run, "env_steps": num_envs * steps, "seconds": seconds, **results})
    else:
        common.print_fields(
            {
                "env": f"{env_id} x {num_envs}, {steps:,} steps each",
                "backend": f"{where['backend']}, with {where['workers'] or 'no'} workers",
                "episodes": f"{episodes:,}",
                "mean return": returns.mean(common.mean_text),
                "steps per second": f"{rate:,.0f}",
            }
        )
