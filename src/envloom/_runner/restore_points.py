"""Takes an anchor of a live env, and puts a new instance at one."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Container, Iterator
from typing import Any

from envloom._backends.protocol import Failure
from envloom._envs.layers import layers
from envloom._render.picture import picture
from envloom._runner.env_state import EnvState
from envloom._runner.operations import revive
from envloom._state import attributes, own_state
from envloom._state.compare import Description, digests, mismatches
from envloom._state.history import Offer, Position, RestorePoint
from envloom._state.restore import restore
from envloom._state.sketch import Sketch, Sketcher
from envloom._state.walk import Path
from envloom._util import plain
from envloom._util.frozen import Frozen

_SKETCH_PATIENCE = 0.5  # as a share of an anchor's


def before_reset(slot: EnvState, automatic: bool = False) -> RestorePoint:
    return _anchor(slot, "opening" if automatic else "between" if slot.begun else "built")


def as_it_stands(slot: EnvState, level: int) -> RestorePoint:
    """An anchor at this very moment. It is whole only if attributes and own states are."""
    if not slot.begun:
        return before_reset(slot)
    slot.leave_short_cut()
    point = _anchor(slot, "snapshot")
    slot.take_short_cut()
    point.level, point.total, point.length = level, slot.total, slot.length
    return point


def snapshot(slot: EnvState, level: int) -> RestorePoint | None:
    """An anchor at this very moment, if the env has ``get_state`` and no wrapper hides anything."""
    stack = layers(slot.env)
    if not slot.begun or not own_state.offers_state(stack[-1]):
        return None
    point = as_it_stands(slot, level)
    whole = all(point.own[index] is not None for index in {*point.attributes.missed, -1})
    if not whole:
        return None
    point.digests = _unvouched(stack, point)
    return point


def describe(slot: EnvState) -> Description:
    slot.leave_short_cut()
    stack = layers(slot.env)
    captured = attributes.capture(stack, _baseline(slot))
    return Description(captured, digests(stack, captured), _generators(slot), slot.drawn)


def unlike(slot: EnvState, expected: dict[Path, bytes], drawn: bool) -> list[Path]:
    """The attributes that lack these fingerprints.

    Args:
        drawn: They are of an env that was rendered. What rendering changes is then passed over.
    """
    stack = layers(slot.env)
    paths = mismatches(expected, stack)
    if paths and drawn:
        before = digests(stack, attributes.Attributes())
        with contextlib.suppress(Exception):
            picture(slot.env)
        after = digests(stack, attributes.Attributes())
        paths = [path for path in paths if before.get(path) == after.get(path)]
    return paths


def ask(slot: EnvState, position: Position, level: int, patience: int) -> None:
    """Makes the slot's offer a snapshot, or wishes for an anchor or a sketch at the next reset.

    Args:
        patience: Neither is taken until the process has worked for this many times its last cost.
    """
    now, wish = time.process_time(), Position(position.steps - slot.length, position.events)
    slot.position = position
    if not slot.anchoring.allows(now, patience):
        is_due = slot.sketching.allows(now, patience * _SKETCH_PATIENCE)
        if is_due and slot.wish is None and slot.sketcher is not None:
            slot.wish, slot.wishes_sketch = wish, True
        return
    start = time.thread_time()
    point = snapshot(slot, level)
    if point is not None:
        slot.wish, slot.offer, slot.sketcher = None, Offer(point, position), None
        slot.anchoring.seconds = time.thread_time() - start
    # An engine has no attributes to capture, so one that gives no state must keep its journal.
    elif slot.engine is None or own_state.get(slot.engine, slot.begun) is not None:
        slot.wish, slot.wishes_sketch = wish, False


@contextlib.contextmanager
def granting(slot: EnvState, automatic: bool) -> Iterator[None]:
    """Around a reset: takes the anchor or the sketch that was wished for."""
    assert slot.wish is not None
    start, position = time.thread_time(), Position(slot.wish.steps + slot.length, slot.wish.events)
    slot.wish = point = None
    with contextlib.suppress(Exception):  # no fault of the env's; the earlier anchor still holds
        if slot.wishes_sketch and (sketcher := slot.sketcher) is not None:
            slot.sketcher = None  # for good, if this fails
            values = sketcher.read(layers(slot.env))
            guess = _anchor(slot, "opening" if automatic else "between", sketcher.known)
            slot.sketch, slot.sketcher = Sketch(guess, position, sketcher, values), sketcher
            slot.sketching.seconds = time.thread_time() - start
        else:
            point = before_reset(slot, automatic)
    seconds = time.thread_time() - start
    yield
    start = time.thread_time()
    with contextlib.suppress(Exception):
        if point is not None:
            point.digests = _unvouched(layers(slot.env), point)
            slot.offer, slot.sketcher = Offer(point, position), Sketcher(point.attributes)
            slot.anchoring.seconds = seconds + time.thread_time() - start


def go_to(slot: EnvState, point: RestorePoint, foreign: Container[int] = ()) -> None:
    """For a slot whose env has just been built. It raises whatever the env does.

    Args:
        foreign: As for ``restore``.
    """
    stack = layers(slot.env)
    _make_generator(stack[-1])
    attributes.capture(stack, slot.baseline)
    later = give(slot, point.given)
    slot.options, slot.autoreset = point.options, point.autoreset
    slot.begun, slot.first_seed = point.kind != "built", point.first_seed
    if slot.begun and slot.engine is not slot.env:
        # For what an env sets up at its first reset, and the wrappers that insist on one.
        slot.reset(point.first_seed)
    give(slot, later)
    restore(stack, point.attributes, slot.baseline, foreign)
    for layer, state in zip(reversed(stack), reversed(point.own), strict=True):
        if state is not None:
            slot.run(own_state.put, layer, state)
    if slot.generators is not None and point.generators is not None:
        slot.generators.load(point.generators)
    if slot.draws is not None and point.draws is not None:
        slot.draws.generator, slot.draws.pinned = plain.loads(point.draws)
    slot.total, slot.length = point.total, point.length


def give(slot: EnvState, given: dict[str, Frozen]) -> dict[str, Frozen]:
    """Returns the settings whose name the env lacks, as it may until it has been reset."""
    lacking = {}
    for name, value in given.items():
        if isinstance(slot.apply("can_set", (name, None)), Failure):
            lacking[name] = value
        elif isinstance(result := slot.apply("set", (name, value)), Failure):
            raise revive(result)
    return lacking


def _make_generator(core: Any) -> None:
    """Now, or an unseeded reset would make one that no anchor has seen."""
    if isinstance(getattr(type(core), "np_random", None), property):
        with contextlib.suppress(Exception):
            _ = core.np_random


def _anchor(slot: EnvState, kind: Any, known: attributes.Attributes | None = None) -> RestorePoint:
    stack, draws = layers(slot.env), slot.draws
    if not slot.begun:
        _make_generator(stack[-1])
    captured = known or attributes.capture(stack, _baseline(slot))
    own: list[bytes | None] = []
    for layer in stack:
        try:
            own.append(own_state.get(layer, slot.begun))
        except own_state.Misleading:
            own.append(None)
            restore(stack, captured, slot.baseline)
    return RestorePoint(
        kind,
        [type(layer).__name__ for layer in stack],
        captured,
        own,
        dict(slot.given),
        slot.options,
        slot.autoreset,
        slot.first_seed,
        None if draws is None else plain.dumps((draws.generator, draws.pinned)),
        bare_engine=slot.engine is slot.env,
        drawn=slot.drawn,
        build_seed=None if slot.generators is None else slot.generators.build_seed,
        generators=_generators(slot),
    )


def _baseline(slot: EnvState) -> attributes.Baseline:
    """Only an env that has never moved shows what its constructor made."""
    slot.baseline.taken |= slot.begun or bool(slot.given)
    return slot.baseline


def _generators(slot: EnvState) -> bytes | None:
    return None if slot.generators is None else slot.generators.dumps()


def _unvouched(stack: list[Any], point: RestorePoint) -> dict[Path, bytes]:
    """The fingerprints of what the anchor lacks, where no ``get_state`` answers for it."""
    return {
        path: digest
        for path, digest in digests(stack, point.attributes).items()
        if not own_state.vouches(stack[path[0]], point.own[path[0]])
    }
