"""``envloom watch``: draws one env in the terminal while a policy plays it."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Iterator
from typing import Annotated

import typer

from envloom._batch.make import make_vec
from envloom._batch.vec_env import VecEnv
from envloom._cli import common
from envloom._data.step import Step
from envloom._render import terminal
from envloom._render.picture import rate_in
from envloom._render.screen import Screen
from envloom._util.errors import UsageError


def watch(
    env_id: common.EnvId,
    policy: common.Policy = None,
    scale: Annotated[
        float | None, typer.Option(help="Text columns per pixel. By default the picture fits.")
    ] = None,
    fps: Annotated[
        float | None, typer.Option(help="The most steps a second. The default is the env's own.")
    ] = None,
    episodes: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Stop after N episodes.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Stop after N steps.")
    ] = None,
    seed: common.Seed = None,
    env_kwargs: common.EnvKwargs = "{}",
) -> None:
    """Show an env in the terminal as it plays, until you press Ctrl-C."""
    kwargs, scale = common.parse_kwargs(env_kwargs), terminal.checked_scale(scale)
    if fps is not None and not fps >= 0.001:
        raise UsageError(f"--fps must be 0.001 or more, got {fps:g}")
    if episodes is None and steps is None and not sys.stdout.isatty():
        episodes = 1  # or output that goes to a file would grow for ever
    returns: list[float] = []
    with (
        open(os.dup(1), "w", encoding=sys.stdout.encoding) as out,
        common.stdout_to_stderr(),
    ):
        act = common.load_policy(policy)
        # Autoreset is off so that the last frame of each episode can be drawn.
        with (
            make_vec(env_id, 1, seed=seed, autoreset=False, env_kwargs=kwargs) as envs,
            Screen(out, scale) as screen,
        ):
            ticks = _ticks(fps or _own_rate(envs))
            for step, _ in zip(_play(envs, act, steps), ticks, strict=False):
                length, total = int(step.episode_length[0]), float(step.episode_return[0])
                caption = f"{env_id}  episode {len(returns) + 1}  step {length}  return {total:.6g}"
                last = f"  last {returns[-1]:.6g}" if returns else ""
                try:
                    screen.draw(envs.render()[0], caption + last)
                except BrokenPipeError:  # the reader has gone, as `head` does
                    return
                if step.episode_over[0]:
                    returns.append(total)
                    if len(returns) == episodes:
                        break
    mean = common.mean_text(sum(returns), len(returns))
    with contextlib.suppress(BrokenPipeError):
        os.write(1, f"episodes {len(returns)}  mean return {mean}\n".encode())


def _play(envs: VecEnv, act: common.Actor, steps: int | None) -> Iterator[Step]:
    """Yields after each reset and each step, which are the moments that have a picture."""
    step = envs.reset()
    yield step
    for _ in itertools.count() if steps is None else range(steps):
        if step.done[0]:
            step = envs.reset()
            yield step
        step = envs.step(act(envs, step))
        yield step


def _own_rate(envs: VecEnv) -> float:
    try:
        return rate_in(*envs.get_attr("metadata"))
    except (AttributeError, TypeError):  # the env has no metadata, or it cannot be copied
        return rate_in()


def _ticks(fps: float) -> Iterator[None]:
    """Yields when each frame is due. After a delay, it does not hurry to catch up."""
    due = time.monotonic()
    while True:
        yield
        now = time.monotonic()
        due = max(due + 1 / fps, now)
        time.sleep(due - now)
