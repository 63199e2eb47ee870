"""The throw-away process in which a save is verified, on second instances of a runner's envs.

So the live envs are safe from what those instances do, such as quit pygame or write a log.
"""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

from envloom._backends.process.commands import BuildOrder, Commands, command, open_reply
from envloom._backends.process.payload import Payload
from envloom._runner.operations import Operation
from envloom._runner.plan import BatchSpec
from envloom._runner.replay import Inexact
from envloom._runner.watchdog import CallTimer
from envloom._state.history import Refusal
from envloom._util import pickling
from envloom._util.errors import EnvError, UsageError

_T = TypeVar("_T")

_MOST_IDLE = 60.0  # seconds without use of the processor, after which a trial counts as stuck


class Link(Protocol):
    """A process that obeys ``Commands``.

    Attributes:
        payload: What it must be sent in order to build the envs.
        mark: Shows the env call that it is in.
    """

    payload: Payload | None
    mark: memoryview

    def size_table(self, size: int) -> None: ...

    def post(self, message: bytes) -> None: ...

    def reply(self) -> bytes | None:
        """Waits a moment for the reply. Raises ``EnvError`` if the process has ended."""

    def time_used(self) -> object:
        """A value that changes as it uses the processor, or a false one if that is not known."""

    def end_stuck(self, fault: EnvError) -> str:
        """Ends the process, and returns its stack."""


# Starts a process, given the scratch folder. Leaving the context ends it.
Starter: TypeAlias = Callable[[str], contextlib.AbstractContextManager[Link]]


class TrialProcess:
    """A process whose envs are all absent, and whose writes go to a scratch folder.

    It starts at the first ``apply``, and again at the next if it is lost.

    Args:
        starters: The ways to start it, best first. The next is tried if a trial fails in a fresh
            interpreter whose modules differ from this process's.
        tick: Called while waiting, to show that this process is not stuck.
    """

    def __init__(
        self,
        starters: Sequence[Starter],
        order: BuildOrder,
        spec: BatchSpec,
        tick: Callable[[], None],
    ) -> None:
        self._starters, self._order, self._spec, self._tick = starters, order, spec, tick
        self._closing = contextlib.ExitStack()
        self._link: Link | None = None

    def apply(self, env_id: int, operation: Operation[_T]) -> _T | Refusal:
        """As ``Backend.apply``, for one env. Raises ``Inexact`` if the process fails."""
        try:
            if self._link is None:
                self._start()
            result: _T | Refusal = self._ask(command(Commands.apply, [env_id], [operation]))[0]
            names = self._ask(command(Commands.unmatched)) if isinstance(result, Refusal) else ()
        except (EnvError, UsageError) as error:
            self.close()
            cause = error.cause if isinstance(error, EnvError) else f"could not start: {error}"
            raise Inexact(f"a second instance {cause}") from error
        if not names or not isinstance(result, Refusal):
            return result
        if self._starters[1:]:
            self.close()
            self._starters = self._starters[1:]
            return self.apply(env_id, operation)
        note = f"It was tried in a fresh interpreter, which differs in {', '.join(names)}."
        return Refusal(f"{result.reason} {note}")

    def close(self) -> None:
        self._link = None
        self._closing.close()

    def _start(self) -> None:
        closing, order = self._closing, self._order
        scratch = tempfile.TemporaryDirectory(prefix="envloom-trial-", ignore_cleanup_errors=True)
        folder = closing.enter_context(scratch)
        self._link = link = closing.enter_context(self._starters[0](folder))
        plan = dataclasses.replace(order.plan, record=None, restart=False)
        own = order._replace(plan=plan, payload=link.payload, scratch=folder, seeds=None)
        self._ask(command(Commands.build, own))
        link.size_table(self._spec.table_format(plan.num_envs).size)
        self._ask(command(Commands.attach, pickling.dumps(self._spec)))

    def _ask(self, message: bytes) -> Any:
        link = self._link
        assert link is not None
        link.post(message)
        # A fork lacks the caller's threads, so an env that waits for one would wait for ever.
        idle, used = CallTimer(link.mark, None), None
        self._tick()
        while (reply := link.reply()) is None:
            self._tick()
            before, used = used, link.time_used()
            if used != before or not used:
                idle.restart()
            env_id, phase, seconds = idle.look()
            if seconds > (self._order.plan.timeout or 0) + _MOST_IDLE:
                cause = (
                    f"waited {phase.where} for {_MOST_IDLE:g} s, perhaps for one of your threads"
                )
                raise EnvError(env_id, f"{cause}:\n{link.end_stuck(EnvError(env_id, cause))}")
        return open_reply(reply)[0] if reply else None
