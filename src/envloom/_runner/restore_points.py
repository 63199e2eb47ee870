"""Takes a restore point of a live env, and puts a new instance at one.

An env with ``get_state`` can give one at any moment. For any other env, a point is taken just
before a reset, since the reset rebuilds whatever cannot be copied, such as a physics world.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Container, Iterator
from typing import Any

from envloom._envs.layers import layers
from envloom._render.picture import picture
from envloom._runner.env_state import EnvState
from envloom._runner.operations import CheckAttr, Failure, SetAttr
from envloom._state import attributes, own_state
from envloom._state.compare import Description, digests, mismatches
from envloom._state.history import Offer, PointKind, Position, RestorePoint
from envloom._state.restore import restore
from envloom._state.sketch import Sketch, Sketcher
from envloom._state.walk import Path
from envloom._util import plain
from envloom._util.frozen import Frozen

_SKETCH_PATIENCE = 0.5  # as a share of the patience for a restore point


def first(state: EnvState) -> RestorePoint:
    """The point with which a new journal starts. The env's next move is a reset."""
    state.release_kernel()
    tracking = state.tracking
    # Only a point that sees the next reset can check what a used env carries over, so ask for one.
    tracking.request = Position(-state.length, 0) if state.begun else None
    tracking.offer, tracking.sketch, tracking.wants_sketch = None, None, False
    return _before_reset(state)


def right_now(
    state: EnvState, level: int, known: attributes.Attributes | None = None
) -> RestorePoint:
    """A point at this very moment. It is complete only if attributes and ``get_state`` are.

    Args:
        known: The attributes, if they need not be searched for.
    """
    if not state.begun:
        return _before_reset(state)
    state.sync_wrappers()
    point = _take(state, "snapshot", known)
    state.skip_wrappers()
    point.level, point.total, point.length = level, state.total, state.length
    return point


def request(state: EnvState, position: Position, level: int, patience: int) -> None:
    """Offers a snapshot at once if the env has one. If not, asks the next reset for a point.

    Args:
        position: Where the env's journal stands.
        patience: Nothing is taken until the process has worked for this many times the last cost.
    """
    tracking, now = state.tracking, time.process_time()
    episode_start = Position(position.steps - state.length, position.events)
    tracking.position = position
    if not tracking.point_budget.allows(now, patience):
        is_due = tracking.sketch_budget.allows(now, patience * _SKETCH_PATIENCE)
        if is_due and tracking.request is None and tracking.sketcher is not None:
            tracking.request, tracking.wants_sketch = episode_start, True
        return
    start = time.thread_time()
    if (point := _snapshot(state, level)) is not None:
        tracking.request, tracking.offer, tracking.sketcher = None, Offer(point, position), None
        tracking.point_budget.seconds = time.thread_time() - start
    # An engine has no attributes to capture, so one that gives no state keeps its whole journal.
    elif state.engine is None or own_state.get(state.engine, state.begun) is not None:
        tracking.request, tracking.wants_sketch = episode_start, False


@contextlib.contextmanager
def around_reset(state: EnvState, automatic: bool) -> Iterator[None]:
    """Takes the restore point or the sketch that was requested."""
    tracking, start = state.tracking, time.thread_time()
    state.release_kernel()
    assert tracking.request is not None
    position = Position(tracking.request.steps + state.length, tracking.request.events)
    tracking.request = point = None
    with contextlib.suppress(Exception):  # this is no fault of the env, and the last point holds
        if tracking.wants_sketch and (sketcher := tracking.sketcher) is not None:
            tracking.sketcher = None  # so that it is not tried again, if it fails
            values = sketcher.read(layers(state.env))
            guess = _take(state, "opening" if automatic else "between", sketcher.known)
            tracking.sketch, tracking.sketcher = Sketch(guess, position, sketcher, values), sketcher
            tracking.sketch_budget.seconds = time.thread_time() - start
        else:
            point = _before_reset(state, automatic)
    seconds = time.thread_time() - start
    yield
    start = time.thread_time()
    with contextlib.suppress(Exception):
        if point is not None:
            point.digests = _digests_of_the_rest(layers(state.env), point)
            tracking.offer, tracking.sketcher = Offer(point, position), Sketcher(point.attributes)
            tracking.point_budget.seconds = seconds + time.thread_time() - start


def go_to(state: EnvState, point: RestorePoint, shared: Container[int] = ()) -> None:
    """Puts an env that has just been built at a restore point. It raises whatever the env does.

    Args:
        shared: The ids of objects that other envs hold too, and which must not be overwritten.
    """
    stack, baseline = layers(state.env), state.tracking.baseline
    _make_generator(stack[-1])
    attributes.capture(stack, baseline)
    later = set_attributes(state, point.given)
    state.settings.options, state.settings.autoreset = point.options, point.autoreset
    state.begun, state.first_seed = point.kind != "built", point.first_seed
    if state.begun and state.engine is not state.env:
        # An env may set things up at its first reset, and some wrappers insist on one.
        state.reset(point.first_seed)
    set_attributes(state, later)
    restore(stack, point.attributes, baseline, shared)
    for layer, own in zip(reversed(stack), reversed(point.own), strict=True):
        if own is not None:
            state.run(own_state.put, layer, own)
    if state.generators is not None and point.generators is not None:
        state.generators.load(point.generators)
    if state.draws is not None and point.draws is not None:
        state.draws.generator, state.draws.pinned = plain.loads(point.draws)
    state.total, state.length = point.total, point.length
    state.tracking.edited = point.edited


def set_attributes(state: EnvState, given: dict[str, Frozen]) -> dict[str, Frozen]:
    """Repeats the user's ``set_attr`` calls. Returns those whose name the env does not have yet."""
    lacking = {}
    for name, value in given.items():
        if isinstance(CheckAttr(name).apply(state), Failure):
            lacking[name] = value
        elif isinstance(result := SetAttr(name, value).apply(state), Failure):
            raise result.exception()
    return lacking


def describe(state: EnvState) -> Description:
    """The env as it is now, in a form that another process can compare with its own instance."""
    state.sync_wrappers()
    stack, rendered = layers(state.env), state.tracking.rendered
    captured = attributes.capture(stack, _baseline(state))
    return Description(captured, digests(stack, captured), _generators(state), rendered)


def unlike(state: EnvState, expected: dict[Path, bytes], rendered: bool) -> list[Path]:
    """The attributes that do not have these digests.

    Args:
        rendered: The digests are of an env that was drawn, so whatever drawing changes is ignored.
    """
    stack = layers(state.env)
    paths = mismatches(expected, stack)
    if paths and rendered:
        before = digests(stack, attributes.Attributes())
        with contextlib.suppress(Exception):
            picture(state.env)
        after = digests(stack, attributes.Attributes())
        paths = [path for path in paths if before.get(path) == after.get(path)]
    return paths


def _before_reset(state: EnvState, automatic: bool = False) -> RestorePoint:
    return _take(state, "opening" if automatic else "between" if state.begun else "built")


def _snapshot(state: EnvState, level: int) -> RestorePoint | None:
    """A point at this very moment, if the env has ``get_state`` and no wrapper hides any state."""
    stack = layers(state.env)
    if not state.begun or not own_state.offers_state(stack[-1]):
        return None
    point = right_now(state, level)
    if any(point.own[index] is None for index in {*point.attributes.missed, -1}):
        return None
    point.digests = _digests_of_the_rest(stack, point)
    return point


def _make_generator(core: Any) -> None:
    """Makes ``np_random`` now. Otherwise an unseeded reset would make one that no point holds."""
    if isinstance(getattr(type(core), "np_random", None), property):
        with contextlib.suppress(Exception):
            _ = core.np_random


def _take(
    state: EnvState, kind: PointKind, known: attributes.Attributes | None = None
) -> RestorePoint:
    stack, draws, settings = layers(state.env), state.draws, state.settings
    if not state.begun:
        _make_generator(stack[-1])
    captured = known or attributes.capture(stack, _baseline(state))
    own: list[bytes | None] = []
    for layer in stack:
        try:
            own.append(own_state.get(layer, state.begun))
        except own_state.Misleading:
            own.append(None)
            restore(stack, captured, state.tracking.baseline)
    return RestorePoint(
        kind,
        [type(layer).__name__ for layer in stack],
        captured,
        own,
        dict(settings.attributes),
        settings.options,
        settings.autoreset,
        state.first_seed,
        None if draws is None else plain.dumps((draws.generator, draws.pinned)),
        bare_engine=state.engine is state.env,
        drawn=state.tracking.rendered,
        build_seed=None if state.generators is None else state.generators.build_seed,
        generators=_generators(state),
        edited=state.tracking.edited,
    )


def _baseline(state: EnvState) -> attributes.Baseline:
    """Once an env has been reset or changed, it no longer shows what its constructor made."""
    baseline = state.tracking.baseline
    baseline.taken |= state.begun or bool(state.settings.attributes)
    return baseline


def _generators(state: EnvState) -> bytes | None:
    return None if state.generators is None else state.generators.dumps()


def _digests_of_the_rest(stack: list[Any], point: RestorePoint) -> dict[Path, bytes]:
    """Digests of the attributes that neither the point nor a layer's ``get_state`` covers."""
    return {
        path: digest
        for path, digest in digests(stack, point.attributes).items()
        if not own_state.vouches(stack[path[0]], point.own[path[0]])
    }
