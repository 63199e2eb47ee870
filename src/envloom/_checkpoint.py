"""All that decides a batch's future, as plain data, and putting that back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from envloom._actions import ActionSampler
from envloom._errors import CheckpointError, summary
from envloom._layout import OBJECT
from envloom._recovery import file, stored
from envloom._recovery.history import History, Refusal, Seen
from envloom._recovery.identity import require_same
from envloom._rows import Rows
from envloom._session import Session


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
            "envs": [stored.store_history(history, i) for i, history in enumerate(histories)],
            "status": status,
            "rows": None if latest is None else stored.store_rows(latest),
            "seeds": session.seeds.latest,
            "unused seeds": session.seeds.unused,
            "options": [stored.opened(x, i, "its options") for i, x in enumerate(standing.options)],
            "attributes": {
                i: {name: stored.opened(x, i, f"the attribute {name!r}") for name, x in own.items()}
                for i, own in standing.attributes.items()
            },
            "sampler": [seed, generators and stored.store_attributes(generators)],
        }

    def content(self) -> bytes:
        return file.pack(self.state(), {name: self._identity[name] for name in ("env", "num_envs")})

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
            histories = list(map(stored.load_history, state["envs"]))
            status, rows = state["status"], state["rows"] and stored.load_rows(state["rows"])
            seen = [
                Seen.of(rows, env_id) if session.ledger.has_row(status[env_id]) else None
                for env_id in range(self._identity["num_envs"])
            ]
            values = list(zip(histories, seen, strict=True))
            seeds = list(state["seeds"]), list(state["unused seeds"])
            options = list(map(stored.closed, state["options"]))
            attributes = {
                env_id: {name: stored.closed(value) for name, value in own.items()}
                for env_id, own in state["attributes"].items()
            }
            seed, generators = state["sampler"]
            generators = generators and stored.load_attributes(generators)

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
                [*map(stored.is_deferred, column)] if column.dtype == OBJECT else []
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
