"""One env of a shard, and what the stepping loop keeps for it."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn

import gymnasium

from envloom._backends.protocol import Failure, Plan
from envloom._data.layout import UNROUNDED_ACTION, Array
from envloom._data.levels import LevelDraws
from envloom._envs.engine import Engine
from envloom._envs.isolation import OwnGenerators
from envloom._envs.layers import layers, past_stock_wrappers
from envloom._envs.recipe import GymEnv
from envloom._render.picture import frame_rate, picture
from envloom._render.recording import Recorder
from envloom._runner.operations import attempt
from envloom._runner.watchdog import PHASES, Phase
from envloom._state.attributes import Baseline
from envloom._state.history import CHANGES, Offer, Position
from envloom._state.sketch import Sketch, Sketcher
from envloom._util.errors import EnvError
from envloom._util.frozen import Frozen, thaw

_NO_LIMIT = 2**62


class Gone(Exception):
    pass


class Absent(gymnasium.Env[Any, Any]):
    """Holds the place of an env that has been lost, until it is brought back."""

    def step(self, *_: Any, **__: Any) -> NoReturn:
        raise Gone

    reset = step


@dataclass(slots=True)
class Budget:
    """Keeps some recurring work to a small share of the processor's time."""

    seconds: float = 0.0  # that it took last time
    begun_at: float = 0.0

    def allows(self, now: float, patience: float) -> bool:
        """Whether the process has worked for ``patience`` times as long since it last did."""
        if allowed := now >= self.begun_at + patience * self.seconds:
            self.begun_at = now
        return allowed


@dataclass(slots=True, init=False)
class EnvState:
    id: int
    env: GymEnv
    engine: Engine | None
    draws: LevelDraws | None
    options: Frozen
    autoreset: bool
    total: float  # of the episode so far
    length: int
    stepping: int  # its mark while it steps
    vector: Any  # see ObsWriter.vectors
    row: Array | None  # its observation in the table, where an engine may draw
    target: Any  # the layer that the loop steps
    limit: int  # the length at which the loop truncates, in place of a skipped TimeLimit
    recorder: Recorder | None
    begun: bool  # it has been reset
    first_seed: int | None
    given: dict[str, Frozen]  # by set_attr, in the order of their last change
    baseline: Baseline
    generators: OwnGenerators | None  # under isolate_random
    drawn: bool  # it has been rendered
    readers: Counter[str]  # for each method, the calls in a row that have changed nothing
    wish: Position | None  # the journal wants an anchor, and stood here when the episode began
    offer: Offer | None
    position: Position  # where the journal stood when it last asked
    anchoring: Budget
    sketching: Budget
    sketcher: Sketcher | None  # from the last anchor
    sketch: Sketch | None
    wishes_sketch: bool  # and not an anchor
    fault: EnvError | None  # why its last row has FAULT
    _time_limit: Any
    _has_default_options: bool

    def __init__(
        self, env_id: int, env: GymEnv, plan: Plan, generators: OwnGenerators | None = None
    ) -> None:
        self.id, self.env, self.autoreset = env_id, env, plan.autoreset
        self.engine = env.unwrapped if isinstance(env.unwrapped, Engine) else None
        self.draws = None if plan.levels is None else LevelDraws(plan.levels)
        self.options, self.total, self.length = None, 0.0, 0
        self.stepping = env_id * PHASES + int(Phase.STEP)
        self.vector = self.row = self.recorder = self.wish = self.offer = self.fault = None
        self.position, self.anchoring, self.sketching = Position(0, 0), Budget(), Budget()
        self.sketcher, self.sketch, self.wishes_sketch = None, None, False
        self.begun, self.first_seed, self.given = False, None, {}
        self.baseline, self.generators, self.drawn, self.readers = (
            Baseline(),
            generators,
            False,
            Counter(),
        )
        self._has_default_options = _has_default_options(*map(type, layers(env)))
        self._time_limit = None
        self.leave_short_cut()

    @property
    def absent(self) -> bool:
        return isinstance(self.env, Absent)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls into the env, with its own global generators in place if it has any."""
        if self.generators is None:
            return function(*args, **kwargs)
        return self.generators.run(function, *args, **kwargs)

    def reset(self, seed: int | None) -> Any:
        """The env's own ``reset``, with the standing options."""
        if seed is not None and self.generators is not None:
            self.generators.seed(seed)
        if self.options is None and self._has_default_options:
            return self.run(self.env.reset, seed=seed)
        if self.generators is None:  # spared a call, since episodes may be short
            return self.env.reset(seed=seed, options=thaw(self.options))
        return self.run(self.env.reset, seed=seed, options=thaw(self.options))

    def apply(self, operation: str, value: Any) -> Frozen | Failure:
        """An operation that the user asked for. See ``Backend.apply``."""
        result = None
        if operation in ("options", "autoreset"):
            setattr(self, operation, value)
        elif operation == "level":
            assert self.draws is not None
            self.draws.pinned = value
        else:
            self.leave_short_cut()
            self.drawn |= operation == "render"
            if value[0] != UNROUNDED_ACTION:  # which is kept for the shard, and is no attribute
                call = functools.partial(attempt, operation, self.env, *value)
                result = self.run(call) if operation in CHANGES else call()
            if operation == "set" and not isinstance(result, Failure):
                self.given.pop(value[0], None)
                self.given[value[0]] = value[1]
        if operation in CHANGES and self.wish is not None:
            self.wish = Position(self.wish.steps, self.wish.events + 1)
        return result

    def film(self, plan: Plan) -> None:
        """Starts recording, if the plan names this env."""
        if plan.record is not None and self.id in plan.record.env_ids and not self.absent:
            self.recorder, self.drawn = Recorder(plan.record, self.id, frame_rate(self.env)), True
            self.leave_short_cut()
            if self.begun:  # a new file, from the moment that was loaded or restored
                self.recorder.start(picture(self.env))

    def take_short_cut(self) -> None:
        """Steps past Gymnasium's stock wrappers from now on, where that changes nothing."""
        self.leave_short_cut()
        # An engine's length runs on across lives, and a TimeLimit's not.
        if self.engine is None and self.recorder is None:
            inner, self._time_limit = past_stock_wrappers(self.env, self.length)
            self.target = self._isolated(inner)
            if self._time_limit is not None:
                self.limit = self._time_limit._max_episode_steps

    def leave_short_cut(self) -> None:
        """Brings the wrappers up to date. It must come before anything else looks at the env."""
        if self._time_limit is not None:
            self._time_limit._elapsed_steps = self.length
        target = self._isolated(self.env)
        self.target = target if self.recorder is None else _Filmed(target, self.env, self.recorder)
        self.limit, self._time_limit = _NO_LIMIT, None

    def _isolated(self, layer: Any) -> Any:
        if self.generators is None:
            return layer
        return SimpleNamespace(step=functools.partial(self.generators.run, layer.step))


@functools.lru_cache(maxsize=256)
def _has_default_options(*kinds: type) -> bool:
    """Whether ``reset`` has a default such as ``options={}``, and so may fail on ``None``."""
    for kind in kinds:
        with contextlib.suppress(KeyError, TypeError, ValueError):  # it passes **kwargs on
            default = inspect.signature(kind.reset).parameters["options"].default  # type: ignore[attr-defined]
            return isinstance(default, Mapping)
    return False


class _Filmed:
    """Stepped in place of a recorded env, so that the others pay nothing."""

    def __init__(self, target: Any, env: GymEnv, recorder: Recorder) -> None:
        self._target, self._env, self._recorder = target, env, recorder

    def step(self, action: Any) -> Any:
        result = self._target.step(action)
        self._recorder.add(picture(self._env))
        return result
