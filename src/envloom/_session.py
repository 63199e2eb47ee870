"""Keeps a back end and the ledger in agreement, through faults and interrupts."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any, NoReturn

from envloom._backends.operations import revive
from envloom._backends.protocol import Backend, Failure
from envloom._errors import EnvError, UsageError
from envloom._frozen import Frozen, thaw
from envloom._layout import Array
from envloom._ledger import Ledger
from envloom._rows import Rows
from envloom._seeds import Seeds
from envloom._standing import Standing

_log = logging.getLogger("envloom")


class Session:
    """Makes calls that have been checked.

    If one raises, some envs may have moved whose rows nobody saw. So every env then needs a
    reset, and the back end recovers before it is next used.
    """

    def __init__(self, backend: Backend, ledger: Ledger, seeds: Seeds) -> None:
        self.backend, self.ledger, self.seeds = backend, ledger, seeds
        self.standing = Standing(len(ledger.every))
        self.closed = False
        self._broken = False
        self._rebuilt: set[int] = set()

    def reset(self, ids: Array | None, given: list[int | None], options: list[Frozen]) -> Rows:
        listed = self.ledger.spelled(ids).tolist()
        try:
            self._mend()
            seeds = self.seeds.for_reset(given, listed)
            rows = self.backend.reset(ids, seeds, options)
            rows.opening = True
            self.seeds.spend(seeds, listed)
            self.standing.keep_options(options, listed)
            self.require_open()
            self.ledger.record(rows, ids)
        except BaseException as error:
            self._fail(error)
        return rows

    def step(self, ids: Array | None, actions: Sequence[Array]) -> Rows:
        try:
            rows = self.backend.step(ids, actions)
            if self.closed:  # by a signal handler, so the rows may be half written
                self.require_open()
            self.ledger.record(rows, ids)
        except BaseException as error:
            self._fail(error)
        return rows

    def send(self, ids: Array | None, actions: Sequence[Array]) -> None:
        try:
            self.backend.send(ids, actions)
            self.ledger.sent(ids)
        except BaseException as error:
            self._fail(error)

    def recv(self, min_envs: int) -> Rows:
        try:
            rows = self.backend.recv(min_envs)
            whole = len(rows.env_id) == len(self.ledger.every)
            self.require_open()
            self.ledger.record(rows, None if whole else rows.env_id)
        except BaseException as error:
            self._fail(error)
        return rows

    def set_options(self, ids: Array | None, options: list[Frozen]) -> None:
        self._apply("options", ids, options)
        self.standing.keep_options(options, self.ledger.spelled(ids).tolist())

    def pin_levels(self, ids: Array | None, levels: Sequence[int]) -> None:
        """Each env's next episode plays this level. Only for a batch that has levels."""
        self._apply("level", ids, levels)

    def stop_autoreset(self) -> None:
        self._apply("autoreset", None, [False] * len(self.ledger.every))
        self.ledger.autoreset = False

    def ask(self, operation: str, ids: Array | None, name: str, value: Frozen) -> list[Any]:
        """The result of an operation on each env. An env's exception is raised as it is."""
        listed = self.ledger.spelled(ids).tolist()
        results = self._apply(operation, ids, [(name, value)] * len(listed))
        for env_id, result in zip(listed, results, strict=True):
            if operation == "set" and not isinstance(result, Failure):
                self.standing.keep_attribute(env_id, name, value)
        for env_id, result in zip(listed, results, strict=True):
            if isinstance(result, Failure):
                error = revive(result)
                error.add_note(f"in env {env_id}:\n{result.traceback}".rstrip())
                raise error
        return [thaw(result) for result in results]

    def require_open(self) -> None:
        if self.closed:
            raise UsageError("the envs have been closed")

    def close(self) -> None:
        self.closed = True
        self.ledger.lose()
        self.backend.close()

    def _apply(self, operation: str, ids: Array | None, values: Sequence[Any]) -> list[Any]:
        try:
            self._mend()
            return self.backend.apply(operation, ids, values)
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> NoReturn:
        self._broken = True
        self.ledger.lose()
        if self.closed and isinstance(error, Exception):
            raise UsageError("the envs were closed during this call") from None
        raise error

    def _mend(self) -> None:
        if not self._broken:
            return
        self._rebuilt.update(self.backend.recover())  # kept, in case this is interrupted too
        rebuilt = sorted(self._rebuilt)
        for env_id in rebuilt:
            for setting in self.standing.attributes.get(env_id, {}).items():
                [result] = self.backend.apply("set", self.ledger.every[[env_id]], [setting])
                if isinstance(result, Failure):
                    cause = f"refused {setting[0]!r} after it was built again: {result.summary}"
                    del self.standing.attributes[env_id][setting[0]]
                    raise EnvError(env_id, cause, result.traceback)
        if rebuilt:
            modes = [self.ledger.autoreset] * len(rebuilt)
            self.backend.apply("autoreset", self.ledger.every[rebuilt], modes)
            _log.warning("envs %s lost their worker, and were built again", rebuilt)
        self.seeds.renew(rebuilt)
        self._rebuilt.clear()
        self._broken = False
