"""Sorts the rows of a batch into whole episodes, as the envs gave them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from envloom._batch.core import BatchCore
from envloom._collect.rollout import Rollout, buffer_of, frames_of, require_own_frames
from envloom._data.infos import FrozenInfo
from envloom._data.layout import Array
from envloom._data.rows import AUTO_RESET, DONE, FAULT, FIRST, OVER, TRUNCATED, Rows
from envloom._data.step import rows_of
from envloom._state.fingerprint import alike
from envloom._util.errors import UsageError
from envloom._util.frozen import Frozen, thaw

_CHUNK = 256  # transitions of a rollout whose large frames are read at a time


@dataclass(slots=True)
class Episode:
    """Each observation and action is a list of cells, one for each leaf of its space.

    Attributes:
        seed: With it and ``options``, a bare env begins this episode. ``None`` if there is none.
        length: The ``episode_length`` of its last step, which runs on after a lost life.
        flags: Those of its last step.
    """

    seed: int | None
    options: Frozen
    length: int
    obs: list[list[Any]]
    infos: list[FrozenInfo]
    actions: list[list[Any]] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    flags: int = 0


class Episodes:
    """Keeps each env's unfinished episode. One whose beginning it has not seen is left out.

    Attributes:
        finished: The episodes that have ended. The owner takes them away.
    """

    def __init__(self, core: BatchCore) -> None:
        self._core, self._open = core, dict[int, Episode]()
        self._followed: dict[int, Rows] = {}  # the latest restore from which each env has gone on
        self.finished: list[Episode] = []
        self._moves_added = core.status.moves  # what is added next comes after at least so many
        has_levels, name = core.description["levels"] is not None, str(core.description["env"])
        self._has_levels = has_levels
        self._level_is_seed = has_levels and not name.startswith("procgen/")
        if len(started := core.status.started()) and not core.status.in_flight():
            self._begin_all(core.status.raw(core.status.latest(started)))

    def add_step(self, rows: Rows) -> None:
        """Raises ``UsageError``, with nothing changed, if a row does not follow its env's last."""
        if len(set(ids := rows.env_id.tolist())) < len(ids):
            raise UsageError("this Step has several rows of one env: add its parts one at a time")
        restored = self._core.session.restored
        if ids and ids[0] in restored and restored[ids[0]][0].flags is rows.flags:
            return  # these are no new transitions, and the next step will find the restore itself
        moved = np.flatnonzero(~rows.just_reset()).tolist()
        self._join(rows, {row: _cells(rows.prev_obs, row) for row in moved})
        was_reset = rows.auto_reset().tolist()
        for row in moved:
            if ids[row] not in self._open and rows.episode_length[row] == 1:
                self._open[ids[row]] = Episode(None, None, 0, [_cells(rows.prev_obs, row)], [None])
            self._extend(rows, row, _cells(rows.final_obs if was_reset[row] else rows.obs, row))
        self._begin_all(rows)
        self._count(rows, moves=1)

    def add_rollout(self, rollout: Rollout) -> Iterator[None]:
        """As ``add_step``. It yields now and then, so that finished episodes can be taken away."""
        require_own_frames(rollout)
        buffer = buffer_of(rollout)
        before, after = buffer.before, buffer.after
        firsts = np.unique(after.env_id, return_index=True)[1]
        seen = frames_of(rollout, "obs", firsts)
        going_on = (x for x in enumerate(firsts.tolist()) if before.reset_arguments(x[1]) is None)
        self._join(after, {row: _cells(seen, index) for index, row in going_on})
        size = _CHUNK if buffer.has_large_rows else max(buffer.count, 1)
        for start in range(0, buffer.count, size):
            chunk = np.arange(start, min(start + size, buffer.count))
            seen, reached = (frames_of(rollout, name, chunk) for name in ("obs", "final_obs"))
            for index, row in enumerate(chunk.tolist()):
                is_known = (env_id := before.env_id.item(row)) in self._open
                if before.flags[row] & FIRST and (before.reset_arguments(row) or not is_known):
                    self._open[env_id] = self._opened(before, row, _cells(seen, index))
                self._extend(after, row, _cells(reached, index))
            yield
        self._begin_all(rows_of(rollout.last))
        self._count(rows_of(rollout.last), moves=len(buffer))

    def _count(self, rows: Rows, moves: int) -> None:
        now = self._core.status.moves
        self._moves_added = now if self._is_latest(rows) else min(self._moves_added + moves, now)

    def _is_latest(self, rows: Rows) -> bool:
        latest = self._core.status.state()[1]
        return latest is not None and rows.flags is latest.flags

    def _begin_all(self, rows: Rows) -> None:
        """Begins an episode at each row with ``FIRST``. One that a reset has cut is dropped."""
        for row in np.flatnonzero(rows.flagged(FIRST)).tolist():
            self._open[rows.env_id.item(row)] = self._opened(rows, row, _cells(rows.obs, row))

    def _opened(self, rows: Rows, row: int, obs: list[Any]) -> Episode:
        env_id, flags = rows.env_id.item(row), rows.flags.item(row)
        seed, options = None, self._core.records.settings.options[env_id]
        changed_at = self._core.session.options_changed_at
        if (arguments := rows.reset_arguments(row)) is not None:
            if arguments[1] != options:  # so these rows are older than the present options
                self._moves_added = 0
            seed, options = arguments
        if self._has_levels:
            # A row does not hold the options of an automatic reset, which may have changed since.
            has_options = arguments is not None or changed_at <= self._moves_added
            seed = rows.level.item(row) if self._level_is_seed and has_options else None
        lost_life = flags & DONE and not flags & (OVER | FAULT)
        length = rows.episode_length.item(row) if lost_life or not flags & FIRST else 0
        return Episode(seed, options, length, [obs], [rows.info[row]])

    def _join(self, rows: Rows, prev_obs: dict[int, list[Any]]) -> None:
        """Opens the episode that each of these rows goes on from, or raises and changes nothing."""
        episodes, followed = {}, {}
        for row, obs in prev_obs.items():
            env_id = rows.env_id.item(row)
            episode = self._open.get(env_id)
            goes_on = episode is not None and _follows(episode, rows, row, obs)
            source, index = self._core.session.restored.get(env_id, (None, 0))
            if source is not None and source is not self._followed.get(env_id):
                restored = self._opened(source, index, _cells(source.obs, index))
                if _follows(restored, rows, row, obs):
                    # Even in the same place, the env may now have other generators or hidden state.
                    kept = episode if episode is not None and goes_on else restored
                    episodes[env_id], followed[env_id] = replace(kept, seed=None), source
                    continue
            if (reset := self._missed_reset(rows, row, obs)) is not None:
                episodes[env_id] = reset
            elif episode is not None and not goes_on:
                raise UsageError(
                    f"env {env_id} is at step {rows.episode_length[row]} of an episode, which does "
                    f"not follow step {episode.length}, the last that was added: add the result "
                    "of every reset and step once, in order"
                )
        self._open |= episodes
        self._followed |= followed

    def _extend(self, rows: Rows, row: int, obs: list[Any]) -> None:
        env_id, flags = rows.env_id.item(row), rows.flags.item(row)
        if (episode := self._open.get(env_id)) is None:
            return
        if not flags & FAULT:  # such a row is no transition, and ends the episode where it stood
            episode.obs.append(obs)
            episode.infos.append((rows.final_info if AUTO_RESET[flags] else rows.info)[row])
            episode.actions.append(_cells(rows.action, row))
            episode.rewards.append(rows.reward.item(row))
            episode.length = rows.episode_length.item(row)
            if episode.length != len(episode.rewards):  # it is a later life of a game
                episode.seed = None
        if flags & DONE:
            episode.flags = TRUNCATED if flags & FAULT else flags
            del self._open[env_id]
            if episode.rewards:
                self.finished.append(episode)

    def _missed_reset(self, rows: Rows, row: int, prev_obs: list[Any]) -> Episode | None:
        """If a row is the first step after the latest reset, which may not have been added."""
        core, env_id = self._core, rows.env_id.item(row)
        reset, moves = core.session.last_reset
        if reset is None or rows.episode_length[row] != 1 or core.status.moves != moves + 1:
            return None
        if not self._is_latest(rows):
            return None  # it may be an older step, which followed another reset
        for index in np.flatnonzero(reset.env_id == env_id).tolist():
            if _same(obs := _cells(reset.obs, index), prev_obs):
                return self._opened(reset, index, obs)
        return None


def _follows(episode: Episode, rows: Rows, row: int, prev_obs: list[Any]) -> bool:
    expected = episode.length + (not rows.flags[row] & FAULT)
    return rows.episode_length.item(row) == expected and _same(prev_obs, episode.obs[-1])


def _cells(columns: list[Array], row: int) -> list[Any]:
    """Copies, since a view would keep the rows of every other env alive."""
    return [c[row] if c.dtype.hasobject else c[row].copy() for c in columns]


def _same(ours: list[Any], theirs: list[Any]) -> bool:
    return all(
        a.tobytes() == b.tobytes() if hasattr(a, "tobytes") else a == b or alike(thaw(a), thaw(b))
        for a, b in zip(ours, theirs, strict=True)
    )
