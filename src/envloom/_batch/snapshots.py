"""``snapshot`` and ``restore``: one env's moment, put into any env of an equal batch.

A snapshot holds the env's ``History``, as a checkpoint does, and a restore makes that the journal
of the env that gets it. So later restarts and checkpoints need to know nothing of snapshots.

The env itself is brought there in one of two ways. A built-in env takes a ``Copy`` in place. Any
other is replaced by a new instance that replays the history, as in a restart.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from envloom._backends.snapshots import CheckRestore, KindOfCopy, PutCopy, TakeCopy, Taken
from envloom._batch.session import Session
from envloom._data import seeds as seeding
from envloom._data.layout import Array, Layout
from envloom._data.rows import Rows
from envloom._runner.copies import Copy
from envloom._runner.recovery import Restore
from envloom._runner.reseeding import Reseed
from envloom._runner.saving import Verify
from envloom._state.history import Event, History, LastRow, Refusal
from envloom._state.identity import require_same
from envloom._util import plain
from envloom._util.errors import CheckpointError, UsageError
from envloom._util.frozen import Frozen
from envloom._util.version import __version__

# Steps of earlier episodes in the history of a copy, above which a new restore point is worth its
# cost. A planner's envs would otherwise never get one, since each restore drops the request.
_LONG_HISTORY = 4096
_MAY_DIFFER = ("num_envs", "normalize")  # these belong to a batch, and not to one of its envs


@dataclass(frozen=True, eq=False)
class Moment:
    """What a snapshot holds of an env in a batch of this machine.

    Attributes:
        identity: What the batch that restores it must share, as ``plain.dumps`` gives it.
        history: Verified, unless there is a ``copy``. Only then may it be a refusal.
    """

    identity: bytes
    history: History | Refusal
    copy: Copy | None


@dataclass(frozen=True, eq=False, repr=False)
class Snapshot:
    """One env at one moment, from `VecEnv.snapshot`. It is immutable, and can be pickled.

    A pickle is for the same version of envloom. To keep a run for longer, use `VecEnv.save`.

    Attributes:
        by_replay: Whether each restore must replay the env's episode on a new instance, which takes
            milliseconds. It is false for the envs whose state envloom can copy.

    Example:
        >>> with envloom.make("CartPole-v1", seed=0) as env:
        ...     first = env.reset()
        ...     snapshot = env.snapshot()
        ...     step = env.step(1)
        ...     print(np.array_equal(env.restore(snapshot).obs, first.obs))
        True
    """

    by_replay: bool


@dataclass(frozen=True, eq=False, repr=False)
class Captured(Snapshot):
    """Every snapshot is one of these. It adds the env's latest row, and the caller's records."""

    row: Rows  # before normalisation
    discounted_return: Any
    seeds: tuple[int | None, int | None]
    options: Frozen
    attributes: dict[str, Frozen]
    content: Moment | str  # for a served batch, text that only its server can read

    def __repr__(self) -> str:
        return f"Snapshot(env_id={self.row.env_id[0]}, by_replay={self.by_replay})"


class Snapshots:
    """Takes and restores the snapshots of one batch. Its caller holds the batch's guard."""

    def __init__(self, session: Session) -> None:
        self._session, self._records, self._status = session, session.records, session.status

    def take(self, env_ids: Any) -> list[Snapshot]:
        self._session.supervisor.require_open()
        ids = self._status.at_rest(env_ids)
        listed = self._status.listed(ids)
        if not listed:
            return []
        rows = self._status.raw(self._status.latest(ids))
        seeds, settings, scaler = self._records.seeds, self._records.settings, self._records.scaler
        returns = [0.0] * len(listed) if scaler is None else scaler.returns_of(ids)
        return [
            Captured(
                by_replay,
                rows.take(np.array([row])),
                returns[row],
                (seeds.latest[i], seeds.unused[i]),
                settings.options[i],
                dict(settings.attributes.get(i, {})),
                content,
            )
            for row, (i, (content, by_replay)) in enumerate(
                zip(listed, self._contents(ids), strict=True)
            )
        ]

    def restore(self, given: Any, env_ids: Any, reseed: Any) -> Rows:
        self._session.supervisor.require_open()
        ids = self._status.at_rest(env_ids)
        listed = self._status.listed(ids)
        snapshots = _one_for_each(given, len(listed))
        if isinstance(reseed, bool):
            reseed = np.random.SeedSequence().entropy if reseed else None
        seeds = seeding.expand(reseed, listed)
        self._put(ids, snapshots, seeds)
        known, settings = self._records.seeds, self._records.settings
        for env_id, snapshot, seed in zip(listed, snapshots, seeds, strict=True):
            own = snapshot.seeds if seed is None else (seed, None)
            known.latest[env_id], known.unused[env_id] = own
            settings.attributes[env_id] = dict(snapshot.attributes)
        self._session.keep_options([snapshot.options for snapshot in snapshots], listed)
        rows = _joined_rows(snapshots)
        rows.env_id = self._status.as_array(ids)
        rows.final_info[rows.just_reset()] = None  # the seed of its reset may not give its future
        self._session.restored |= {env_id: (rows, row) for row, env_id in enumerate(listed)}
        if (scaler := self._records.scaler) is not None:
            rows = scaler.placed(rows, ids, [snapshot.discounted_return for snapshot in snapshots])
        before = rows.prev_obs
        self._status.record(rows, ids)
        rows.prev_obs = before
        return rows

    def _contents(self, ids: Array | None) -> Sequence[tuple[Moment | str, bool]]:
        """Each env's ``content`` and ``by_replay``."""
        raise NotImplementedError

    def _put(self, ids: Array | None, snapshots: list[Captured], seeds: list[int | None]) -> None:
        """Brings the envs there. If it refuses, it has changed nothing."""
        raise NotImplementedError


class LocalSnapshots(Snapshots):
    """Those of a batch that ``make_vec`` has built.

    Args:
        identity: What a checkpoint must match.
        registered: The kwargs in Gymnasium's registry, by env id. A copy does not carry them.
        layers: The class names of the first env and its wrappers.
    """

    def __init__(
        self,
        session: Session,
        identity: dict[str, Any],
        registered: dict[str, Any],
        layers: list[str],
        actions: Layout,
    ) -> None:
        super().__init__(session)
        self._identity = {name: x for name, x in identity.items() if name not in _MAY_DIFFER}
        self._identity["envloom version"] = __version__
        if isinstance(identity["env"], str):  # in a batch of several kinds, a replay checks them
            self._identity["layers"] = layers
        self._registered = registered
        self._identities: dict[tuple[str, bool], bytes] = {}
        self._no_actions = [np.zeros((0, *leaf.shape), leaf.dtype) for leaf in actions.leaves]
        # The envs on which each has passed its trial.
        self._tried: weakref.WeakKeyDictionary[Moment, set[int]] = weakref.WeakKeyDictionary()

    def _contents(self, ids: Array | None) -> list[tuple[Moment, bool]]:
        session, listed = self._session, self._status.listed(ids)
        taken = dict(zip(listed, session.apply(ids, [TakeCopy()] * len(listed)), strict=True))
        histories = self._histories(taken)
        doomed = session.restarter.doomed if session.restarter else {}
        moments = []
        for env_id, one in taken.items():
            history = Refusal(f"it {doomed[env_id]}") if env_id in doomed else histories[env_id]
            if isinstance(history, Refusal) and (one is None or env_id in doomed):
                raise CheckpointError(f"env {env_id} cannot give a snapshot: {history.reason}")
            moments.append(Moment(self._identity_of(env_id), history, one and one.copy))
        return [(moment, moment.copy is None) for moment in moments]

    def _histories(self, taken: dict[int, Taken | None]) -> dict[int, History | Refusal]:
        """A history for each env. One that has no copy is verified, as for a checkpoint."""
        journal, found = self._records.journal, dict[int, History | Refusal]()
        for env_id, one in taken.items():
            if one is not None and one.point is not None:
                found[env_id] = History(one.point, self._no_actions, [], 0)
            elif one is not None and journal is not None:
                found[env_id] = journal.history(env_id)
        stale = [i for i, one in taken.items() if one is None or _is_long(found[i], one.copy)]
        self._ask_for_points(stale)
        if journal is not None:
            found |= {env_id: journal.history(env_id) for env_id in stale}
        checks = {
            i: Verify(history, self._status.last_row(i))
            for i, one in taken.items()
            if one is None and not isinstance(history := found.get(i), Refusal)
        }
        return found | self._apply(checks, harmless=True)

    def _put(self, ids: Array | None, snapshots: list[Captured], seeds: list[int | None]) -> None:
        session, listed = self._session, self._status.listed(ids)
        moments = dict(zip(listed, map(self._moment, listed, snapshots), strict=True))
        try:
            session.prepare(ids)
        except BaseException as error:
            session.supervisor.fail(error)
        kinds = self._apply({i: KindOfCopy() for i, x in moments.items() if x.copy is not None})
        puts, replays, checks, histories = {}, {}, {}, {}
        for (i, moment), snapshot, seed in zip(moments.items(), snapshots, seeds, strict=True):
            history = histories[i] = _reseeded(moment.history, seed)
            if moment.copy is not None and moment.copy.kind == kinds[i]:
                puts[i] = PutCopy(moment.copy, seed)
                continue
            if isinstance(history, Refusal):
                raise CheckpointError(f"env {i} cannot take this snapshot: {history.reason}")
            replays[i] = Restore(history, last_row := LastRow.of(snapshot.row, 0))
            if i not in self._tried.setdefault(moment, set()):
                checks[i] = CheckRestore(history, last_row)
        for env_id, refusal in self._apply(checks, harmless=True).items():
            if refusal is not None:
                raise CheckpointError(f"env {env_id} cannot take this snapshot: {refusal.reason}")
            self._tried[moments[env_id]].add(env_id)
        self._commit(puts, replays, histories)

    def _commit(
        self,
        puts: dict[int, PutCopy],
        replays: dict[int, Restore],
        histories: dict[int, History | Refusal],
    ) -> None:
        session, journal = self._session, self._records.journal
        supervisor, every = session.supervisor, self._status.every
        try:
            supervisor.drop_pause()
            groups: tuple[dict[int, Any], ...] = puts, replays
            for group in filter(None, groups):
                results = supervisor.apply(every[list(group)], list(group.values()))
                for env_id, result in zip(group, results, strict=True):
                    if isinstance(result, Refusal):
                        raise CheckpointError(
                            f"env {env_id} took the snapshot in a trial, but not in its own "
                            f"process, so the batch now needs a reset: {result.reason}"
                        )
            supervisor.update_guard()
            for env_id, history in histories.items() if journal is not None else ():
                assert journal is not None
                if isinstance(history, Refusal):
                    journal.begin(env_id, None)
                else:
                    journal.resume(env_id, history)
                if session.restarter is not None:
                    session.restarter.doomed.pop(env_id, None)
            if session.journalling is not None:
                long = [i for i, put in puts.items() if _is_long(histories[i], put.copy)]
                session.journalling.ask_for_points([*long, *replays])
        except BaseException as error:
            supervisor.drop_pause()  # the caller's rows are of a past that the envs have left
            supervisor.fail(error)

    def _ask_for_points(self, ids: list[int]) -> None:
        """Shortens these envs' journals now if it can, and otherwise at their next reset."""
        try:
            if self._session.journalling is not None:
                self._session.journalling.ask_for_points(ids)
        except BaseException as error:
            self._session.supervisor.fail(error)

    def _apply(self, operations: dict[int, Any], harmless: bool = False) -> dict[int, Any]:
        if not operations:
            return {}
        ids = self._status.every[list(operations)]
        results = self._session.apply(ids, list(operations.values()), harmless)
        return dict(zip(operations, results, strict=True))

    def _moment(self, env_id: int, snapshot: Captured) -> Moment:
        """Raises ``CheckpointError`` unless the snapshot is of this kind of env."""
        moment = snapshot.content
        if not isinstance(moment, Moment):
            raise CheckpointError(
                "this snapshot is of a served batch, and only its server reads it"
            )
        if moment.identity != (ours := self._identity_of(env_id)):
            require_same(plain.loads(moment.identity), plain.loads(ours), "snapshot")
        return moment

    def _identity_of(self, env_id: int) -> bytes:
        names, autoreset = self._identity["env"], self._status.autoreset
        key = names if isinstance(names, str) else names[env_id], autoreset
        if key not in self._identities:
            own = {**self._identity, "env": key[0], "autoreset": autoreset}
            own["registered kwargs"] = self._registered.get(key[0])
            self._identities[key] = plain.dumps(own)
        return self._identities[key]


def _one_for_each(given: Any, count: int) -> list[Captured]:
    listed = [given] if isinstance(given, Captured) else given
    if not isinstance(listed, list | tuple | np.ndarray) or not all(
        isinstance(one, Captured) for one in listed
    ):
        raise UsageError(
            f"expected a snapshot from snapshot(), or a list of them, got {given!r:.80}"
        )
    if not count:
        raise UsageError("env_ids is empty: there is nothing to restore")
    if isinstance(given, Captured):
        return [given] * count
    if len(listed) != count:
        raise UsageError(
            f"got a list of {len(listed)} snapshots for {count} envs: pass one for each env, or "
            "env_ids=, or a single snapshot that is not in a list"
        )
    return list(listed)


def _joined_rows(snapshots: list[Captured]) -> Rows:
    places: dict[Captured, int] = {}
    index = [places.setdefault(snapshot, len(places)) for snapshot in snapshots]
    rows = Rows.concat([snapshot.row for snapshot in places])
    return rows if len(places) == len(index) else rows.take(np.array(index))


def _reseeded(history: History | Refusal, seed: int | None) -> History | Refusal:
    if seed is None or isinstance(history, Refusal):
        return history
    events = [*history.events, Event(history.steps, Reseed(seed))]
    return dataclasses.replace(history, events=events)


def _is_long(history: History | Refusal, copy: Copy) -> bool:
    return isinstance(history, Refusal) or history.steps - copy.length > _LONG_HISTORY
