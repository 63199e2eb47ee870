"""Builds the program that the compiled step follows for one env, and tells when it is stale."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import operator
from typing import Any, NamedTuple

import mujoco
import numpy as np

from envloom._data.layout import Array
from envloom._kernels import exact
from envloom._kernels.gymnasium_internals import private
from envloom._kernels.kernel import Unsupported
from envloom._kernels.mujoco import mujoco_internals, step
from envloom._kernels.stock import NUMPY_NUMBERS, PYTHON_NUMBERS, number

_NUMBERS = (*PYTHON_NUMBERS, *NUMPY_NUMBERS, np.float32)
_STORES: dict[type, int] = {np.float32: step.FLOAT32, np.int64: step.INT64, int: step.INT64}
_getter = functools.cache(operator.attrgetter)  # one for all envs stays in the processor's cache
ANYWHERE = (-math.inf, math.inf)


class Part(NamedTuple):
    """Some float64 values, to be read after each step. One with the shape ``()`` is a scalar.

    Attributes:
        source: A view of the values, which must not be a copy.
        other: What ``step.MINUS`` takes away.
        kind: The type in which it is summed, or that it has in an info if it is no array there.
    """

    source: Array
    operation: int = step.COPY
    other: Array | None = None
    bounds: tuple[float, float] = ANYWHERE
    kind: type = np.float64


class Program:
    """A task of ``tasks`` fills it in. It keeps alive all that its record has an address of.

    It must keep no reference to the env once it is finished, since it lives as long as the env.

    Attributes:
        obs: The parts of the observation, in order.
        info: The part for each key of the info, in order.
        limits: The parts whose values lie strictly within their bounds while the env is healthy.
        seen: Each attribute of the env that was read, with its value then.
    """

    def __init__(self, env: Any) -> None:
        self.obs: list[Array | Part] = []
        self.info: dict[str, Array | Part] = {}
        self.limits: list[Part] = []
        self.reward_type: type = np.float64
        self.seen: dict[str, Any] = {}
        self._env = env
        self._mutable: tuple[tuple[Any, list[Any]], ...] = ()
        self._weights: dict[str, str] = {}  # for the name of an attribute, its field
        self._sums: list[tuple[Any, ...]] = []
        self._kept: list[Any] = []
        self._record = np.zeros((), step.PROGRAM)
        self.address = self._record.ctypes.data
        self.model = model = self.attribute("model", mujoco.MjModel)
        self.data = data = self.attribute("data", mujoco.MjData)
        if (model.nq, model.nu, model.nbody) != (len(data.qpos), len(data.ctrl), len(data.xpos)):
            raise Unsupported("its data was made for another model")
        frames = self.attribute("frame_skip", int, np.int64)
        self._weights["frame_skip"] = "frame_skip"
        self._call = call = mujoco_internals.new_call(model, data, frames)
        self.set(
            simulator=mujoco_internals.simulator(),
            call=call.ctypes.data,
            raise_failure=functools.partial(mujoco_internals.raise_failure, call),
            call_binding=functools.partial(mujoco_internals.call_binding, model, data, call),
            timestep=_address(model.opt.gravity) - _timestep_to_gravity(),
            frame_skip=number(frames, "frame_skip"),
            ctrl=data.ctrl,
            scratch=np.zeros(exact.STACK_SIZE + max(model.nu, data.cfrc_ext.size)),
            fused_dot=exact.dot_is_fused(),
            fused_einsum=exact.einsum_is_fused(),
            if_healthy=-0.0,  # which changes no number that it is added to
        )

    def attribute(self, name: str, *kinds: type) -> Any:
        """Reads an attribute of the env, which must have exactly one of these types."""
        self.seen[name] = value = private(self._env, name)
        if type(value) not in kinds:
            kind = type(value).__name__
            raise Unsupported(f"{name} must be a {kinds[0].__name__}, got the {kind} {value!r:.80}")
        return value

    def flag(self, name: str) -> Any:
        return self.attribute(name, bool)

    def number(self, name: str) -> Any:
        """Returns it in its own type, on which the type of a product depends."""
        number(value := self.attribute(name, *_NUMBERS), name, _NUMBERS)
        return value

    def weight(self, field: str, source: str | float) -> Any:
        """Sets a field to the attribute that ``source`` names, or to a constant. Returns that."""
        if not isinstance(source, str):
            self._record[field] = source
            return source
        self._weights[source], self._record[field] = field, self.number(source)
        return self.seen[source]

    def bounds(self, name: str) -> tuple[float, float]:
        pair = self.attribute(name, tuple, list, np.ndarray)
        if type(pair) is not tuple:
            self._mutable += ((pair, [*pair]),)
        low, high = (
            float(x) if type(x) in _NUMBERS and math.isinf(x) else number(x, name, _NUMBERS)
            for x in pair
        )
        return low, high

    def set(self, **fields: Any) -> None:
        """Sets fields of the record. For an array or a function, it stores the address."""
        for name, value in fields.items():
            self._kept.append(value)
            if isinstance(value, np.ndarray):
                value = _address(value)
            self._record[name] = id(value) if callable(value) else value

    def term(self, name: str) -> Array:
        """A view of a field that the step fills in."""
        return self._record[name]

    def add_up(self, name: str, part: Part, *, after: bool = True) -> None:
        """Has the step sum a part into a field, before the simulation or after it."""
        self._sums.append(_row(part, _address(self.term(name)), after))

    def obs_size(self) -> int:
        return sum(_as_part(part).source.size for part in self.obs)

    def info_form(self) -> tuple[tuple[str, type, tuple[int, ...]], ...]:
        """The key, type and shape of each value of the info."""
        parts = zip(self.info, map(_as_part, self.info.values()), strict=True)
        return tuple((key, part.kind, part.source.shape) for key, part in parts)

    def finish(self, info: np.dtype[Any]) -> None:
        """Writes the tables of parts, for an info that is stored in this dtype."""
        sizes = (_as_part(part).source.nbytes for part in self.obs)
        fields: Any = info.fields
        results = [*map(_row, self.obs, itertools.accumulate(sizes, initial=0))]
        results += [_row(part, fields[key][1], 1) for key, part in self.info.items()]
        limits = [_row(part, 0) for part in self.limits]
        for name, rows in (("result", results), ("sum", self._sums), ("limit", limits)):
            self.set(**{f"{name}s": np.array(rows, step.PART), f"{name}_count": len(rows)})
        self._read, self._values = _getter(*self.seen), tuple(self.seen.values())
        del self._env

    def fits(self, env: Any) -> bool:
        """Whether the env still has the attributes from which this was built.

        They are compared by identity, which is fast, and tells ``1`` from ``np.float64(1)``.
        """
        for pair, items in self._mutable:
            if [*pair] != items:
                return False
        return all(map(operator.is_, self._read(env), self._values))

    def read_reset(self, env: Any) -> None:
        """Readies ``step.reset``, for as long as nobody changes the env."""
        noise = number(private(env, "_reset_noise_scale"), "_reset_noise_scale", (float, int))
        for index, name in enumerate(("qpos", "qvel")):
            start, values = getattr(env, f"init_{name}"), getattr(self.data, name)
            if type(start) is not np.ndarray or start.shape != values.shape or noise <= 0:
                raise Unsupported(f"init_{name} or its noise is unusual")
            self._record["starts"][index] = _address(start), _address(values), len(values)
        self._record["noise"] = noise

    def follow_numbers(self, env: Any) -> bool:
        """Takes on new weights or a new ``frame_skip``, and returns whether it then fits the env.

        A curriculum may change one at every step, and a new program costs more than a step.
        """
        for name, field in self._weights.items():
            value = private(env, name)
            if value is not self.seen[name] and type(value) is type(self.seen[name]):
                self._record[field], self.seen[name] = number(value, name, _NUMBERS), value
                self._values = tuple(self.seen.values())
        self._call["frames"] = self.seen["frame_skip"]
        return self.fits(env)


def _as_part(values: Array | Part) -> Part:
    return values if isinstance(values, Part) else Part(values)


def _row(values: Array | Part, target: int, stage: int = 0) -> tuple[Any, ...]:
    """An item of ``step.PART``."""
    source, operation, other, bounds, kind = _as_part(values)
    other_at, store = 0 if other is None else _address(other), _STORES.get(kind, step.FLOAT64)
    return _address(source), source.size, operation, other_at, store, stage, target, *bounds


def _address(array: Array) -> int:
    if array.dtype not in (np.float64, step.PART) or not array.flags.c_contiguous:
        raise Unsupported(f"its arrays must be contiguous and float64, got {array!r:.80}")
    return array.ctypes.data


@functools.cache
def _timestep_to_gravity() -> int:
    """How many bytes ``opt.timestep`` lies before ``opt.gravity``, which has a public address.

    A callback may change the timestep in the middle of a step, so it too is read by its address.
    The distance differs between MuJoCo's versions, so it is found by a search for a known value.
    """
    model = mujoco.MjModel.from_xml_string("<mujoco/>")
    model.opt.timestep = marker = 0.123456789
    for distance in range(8, 256, 8):  # the model's sizes come first, and take more room than this
        if ctypes.c_double.from_address(_address(model.opt.gravity) - distance).value == marker:
            return distance
    raise Unsupported(f"the options of MuJoCo {mujoco.__version__} have an unknown layout")
