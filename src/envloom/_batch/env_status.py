"""Whether each env of a batch is running, finished, not reset or in flight, and its latest row."""

from __future__ import annotations

from typing import Any

import numpy as np

from envloom._data.layout import Array
from envloom._data.normalize.columns import RawColumns
from envloom._data.rows import Rows
from envloom._data.values import as_numbers
from envloom._state.history import LastRow
from envloom._util.errors import BadValue, UsageError

# Checkpoints hold these numbers. The first two equal `Rows.finished()` as an int. They are ordered
# so that a call which accepts one status also accepts all lower ones.
_RUNNING, _FINISHED, _UNRESET, _IN_FLIGHT = range(4)
_WHY_NOT = {
    _FINISHED: "has finished its episode: call reset(), or leave it out",
    _UNRESET: "has not been reset: call reset() first",
    _IN_FLIGHT: "is in flight: call recv() first",
}


class EnvStatus:
    """Decides which envs a call is about, and refuses those that cannot take it.

    Throughout the package, ``ids`` is an int64 array of env ids, or ``None`` for the whole batch
    in order, which has the fast paths.
    """

    def __init__(self, num_envs: int, autoreset: bool, raw: RawColumns | None = None) -> None:
        """With ``raw``, the rows that it records have been normalised."""
        self._raw = raw
        self.every = np.arange(num_envs, dtype=np.int64)
        self.autoreset = autoreset
        self._status = np.full(num_envs, _UNRESET, np.uint8)
        self.all_running = False
        self.moves = 0  # counts the calls that have moved an env
        self.unseen: set[int] = set()  # the envs not reset since a fault or an interrupt
        self._latest: Rows | None = None  # a row for every env
        self._latest_is_shared = False  # with a Step, so it must be copied before it is changed
        # Rows that are newer than _latest, for disjoint groups of envs, keyed by the group's ids.
        # When groups take turns, as in an overlapped rollout, each step only replaces its group's
        # entry. They are merged into _latest when somebody needs the whole batch.
        self._groups: dict[bytes, Rows] = {}
        self._grouped: set[int] = set()

    def as_array(self, ids: Array | None) -> Array:
        return self.every if ids is None else ids

    def listed(self, ids: Array | None) -> list[int]:
        listed: list[int] = self.as_array(ids).tolist()
        return listed

    def running(self) -> Array:
        """The envs that await an action."""
        return self.every if self.all_running else np.flatnonzero(self._status == _RUNNING)

    def to_sample(self) -> Array:
        """The running envs, possibly none. Raises if no env has been reset."""
        if np.all(self._status == _UNRESET):
            self._require(None, _RUNNING)
        return self.running()

    def in_flight(self) -> int:
        return int(np.count_nonzero(self._status == _IN_FLIGHT))

    def to_step(self, env_ids: Any) -> Array | None:
        """The given envs, or by default the running ones. Raises unless there is at least one."""
        if env_ids is not None:
            ids = self._parse(env_ids)
            self._require(ids, _RUNNING)
        elif self.all_running:
            return None
        else:
            ids = self.running()
            if not len(ids):
                self._require(None, _RUNNING)
        if ids is not None and not len(ids):
            raise UsageError("env_ids is empty: there is nothing to step")
        return ids

    def at_rest(self, env_ids: Any) -> Array | None:
        """The given envs, or by default all. Raises if one of them is in flight."""
        ids = None if env_ids is None else self._parse(env_ids)
        self._require(ids, _UNRESET)
        return ids

    def to_render(self, env_ids: Any) -> Array | None:
        """The given envs, or by default all. Raises if there is none, or one is not reset."""
        ids = self.at_rest(env_ids)
        self._require(ids, _FINISHED)
        if ids is not None and not len(ids):
            raise UsageError("env_ids is empty: there is nothing to render")
        return ids

    def idle_note(self) -> str:
        """Text for an error, which says why a step is about fewer envs than the batch has."""
        counts = np.bincount(self._status, minlength=4)
        labels = {_FINISHED: "finished", _UNRESET: "not reset", _IN_FLIGHT: "in flight"}
        parts = [f"{counts[status]} {label}" for status, label in labels.items() if counts[status]]
        return f" (of {len(self.every)} envs: {', '.join(parts)})" if parts else ""

    def sent(self, ids: Array | None) -> None:
        self.all_running = False
        self._status[... if ids is None else ids] = _IN_FLIGHT

    def set_aside(self, ids: Array | None) -> None:
        """Marks these envs as not reset, so that steps leave them out."""
        self.all_running = False
        self._status[... if ids is None else ids] = _UNRESET

    def lose(self) -> None:
        """Marks every env as needing a reset, since some have moved whose rows nobody saw."""
        self.all_running, self.unseen = False, set(self.every.tolist())
        self._status[...] = _UNRESET

    def record(self, rows: Rows, ids: Array | None) -> None:
        """Takes in rows from the back end, and gives them their ``prev_obs``."""
        self.moves += 1
        if ids is None:
            latest = self._whole() if self._groups else self._latest
            if latest is not None:
                rows.prev_obs = latest.obs
            self._latest, self._latest_is_shared = rows, True
            if self.all_running and self.autoreset:
                return
        elif len(ids):
            self._record_group(rows, ids)
        else:
            return
        self._status[... if ids is None else ids] = rows.finished()
        self.all_running = not np.count_nonzero(self._status)
        if self.unseen:
            self.unseen.difference_update(rows.env_id.tolist())

    def _record_group(self, rows: Rows, ids: Array) -> None:
        key, listed = ids.tobytes(), ids.tolist()
        if (before := self._groups.get(key)) is not None:
            rows.prev_obs = before.obs
        else:
            if self._latest is None:
                self._latest, self._latest_is_shared = rows.take(np.zeros_like(self.every)), False
            latest = self._latest if self._grouped.isdisjoint(listed) else self._whole()
            rows.prev_obs = [column.take(ids, 0) for column in latest.obs]
        self._groups[key] = rows
        self._grouped.update(listed)

    def _whole(self) -> Rows:
        """The latest row of every env, after the first call."""
        assert self._latest is not None
        if groups := list(self._groups.values()):
            if self._latest_is_shared:
                self._latest, self._latest_is_shared = self._latest.take(self.every), False
            for rows in groups:
                for column, values in zip(self._latest.columns(), rows.columns(), strict=True):
                    column[rows.env_id] = values
                self._latest.opening |= rows.opening
            self._groups, self._grouped = {}, set()
        return self._latest

    def started(self) -> Array:
        """The envs that have a latest row: those that are running or have finished."""
        return np.flatnonzero(self._status <= _FINISHED)

    def latest(self, env_ids: Any = None) -> Rows:
        ids = None if env_ids is None else self._parse(env_ids)
        if ids is not None and not len(ids):
            raise UsageError("env_ids is empty: there is nothing to observe")
        self._require(ids, _FINISHED)
        latest = self._whole()
        if ids is not None:
            return latest.take(ids)
        self._latest_is_shared = True
        return latest

    def awaits_action(self, env_id: int) -> bool:
        return bool(self._status[env_id] == _RUNNING)

    def rows_of(self, env_id: int) -> Rows:
        """The latest raw row of an env that has been reset, even if it is now in flight."""
        return self.raw(self._whole().take(np.array([env_id])))

    def last_row(self, env_id: int) -> LastRow | None:
        has_row = self.has_row(self._status[env_id])
        return LastRow.of(self.raw(self._whole()), env_id) if has_row else None

    def raw(self, rows: Rows) -> Rows:
        """Rows that this has recorded, as the envs gave them."""
        return rows if self._raw is None else self._raw.rows(rows)

    @staticmethod
    def has_row(status: int) -> bool:
        return bool(status != _UNRESET)

    def state(self) -> tuple[Array, Rows | None]:
        """Each env's status and latest row, for a checkpoint. Neither may be changed."""
        return self._status, self._whole() if self._groups else self._latest

    def load(self, status: Array, latest: Rows | None) -> None:
        self.moves += 1
        self._status[...] = status
        self.all_running, self.unseen = not np.count_nonzero(status), set()
        self._latest, self._latest_is_shared = latest, True
        self._groups, self._grouped = {}, set()

    def _require(self, ids: Array | None, worst: int) -> None:
        """Raises ``UsageError`` if the status of one of these envs is above ``worst``."""
        if self.all_running:
            return
        status = self._status if ids is None else self._status.take(ids)
        if len(status) and status.item(row := status.argmax()) > worst:
            why = _WHY_NOT[status.item(row)]
            if self.as_array(ids).item(row) in self.unseen:
                why = "has not been reset since a fault or an interrupt: call reset() first"
            raise UsageError(f"env {self.as_array(ids)[row]} {why}")

    def _parse(self, env_ids: Any) -> Array | None:
        try:
            given = np.atleast_1d(as_numbers(env_ids, "env_ids"))
        except BadValue as error:
            raise UsageError(str(error)) from None
        if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
            hint = "; for a mask, pass step.env_id[mask]" if given.dtype.kind == "b" else ""
            raise UsageError(f"env_ids must be a list of ints, got {env_ids!r:.80}{hint}")
        listed, count = given.tolist(), len(self.every)
        if listed and not 0 <= min(listed) <= max(listed) < count:
            stray = next(i for i in listed if not 0 <= i < count)
            raise UsageError(f"there is no env {stray}: env ids go from 0 to {count - 1}")
        if len(set(listed)) != len(listed):
            twice = np.bincount(listed).argmax()
            raise UsageError(f"env {twice} appears more than once in env_ids")
        return None if len(listed) == count and listed == sorted(listed) else given.astype(np.int64)
