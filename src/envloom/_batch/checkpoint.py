"""Saves everything that decides a batch's future as plain data, and loads it again.

A save takes each env's history from the journal, has the env's runner verify it on a second
instance, and adds the caller's own records. A load has two phases, so that a refusal changes
nothing: every env's history is first tried and staged, and only then are the envs replaced.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from envloom._batch import checkpoint_format as stored
from envloom._batch.actions import ActionSampler
from envloom._batch.rank_seeds import warn_if_loaded_elsewhere
from envloom._batch.session import Session
from envloom._data.layout import OBJECT, Array
from envloom._data.rows import Rows
from envloom._runner.recovery import Ping
from envloom._runner.saving import CommitLoad, DiscardLoad, Repickle, StageLoad, Verify
from envloom._state import checkpoint_file
from envloom._state.history import History, LastRow, Refusal
from envloom._state.identity import require_same
from envloom._util.errors import CheckpointError, summary

_T = TypeVar("_T")


class Checkpoints:
    """Saves and loads one batch."""

    def __init__(self, session: Session, sampler: ActionSampler, identity: dict[str, Any]) -> None:
        self._session, self._sampler, self._identity = session, sampler, identity
        self._supervisor, self._records = session.supervisor, session.records

    def state(self) -> dict[str, Any]:
        """The batch as plain data. Raises ``CheckpointError`` if that would not be exact."""
        return self._supervisor.guard.run_now(self._state)

    def content(self) -> bytes:
        """The state as the bytes of a checkpoint file."""
        header = {name: self._identity[name] for name in ("env", "num_envs")}
        return checkpoint_file.pack(self.state(), header)

    def load(self, state: dict[str, Any]) -> None:
        with self.loading(state):
            pass

    @contextlib.contextmanager
    def loading(self, state: dict[str, Any]) -> Iterator[None]:
        """Tries a load before the block, and commits it afterwards unless the block raises.

        Several batches can thus be loaded all or none.
        """
        session, records, guard = self._session, self._records, self._supervisor.guard
        guard.run_now(records.status.at_rest, None)
        with well_formed():
            require_kind(state, "batch")
            require_same(state["identity"], self._present_identity())
            histories = list(map(stored.load_history, state["envs"]))
            status, rows = state["status"], state["rows"] and stored.load_rows(state["rows"])
            raw = rows and records.status.raw(rows)
            last_rows = [
                LastRow.of(raw, env_id) if records.status.has_row(status[env_id]) else None
                for env_id in range(self._identity["num_envs"])
            ]
            staging = [StageLoad(*pair) for pair in zip(histories, last_rows, strict=True)]
            seeds = list(state["seeds"]), list(state["unused seeds"])
            options = list(map(stored.load_value, state["options"]))
            attributes = {
                env_id: {name: stored.load_value(value) for name, value in own.items()}
                for env_id, own in state["attributes"].items()
            }
            seed, generators = state["sampler"]
            generators = generators and stored.load_attributes(generators)
            scaler = records.scaler
            made_up_groups = list(state.get("groups", ()))
            load_statistics = None if scaler is None else scaler.loader(state["normalizer"])
        warn_if_loaded_elsewhere(self._identity["env"], seeds, state["envs"])

        def commit() -> None:
            records.seeds.latest, records.seeds.unused = seeds
            records.settings.options, records.settings.attributes = options, attributes
            records.made_up_groups = made_up_groups
            self._sampler.load(seed, generators)
            if load_statistics is not None:
                load_statistics()
            self._commit(histories, status, rows)
            self._resolve_classes(rows)

        refusals = guard.run_now(lambda: session.apply(None, staging, harmless=True))
        try:
            _unless_refused(refusals, "loaded")
            yield
        except BaseException:
            guard.run(session.apply, None, [DiscardLoad()] * len(staging))
            raise
        guard.run(commit)

    def _state(self) -> dict[str, Any]:
        records, settings = self._records, self._records.settings
        self._supervisor.catch_up()
        records.status.at_rest(None)
        histories = _unless_refused(self._histories(), "saved")
        status, latest = records.status.state()
        seed, generators = self._sampler.state()
        store = stored.store_value
        return {
            "kind": "batch",
            "identity": self._present_identity(),
            "envs": [stored.store_history(history, i) for i, history in enumerate(histories)],
            "status": status,
            "rows": None if latest is None else stored.store_rows(latest),
            "seeds": records.seeds.latest,
            "unused seeds": records.seeds.unused,
            "options": [store(x, i, "its options") for i, x in enumerate(settings.options)],
            "attributes": {
                i: {name: store(x, i, f"the attribute {name!r}") for name, x in own.items()}
                for i, own in settings.attributes.items()
            },
            "sampler": [seed, generators and stored.store_attributes(generators)],
            "groups": records.made_up_groups,
            "normalizer": records.scaler and records.scaler.state(),
        }

    def _histories(self) -> list[History | Refusal]:
        """Each env's history, verified on a second instance, or the reason why it has none."""
        session, status, journal = self._session, self._records.status, self._records.journal
        every = status.listed(None)
        if status.unseen:
            raise CheckpointError(
                f"env {min(status.unseen)} cannot be saved: it has not been reset since a "
                "fault or an interrupt"
            )
        if journal is None or session.journalling is None:  # the compiled back end
            return session.apply(None, [Verify(None, status.last_row(i)) for i in every], True)
        try:
            session.prepare(None)
            self._supervisor.apply(None, [Ping()] * len(every))  # restores any env that is absent
            session.journalling.ask_for_points(every)
        except BaseException as error:
            self._supervisor.fail(error)
        found = [journal.history(env_id) for env_id in every]
        checks = [Verify(x, status.last_row(i)) for i, x in enumerate(found) if type(x) is History]
        if len(checks) == len(every):
            found = session.apply(None, checks, harmless=True)
        for env_id, cause in (session.restarter.doomed if session.restarter else {}).items():
            found[env_id] = Refusal(f"it {cause}")
        return found

    def _commit(self, histories: Sequence[History], status: Array, rows: Rows | None) -> None:
        """Replaces the envs by new ones, which replay the histories that were staged."""
        session, journal = self._session, self._records.journal
        try:
            self._supervisor.drop_pause()
            session.status.load(status, rows)
            if session.restarter is not None:
                session.restarter.forget()
            if journal is not None:
                for env_id, history in enumerate(histories):
                    journal.resume(env_id, history)
            results = session.backend.apply(None, [CommitLoad()] * len(histories))
            self._supervisor.update_guard()
            for env_id, result in enumerate(results):
                if isinstance(result, Refusal):
                    raise CheckpointError(
                        f"env {env_id} loaded in a trial, but not in its own process, so the batch "
                        f"now needs a reset: {result.reason}"
                    )
        except BaseException as error:
            self._supervisor.fail(error)

    def _resolve_classes(self, rows: Rows | None) -> None:
        """Has the workers pickle again each loaded value whose class this process lacks.

        An info may hold an Enum from a module that only the workers have imported.
        """
        for column in rows.columns() if rows else ():
            deferred = [*map(stored.is_deferred, column)] if column.dtype == OBJECT else []
            if len(ids := np.flatnonzero(deferred)):
                column[ids] = self._session.apply(ids, list(map(Repickle, column[ids])))

    def _present_identity(self) -> dict[str, Any]:
        return {**self._identity, "autoreset": self._records.status.autoreset}


def require_kind(state: dict[str, Any], kind: str) -> None:
    names = {"batch": "one batch or env", "splits": "Splits"}
    if state["kind"] != kind:
        raise CheckpointError(f"this checkpoint is of {names[state['kind']]}, not {names[kind]}")


@contextlib.contextmanager
def well_formed() -> Iterator[None]:
    """Raises ``CheckpointError`` for a state that has a valid checksum but the wrong structure."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(f"this checkpoint is malformed ({summary(error)})") from error


def _unless_refused(results: Sequence[_T | Refusal], verb: str) -> list[_T]:
    """The results, one for each env. Raises ``CheckpointError`` at the first refusal."""
    for env_id, result in enumerate(results):
        if isinstance(result, Refusal):
            raise CheckpointError(f"env {env_id} cannot be {verb}: {result.reason}")
    return [result for result in results if not isinstance(result, Refusal)]
