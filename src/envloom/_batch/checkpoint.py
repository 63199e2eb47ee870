"""All that decides a batch's future, as plain data, and putting that back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from envloom._batch import checkpoint_format
from envloom._batch.actions import ActionSampler
from envloom._batch.session import Session
from envloom._data.layout import OBJECT
from envloom._data.rows import Rows
from envloom._state import checkpoint_file
from envloom._state.history import History, LastRow, Refusal
from envloom._state.identity import require_same
from envloom._util.errors import CheckpointError, summary


class Checkpoints:
    """Saves and loads one batch."""

    def __init__(self, session: Session, sampler: ActionSampler, identity: dict[str, Any]) -> None:
        self._session, self._sampler, self._identity = session, sampler, identity

    def state(self) -> dict[str, Any]:
        return self._session.guard.run_now(self._state)

    def _state(self) -> dict[str, Any]:
        session, standing = self._session, self._session.standing
        session.catch_up()
        session.ledger.at_rest(None)
        histories = _exact(session.histories(), "saved")
        status, latest = session.ledger.state()
        seed, generators = self._sampler.state()
        return {
            "kind": "batch",
            "identity": self._present_identity(),
            "envs": [
                checkpoint_format.store_history(history, i) for i, history in enumerate(histories)
            ],
            "status": status,
            "rows": None if latest is None else checkpoint_format.store_rows(latest),
            "seeds": session.seeds.latest,
            "unused seeds": session.seeds.unused,
            "options": [
                checkpoint_format.opened(x, i, "its options")
                for i, x in enumerate(standing.options)
            ],
            "attributes": {
                i: {
                    name: checkpoint_format.opened(x, i, f"the attribute {name!r}")
                    for name, x in own.items()
                }
                for i, own in standing.attributes.items()
            },
            "sampler": [seed, generators and checkpoint_format.store_attributes(generators)],
        }

    def content(self) -> bytes:
        return checkpoint_file.pack(
            self.state(), {name: self._identity[name] for name in ("env", "num_envs")}
        )

    def load(self, state: dict[str, Any]) -> None:
        with self.loading(state):
            pass

    @contextlib.contextmanager
    def loading(self, state: dict[str, Any]) -> Iterator[None]:
        """Tries the load in a throw-away process, and does it only if the block raises nothing."""
        session, guard = self._session, self._session.guard
        guard.run_now(session.ledger.at_rest, None)
        with well_formed():
            require_kind(state, "batch")
            require_same(state["identity"], self._present_identity())
            histories = list(map(checkpoint_format.load_history, state["envs"]))
            status, rows = (
                state["status"],
                state["rows"] and checkpoint_format.load_rows(state["rows"]),
            )
            seen = [
                LastRow.of(rows, env_id) if session.ledger.has_row(status[env_id]) else None
                for env_id in range(self._identity["num_envs"])
            ]
            values = list(zip(histories, seen, strict=True))
            seeds = list(state["seeds"]), list(state["unused seeds"])
            options = list(map(checkpoint_format.closed, state["options"]))
            attributes = {
                env_id: {name: checkpoint_format.closed(value) for name, value in own.items()}
                for env_id, own in state["attributes"].items()
            }
            seed, generators = state["sampler"]
            generators = generators and checkpoint_format.load_attributes(generators)

        def commit() -> None:
            session.seeds.latest, session.seeds.unused = seeds
            session.standing.options, session.standing.attributes = options, attributes
            self._sampler.load(seed, generators)
            session.resume(histories, status, rows)
            self._resolve_classes(rows)

        refusals = guard.run_now(session.apply, "stage", None, values)
        try:
            _exact(refusals, "loaded")
            yield
        except BaseException:
            guard.run(session.apply, "discard", None, [None] * len(values))
            raise
        guard.run(commit)

    def _resolve_classes(self, rows: Rows | None) -> None:
        """An info may hold an Enum of a module that only the workers have imported."""
        for column in rows.columns() if rows else ():
            ids = np.flatnonzero(
                [*map(checkpoint_format.is_deferred, column)] if column.dtype == OBJECT else []
            )
            if len(ids):
                column[ids] = self._session.apply("pickle", ids, column[ids].tolist())

    def _present_identity(self) -> dict[str, Any]:
        return {**self._identity, "autoreset": self._session.ledger.autoreset}


def require_kind(state: dict[str, Any], kind: str) -> None:
    names = {"batch": "one batch or env", "splits": "Splits"}
    if state["kind"] != kind:
        raise CheckpointError(f"this checkpoint is of {names[state['kind']]}, not {names[kind]}")


@contextlib.contextmanager
def well_formed() -> Iterator[None]:
    """For reading a state whose checksum held, but which envloom may not have written."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(f"this checkpoint is malformed ({summary(error)})") from error


def _exact(results: Sequence[Any], verb: str) -> list[History]:
    for env_id, result in enumerate(results):
        if isinstance(result, Refusal):
            raise CheckpointError(f"env {env_id} cannot be {verb}: {result.reason}")
    return list(results)
