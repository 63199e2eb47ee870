"""A block of shared memory through which a step of the whole batch needs no system call.

The caller raises a counter to ask for a step, and the worker raises another once its rows are in
the table. Against pipes this saves some 30 us a step, a third of all that a batch of CartPoles can
spare. Only a side that has gone to sleep must be nudged through its pipe.
"""

from __future__ import annotations

import platform

from envloom._runner import watchdog

# A raised counter proves that the rows are written only if the processor keeps stores in order, as
# x86 does. Elsewhere every message goes through the pipes, whose system calls are barriers.
USABLE = platform.machine().lower() in ("x86_64", "amd64")

# Indices into Mailbox.words. The caller writes the first cache line, and the worker the second.
ASKED = 0  # steps asked for so far
CALLER_ASLEEP = 1  # 1 if the worker must nudge the caller
POSTED = 2  # commands put in the pipe so far, so that a spinning worker need not poll it
ASKED_AT = 3  # when the last step or command was asked for
ANSWERED = 8  # steps done so far
WORKER_ASLEEP = 9  # 1 if the caller must nudge the worker
LENGTH = 10  # of the reply in Mailbox.reply, or TOO_LONG
ANSWERED_AT = 11  # when the last reply was given, by mailbox or by pipe

TOO_LONG = -1  # the caller must fetch the reply through the pipes

_WORDS_BYTES = 128
SIZE = 2 * 2**20  # untouched pages cost nothing


class Mailbox:
    """One worker's block: the counters, the watchdog's mark, and room for a reply."""

    def __init__(self, memory: memoryview, index: int) -> None:
        block = memory[index * SIZE : (index + 1) * SIZE]
        self.words = block[:_WORDS_BYTES].cast("q")
        self.mark = watchdog.mark_in(block[_WORDS_BYTES : _WORDS_BYTES + watchdog.MARK_BYTES])
        self.reply = block[_WORDS_BYTES + watchdog.MARK_BYTES :]

    def clear(self) -> None:
        for index in range(len(self.words)):
            self.words[index] = 0
