"""Finds by trial the attributes that belong to one instance, such as a connection's number.

Two new instances are given the same seed. Whatever differs between them is a handle, or else state
that was drawn at random. To tell which, one is given the other's values: with copied state the two
then play alike, whereas with a copied handle they drive one simulator, and get in each other's way.
No value of a live env is ever tried, so no trial can reach that env's simulator.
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
from envloom._state.walk import Path, spelled, walk

_MOST_TRIES = 16


class Player(NamedTuple):
    """A throw-away instance that has been reset.

    Attributes:
        play: Resets it with a fixed seed, and yields what each of a few steps gives.
    """

    stack: Sequence[Any]
    play: Callable[[], Iterator[Any]]
    close: Callable[[], None]


NewPlayer: TypeAlias = Callable[[], Player]


class Handles(NamedTuple):
    """What the trial has found of one kind of env.

    Attributes:
        found: Attributes that must not be copied from one instance to another.
        cleared: Attributes that must be copied, although they look like handles.
        shared: Why no instance can be saved, if they are not independent of each other.
    """

    found: frozenset[Path] = frozenset()
    cleared: frozenset[Path] = frozenset()
    shared: str | None = None

    def among(self, attributes: Attributes) -> set[Path]:
        return (attributes.likely_handles - self.cleared) | self.found


def find_handles(new_player: NewPlayer, saved: Attributes) -> Handles:
    """``saved`` is of the live instance. Its values are compared, and never tried."""
    with _pair(new_player) as (first, second):
        if first.stack[-1] is second.stack[-1]:
            return Handles(shared="its factory gives the same object again, not a second instance")
        ours, theirs = capture(first.stack).values, capture(second.stack).values
        varying = {
            one.path: one.value
            for one in walk(first.stack)
            if ours.get(one.path) != theirs.get(one.path) and _could_be_handle(one.value)
        }
        picked = {
            one.path
            for one in walk(first.stack)
            if one.path in varying or saved.values.get(one.path) not in (None, ours.get(one.path))
            if _is_users_file(one.value)
        }
        likely = {path for path, value in varying.items() if _is_likely(path[-1], value)}
        with contextlib.suppress(Exception):  # an action may be illegal
            list(first.play())
        # A file that the constructor picked and only reads, such as a level, is state.
        picked -= {one.path for one in walk(first.stack) if not _is_users_file(one.value)}
        likely, cleared = likely - picked, likely | picked
        after = capture(second.stack).values
        moved = [path for path, data in theirs.items() if after.get(path) != data]
        held = {one.path: one for one in walk(first.stack)}
        for one in walk(second.stack):
            if one.path in moved and (twin := held.get(one.path)) and _is_one_object(one, twin):
                name = spelled(first.stack, one.path)
                why = f"its instances share {name}, so that moving one changes another"
                return Handles(shared=f"{why}: give each its own")
    changes = (itertools.combinations(varying, count) for count in range(3 if varying else 0))
    for change in itertools.islice(
        itertools.chain(*changes, [varying] * bool(varying)), _MOST_TRIES
    ):
        if _play_alike(new_player, found := likely ^ {*change}):
            return Handles(frozenset(found), frozenset(cleared - found))
    return Handles(frozenset(likely), frozenset(picked))


def _is_one_object(one: Any, other: Any) -> bool:
    return one.value is other.value or one.owner is other.owner


def _could_be_handle(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return all(map(_could_be_handle, items))
    return isinstance(value, int | str | bytes | os.PathLike) and not isinstance(value, bool)


def _is_likely(name: str, value: Any) -> bool:
    """By its name; or because it is a child's process id, or a path that the instance has made."""
    if type(value) is int and value > 1 and hasattr(os, "waitid"):
        with contextlib.suppress(OSError, OverflowError):
            os.waitid(os.P_PID, value, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return True
    return (_exists(value) and scratch_files.is_scratch(value)) or looks_like_handle(name, value)


def _is_users_file(value: Any) -> bool:
    return _exists(value) and not scratch_files.is_scratch(value)


def _exists(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and os.path.exists(value)


def _play_alike(new_player: NewPlayer, handles: set[Path]) -> bool:
    """Whether two instances are independent copies, once all but ``handles`` has been copied."""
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
        except Exception:
            return False
        finally:
            restore(second.stack, own)  # so that it closes what it opened
    return all(ours == theirs for ours, theirs in results)


@contextlib.contextmanager
def _pair(new_player: NewPlayer) -> Iterator[tuple[Player, Player]]:
    with contextlib.ExitStack() as closing:
        closing.callback((first := new_player()).close)
        closing.callback((second := new_player()).close)
        yield first, second
