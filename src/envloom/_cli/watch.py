"""``envloom watch``: draws one env in the terminal while a policy plays it."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from envloom._batch.vec_env import VecEnv
from envloom._cli import common
from envloom._cli.returns import Returns, ended_envs
from envloom._data.step import Step
from envloom._multi.agents import Steps
from envloom._multi.multi_env import MultiEnv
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
    returns, last = Returns(), ""
    with (
        open(os.dup(1), "w", encoding=sys.stdout.encoding) as out,
        common.stdout_to_stderr(),
    ):
        act = common.load_policy(policy)
        # Autoreset is off so that the last frame of each episode can be drawn.
        with (
            common.make_batch(env_id, 1, kwargs, drawn=True, seed=seed, autoreset=False) as envs,
            Screen(out, scale) as screen,
        ):
            ticks = _ticks(fps or _own_rate(envs))
            episode = _Episode()
            for step, _ in zip(_play(envs, act, steps), ticks, strict=False):
                length, total = episode.after(step)
                caption = f"{env_id}  episode {returns.episodes + 1}  step {length}  return {total}"
                try:
                    screen.draw(envs.render()[0], caption + last)
                except BrokenPipeError:  # the reader has gone, as `head` does
                    return
                if returns.add(step):
                    episode, last = _Episode(), f"  last {total}"
                    if returns.episodes == episodes:
                        break
    mean = _in_a_line(returns.mean(common.mean_text))
    with contextlib.suppress(BrokenPipeError):
        os.write(1, f"episodes {returns.episodes}  mean return {mean}\n".encode())


class _Episode:
    """Follows one episode for its caption. A step need not have a row for every agent."""

    def __init__(self) -> None:
        self._length = -1  # the first rows are those of its reset
        self._totals: dict[str, dict[int, float]] = {}  # by group, and then by agent

    def after(self, step: Step | Steps) -> tuple[int, str]:
        """The episode's length, and its return as text. A group's is the mean over its agents."""
        if isinstance(step, Step):
            return int(step.episode_length[0]), common.mean_text(float(step.episode_return[0]))
        self._length += 1
        for group, own in step.items():
            for rows in (own.running, own):
                totals = zip(rows.agent_id.tolist(), rows.episode_return.tolist(), strict=True)
                self._totals.setdefault(group, {}).update(totals)
        means = {g: sum(own.values()) / len(own) for g, own in self._totals.items() if own}
        return self._length, _in_a_line({g: common.mean_text(x) for g, x in means.items()})


def _in_a_line(texts: Any) -> str:
    return texts if isinstance(texts, str) else ", ".join(map(" ".join, texts.items()))


def _play(envs: VecEnv | MultiEnv, act: common.Actor, steps: int | None) -> Iterator[Step | Steps]:
    """Yields after each reset and each step, which are the moments that have a picture."""
    step = envs.reset()
    yield step
    for _ in itertools.count() if steps is None else range(steps):
        if step.done[0] if isinstance(step, Step) else ended_envs(step):
            step = envs.reset()
            yield step
        step = envs.step(act(envs, step))
        yield step


def _own_rate(envs: VecEnv | MultiEnv) -> float:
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
