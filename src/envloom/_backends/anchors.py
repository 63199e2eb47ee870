"""Takes an anchor of a live env, and puts a new instance at one."""

from __future__ import annotations

import contextlib
import inspect
import time
from typing import Any, Literal

import gymnasium

from envloom import _plain as plain
from envloom._backends.operations import revive
from envloom._backends.protocol import Failure
from envloom._backends.slot import Slot
from envloom._frozen import thaw
from envloom._recovery import attributes
from envloom._recovery.history import Anchor, Offer, Position
from envloom._sources.layers import layers


def before_reset(slot: Slot, kind: Literal["built", "between", "opening"]) -> Anchor:
    stack = layers(slot.env)
    if not slot.begun and isinstance(stack[-1], gymnasium.Env):
        _ = stack[-1].np_random  # made now, or an unseeded reset would make one that nobody knows
    own = [_own_state(layer) if slot.begun else None for layer in stack]
    return _anchor(slot, kind, stack, own)


def as_it_stands(slot: Slot, level: int) -> Anchor:
    """An anchor at this very moment. It is whole only if attributes and own states are."""
    if not slot.begun:
        return before_reset(slot, "built")
    stack = layers(slot.env)
    slot.leave_short_cut()
    anchor = _anchor(slot, "snapshot", stack, [_own_state(layer) for layer in stack])
    slot.take_short_cut()
    anchor.level, anchor.total, anchor.length = level, slot.total, slot.length
    return anchor


def snapshot(slot: Slot, level: int) -> Anchor | None:
    """An anchor at this very moment, if the env has ``get_state`` and no wrapper hides anything."""
    stack = layers(slot.env)
    if not slot.begun or not offers_state(stack[-1]):
        return None
    anchor = as_it_stands(slot, level)
    whole = all(anchor.own[index] is not None for index in {*anchor.attributes.missed, -1})
    return anchor if whole else None


def offer(slot: Slot, position: Position, level: int) -> Offer | None:
    """A snapshot; or else the anchor taken since the last call, and a wish for the next."""
    start = time.thread_time()
    anchor = snapshot(slot, level)
    if anchor is not None:
        slot.wish = slot.offer = None
        return Offer(anchor, position, time.thread_time() - start)
    taken, slot.offer = slot.offer, None
    # An engine has no attributes to capture, so one that gives no state must keep its journal.
    if slot.engine is None or _own_state(slot.engine) is not None:
        slot.wish = Position(position.steps - slot.length, position.events)
    return taken


def grant(slot: Slot, automatic: bool) -> None:
    """Takes the anchor that was wished for, just before a reset."""
    assert slot.wish is not None
    start, position = time.thread_time(), Position(slot.wish.steps + slot.length, slot.wish.events)
    slot.wish = None
    with contextlib.suppress(Exception):  # no fault of the env's; the earlier anchor still holds
        anchor = before_reset(
            slot, "opening" if automatic else "between" if slot.begun else "built"
        )
        slot.offer = Offer(anchor, position, time.thread_time() - start)


def go_to(slot: Slot, anchor: Anchor) -> None:
    """For a slot whose env has just been built. It raises whatever the env does."""
    stack = layers(slot.env)
    give(slot, anchor.given)
    slot.options, slot.autoreset, slot.first_seed = (
        anchor.options,
        anchor.autoreset,
        anchor.first_seed,
    )
    slot.begun = anchor.kind != "built"
    if slot.begun and slot.engine is not slot.env:
        # For what an env sets up at its first reset, and the wrappers that insist on one.
        slot.env.reset(seed=anchor.first_seed, options=thaw(anchor.options))
    attributes.restore(stack, anchor.attributes)
    for layer, state in zip(reversed(stack), reversed(anchor.own), strict=True):
        if state is not None:
            layer.set_state(state)
    if slot.draws is not None and anchor.draws is not None:
        slot.draws.generator, slot.draws.pinned = plain.loads(anchor.draws)
    slot.total, slot.length = anchor.total, anchor.length


def give(slot: Slot, given: dict[str, Any]) -> None:
    for setting in given.items():
        if isinstance(result := slot.apply("set", setting), Failure):
            raise revive(result)


def offers_state(layer: Any) -> bool:
    """By its own methods: an old wrapper would forward the question."""
    return all(inspect.getattr_static(layer, name, None) for name in ("get_state", "set_state"))


def _own_state(layer: Any) -> bytes | None:
    """``None`` too if its ``get_state`` means something else, or has nothing to give just now."""
    if not offers_state(layer):
        return None
    try:
        state = layer.get_state()
    except Exception:
        return None
    return bytes(state) if isinstance(state, bytes | bytearray) else None


def _anchor(slot: Slot, kind: Any, stack: list[Any], own: list[bytes | None]) -> Anchor:
    draws = slot.draws
    return Anchor(
        kind,
        [type(layer).__name__ for layer in stack],
        attributes.capture(stack),
        own,
        dict(slot.given),
        slot.options,
        slot.autoreset,
        slot.first_seed,
        None if draws is None else plain.dumps((draws.generator, draws.pinned)),
    )
