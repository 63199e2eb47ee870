"""Whether a value fits a space: shapes, exact casts, ranges and NaN."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from typing import Any, SupportsFloat

import numpy as np
from gymnasium import spaces

from envloom._data.layout import ARRAY_SPACES, Array, Layout, Space
from envloom._util.errors import BadValue
from envloom._util.old_versions import OneOf

_EXACT_IN_FLOAT64 = 2**53


def is_nothing(value: Any) -> bool:
    """Whether this is ``None`` or an empty container, which envs give for "no" and for no info."""
    return value is None or (isinstance(value, dict | list | tuple | set | str) and not value)


def as_numbers(value: Any, name: str) -> Array:
    """A number, list, NumPy array, tensor or JAX array as a NumPy array of real numbers."""
    try:
        array = np.asarray(_on_host(value))
        if array.dtype.kind == "O":
            array = np.asarray(array.tolist())
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadValue(f"{name} is not an array of numbers ({error})") from None
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.name.startswith(("bfloat", "float8")):
        return array.astype(np.float32)
    raise BadValue(f"{name} must hold real numbers that fit in 64 bits, got {value!r:.80}")


def _on_host(value: Any) -> Any:
    torch = sys.modules.get("torch")  # if nobody has imported it, this is no tensor
    if torch is None:
        return value
    if isinstance(value, torch.Tensor):
        narrow = value.is_floating_point() and value.element_size() < 4
        return (value.float() if narrow else value).numpy(force=True)
    if isinstance(value, list | tuple) and not {*map(type, value)} <= {int, float}:
        return [_on_host(item) for item in value]
    return value


def fit(value: Any, shape: tuple[int, ...], dtype: np.dtype[Any], name: str) -> Array:
    """``value`` as an array of this shape and dtype, which may be ``value`` itself.

    Nothing is broadcast. A cast to a float type may round but not overflow; any other is exact.
    """
    array = value if type(value) is np.ndarray else as_numbers(value, name)
    if array.shape != shape:
        raise BadValue(f"{name} must have shape {shape}, got {array.shape}")
    if array.dtype == dtype:
        return array
    array = as_numbers(array, name)
    if np.can_cast(array.dtype, dtype) or not array.size:
        return array.astype(dtype)
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            result = array.astype(dtype)
        refuse(np.isinf(result) & np.isfinite(array), array, f"{name} overflows {dtype}")
        return result
    if array.dtype.kind == "f":
        whole = np.isfinite(array) & (array == np.floor(array))
        refuse(~whole, array, f"{name} must hold whole numbers")
        if isinstance(value, list | tuple) and float(np.abs(array).max()) >= _EXACT_IN_FLOAT64:
            array = np.array(value, dtype=object)  # NumPy has rounded the list's large ints
    low, high = integer_range(dtype)
    if int(array.min()) < low or int(array.max()) > high:
        exact = array.astype(object)
        refuse((exact < low) | (exact > high), array, f"{name} must fit {dtype}")
    return array.astype(dtype)


def fit_loosely(value: Any, shape: tuple[int, ...], dtype: np.dtype[Any], name: str) -> Array:
    """A more tolerant ``fit``, for what an env returns.

    The value may have extra or missing axes of length 1, since a reshape then moves no element.
    It may also hold numbers that NumPy has no type for, such as a ``Decimal``.
    """
    try:
        return fit(value, shape, dtype, name)
    except BadValue:
        array = any_numbers(value, name, whole=dtype.kind != "f")
    if not (_has_spare_axes(array.shape, shape) or _has_spare_axes(shape, array.shape)):
        raise BadValue(f"{name} must have shape {shape}, got {array.shape}")
    # From a list, `fit` reads large ints exactly.
    exact = isinstance(value, list | tuple) and array.dtype.kind == "f" and dtype.kind != "f"
    source = _native(value, name, whole=True) if exact else array
    return fit(source, array.shape, dtype, name).reshape(shape)


def any_numbers(value: Any, name: str, whole: bool = False) -> Array:
    """As ``as_numbers``, but also for a ``Decimal``, a ``Fraction`` and other kinds of real number.

    Args:
        whole: Such numbers become ints, and are refused if that would change them.
    """
    try:
        return as_numbers(value, name)
    except BadValue:
        return as_numbers(_native(value, name, whole), name)


def _native(value: Any, name: str, whole: bool) -> Any:
    """Nested lists, in which each real number of another kind has become a float or an int."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_native(item, name, whole) for item in value]
    if hasattr(value, "shape") or not isinstance(value, SupportsFloat) or isinstance(value, float):
        return value
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if math.isinf(number) and value != number:
        raise BadValue(f"{name} overflows float64")
    if not (whole and math.isfinite(number)):
        return number
    integer: object = math.floor(value)
    if integer != value:
        raise BadValue(f"{name} must hold whole numbers, got {value}")
    return integer


def _has_spare_axes(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether ``shape`` becomes ``other`` by losing axes of length 1, or is equal to it."""
    left = list(other)
    for length in shape:
        if left[:1] == [length]:
            del left[0]
        elif length != 1:
            return False
    return not left


def integer_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    """The least and the greatest value of an integer or bool dtype."""
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def has_nan(array: Array) -> bool:
    """For float arrays. ``argmax`` stops at a NaN, in a fifth of the time of ``isnan().any()``."""
    if not array.size:
        return False
    peak = array.item(array.argmax())
    return bool(peak != peak)


def refuse_nan(array: Array, name: str) -> None:
    if array.dtype.kind == "f" and has_nan(array):
        refuse(np.isnan(array), array, f"{name} must not hold NaN")


def refuse(bad: Any, array: Array, rule: str) -> None:
    """Raises ``BadValue`` with the first element of ``array`` where ``bad`` is true, if any is."""
    if np.any(bad):
        index = tuple(int(i) for i in np.unravel_index(np.argmax(bad), array.shape))
        raise BadValue(f"{rule}, got {array[index]}", index)


def discrete_bounds(space: Space) -> tuple[Any, Any] | None:
    """The least and the greatest values of a space of integers; ``None`` for floats."""
    if isinstance(space, spaces.Discrete):
        return space.start, space.start + (space.n - 1)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + (space.nvec - 1)
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    if isinstance(space, spaces.Box) and np.dtype(space.dtype).kind != "f":
        return space.low, space.high
    return None


def refuse_out_of_range(array: Array, space: Space, name: str) -> None:
    bounds = discrete_bounds(space)
    if bounds is not None:
        refuse((array < bounds[0]) | (array > bounds[1]), array, f"{name} must lie in {space}")


def arrays_within(space: Space, value: Any, name: str) -> Iterator[tuple[Array, Space, str]]:
    """Checks the form of any value, and yields each array in it with its space and name.

    A space class of the user's own is opaque: its values pass as they are.
    """
    if isinstance(space, ARRAY_SPACES):
        yield fit(value, space.shape or (), np.dtype(space.dtype), name), space, name
    elif isinstance(space, spaces.Text):
        if not isinstance(value, str):
            raise BadValue(f"{name} must be a str, got {type(value).__name__}")
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        layout = Layout(space, name)
        for leaf, part in zip(layout.leaves, layout.split(value), strict=True):
            yield from arrays_within(leaf.space, part, leaf.name)
    elif isinstance(space, OneOf):
        count = len(space.spaces)
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise BadValue(f"{name} must be a pair (index, value), got {value!r:.80}")
        if not isinstance(value[0], int | np.integer) or not 0 <= value[0] < count:
            raise BadValue(f"{name}[0] must be an index below {count}, got {value[0]!r:.80}")
        yield from arrays_within(space.spaces[value[0]], value[1], f"{name}[1]")
    elif isinstance(space, spaces.Sequence):
        if space.stack:
            yield from _stacked(space.feature_space, value, name)
        else:
            yield from _items(space.feature_space, value, name)
    elif isinstance(space, spaces.Graph):
        if not isinstance(value, spaces.GraphInstance):
            raise BadValue(f"{name} must be a GraphInstance, got {type(value).__name__}")
        if value.nodes is not None:
            yield from _stacked(space.node_space, value.nodes, f"{name}.nodes")
        if value.edges is not None and space.edge_space is not None:
            yield from _stacked(space.edge_space, value.edges, f"{name}.edges")


def _items(space: Space, values: Any, name: str) -> Iterator[tuple[Array, Space, str]]:
    if not isinstance(values, tuple | list | np.ndarray):
        raise BadValue(f"{name} must be a sequence, got {type(values).__name__}")
    for index, item in enumerate(values):
        yield from arrays_within(space, item, f"{name}[{index}]")


def _stacked(space: Space, value: Any, name: str) -> Iterator[tuple[Array, Space, str]]:
    """Any number of values of ``space``, with a leading axis on each leaf."""
    layout = Layout(space, name)
    for leaf, part in zip(layout.leaves, layout.split(value), strict=True):
        if leaf.shapeless:
            yield from _items(leaf.space, part, leaf.name)
            continue
        array = as_numbers(part, leaf.name)
        count = len(array) if array.ndim else 1
        if count:
            yield fit(array, (count, *leaf.shape), leaf.dtype, leaf.name), leaf.space, leaf.name
