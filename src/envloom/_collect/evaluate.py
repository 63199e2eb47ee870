"""``evaluate``: scores a policy on a fixed list of episodes, each played to its end."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np

from envloom._batch.batch import core_of
from envloom._batch.vec_env import VecEnv
from envloom._collect.decision import Policies, Policy, check_batch, check_policy, decide
from envloom._collect.intervals import Spread, interval, spread_of_mean
from envloom._collect.progress import progress_bar
from envloom._collect.repeats import episodes_repeat, fingerprint
from envloom._collect.success import successes, wilson_interval
from envloom._data import seeds as seeding
from envloom._data.infos import thaw_info
from envloom._data.layout import Array
from envloom._data.reader import info_cells
from envloom._data.rows import FAULT, OVER, Rows
from envloom._data.seeds import Seeds
from envloom._data.step import Step, rows_of
from envloom._multi.multi_env import MultiEnv
from envloom._util.arguments import positive
from envloom._util.errors import EnvError, UsageError

_DEFAULT_EPISODES = 100
# By default each level is played once. A larger range than this is taken to mean "any level".
_MOST_LEVELS = 1_000_000
_LIVES_ERROR = (
    "evaluate plays whole games, but with autoreset=False a lost life ends the env's episode: "
    "leave out episodic_life=True, or use autoreset=True"
)
_REPEATS_WARNING = (
    "episodes with different seeds repeat, so the env seems to ignore reset(seed=), and ci95 is "
    "too narrow: have reset() call super().reset(seed=seed) and draw from self.np_random, or pass "
    "the seed to the env's own generator in a wrapper"
)


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The result of `evaluate`: NumPy arrays with an entry for each episode, and their mean.

    `len(result)` is the number of episodes.

    Attributes:
        returns: float64. Each episode's total reward. For Atari it is the unclipped score of the
            whole game.
        lengths: int64. Each episode's number of steps.
        seeds: int64. Each episode's seed. Pass them as `seeds` to play the same episodes again.
        levels: int64. Each episode's level, or -1 if the batch has no levels.
        stopped: bool. `max_steps` ended the episode, so its return covers only those steps.
        final_info: A tuple with the info dict of each episode's last step.

    Example:
        >>> with envloom.make_vec("CartPole-v1", 2, backend="serial") as envs:
        ...     result = envloom.evaluate(envs, lambda step: [0] * len(step), seeds=[0, 1, 2])
        >>> result.returns
        array([11., 10.,  9.])
        >>> result
        Evaluation(mean=10, ci95=(7.5159, 12.484), episodes=3)
    """

    returns: Array
    lengths: Array
    seeds: Array
    levels: Array
    stopped: Array
    final_info: tuple[dict[str, Any], ...] = ()  # which is also what an older pickle has
    # Those of a group, whose final_info is only one agent's.
    _successes: Array | None = field(default=None, init=False)

    @property
    def mean(self) -> float:
        """The mean of `returns`."""
        return float(self.returns.mean())

    @property
    def ci95(self) -> tuple[float, float]:
        """The low and high ends of Student's 95% confidence interval for `mean`.

        Episodes that share a level or a seed count as one sample, unless all of them do. With one
        episode the interval is infinite.
        """
        return interval(self.mean, spread_of(self))

    @property
    def success_rate(self) -> float | None:
        """The share of episodes in whose last info `"is_success"` or `"success"` is true.

        It is `None` if no episode has either key. Otherwise, one that has neither has failed.
        With several agents, an episode counts for the share of the group's agents that succeeded.
        """
        succeeded = successes(zip(self.final_info)) if self._successes is None else self._successes
        return None if succeeded is None else float(succeeded.mean())

    @property
    def success_ci95(self) -> tuple[float, float] | None:
        """The low and high ends of Wilson's 95% interval for `success_rate`, if there is one.

        Episodes count as they do for `ci95`.
        """
        rate = self.success_rate
        return None if rate is None else wilson_interval(rate, _groups(self))

    def __len__(self) -> int:
        return len(self.returns)

    def __repr__(self) -> str:
        low, high = self.ci95
        stopped = f", stopped={self.stopped.sum()}" if self.stopped.any() else ""
        figures = f"mean={self.mean:.5g}, ci95=({low:.5g}, {high:.5g})"
        if (ends := self.success_ci95) is not None:
            figures += f", success_rate={self.success_rate:.3g}"
            figures += f", success_ci95=({ends[0]:.3g}, {ends[1]:.3g})"
        return f"Evaluation({figures}, episodes={len(self)}{stopped})"


def spread_of(result: Evaluation) -> Spread:
    """The spread of the mean return."""
    return spread_of_mean(result.returns, _groups(result))


def _groups(result: Evaluation) -> Array:
    """Episodes that share a level or a seed are not independent."""
    return result.levels if result.levels.min() >= 0 else result.seeds


@overload
def evaluate(
    envs: VecEnv,
    policy: Policy,
    episodes: int | None = None,
    *,
    seed: int = 0,
    seeds: Sequence[int] | None = None,
    max_steps: int | None = None,
    progress: bool = True,
) -> Evaluation: ...
@overload
def evaluate(
    envs: MultiEnv,
    policy: Policies,
    episodes: int | None = None,
    *,
    seed: int = 0,
    seeds: Sequence[int] | None = None,
    max_steps: int | None = None,
    progress: bool = True,
) -> dict[str, Evaluation]: ...
def evaluate(
    envs: VecEnv | MultiEnv,
    policy: Policy | Policies,
    episodes: int | None = None,
    *,
    seed: int = 0,
    seeds: Sequence[int] | None = None,
    max_steps: int | None = None,
    progress: bool = True,
) -> Any:
    """Scores a policy on a fixed list of episodes, and plays every one of them to its end.

    Each episode has its own seed, so the result does not depend on `num_envs`, and short episodes
    are not favoured. The episodes that the batch was in are abandoned, and it needs a `reset`
    afterwards. To evaluate during training, use a second batch. The batch's `normalizer` is used
    but not updated, and the returns are raw.

    Args:
        envs: A batch, which need not have been reset. Env `i % num_envs` plays episode `i`.
        policy: A function from a `Step` to actions or a `Decision`, as for `rollout`. It sees only
            the envs that still have an episode to play.
        episodes: How many episodes to play. The default is one for each of `seeds`, or else one
            for each of the batch's `levels`, or else 100. The episodes take the levels in order,
            and start over when those run out.
        seed: Episode `i` gets the seed that `make_vec` would derive from this for env `i`.
        seeds: A seed for each episode, to use in place of `seed`.
        max_steps: Stops an episode after this many steps. It counts with its return so far.
        progress: Whether to show a progress bar, if standard error is a terminal.

    Returns:
        An `Evaluation`. With several agents, a dict with one for each group. An episode's return
        is then the mean over the group's agents, and its length that of the longest-lived.

    Raises:
        UsageError: An argument is invalid, or the policy returned invalid actions or stepped the
            batch itself.
        EnvError: An env failed in an episode. This is raised even with `on_fault="restart"` if the
            episode was cut, because leaving that episode out would bias the mean.

    Example:
        >>> with envloom.make_vec("CartPole-v1", 4, backend="serial") as envs:
        ...     result = envloom.evaluate(envs, lambda step: step.obs[:, 2] > 0, episodes=10)
        >>> result
        Evaluation(mean=..., ci95=(..., ...), episodes=10)
    """
    check_batch("evaluate", envs)
    check_policy(policy, envs)
    return run_evaluation(envs, "evaluating", policy, episodes, seed, seeds, max_steps, progress)


def run_evaluation(
    envs: VecEnv | MultiEnv,
    label: str,
    policy: Policy | Policies,
    episodes: int | None,
    seed: int,
    seeds: Sequence[int] | None,
    max_steps: int | None,
    progress: bool,
) -> Any:
    """Does the work of ``evaluate``, with a label for the progress bar."""
    core = core_of(envs)
    settings = core.description
    listed = _episode_seeds(episodes, seed, seeds, settings["levels"])
    max_steps = None if max_steps is None else positive(max_steps, "max_steps")
    if settings.get("episodic_life") and not settings["autoreset"]:
        raise UsageError(_LIVES_ERROR)
    core.at_rest(None)
    from envloom._collect.agent_evaluation import AgentEvaluator  # which extends this module

    kind: Any = AgentEvaluator if isinstance(envs, MultiEnv) else Evaluator
    evaluator, sampler_state = kind(envs, listed, max_steps), core.sampler.state()
    # The batch gets its own seeds and its action sampler back afterwards. Otherwise, training
    # would go through the same episodes and random actions after every evaluation.
    with (
        core.records.seeds.overridden(),
        contextlib.nullcontext() if core.records.scaler is None else core.records.scaler.paused(),
        progress_bar(label, len(listed), progress) as report,
    ):
        try:
            core.status.set_aside(None)
            evaluator.run(policy, report)
        finally:
            core.status.set_aside(None)
            core.sampler.load(*sampler_state)
    if evaluator.env_ignores_seeds():
        warnings.warn(_REPEATS_WARNING, RuntimeWarning, stacklevel=3)
    return evaluator.results()


class Evaluator:
    """Gives each env its episodes one after another, and fills ``result`` as they end.

    The episodes are assigned to envs beforehand. If each went to the first env to be free, an env
    with short episodes would play more of them, which biases the mean where the envs differ.
    """

    def __init__(self, envs: VecEnv, seeds: list[int], max_steps: int | None) -> None:
        self._envs, self._seeds, self._max_steps = envs, seeds, max_steps
        self._core = core_of(envs)
        self._levels: Sequence[int] | None = self._core.description["levels"]
        self._episode = np.arange(envs.num_envs)  # the number of the episode that each env is in
        count = len(seeds)
        self._starts = [0] * count  # the fingerprint of each episode's first observation
        self.final_infos: list[Any] = [None] * count
        lengths, levels = np.zeros(count, np.int64), np.zeros(count, np.int64)
        self.result = Evaluation(
            np.zeros(count), lengths, np.array(seeds, np.int64), levels, np.zeros(count, bool)
        )

    def run(self, policy: Any, report: Callable[[int, int], None]) -> None:
        core = self._core
        rows = self._begin(core.status.every[: len(self._seeds)])
        core.sampler.seed(Seeds([*self._seeds]).for_actions())
        episodes = steps = 0
        while len(rows.env_id):
            rows = self._play(policy, rows)
            steps += len(rows.env_id)
            ended = self._ended(rows)
            if count := int(np.count_nonzero(ended)):
                episodes += count
                self._record(rows, ended)
                rows = self._begin_next(rows, ended)
            report(episodes, steps)

    def env_ignores_seeds(self) -> bool:
        """Whether the episodes that were played repeat in a way that their seeds cannot explain."""
        result = self.result
        # Episodes that share a seed or a level are meant to repeat, so only the first one counts.
        keys = result.seeds if self._levels is None else result.levels
        own = np.unique(keys, return_index=True)[1]
        return episodes_repeat(
            (own // self._envs.num_envs).tolist(),
            [self._starts[episode] for episode in own.tolist()],
            list(zip(result.returns[own].tolist(), result.lengths[own].tolist(), strict=True)),
            self._drops_its_seed,
        )

    def results(self) -> Any:
        return dataclasses.replace(self.result, final_info=tuple(self.final_infos))

    def _play(self, policy: Any, rows: Rows) -> Rows:
        """Takes one step of the envs of these rows."""
        actions, _ = decide(policy, Step(rows.running()[0], self._core.reader), self._core)
        return rows_of(self._envs.step(actions))

    def _drops_its_seed(self) -> bool:
        """Whether env 0 has a generator that was not made from the seed of its last episode."""
        if self._levels is not None:
            return False  # an automatic reset may have seeded it since, with any level
        try:
            entropy = self._envs.get_attr("np_random", [0])[0].bit_generator.seed_seq.entropy
        except (AttributeError, TypeError, ValueError):  # no such generator, or a served batch
            return False
        seed = self._seeds[:: self._envs.num_envs][-1]
        derived = np.random.SeedSequence(seed).generate_state(1).item()  # as Atari's envs do
        return isinstance(entropy, int) and entropy not in (seed, derived)

    def _begin(self, ids: Array) -> Rows:
        """Resets these envs with the seed, and the level, of the episode that each is to play."""
        envs, levels, episodes = self._envs, self._levels, self._episode[ids].tolist()
        if levels is not None:
            chosen = [levels[episode % len(levels)] for episode in episodes]
            self._core.session.pin_levels(None if len(ids) == envs.num_envs else ids, chosen)
        rows = rows_of(envs.reset([self._seeds[episode] for episode in episodes], env_ids=ids))
        if levels is not None:  # an env that failed in its reset and was rebuilt has drawn a level
            self._refuse_cut(ids[rows.level != chosen])
        for row, episode in enumerate(episodes):
            self._starts[episode] = fingerprint(rows.obs, row)
        return rows

    def _ended(self, rows: Rows) -> Array:
        """A mask of the rows whose episode is over, or has reached ``max_steps``."""
        ended: Array = rows.flagged(OVER)
        if np.count_nonzero(rows.flags):  # most steps have no flag at all, and skip these checks
            self._refuse_cut(rows.env_id[rows.flagged(FAULT)])
            if np.count_nonzero(rows.finished() & ~ended):
                raise UsageError(_LIVES_ERROR)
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

    def _record(self, rows: Rows, ended: Array) -> None:
        result, episodes = self.result, self._episode[rows.env_id[ended]]
        result.returns[episodes] = rows.episode_return[ended]
        result.lengths[episodes] = rows.episode_length[ended]
        result.levels[episodes] = self._core.reader.on_host.level(rows)[ended]
        result.stopped[episodes] = ~rows.flagged(OVER)[ended]
        infos = map(thaw_info, info_cells(rows, True)[ended], rows.env_id[ended].tolist())
        for episode, info in zip(episodes.tolist(), infos, strict=True):
            self.final_infos[episode] = info

    def _begin_next(self, rows: Rows, ended: Array) -> Rows:
        """Starts the next episode in each ended env that has one. Returns the rows to act on."""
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
    """Checks these arguments of ``evaluate``, and returns the seed of each episode."""
    count = None if episodes is None else positive(episodes, "episodes")
    if seeds is None:
        if count is None and levels is not None and len(levels) > _MOST_LEVELS:
            raise UsageError(f"{len(levels):,} levels are too many to play each: pass episodes=")
        count = count or (_DEFAULT_EPISODES if levels is None else len(levels))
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
