"""``on_fault="restart"``: brings lost envs back and tries again, or cuts their episodes."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from envloom._backends.protocol import LOST, Backend, Loss, Renewal
from envloom._batch.env_settings import EnvSettings
from envloom._batch.env_status import EnvStatus
from envloom._data.infos import freeze_info
from envloom._data.layout import Array
from envloom._data.rows import FAULT, FIRST, IS_SET, OVER, TRUNCATED, Rows
from envloom._data.seeds import Seeds
from envloom._state.attributes import Attributes
from envloom._state.history import Refusal, RestorePoint
from envloom._state.journal import Journal
from envloom._util.errors import EnvError
from envloom._util.frozen import Frozen

_log = logging.getLogger("envloom")

# An env may send itself SIGKILL, or be the one that runs the machine out of memory. So it is cut
# once it has been in the same call at this many kills.
_KILLS = 3

# Makes a call on some envs, keeps its results, and returns the envs for which it failed.
_Attempt: TypeAlias = Callable[[list[int]], list[int]]


class Restarter:
    """Mends the results of a back end that reports faults in them, as ``Plan.restart`` asks.

    An env is brought back only when a call finds it absent, so nothing here need know which envs
    a lost worker had, or which of them were in flight.

    Attributes:
        doomed: Envs that could not be brought back for another call than a step or a reset, with
            the cause. Their next row says so.
    """

    def __init__(
        self,
        backend: Backend,
        ledger: EnvStatus,
        journal: Journal,
        seeds: Seeds,
        standing: EnvSettings,
        limit: int,
    ) -> None:
        self._backend, self._ledger, self._journal = backend, ledger, journal
        self._seeds, self._standing, self._limit = seeds, standing, limit
        self._faults: Counter[int] = Counter()  # since each env last finished an episode
        self._kills = 0  # from outside, since the last progress
        self.doomed: dict[int, str] = {}

    def forget(self) -> None:
        self._faults.clear()
        self.doomed.clear()
        self._kills = 0

    def stepped(self, rows: Rows, ids: Array | None, actions: Sequence[Array]) -> Rows:
        """The rows with every fault mended or cut. Their steps are then in the journal."""
        if rows.flags.max() < FAULT and not self.doomed:
            self._journal.stepped(ids, actions)
        else:
            rows = self._mended_step(rows, actions)
        if self._faults:
            for env_id in rows.env_id[IS_SET[OVER].take(rows.flags)].tolist():
                self._faults.pop(env_id, None)
        return rows

    def reset(self, rows: Rows, seeds: list[int | None], options: list[Frozen]) -> Rows:
        """The rows with every fault mended. ``seeds`` is given those of envs that start afresh."""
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
            fresh, seeds[row] = self._afresh(env_id, seeds[row], options[row])
            _put(rows, [row], fresh)
            _log.warning("env %d starts afresh, with seed %s: it %s", env_id, seeds[row], cause)

        self._insist(_failed(rows), attempt, give_up)
        return rows

    def applied(
        self, results: list[Any], operation: str, ids: list[int], values: Sequence[Any]
    ) -> list[Any]:
        """The results with none ``LOST``. An operation that ends its worker again raises."""
        row_of = {env_id: row for row, env_id in enumerate(ids)}

        def attempt(ids: list[int]) -> list[int]:
            again = self._backend.apply(operation, np.array(ids), [values[row_of[i]] for i in ids])
            for env_id, result in zip(ids, again, strict=True):
                results[row_of[env_id]] = result
            return [env_id for env_id in ids if results[row_of[env_id]] is LOST]

        def give_up(env_id: int, cause: str) -> None:
            if self._ledger.awaits_action(env_id):
                self._begin_afresh(env_id)
                self.doomed[env_id] = cause
                _log.warning("env %d will have its episode cut: it %s", env_id, cause)
            else:
                self._renew(env_id)
                _log.warning("env %d starts afresh: it %s", env_id, cause)
            while attempt([env_id]):
                for loss in self._blamed([env_id]):
                    if not loss.outside:
                        raise loss.error
                self._renew(env_id)

        self._insist([i for i in ids if results[row_of[i]] is LOST], attempt, give_up)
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
        self._insist(failed, attempt, give_up)
        real = np.flatnonzero(rows.flags < FAULT)
        self._journal.stepped(rows.env_id[real], [column[real] for column in actions])
        return rows

    def _insist(
        self, failed: list[int], attempt: _Attempt, give_up: Callable[[int, str], None]
    ) -> None:
        """Restores and tries again, until each env has succeeded or been given up."""
        left, tried, restoring = set(failed), failed, False
        own: Counter[int] = Counter()
        kills: Counter[int] = Counter()
        while left:
            before = len(left)
            hopeless = {}
            for error, outside, in_call in self._blamed(tried):
                env_id = error.env_id
                if env_id not in left:
                    continue
                own[env_id] += not outside
                kills[env_id] += outside and in_call and not restoring
                if own[env_id] == 1 if not outside else kills[env_id] == _KILLS:
                    self._charge(error)
                if own[env_id] > 1 or kills[env_id] == _KILLS or (restoring and not outside):
                    hopeless[env_id] = error.cause
            # A suspect goes alone, so that its neighbours are restored only once.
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
        """The envs that were lost again meanwhile, and why others cannot be brought back."""
        results: dict[int, Any] = {env_id: self._journal.history(env_id) for env_id in ids}
        known = [env_id for env_id in ids if not isinstance(results[env_id], Refusal)]
        if known:
            seen = [None if i in self.doomed else self._ledger.seen(i) for i in known]
            values = [(results[i], one) for i, one in zip(known, seen, strict=True)]
            restored = self._backend.apply("restore", np.array(known), values)
            results.update(zip(known, restored, strict=True))
        refused = {
            env_id: f"was lost, and cannot be brought back exactly: {result.reason}"
            for env_id, result in results.items()
            if isinstance(result, Refusal)
        }
        return [env_id for env_id in known if results[env_id] is LOST], refused

    def _blamed(self, failed: list[int]) -> list[Loss]:
        """Why a call failed for these envs. Each cause is logged, and kills are bounded."""
        losses = self._backend.losses()
        if failed:
            errors = self._backend.apply("fault", np.array(failed), [None] * len(failed))
            losses += [Loss(error, False, True) for error in errors if isinstance(error, EnvError)]
        # Not the fault of any of these envs: a kill, or a new worker that cannot start.
        if stray := [x.error for x in losses if x.outside or x.error.env_id not in failed]:
            self._kills += 1  # once, however many workers went at a stroke
            if self._kills > (self._limit and max(self._limit, _KILLS)):
                raise self._exhausted(stray[0])
        for error, _, _ in losses:
            _log.warning("restarting: env %d %s", error.env_id, error.cause)
        return losses

    def _charge(self, error: EnvError) -> None:
        self._faults[error.env_id] += 1
        if self._faults[error.env_id] > self._limit:
            raise self._exhausted(error)

    def _exhausted(self, error: EnvError) -> EnvError:
        cause = f"{error.cause}, and max_restarts={self._limit} allows no further restart"
        return EnvError(error.env_id, cause, error.traceback)

    def _cut(self, rows: Rows, row: int, env_id: int, cause: str) -> None:
        """Makes a row that ends the episode where it last stood, and starts the next."""
        before = self._ledger.last_row(env_id).running()[0]
        opening = before.flags[0] & FIRST
        totals = (0, 0) if opening else (before.episode_return[0], before.episode_length[0])
        info, action = freeze_info({"fault": cause}), [c[row : row + 1].copy() for c in rows.action]
        if self._ledger.autoreset:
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
        options = self._standing.options[env_id]
        rows, seed = self._afresh(env_id, None, options)
        self._seeds.spend([seed], [env_id])
        self._journal.note("reset", [env_id], [(seed, options)])
        return rows

    def _afresh(self, env_id: int, given: int | None, options: Frozen) -> tuple[Rows, int | None]:
        """Resets a new instance, with a seed that it has not had unless one is given."""
        while True:
            self._renew(env_id)
            [seed] = self._seeds.for_reset([given], [env_id])
            rows = self._backend.reset(np.array([env_id]), [seed], [options])
            if not _failed(rows):
                return rows, seed
            if self._charged(env_id):
                self._seeds.spend([seed], [env_id])

    def _renew(self, env_id: int) -> None:
        standing, old = self._standing, self._journal.point(env_id)
        while True:
            # A normaliser is worth keeping, unless it may be what makes the env fail.
            kept = _wrappers(old) if old and self._faults[env_id] <= 1 else Attributes()
            given = standing.attributes.get(env_id, {})
            renewal = Renewal(standing.options[env_id], self._ledger.autoreset, given, kept)
            [result] = self._backend.apply("renew", np.array([env_id]), [renewal])
            if isinstance(result, RestorePoint):
                self._journal.begin(env_id, result)
                self._seeds.renew([env_id])
                return
            if isinstance(result, EnvError):
                _log.warning("restarting: env %d %s", env_id, result.cause)
                self._charge(result)
            else:
                self._charged(env_id)

    def _charged(self, env_id: int) -> bool:
        """After a call on this env alone has failed: whether that was its own fault."""
        errors = [loss.error for loss in self._blamed([env_id]) if not loss.outside]
        for error in errors:
            self._charge(error)
        return bool(errors)


def _failed(rows: Rows) -> list[int]:
    ids: list[int] = rows.env_id[rows.flags >= FAULT].tolist()
    return ids


def _put(rows: Rows, where: list[int], new: Rows) -> list[int]:
    """Writes ``new`` over some of ``rows``, and returns its envs that failed."""
    for column, values in zip(rows.columns(), new.columns(), strict=True):
        column[where] = values
    return _failed(new)


def _wrappers(point: RestorePoint) -> Attributes:
    core = len(point.layers) - 1
    return point.attributes.only({path for path in point.attributes.values if path[0] < core})
