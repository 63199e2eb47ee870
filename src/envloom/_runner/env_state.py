"""One env, with everything that its runner keeps about it."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NoReturn

import gymnasium

from envloom._data.layout import Array
from envloom._data.levels import LevelDraws
from envloom._envs.engine import Engine
from envloom._envs.isolation import OwnGenerators
from envloom._envs.layers import get_time_limit, layers, past_stock_wrappers, set_elapsed_steps
from envloom._envs.recipe import GymEnv
from envloom._render.picture import frame_rate, picture
from envloom._render.recording import Recorder
from envloom._runner.mask_method import WithMask, masking_layer
from envloom._runner.plan import Plan
from envloom._runner.watchdog import PHASES, Phase
from envloom._state.attributes import Baseline
from envloom._state.history import Offer, Position
from envloom._state.sketch import Sketch, Sketcher
from envloom._util.errors import EnvError
from envloom._util.frozen import Frozen, thaw

_NO_LIMIT = 2**62


class IsAbsent(Exception):
    """An absent env was stepped or reset."""


class AbsentEnv(gymnasium.Env[Any, Any]):
    """Holds the place of an env that was lost with its worker, until it is restored."""

    def step(self, *_: Any, **__: Any) -> NoReturn:
        raise IsAbsent

    reset = step


@dataclass(slots=True)
class Settings:
    """What the user has set for one env."""

    autoreset: bool
    options: Frozen = None  # for every later reset
    attributes: dict[str, Frozen] = field(default_factory=dict)  # in the order of their last change


@dataclass(slots=True)
class Budget:
    """Keeps some recurring work to a small share of the process's time."""

    seconds: float = 0.0  # that the work took last time
    begun_at: float = 0.0

    def allows(self, now: float, patience: float) -> bool:
        """Whether ``patience`` times the last cost has gone by. If so, the wait starts again."""
        if allowed := now >= self.begun_at + patience * self.seconds:
            self.begun_at = now
        return allowed


@dataclass(slots=True)
class Tracking:
    """What ``restore_points`` keeps about one env, so that it can be saved or restarted.

    Attributes:
        baseline: The attributes as the constructor left them.
        rendered: The env has been drawn, which may have left attributes that no replay makes.
        read_only_calls: For each method, how many calls in a row have changed nothing.
        position: Where the caller's journal stood when it last asked for a restore point.
        request: Set while the journal wants a restore point at the next reset. It is where the
            journal stood when this episode began, plus any events since.
        wants_sketch: That request is for a sketch, which is cheaper.
        offer: A new restore point, which the journal has not collected yet.
        edited: A ``call`` may have changed its parameters, so no snapshot of it is a mere copy.
        copier: Its ``copies.Copier``, or false if it has none. ``None`` until one is looked for.
    """

    baseline: Baseline = field(default_factory=Baseline)
    rendered: bool = False
    read_only_calls: Counter[str] = field(default_factory=Counter)
    position: Position = Position(0, 0)  # noqa: RUF009 (a tuple)
    request: Position | None = None
    wants_sketch: bool = False
    offer: Offer | None = None
    edited: bool = False
    copier: Any = None
    sketcher: Sketcher | None = None
    sketch: Sketch | None = None
    point_budget: Budget = field(default_factory=Budget)
    sketch_budget: Budget = field(default_factory=Budget)


class StepFields:
    """What the loop reads or writes at every step. As a base class, it costs no second lookup."""

    __slots__ = ("engine", "id", "length", "limit", "row", "step_mark", "target", "total", "vector")
    id: int
    engine: Engine | None  # the innermost env, if it is Atari's or Procgen's
    total: float  # the return of the episode so far
    length: int
    step_mark: int  # the value of the mark while this env steps
    target: Any  # the layer that the loop steps
    limit: int  # the length at which the loop truncates, in place of a TimeLimit that it skips
    vector: Any  # its observation in the table, if that is 1-D: see ObsWriter.vectors
    row: Array | None  # its observation in the table, if an engine draws straight into it


class EnvState(StepFields):
    """One env of a runner.

    Attributes:
        generators: Its own global generators, with ``isolate_random``.
        draws: Draws its levels, if the batch has any.
        begun: It has been reset, and ``first_seed`` is the seed that it got then.
        fault: Why its last row is marked as a fault, until the caller has asked.
        on_release: Set while a kernel stands in for the env's own code: see ``release_kernel``.
    """

    def __init__(
        self, env_id: int, env: GymEnv, plan: Plan, generators: OwnGenerators | None = None
    ) -> None:
        self.id, self.env, self.generators = env_id, env, generators
        self.engine = env.unwrapped if isinstance(env.unwrapped, Engine) else None
        self.total, self.length = 0.0, 0
        self.step_mark = env_id * PHASES + int(Phase.STEP)
        self.vector = self.row = None
        self.settings, self.tracking = Settings(plan.autoreset), Tracking()
        self.draws = None if plan.levels is None else LevelDraws(plan.levels)
        self.begun = False
        self.first_seed: int | None = None
        self.recorder: Recorder | None = None
        self.fault: EnvError | None = None
        self.on_release: Callable[[], None] | None = None
        self._has_default_options = _has_default_options(*map(type, layers(env)))
        self._masking_layer = masking_layer(env)
        self._time_limit: Any = None
        self.sync_wrappers()

    @property
    def absent(self) -> bool:
        return isinstance(self.env, AbsentEnv)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls into the env, with its own global generators in place if it has any."""
        if self.generators is None:
            return function(*args, **kwargs)
        return self.generators.run(function, *args, **kwargs)

    def reset(self, seed: int | None) -> Any:
        """Calls the env's own ``reset``, with the options that the user has set."""
        options, env = self.settings.options, self.env
        if self._masking_layer is not None:
            env = self._with_mask(env)
        if seed is not None and self.generators is not None:
            self.generators.seed(seed)
        if options is None and self._has_default_options:
            return self.run(env.reset, seed=seed)
        if self.generators is None:  # saves a call, which counts where episodes are short
            return env.reset(seed=seed, options=thaw(options))
        return self.run(env.reset, seed=seed, options=thaw(options))

    def start_recording(self, plan: Plan) -> None:
        """Does nothing unless the plan names this env."""
        if plan.record is not None and self.id in plan.record.env_ids and not self.absent:
            self.recorder = Recorder(plan.record, self.id, frame_rate(self.env))
            self.tracking.rendered = True
            self.sync_wrappers()
            if self.begun:  # it was loaded or restored, so a new file starts in mid-episode
                self.recorder.start(picture(self.env))

    def skip_wrappers(self) -> None:
        """Lets the loop step past Gymnasium's stock wrappers, where that changes no result."""
        self.sync_wrappers()
        # An engine's episode length runs on after a lost life, but a TimeLimit's count does not.
        if self.engine is None and self.recorder is None:
            inner, self._time_limit = past_stock_wrappers(self.env, self.length)
            self.target = self._isolated(self._with_mask(inner))
            if self._time_limit is not None:
                _, self.limit = get_time_limit(self._time_limit)

    def sync_wrappers(self) -> None:
        """Ends the skipping, and brings the wrappers up to date. Call it before using ``env``."""
        self.release_kernel()
        if self._time_limit is not None:
            set_elapsed_steps(self._time_limit, self.length)
        self.target = self._isolated(self._with_mask(self.env))
        if self.recorder is not None:
            self.target = _Recorded(self.target, self.env, self.recorder)
        self.limit, self._time_limit = _NO_LIMIT, None

    def release_kernel(self) -> None:
        """Gives the env its state and its own methods back, if a kernel has them."""
        if (release := self.on_release) is not None:
            self.on_release = None
            release()

    def _with_mask(self, layer: Any) -> Any:
        return layer if self._masking_layer is None else WithMask(layer, self._masking_layer)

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


class _Recorded:
    """The loop steps this in place of a recorded env, so that the other envs pay nothing."""

    def __init__(self, target: Any, env: GymEnv, recorder: Recorder) -> None:
        self._target, self._env, self._recorder = target, env, recorder

    def step(self, action: Any) -> Any:
        result = self._target.step(action)
        self._recorder.add(picture(self._env))
        return result
