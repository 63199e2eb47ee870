"""A digest of all that can be seen in a value, plain or not, which two processes can compare."""

from __future__ import annotations

import copyreg
import ctypes
import enum
import gc
import hashlib
import io
import math
import os
import pickle
import queue
import types
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from envloom._state.walk import GENERATORS, SCALARS, has_no_state, parts
from envloom._util import plain

_SCALARS = (bool, int, float, complex, str, bytes, np.generic)
_VALUES_AN_OBJECT = 1000  # of an array, that count for each object of a limited effort


class _SetHeader(ctypes.Structure):
    """CPython's ``PySetObject``. ``finger`` is where the next ``pop`` starts to look."""

    _fields_ = [(name, ctypes.c_ssize_t) for name in ("fill", "used", "mask", "_", "__", "finger")]


def _header(members: set[Any]) -> _SetHeader:
    return _SetHeader.from_address(id(members) + object.__basicsize__)


def was_popped(members: set[Any]) -> bool:
    """If so, its order matters, and no copy of it would give its members in the same order."""
    header = _header(members)
    return bool(header.finger) or header.used != len(members)  # the latter on an unknown Python


def fingerprint(
    value: Any, known: Mapping[int, Any] | None = None, effort: float = math.inf
) -> bytes | None:
    """``None`` if it holds things that cannot be looked into, such as pictures, and nothing else.

    Whatever pickle's protocol can describe is looked into. No recursion is used, since an env may
    hold a long chain of objects.

    Args:
        known: By id, a name for each object that is compared elsewhere, such as the env itself.
        effort: The most objects to look at.
    """
    digest, todo = hashlib.sha256(), [value]
    numbers: dict[int, tuple[int, Any]] = {}  # with the object, so that its id is not used again
    sets: list[Any] = []  # these wait, so that most of their members have a number by then
    opaque, visible, most_values = False, False, effort * _VALUES_AN_OBJECT
    while (todo or sets) and (effort := effort - 1) > 0:
        if not todo:
            todo += sorted(sets.pop(), key=lambda member: _rank(member, numbers))
            continue
        item = todo.pop()
        if item is None:
            token = b""
        elif isinstance(item, _SCALARS) and not isinstance(item, enum.Enum):
            token, visible = repr(item).encode(errors="replace"), True
        elif id(item) in numbers:
            token = b"@%d" % numbers[id(item)][0]
        elif known and id(item) in known and item is not value:
            token = repr(known[id(item)]).encode()
        elif (seen := _look_into(item, most_values)) is None:
            token, opaque = b"", True  # as None, which is what a cache holds before it is filled
        else:
            form, held = seen
            token, visible = (
                f"{type(item).__name__}{form}".encode(),
                visible or (bool(form) and not held),
            )
            if held and not isinstance(item, tuple | frozenset):  # equal ones are shared by chance
                numbers[id(item)] = len(numbers), item
            if isinstance(held, set | frozenset):
                sets.append(held)
            else:
                todo += held
        digest.update(len(token).to_bytes(8, "little"))
        digest.update(token)
    return digest.digest() if visible or not opaque else None


def quick_fingerprint(value: Any, known: Mapping[int, Any]) -> bytes | None:
    """For constants, which are checked at every anchor. Taxi's table takes 0.6 ms, and not 28."""
    kind = type(value)
    if kind in SCALARS:
        return _short(repr(value).encode(errors="replace"))
    if kind is np.ndarray and value.flags.c_contiguous and value.dtype.kind in "biuf":
        return f"{value.dtype.str}{value.shape}".encode() + _short(
            value.data if value.size else b""
        )
    if isinstance(value, np.dtype):
        return value.str.encode()
    try:
        pickler = _OfBuiltIns(file := io.BytesIO(), 3)  # which reduces a set, and so refuses it
        pickler.fast = True  # equal values give equal bytes, whichever objects they share
        pickler.dump(value)
    except (pickle.PicklingError, ValueError, RecursionError):
        return fingerprint(value, known)
    return _short(file.getbuffer())


def _short(data: Any) -> bytes:
    return hashlib.sha256(data).digest()


class _OfBuiltIns(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, np.number | np.bool_):
            return complex, (obj.dtype.char, obj.item())  # never loaded
        if obj is complex:
            return NotImplemented
        raise pickle.PicklingError


def alike(a: Any, b: Any) -> bool:
    return fingerprint(a) == fingerprint(b)


def _rank(member: Any, numbers: dict[int, tuple[int, Any]]) -> tuple[int, bytes]:
    """A place in its set that does not depend on hashes."""
    if id(member) in numbers:
        return numbers[id(member)][0], b""
    if type(member) in SCALARS:
        return -1, repr(member).encode(errors="replace")
    own = parts(member) or {"": member}
    return -2, b"".join(map(_plain_bytes, own.values()))


def _plain_bytes(value: Any) -> bytes:
    try:
        return plain.dumps(value, 2**16)
    except plain.NotPlain:
        return type(value).__name__.encode()


def _look_into(item: Any, most_values: float) -> tuple[Any, Any] | None:
    """What gives it its form, and what it holds; ``None`` if it shows nothing."""
    kind = type(item)
    if kind is list or kind is tuple:
        return len(item), item
    try:
        if has_no_state(item):
            return None
        return _data(item, most_values) or _code(item) or _engine(item) or _pickled(item)
    except Exception:  # it cannot be pickled, or refuses to be read
        # An iterator such as csv.reader still shows what it reads from.
        return ("", gc.get_referents(item)) if issubclass(kind, Iterator) else None


def _data(item: Any, most_values: float) -> tuple[Any, Any] | None:
    kind = type(item)
    if kind is dict or kind is types.MappingProxyType:
        simple = all(type(key) in (int, str) for key in item)
        return (list(item), [*item.values()]) if simple else (len(item), [*item.items()])
    if isinstance(item, set) and was_popped(item):
        header = _header(item)
        # The hashes of text and of objects, and so their order, differ from one run to the next.
        run = None if len(item) < 2 or all(map(_has_fixed_hash, item)) else os.getpid()
        return (header.fill, header.mask, header.finger, run), list(item)
    if kind is set or kind is frozenset:
        return len(item), item
    if isinstance(item, enum.Enum):
        return item.name, ()
    if isinstance(item, GENERATORS) and (data := _plain_bytes(plain.as_stock(item))):
        return hashlib.sha256(data).hexdigest(), ()
    if kind is memoryview:
        return "", [item.tobytes()]
    if isinstance(item, io.IOBase) and kind not in (io.StringIO, io.BytesIO):
        return _position(item), ()
    if kind is weakref.ref:
        return "", [item()]
    if kind is queue.SimpleQueue:  # which shows nothing of its items
        return (os.getpid() if item.qsize() else "empty"), ()
    if hasattr(kind, "__array__") and hasattr(kind, "columns"):  # a data frame
        return "", [np.asarray(item.columns), *(column for _, column in item.items())]
    if hasattr(kind, "__array__") and not isinstance(item, np.ma.MaskedArray):
        array = np.asarray(item.detach().cpu() if hasattr(item, "detach") else item)
        form = str(array.dtype), array.shape
        more: list[Any] = [*map(np.asarray, getattr(item, "axes", ()))]  # a series' index
        if isinstance(item, np.ndarray) and kind is not np.ndarray:
            more.append(getattr(item, "__dict__", {}))
        if array.size > most_values:
            array = array.flat[:: int(array.size // most_values)]
        if array.dtype.hasobject:
            return form, [*array.ravel().tolist(), *more]
        content = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return (form, content.hexdigest()), more
    found = parts(item)
    return None if found is None or kind.__name__ == "MjModel" else _named(found)


def _named(values: Mapping[str, Any]) -> tuple[Any, Any]:
    names = sorted(values)
    return names, [values[name] for name in names]


def _has_fixed_hash(member: Any) -> bool:
    if isinstance(member, tuple | frozenset):
        return all(map(_has_fixed_hash, member))
    return isinstance(member, int | float | np.number)


def _position(file: Any) -> Any:
    try:
        return file.tell()
    except OSError:  # a text file that is being iterated over does not tell
        return os.getpid(), id(file)


def _code(item: Any) -> tuple[Any, Any] | None:
    if isinstance(item, type | types.ModuleType):
        return item.__name__, ()
    if isinstance(item, types.FunctionType):
        cells = map(_content, item.__closure__ or ())
        own = {name: value for name, value in vars(item).items() if name[:2] != "__"}
        return "", [item.__code__, item.__defaults__, item.__kwdefaults__, own, *cells]
    if isinstance(item, types.CodeType):
        return (item.co_name, item.co_names), [item.co_code, item.co_consts]
    if isinstance(item, types.MethodType):
        return "", [item.__func__, item.__self__]
    if isinstance(item, classmethod | staticmethod):
        return "", [item.__func__]
    if isinstance(item, property):
        return "", [item.fget, item.fset]
    if isinstance(item, types.GeneratorType):
        frame = item.gi_frame
        return (frame.f_lasti, [dict(frame.f_locals), item.gi_yieldfrom]) if frame else ("", ())
    if callable(item) and "__wrapped__" in getattr(item, "__dict__", ()):
        return "", [item.__wrapped__]
    return None


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable has not been assigned yet
        return None


def _engine(item: Any) -> tuple[Any, Any] | None:
    name = type(item).__name__
    if name == "ALEInterface":
        return "", [bytes(item.cloneState(include_rng=True).serialize())]
    if name == "MjModel":
        return hashlib.sha256(pickle.dumps(item)).hexdigest(), ()
    if name == "MjData":  # its pickle also holds timers and scratch memory
        inputs = ("time", "qpos", "qvel", "act", "ctrl", "qfrc_applied", "xfrc_applied")
        return "", [getattr(item, n) for n in (*inputs, "mocap_pos", "mocap_quat", "userdata")]
    return None


def _pickled(item: Any) -> tuple[Any, Any]:
    reducer: Any = copyreg.dispatch_table.get(type(item))
    with warnings.catch_warnings(action="ignore"):
        reduced = reducer(item) if reducer else item.__reduce_ex__(4)
    if isinstance(reduced, str):
        return reduced, ()
    if isinstance(item, set | frozenset):  # a subclass, whose pickle lists it in the hashes' order
        return "", [frozenset(item), *reduced[2:]]
    # The fourth and fifth parts are iterators over a container's items.
    items = [list(part) for part in reduced[3:5] if isinstance(part, Iterator)]
    return "", [*reduced[:3], *items]
