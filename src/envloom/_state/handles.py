"""Finds an env's *handles*: attributes that belong to one instance and must not be copied.

A connection's number is one, as is a child's process id. If a load copied it, the new instance
would drive the old one's simulator.

Handles are found by experiment. Two new instances are reset with the same seed. Whatever differs
between them is either a handle, or state that was drawn at random. To tell which, one is given the
other's values. With copied state, the two then play alike. With a copied handle, they drive one
simulator and get in each other's way. No value of a live env is ever tried, so no experiment can
reach that env's simulator.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from envloom._state import scratch_files
from envloom._state.attributes import Attributes, capture, looks_like_handle
from envloom._state.fingerprint import fingerprint
from envloom._state.restore import restore
from envloom._state.walk import Path, spelled, values_by_path, walk

_MOST_TRIES = 16  # guesses at the set of handles


class Player(NamedTuple):
    """A throw-away instance that has been reset.

    Attributes:
        stack: Its layers.
        play: Resets it with a fixed seed, and yields what each of a few steps gives.
    """

    stack: Sequence[Any]
    play: Callable[[], Iterator[Any]]
    close: Callable[[], None]


NewPlayer: TypeAlias = Callable[[], Player]


class Handles(NamedTuple):
    """What the experiment found for one kind of env.

    Attributes:
        found: Attributes that must not be copied from one instance to another.
        cleared: Attributes that must be copied, although they look like handles.
        shared: Why no instance can be saved, if they are not independent of each other.
    """

    found: frozenset[Path] = frozenset()
    cleared: frozenset[Path] = frozenset()
    shared: str | None = None

    def among(self, attributes: Attributes) -> set[Path]:
        """The paths to leave out of these attributes."""
        return (attributes.likely_handles - self.cleared) | self.found


def find_handles(new_player: NewPlayer, saved: Attributes) -> Handles:
    """Runs the experiment. ``saved`` is of the live env, whose values are only compared."""
    with _pair(new_player) as (first, second):
        if first.stack[-1] is second.stack[-1]:
            return Handles(shared="its factory gives the same object again, not a second instance")
        ours, theirs = capture(first.stack).values, capture(second.stack).values
        values = values_by_path(first.stack)
        differing = (path for path in values if ours.get(path) != theirs.get(path))
        varying = [path for path in differing if _could_be_handle(values[path])]
        likely = {path for path in varying if _is_likely_handle(path[-1], values[path])}
        # A file that the constructor picks and only reads, such as a level, is state.
        unlike_live = [path for path, data in saved.values.items() if data != ours.get(path)]
        picked_files = {path for path in varying + unlike_live if _is_users_file(values.get(path))}
        with contextlib.suppress(Exception):  # an action may be illegal
            list(first.play())
        picked_files -= {node.path for node in walk(first.stack) if not _is_users_file(node.value)}
        if (name := _shared_attribute(first, second, theirs)) is not None:
            why = f"its instances share {name}, so that moving one changes another"
            return Handles(shared=f"{why}: give each its own")
    likely, suspects = likely - picked_files, likely | picked_files
    harmless = []
    for found in itertools.islice(_guesses(likely, varying), _MOST_TRIES):
        with contextlib.suppress(Exception):
            if _play_alike(new_player, found):
                return Handles(frozenset(found), frozenset(suspects - found))
            harmless.append(found)
    # The env does not repeat itself, so only an error can show that a handle was copied.
    found = harmless[0] if harmless else likely
    return Handles(frozenset(found), frozenset(suspects - found))


def _shared_attribute(played: Player, idle: Player, before: dict[Path, bytes]) -> str | None:
    """Names an object that both hold and that has changed. ``before`` is what ``idle`` held."""
    after, twins = capture(idle.stack).values, {node.path: node for node in walk(played.stack)}
    changed = {path for path, data in before.items() if after.get(path) != data}
    for node in walk(idle.stack):
        twin = twins.get(node.path) if node.path in changed else None
        if twin and (node.value is twin.value or node.owner is twin.owner):
            return spelled(played.stack, node.path)
    return None


def _guesses(likely: set[Path], varying: list[Path]) -> Iterator[set[Path]]:
    """Sets of handles to try: the likely one, then with one, two and all decisions reversed."""
    if varying:
        for count in range(3):
            yield from (likely ^ {*flipped} for flipped in itertools.combinations(varying, count))
        yield likely ^ {*varying}


def _could_be_handle(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return all(map(_could_be_handle, items))
    return isinstance(value, int | str | bytes | os.PathLike) and not isinstance(value, bool)


def _is_likely_handle(name: str, value: Any) -> bool:
    """Whether it is a child's process id, a path that the instance made, or named like a handle."""
    if type(value) is int and value > 1 and hasattr(os, "waitid"):
        with contextlib.suppress(OSError, OverflowError):
            os.waitid(os.P_PID, value, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # only looks
            return True
    return (_exists(value) and scratch_files.is_scratch(value)) or looks_like_handle(name, value)


def _is_users_file(value: Any) -> bool:
    """Whether it names something that exists, and that this process has not written."""
    return _exists(value) and not scratch_files.is_scratch(value)


def _exists(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and os.path.exists(value)


def _play_alike(new_player: NewPlayer, handles: set[Path]) -> bool:
    """Whether two instances are independent copies, once all but ``handles`` has been copied.

    It raises what they raise, as the second does if the first has closed its simulator.
    """
    with _pair(new_player) as (first, second):
        own = capture(second.stack)
        try:
            restore(second.stack, capture(first.stack).without(handles))
            results = [
                (fingerprint(ours), fingerprint(theirs))
                for ours, theirs in zip(first.play(), second.play(), strict=True)
            ]
            first.close()
            list(second.play())
        finally:
            restore(second.stack, own)  # so that it closes what it opened
    return all(ours == theirs for ours, theirs in results)


@contextlib.contextmanager
def _pair(new_player: NewPlayer) -> Iterator[tuple[Player, Player]]:
    with contextlib.ExitStack() as closing:
        closing.callback((first := new_player()).close)
        closing.callback((second := new_player()).close)
        yield first, second
