"""``evaluate`` for envs with several agents: plays the same episodes, and scores each group."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from envloom._batch.batch import core_of
from envloom._batch.vec_env import VecEnv
from envloom._collect.decision import decide_by_group
from envloom._collect.evaluate import Evaluation, Evaluator
from envloom._collect.success import successes
from envloom._data.infos import thaw_info
from envloom._data.rows import DONE, Rows
from envloom._multi.multi_env import MultiEnv, agents_of
from envloom._multi.outcome import Records
from envloom._multi.packets import WAITS


class _Totals(NamedTuple):
    """Those of one agent in one episode."""

    total: float
    length: int
    info: Any


class AgentEvaluator(Evaluator):
    """The base class deals out the episodes and sees when they end, from the joint envs' rows."""

    def __init__(self, envs: MultiEnv, seeds: list[int], max_steps: int | None) -> None:
        super().__init__(VecEnv(core_of(envs)), seeds, max_steps)
        self._multi, self._agents = envs, agents_of(envs)
        self._totals: dict[str, dict[int, list[_Totals]]] = {}  # by group, and then by episode

    def results(self) -> dict[str, Evaluation]:
        """A group's result leaves out the episodes in which none of its agents took part."""
        whole, results = self.result, {}
        for name in (known.name for known in self._agents.known() if known.name in self._totals):
            episodes, agents = zip(*sorted(self._totals[name].items()), strict=True)
            index = list(episodes)
            infos = [[thaw_info(x.info, 0) for x in own] for own in agents]
            results[name] = Evaluation(
                np.array([np.mean([x.total for x in own]) for own in agents]),
                np.array([max(x.length for x in own) for own in agents], np.int64),
                whole.seeds[index],
                whole.levels[index],
                whole.stopped[index],
                tuple(own[-1] for own in infos),
            )
            object.__setattr__(results[name], "_successes", successes(infos))
        return results

    def _play(self, policy: Any, rows: Rows) -> Rows:
        groups = self._agents.acting(rows.env_id)
        decided = decide_by_group(policy, groups, self._core)
        self._multi.step({acting.known.name: actions for acting, actions, _ in decided})
        assert self._agents.latest is not None
        outcome = self._agents.latest.outcome
        # Where max_steps stops an episode, the agents that are still alive count too.
        is_last = self._ended(outcome.joint)
        episodes = self._episode[outcome.joint.env_id]
        for known in self._agents.known():
            records = Records(outcome.after, known.group)
            index = np.flatnonzero((records.flags & DONE) | is_last[records.position])
            if not len(index):
                continue
            table, by_episode = records.table[index], self._totals.setdefault(known.name, {})
            owed = np.where(table["flags"] & WAITS, table["reward"], 0)
            columns = table["episode_return"] + owed, table["episode_length"], records.info(index)
            for episode, *totals in zip(episodes[records.position[index]], *columns, strict=True):
                by_episode.setdefault(int(episode), []).append(_Totals(*totals))
        return outcome.joint
