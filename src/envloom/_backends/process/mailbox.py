"""The usual exchange, "step all your envs", through shared memory and with no system call.

Against pipes this saves some 30 us a step: a third of all that a batch of CartPoles can spare.
"""

from __future__ import annotations

import platform

from envloom._runner import watchdog

# Plain stores publish the rows only where the processor keeps stores in order. Elsewhere every
# message goes through the pipes, whose system calls are barriers.
USABLE = platform.machine().lower() in ("x86_64", "amd64")

# Indices into Mailbox.words. The caller writes the first cache line, and the worker the second.
ASKED = 0  # steps asked for so far
CALLER_ASLEEP = 1  # the worker must nudge the caller through the pipe
POSTED = 2  # commands put in the pipe so far, so that a spinning worker need not poll it
ASKED_AT = 3  # the time of the last step or command asked for
ANSWERED = 8  # steps done so far
WORKER_ASLEEP = 9
LENGTH = 10  # of the reply in Mailbox.reply, or TOO_LONG
ANSWERED_AT = 11  # the time of the last reply, by either way

TOO_LONG = -1  # the caller must fetch the reply through the pipes

_WORDS_BYTES = 128
SIZE = 2 * 2**20  # untouched pages cost nothing


class Mailbox:
    """One worker's block of shared memory: its mark, some counters, and room for a reply."""

    def __init__(self, memory: memoryview, index: int) -> None:
        block = memory[index * SIZE : (index + 1) * SIZE]
        self.words = block[:_WORDS_BYTES].cast("q")
        self.mark = watchdog.mark_in(block[_WORDS_BYTES : _WORDS_BYTES + watchdog.MARK_BYTES])
        self.reply = block[_WORDS_BYTES + watchdog.MARK_BYTES :]

    def clear(self) -> None:
        for index in range(len(self.words)):
            self.words[index] = 0
