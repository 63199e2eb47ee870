"""Hashes any value, plain or not, so that two processes can compare theirs.

A closure or an iterator cannot be saved, but a replay may rebuild it. Equal fingerprints show that
it did. Unlike ``walk``, a fingerprint goes into everything that it can: containers, arrays,
functions, simulators, and whatever else pickle's protocol can describe. Fingerprints are never
stored in a file, so they may change between releases.
"""

from __future__ import annotations

import copyreg
import enum
import gc
import hashlib
import io
import itertools
import math
import operator
import os
import pickle
import queue
import types
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from envloom._state.set_order import pop_state, was_popped
from envloom._state.walk import SCALARS, has_no_state, parts
from envloom._util import plain
from envloom._util.pickling import GENERATORS
from envloom._util.value_types import as_base_generator

_HASHED_BY_REPR = (bool, int, float, complex, str, bytes, np.generic)
_VALUES_PER_OBJECT = 1000  # with a limited effort, this many values of an array count as one object
_ITERTOOLS = tuple(kind for kind in vars(itertools).values() if isinstance(kind, type))
# These count nothing themselves, so what they refer to shows where they are.
_PASSING_ON = (
    itertools.accumulate,
    itertools.chain,
    itertools.compress,
    itertools.filterfalse,
    itertools.pairwise,
    itertools.starmap,
)

# An object taken apart: a label whose text is hashed, and the objects that it holds.
_Split: TypeAlias = tuple[Any, Any]


def fingerprint(
    value: Any, known: Mapping[int, Any] | None = None, effort: float = math.inf
) -> bytes | None:
    """A hash of all that can be seen in a value.

    Returns ``None`` if the value holds only things that cannot be looked into, such as a compiled
    library's pictures. No recursion is used, since an env may hold a long chain of objects.

    Args:
        known: By id, a name for each object that is compared elsewhere, such as the env itself.
        effort: The most objects to look at.
    """
    digest, todo = hashlib.sha256(), [value]
    # Objects are numbered as they are met, so that a second reference hashes as that number. Each
    # is kept beside its number, or its id could be used again.
    numbers: dict[int, tuple[int, Any]] = {}
    sets: list[Any] = []  # these are sorted last, when most of their members have a number
    opaque, visible, most_values = False, False, effort * _VALUES_PER_OBJECT
    while (todo or sets) and (effort := effort - 1) > 0:
        if not todo:
            todo += sorted(sets.pop(), key=lambda member: _rank(member, numbers))
            continue
        item = todo.pop()
        if item is None:
            token = b""
        elif isinstance(item, _HASHED_BY_REPR) and not isinstance(item, enum.Enum):
            token, visible = repr(item).encode(errors="replace"), True
        elif id(item) in numbers:
            token = b"@%d" % numbers[id(item)][0]
        elif known and id(item) in known and item is not value:
            token = repr(known[id(item)]).encode()
        elif (split := _split(item, most_values)) is None:
            token, opaque = b"", True  # the same as None, which a cache holds before it is filled
        else:
            label, held = split
            token = f"{type(item).__name__}{label}".encode()
            visible = visible or (bool(label) and not held)
            # Tuples get no number, since whether two equal ones are one object is mere chance.
            if held and not isinstance(item, tuple | frozenset):
                numbers[id(item)] = len(numbers), item
            if isinstance(held, set | frozenset):
                sets.append(held)
            else:
                todo += held
        digest.update(len(token).to_bytes(8, "little"))
        digest.update(token)
    return digest.digest() if visible or not opaque else None


def quick_fingerprint(value: Any, known: Mapping[int, Any]) -> bytes | None:
    """A faster hash, for the large constants that are checked at every restore point.

    Taxi's table takes 0.6 ms, against 28 for ``fingerprint``. The two hashes are not comparable.
    """
    kind = type(value)
    if kind in SCALARS:
        return _sha256(repr(value).encode(errors="replace"))
    if kind is np.ndarray and value.flags.c_contiguous and value.dtype.kind in "biuf":
        content = _sha256(value.data if value.size else b"")
        return f"{value.dtype.str}{value.shape}".encode() + content
    if isinstance(value, np.dtype):
        return value.str.encode()
    try:
        # Protocol 3 has no code for a set, whose order varies, so the pickler refuses one.
        pickler = _BuiltInsPickler(file := io.BytesIO(), 3)
        pickler.fast = True  # equal values give equal bytes, whichever objects they share
        pickler.dump(value)
    except (pickle.PicklingError, ValueError, RecursionError):
        return fingerprint(value, known)
    return _sha256(file.getbuffer())


def _sha256(data: Any) -> bytes:
    return hashlib.sha256(data).digest()


class _BuiltInsPickler(pickle.Pickler):
    """Refuses all but built-in containers and numbers. Its pickles are hashed, never loaded."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, np.number | np.bool_):
            return complex, (obj.dtype.char, obj.item())  # any callable would do
        if obj is complex:
            return NotImplemented
        raise pickle.PicklingError


def alike(a: Any, b: Any) -> bool:
    return fingerprint(a) == fingerprint(b)


def _rank(member: Any, numbers: dict[int, tuple[int, Any]]) -> tuple[int, bytes]:
    """A key to sort a set's members by, which is the same in every process."""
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


def _split(item: Any, most_values: float) -> _Split | None:
    """Takes one object apart. Returns ``None`` if it has no state, or cannot be looked into."""
    kind = type(item)
    if kind is list or kind is tuple:
        return len(item), item
    try:
        if has_no_state(item):
            return None
        split = _split_data(item, most_values) or _split_code(item) or _split_simulator(item)
        return split or _split_as_pickle_would(item)
    except Exception:  # it cannot be pickled, or refuses to be read
        return _split_iterator(item) if issubclass(kind, Iterator) else None


def _split_iterator(item: Any) -> _Split:
    """For one that cannot be pickled: a csv.reader or, from Python 3.14, any of ``itertools``."""
    kind, sources = type(item), gc.get_referents(item)
    if issubclass(kind, itertools.count):
        return repr(item), sources
    if issubclass(kind, itertools.repeat):
        return operator.length_hint(item, -1), sources
    if issubclass(kind, _ITERTOOLS) and not issubclass(kind, _PASSING_ON):
        return (os.getpid(), id(item)), sources  # it hides its position, and so matches no other
    return "", sources


def _split_data(item: Any, most_values: float) -> _Split | None:
    kind = type(item)
    if kind is dict or kind is types.MappingProxyType:
        simple = all(type(key) in (int, str) for key in item)
        return (list(item), [*item.values()]) if simple else (len(item), [*item.items()])
    if isinstance(item, set) and was_popped(item):
        return pop_state(item), list(item)
    if kind is set or kind is frozenset:
        return len(item), item
    if isinstance(item, enum.Enum):
        return item.name, ()
    if isinstance(item, GENERATORS):
        return _sha256(_plain_bytes(as_base_generator(item))).hex(), ()
    if kind is memoryview:
        return "", [item.tobytes()]
    if isinstance(item, io.IOBase) and kind not in (io.StringIO, io.BytesIO):
        return _position(item), ()
    if kind is weakref.ref:
        return "", [item()]
    if kind is queue.SimpleQueue:  # its items cannot be seen, so only an empty one can match
        return (os.getpid() if item.qsize() else "empty"), ()
    if hasattr(kind, "__array__") and hasattr(kind, "columns"):  # a data frame
        return "", [np.asarray(item.columns), *(column for _, column in item.items())]
    if hasattr(kind, "__array__") and not isinstance(item, np.ma.MaskedArray):
        return _split_array(item, most_values)
    found = parts(item)
    if found is None or kind.__name__ == "MjModel":  # `parts` gives only some of a model
        return None
    names = sorted(found)
    return names, [found[name] for name in names]


def _split_array(item: Any, most_values: float) -> _Split:
    array = np.asarray(item.detach().cpu() if hasattr(item, "detach") else item)
    label = str(array.dtype), array.shape
    more: list[Any] = [*map(np.asarray, getattr(item, "axes", ()))]  # a series' index
    if isinstance(item, np.ndarray) and type(item) is not np.ndarray:
        more.append(getattr(item, "__dict__", {}))
    if array.size > most_values:
        array = array.flat[:: int(array.size // most_values)]
    if array.dtype.hasobject:
        return label, [*array.ravel().tolist(), *more]
    return (label, _sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)), more


def _position(file: Any) -> Any:
    try:
        return file.tell()
    except OSError:  # a text file that is being iterated over hides it, and so matches no other
        return os.getpid(), id(file)


def _split_code(item: Any) -> _Split | None:
    if isinstance(item, type | types.ModuleType):
        return item.__name__, ()
    if isinstance(item, types.FunctionType):
        cells = map(_cell_content, item.__closure__ or ())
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


def _cell_content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable has not been assigned yet
        return None


def _split_simulator(item: Any) -> _Split | None:
    name = type(item).__name__
    if name == "ALEInterface":
        return "", [bytes(item.cloneState(include_rng=True).serialize())]
    if name == "MjModel":
        return _sha256(pickle.dumps(item)).hex(), ()
    if name == "MjData":  # its pickle also holds timers and scratch memory
        inputs = ("time", "qpos", "qvel", "act", "ctrl", "qfrc_applied", "xfrc_applied")
        return "", [getattr(item, n) for n in (*inputs, "mocap_pos", "mocap_quat", "userdata")]
    return None


def _split_as_pickle_would(item: Any) -> _Split:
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
