"""``on_fault="restart"``: restores lost envs and tries the call again, or cuts their episodes."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from envloom._backends.protocol import Backend, Loss
from envloom._batch.records import Records
from envloom._data.infos import freeze_info
from envloom._data.layout import Array
from envloom._data.rows import FAULT, FIRST, OVER, TRUNCATED, Rows
from envloom._runner.env_state import Settings
from envloom._runner.operations import LOST, Operation
from envloom._runner.recovery import Renew, Restore, TakeFault
from envloom._state.attributes import Attributes
from envloom._state.history import History, Refusal, Reset, RestorePoint
from envloom._util.errors import EnvError
from envloom._util.frozen import Frozen

_T = TypeVar("_T")

_log = logging.getLogger("envloom")

# A kill usually comes from outside, but an env may send itself SIGKILL or use up the machine's
# memory. So an env is given up once it has been in the same call at this many kills.
_KILLS = 3

# Makes a call on some envs, keeps its results, and returns the envs for which it failed.
_Attempt: TypeAlias = Callable[[list[int]], list[int]]


class Restarter:
    """Takes the results of a back end that reports faults in them, and returns mended results.

    An env is restored only when a call finds it absent. So nothing here needs to know which envs
    a lost worker had, or which of them were in flight.

    Attributes:
        doomed: Envs that could not be restored during an operation such as ``get_attr``, each with
            the cause. The episode of such an env is cut at its next step.
    """

    def __init__(self, backend: Backend, records: Records, max_restarts: int) -> None:
        assert records.journal is not None
        self._backend, self._limit = backend, max_restarts
        self._status, self._journal = records.status, records.journal
        self._seeds, self._settings = records.seeds, records.settings
        self._faults: Counter[int] = Counter()  # of each env, since it last finished an episode
        self._kills = 0  # from outside, since a call last succeeded for any env
        self.doomed: dict[int, str] = {}

    def forget(self) -> None:
        self._faults.clear()
        self.doomed.clear()
        self._kills = 0

    def stepped(self, rows: Rows, ids: Array | None, actions: Sequence[Array]) -> Rows:
        """Mends or cuts every failed row of a step, and puts the real steps in the journal."""
        if not (np.count_nonzero(rows.flagged(FAULT)) or self.doomed):
            self._journal.stepped(ids, actions)
        else:
            rows = self._mended_step(rows, actions)
        if self._faults:
            for env_id in rows.env_id[rows.flagged(OVER)].tolist():
                self._faults.pop(env_id, None)
        return rows

    def reset(self, rows: Rows, seeds: list[int | None], options: list[Frozen]) -> Rows:
        """Mends every failed row of a reset. An env that starts afresh changes ``seeds``."""
        row_of = {env_id: row for row, env_id in enumerate(rows.env_id.tolist())}
        for env_id in row_of:
            self.doomed.pop(env_id, None)
        if not _failed(rows):
            return rows
        rows = rows.take(np.arange(len(row_of)))

        def attempt(ids: list[int]) -> list[int]:
            where = [row_of[i] for i in ids]
            own = [seeds[row] for row in where], [options[row] for row in where]
            return _put(rows, where, self._backend.reset(np.array(ids), *own))

        def give_up(env_id: int, cause: str) -> None:
            row = row_of[env_id]
            fresh, seeds[row] = self._renew_and_reset(env_id, seeds[row], options[row])
            _put(rows, [row], fresh)
            _log.warning("env %d starts afresh, with seed %s: it %s", env_id, seeds[row], cause)

        self._retry(_failed(rows), attempt, give_up)
        return rows

    def applied(
        self, results: list[Any], ids: list[int], operations: Sequence[Operation[_T]]
    ) -> list[_T]:
        """Replaces every ``LOST`` result. An operation that ends its worker again raises."""
        row_of = {env_id: row for row, env_id in enumerate(ids)}

        def attempt(ids: list[int]) -> list[int]:
            again = self._backend.apply(np.array(ids), [operations[row_of[i]] for i in ids])
            for env_id, result in zip(ids, again, strict=True):
                results[row_of[env_id]] = result
            return [env_id for env_id in ids if results[row_of[env_id]] is LOST]

        def give_up(env_id: int, cause: str) -> None:
            if self._status.awaits_action(env_id):
                self._begin_afresh(env_id)
                self.doomed[env_id] = cause
                _log.warning("env %d will have its episode cut: it %s", env_id, cause)
            else:
                self._renew(env_id)
                _log.warning("env %d starts afresh: it %s", env_id, cause)
            while attempt([env_id]):
                for loss in self._causes([env_id]):
                    if not loss.outside:
                        raise loss.error
                self._renew(env_id)

        self._retry([i for i in ids if results[row_of[i]] is LOST], attempt, give_up)
        return results

    def _mended_step(self, rows: Rows, actions: Sequence[Array]) -> Rows:
        row_of = {env_id: row for row, env_id in enumerate(rows.env_id.tolist())}
        rows = rows.take(np.arange(len(row_of)))

        def attempt(ids: list[int]) -> list[int]:
            where = [row_of[i] for i in ids]
            again = self._backend.step(np.array(ids), [column[where] for column in actions])
            return _put(rows, where, again)

        def give_up(env_id: int, cause: str) -> None:
            self._cut(rows, row_of[env_id], env_id, cause)
            _log.warning("env %d has its episode cut: it %s", env_id, cause)

        failed = [env_id for env_id in _failed(rows) if env_id not in self.doomed]
        for env_id in sorted(self.doomed.keys() & row_of.keys()):
            give_up(env_id, self.doomed.pop(env_id))
        self._retry(failed, attempt, give_up)
        real = np.flatnonzero(~rows.flagged(FAULT))
        self._journal.stepped(rows.env_id[real], [column[real] for column in actions])
        return rows

    def _retry(
        self, failed: list[int], attempt: _Attempt, give_up: Callable[[int, str], None]
    ) -> None:
        """Restores the envs and tries again, until each has succeeded or been given up."""
        left, tried, restoring = set(failed), failed, False
        own: Counter[int] = Counter()  # each env's own faults in this call
        kills: Counter[int] = Counter()  # the kills that came while it was in this call
        while left:
            before = len(left)
            hopeless = {}
            for error, outside, in_call in self._causes(tried):
                env_id = error.env_id
                if env_id not in left:
                    continue
                own[env_id] += not outside
                kills[env_id] += outside and in_call and not restoring
                if own[env_id] == 1 if not outside else kills[env_id] == _KILLS:
                    self._count_fault(error)
                if own[env_id] > 1 or kills[env_id] == _KILLS or (restoring and not outside):
                    hopeless[env_id] = error.cause
            # An env that may be to blame is tried alone, so that the rest are restored only once.
            suspects = [env_id for env_id in sorted(left) if own[env_id] or kills[env_id]]
            batch = [] if hopeless else suspects[:1] or sorted(left)
            tried, refused = self._restore(batch)
            restoring = bool(tried)
            for env_id, cause in (hopeless | refused).items():
                give_up(env_id, cause)
                left.remove(env_id)
            batch = [env_id for env_id in batch if env_id not in refused]
            if batch and not restoring:
                tried = attempt(batch)
                left -= {*batch} - {*tried}
            if len(left) < before:
                self._kills = 0

    def _restore(self, ids: list[int]) -> tuple[list[int], dict[int, str]]:
        """Returns the envs that were lost again meanwhile, and why others cannot be restored."""
        results: dict[int, object] = {env_id: self._journal.history(env_id) for env_id in ids}
        operations = {
            i: Restore(history, None if i in self.doomed else self._status.last_row(i))
            for i, history in results.items()
            if isinstance(history, History)
        }
        if operations:
            restored = self._backend.apply(np.array([*operations]), [*operations.values()])
            results.update(zip(operations, restored, strict=True))
        refused = {
            env_id: f"was lost, and cannot be brought back exactly: {result.reason}"
            for env_id, result in results.items()
            if isinstance(result, Refusal)
        }
        return [env_id for env_id in operations if results[env_id] is LOST], refused

    def _causes(self, failed: list[int]) -> list[Loss]:
        """Finds and logs why a call failed for these envs. Raises after too many kills."""
        losses = self._backend.losses()
        if failed:
            errors = self._backend.apply(np.array(failed), [TakeFault()] * len(failed))
            losses += [Loss(error, False, True) for error in errors if isinstance(error, EnvError)]
        # These are no fault of the failed envs: a kill, or a new worker that cannot start.
        if stray := [x.error for x in losses if x.outside or x.error.env_id not in failed]:
            self._kills += 1  # only once, however many workers were lost together
            if self._kills > (self._limit and max(self._limit, _KILLS)):
                raise self._exhausted(stray[0])
        for error, _, _ in losses:
            _log.warning("restarting: env %d %s", error.env_id, error.cause)
        return losses

    def _count_fault(self, error: EnvError) -> None:
        self._faults[error.env_id] += 1
        if self._faults[error.env_id] > self._limit:
            raise self._exhausted(error)

    def _count_if_own_fault(self, env_id: int) -> bool:
        """For a call on this env alone that has failed. Returns whether the env was to blame."""
        errors = [loss.error for loss in self._causes([env_id]) if not loss.outside]
        for error in errors:
            self._count_fault(error)
        return bool(errors)

    def _exhausted(self, error: EnvError) -> EnvError:
        cause = f"{error.cause}, and max_restarts={self._limit} allows no further restart"
        return EnvError(error.env_id, cause, error.traceback)

    def _cut(self, rows: Rows, row: int, env_id: int, cause: str) -> None:
        """Writes a row that ends the episode where it last stood, and starts the next episode."""
        before = self._status.rows_of(env_id).running()[0]
        opening = before.flags[0] & FIRST
        totals = (0, 0) if opening else (before.episode_return[0], before.episode_length[0])
        info, action = freeze_info({"fault": cause}), [c[row : row + 1].copy() for c in rows.action]
        if self._status.autoreset:
            _put(rows, [row], self._begin_afresh(env_id))
            rows.flags[row] = FAULT | TRUNCATED | FIRST
        else:
            self._renew(env_id)
            _put(rows, [row], before)
            rows.flags[row], rows.info[row] = FAULT | TRUNCATED, info
        rows.reward[row], rows.final_info[row], rows.final_level[row] = 0, info, before.level[0]
        rows.episode_return[row], rows.episode_length[row] = totals
        for column, value in zip(rows.final_obs + rows.action, before.obs + action, strict=True):
            column[row] = value[0]

    def _begin_afresh(self, env_id: int) -> Rows:
        """Starts an episode on a new instance, and records that reset."""
        options = self._settings.options[env_id]
        rows, seed = self._renew_and_reset(env_id, None, options)
        self._seeds.mark_used([seed], [env_id])
        self._journal.note([env_id], [Reset(seed, options)])
        return rows

    def _renew_and_reset(
        self, env_id: int, given: int | None, options: Frozen
    ) -> tuple[Rows, int | None]:
        """Unless a seed is given, the new instance gets one that this env has not had before."""
        while True:
            self._renew(env_id)
            [seed] = self._seeds.for_reset([given], [env_id])
            rows = self._backend.reset(np.array([env_id]), [seed], [options])
            if not _failed(rows):
                return rows, seed
            if self._count_if_own_fault(env_id):
                self._seeds.mark_used([seed], [env_id])

    def _renew(self, env_id: int) -> None:
        """Replaces the env by a new instance, which has only what the user has set."""
        old = self._journal.point(env_id)
        options, attributes = self._settings.options[env_id], self._settings.attributes
        settings = Settings(self._status.autoreset, options, attributes.get(env_id, {}))
        while True:
            # A normaliser's statistics are worth keeping, unless they may be why the env fails.
            kept = _wrappers(old) if old and self._faults[env_id] <= 1 else Attributes()
            [result] = self._backend.apply(np.array([env_id]), [Renew(settings, kept)])
            if isinstance(result, RestorePoint):
                self._journal.begin(env_id, result)
                self._seeds.renew([env_id])
                return
            if isinstance(result, EnvError):
                _log.warning("restarting: env %d %s", env_id, result.cause)
                self._count_fault(result)
            else:
                self._count_if_own_fault(env_id)


def _failed(rows: Rows) -> list[int]:
    ids: list[int] = rows.env_id[rows.flagged(FAULT)].tolist()
    return ids


def _put(rows: Rows, where: list[int], new: Rows) -> list[int]:
    """Writes ``new`` over some of ``rows``, and returns those of its envs that failed."""
    for column, values in zip(rows.columns(), new.columns(), strict=True):
        column[where] = values
    return _failed(new)


def _wrappers(point: RestorePoint) -> Attributes:
    """The attributes of every layer but the innermost."""
    core = len(point.layers) - 1
    return point.attributes.only({path for path in point.attributes.values if path[0] < core})
