"""``evaluate``: a fixed list of episodes, each played to its end."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from envloom._batch.vec_env import VecEnv, core_of
from envloom._collect.decision import Decision, Policy, check_players, meddling
from envloom._collect.intervals import Spread, interval, spread_of_mean
from envloom._collect.progress import progress_bar
from envloom._collect.repeats import episodes_repeat, fingerprint
from envloom._data import seeds as seeding
from envloom._data.layout import Array
from envloom._data.rows import FAULT, OVER, Rows
from envloom._data.seeds import Seeds
from envloom._data.step import Step, rows_of
from envloom._util.arguments import positive
from envloom._util.errors import EnvError, UsageError

_USUAL_EPISODES = 100
_MOST_LEVELS = 1_000_000  # that are played unasked; a larger range stands for "any level"
_LIVES = (
    "evaluate plays whole games, but with autoreset=False a lost life ends the env's episode: "
    "leave out episodic_life=True, or use autoreset=True"
)
_REPEATS = (
    "episodes with different seeds repeat, so the env seems to ignore reset(seed=), and ci95 is "
    "too narrow: have reset() call super().reset(seed=seed) and draw from self.np_random, or pass "
    "the seed to the env's own generator in a wrapper"
)


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The episodes of ``evaluate``, in the order of their seeds. Its arrays are NumPy's.

    Attributes:
        returns: float64. For Atari, the unclipped score of the whole game.
        lengths: int64.
        seeds: int64. ``evaluate(envs, policy, seeds=seeds)`` plays the same episodes.
        levels: int64. Each episode's level, or -1.
        stopped: bool. ``max_steps`` ended the episode, whose return is that of the steps it had.
    """

    returns: Array
    lengths: Array
    seeds: Array
    levels: Array
    stopped: Array

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def ci95(self) -> tuple[float, float]:
        """The low and high ends of Student's interval for ``mean``; infinite for one episode.

        Episodes on one level, or with one seed, count as one sample.
        """
        return interval(self.mean, spread_of(self))

    def __len__(self) -> int:
        return len(self.returns)

    def __repr__(self) -> str:
        low, high = self.ci95
        stopped = f", stopped={self.stopped.sum()}" if self.stopped.any() else ""
        figures = f"mean={self.mean:.5g}, ci95=({low:.5g}, {high:.5g})"
        return f"Evaluation({figures}, episodes={len(self)}{stopped})"


def spread_of(result: Evaluation) -> Spread:
    """Episodes on the same level, or with the same seed, are not independent samples."""
    groups = result.levels if result.levels.min() >= 0 else result.seeds
    return spread_of_mean(result.returns, groups)


def evaluate(
    envs: VecEnv,
    policy: Policy,
    episodes: int | None = None,
    *,
    seed: int = 0,
    seeds: Sequence[int] | None = None,
    max_steps: int | None = None,
    progress: bool = True,
) -> Evaluation:
    """Plays episodes that do not depend on ``num_envs``, and counts every one of them.

    It abandons the episodes that the batch was in, and leaves it in need of a ``reset``.

    Args:
        envs: Episode ``i`` is played by env ``i % num_envs``.
        policy: As for ``rollout``. It sees only the envs that still have an episode to play.
        episodes: By default one for each of ``seeds``, else one for each level, else 100. They
            take the batch's levels in order, over and over.
        seed: The episodes' seeds are derived from it, as those of envs are.
        seeds: A seed for each episode, in place of that.
        max_steps: Stops an episode that has taken this many steps.
        progress: Shows a bar, if standard error is a terminal.

    Raises:
        EnvError: An episode was cut by a fault, even with ``on_fault="restart"``.
    """
    check_players("evaluate", envs, policy)
    return play(envs, policy, episodes, seed, seeds, max_steps, progress, "evaluating")


def play(
    envs: VecEnv,
    policy: Policy,
    episodes: int | None,
    seed: int,
    seeds: Sequence[int] | None,
    max_steps: int | None,
    progress: bool,
    label: str,
) -> Evaluation:
    """``evaluate``, with a label for its bar."""
    core = core_of(envs)
    settings = core.description
    listed = _episode_seeds(episodes, seed, seeds, settings["levels"])
    max_steps = None if max_steps is None else positive(max_steps, "max_steps")
    if settings.get("episodic_life") and not settings["autoreset"]:
        raise UsageError(_LIVES)
    core.at_rest(None)
    match, sampler = _Match(envs, listed, max_steps), core.sampler.state()
    with core.records.seeds.lent(), progress_bar(label, len(listed), progress) as report:
        try:
            core.status.set_aside(None)
            match.run(policy, report)
        finally:
            core.status.set_aside(None)
            core.sampler.load(*sampler)  # or every run would explore alike from here on
    if match.repeats():
        warnings.warn(_REPEATS, RuntimeWarning, stacklevel=3)
    return match.result


class _Match:
    """Gives each env its episodes in turn, and writes down how they ended.

    The episodes are dealt out beforehand. If each went to the first env to be free, an env whose
    episodes are short would play more of them, which matters where the envs differ.
    """

    def __init__(self, envs: VecEnv, seeds: list[int], max_steps: int | None) -> None:
        self._envs, self._seeds, self._max_steps = envs, seeds, max_steps
        self._core = core_of(envs)
        self._episode = np.arange(envs.num_envs)  # that each env is playing
        count = len(seeds)
        self._starts = [0] * count  # the fingerprint of each episode's first observation
        lengths, levels = np.zeros(count, np.int64), np.zeros(count, np.int64)
        self.result = Evaluation(
            np.zeros(count), lengths, np.array(seeds, np.int64), levels, np.zeros(count, bool)
        )

    def run(self, policy: Policy, report: Callable[[int, int], None]) -> None:
        envs, status = self._envs, self._core.status
        rows = self._begin(status.every[: len(self._seeds)])
        self._core.sampler.seed(Seeds([*self._seeds]).for_actions())
        episodes = steps = 0
        while len(rows.flags):
            moves = status.moves
            actions = policy(Step(rows, self._core.reader).running)
            if status.moves != moves:
                raise meddling()
            rows = rows_of(envs.step(actions.actions if isinstance(actions, Decision) else actions))
            steps += len(rows.flags)
            ended = self._ended(rows)
            if count := int(np.count_nonzero(ended)):
                episodes += count
                self._write_down(rows, ended)
                rows = self._move_on(rows, ended)
            report(episodes, steps)

    def repeats(self) -> bool:
        """Whether the episodes that have been played show that the env ignores its seed."""
        result, on_levels = self.result, self._core.description["levels"] is not None
        # Those that share a seed or a level are meant to repeat.
        own = np.unique(result.levels if on_levels else result.seeds, return_index=True)[1]
        return episodes_repeat(
            (own // self._envs.num_envs).tolist(),
            [self._starts[episode] for episode in own.tolist()],
            list(zip(result.returns[own].tolist(), result.lengths[own].tolist(), strict=True)),
            self._drops_its_seed,
        )

    def _drops_its_seed(self) -> bool:
        """Whether env 0 has a generator that was not made from the seed of its last episode."""
        if self._core.description["levels"] is not None:
            return False  # an automatic reset may have seeded it since, with any level
        try:
            entropy = self._envs.get_attr("np_random", [0])[0].bit_generator.seed_seq.entropy
        except (AttributeError, TypeError, ValueError):  # no such generator, or a served batch
            return False
        seed = self._seeds[:: self._envs.num_envs][-1]
        derived = np.random.SeedSequence(seed).generate_state(1).item()  # as Atari's envs do
        return isinstance(entropy, int) and entropy not in (seed, derived)

    def _begin(self, ids: Array) -> Rows:
        rows = self._reset(ids)
        for row, episode in enumerate(self._episode[rows.env_id].tolist()):
            self._starts[episode] = fingerprint(rows.obs, row)
        return rows

    def _reset(self, ids: Array) -> Rows:
        envs, episodes = self._envs, self._episode[ids].tolist()
        seeds, levels = (
            [self._seeds[episode] for episode in episodes],
            self._core.description["levels"],
        )
        if levels is None:
            return rows_of(envs.reset(seeds, env_ids=ids))
        chosen = [levels[episode % len(levels)] for episode in episodes]
        self._core.session.pin_levels(None if len(ids) == envs.num_envs else ids, chosen)
        rows = rows_of(envs.reset(seeds, env_ids=ids))
        self._refuse_cut(ids[rows.level != chosen])  # an env that had to start afresh drew its own
        return rows

    def _ended(self, rows: Rows) -> Array:
        ended: Array = rows.flagged(OVER)
        if np.count_nonzero(rows.flags):
            self._refuse_cut(rows.env_id[rows.flagged(FAULT)])
            if np.count_nonzero(rows.finished() & ~ended):
                raise UsageError(_LIVES)
        if self._max_steps is not None:
            ended |= rows.episode_length >= self._max_steps
        return ended

    def _refuse_cut(self, ids: Array) -> None:
        if len(ids):
            episode = self._episode[ids[0]]
            raise EnvError(
                int(ids[0]),
                f"had episode {episode} (seed {self._seeds[episode]}) of an evaluation cut by a "
                "fault; its return is unknown, and leaving it out would bias the mean",
            )

    def _write_down(self, rows: Rows, ended: Array) -> None:
        result, episodes = self.result, self._episode[rows.env_id[ended]]
        result.returns[episodes] = rows.episode_return[ended]
        result.lengths[episodes] = rows.episode_length[ended]
        result.levels[episodes] = self._core.reader.on_host.level(rows)[ended]
        result.stopped[episodes] = ~rows.flagged(OVER)[ended]

    def _move_on(self, rows: Rows, ended: Array) -> Rows:
        """Starts the next episode of the envs that have one. Returns the rows that play on."""
        ids = rows.env_id[ended]
        self._core.status.set_aside(ids)
        self._episode[ids] += self._envs.num_envs
        ids = ids[self._episode[ids] < len(self._seeds)]
        kept = np.flatnonzero(~ended)
        if not len(ids):
            return rows.take(kept)
        rows = Rows.concat([rows.take(kept), self._begin(ids)])
        return rows.take(rows.env_id.argsort())


def _episode_seeds(episodes: Any, seed: Any, seeds: Any, levels: Sequence[int] | None) -> list[int]:
    count = None if episodes is None else positive(episodes, "episodes")
    if seeds is None:
        if count is None and levels is not None and len(levels) > _MOST_LEVELS:
            raise UsageError(f"{len(levels):,} levels are too many to play each: pass episodes=")
        count = count or (_USUAL_EPISODES if levels is None else len(levels))
        seeds = seeding.expand(seeding.checked(seed), range(count))
    elif hasattr(seeds, "tolist"):
        seeds = seeds.tolist()
    if not isinstance(seeds, list | tuple | range) or not len(seeds):
        raise UsageError(f"seeds must be a list with an int for each episode, got {seeds!r:.80}")
    if count not in (None, len(seeds)):
        raise UsageError(f"episodes is {count}, but there are {len(seeds)} seeds")
    listed = list(map(seeding.checked, seeds))
    if max(listed) >= 2**63:
        raise UsageError(f"an episode's seed must fit int64, got {max(listed)}")
    return listed
