"""Named arrays and JSON values as one safetensors message.

A message is the length of a JSON header, the header, and then the memory of each array.

A value that is no array is JSON text in the header's metadata. Where that would take the header
over the format's limit, the text is a U8 tensor of the same name, and the metadata holds an empty
string. That is not JSON, so a reader that lacks this rule fails, and does not miss the value.

It is written and read by hand, because the safetensors library takes 25 us to write one small
tensor, as long as a compiled step of 64 envs, and copies a large one twice. A batch's messages
repeat a few headers, so each header is made or parsed once, and cached. The library still checks
each new header that comes from a client.
"""

from __future__ import annotations

import functools
import json
import math
import struct
from typing import Any, TypeAlias

import numpy as np
import safetensors

from envloom._data.layout import Array
from envloom._http.wire.messages import json_text
from envloom._util.errors import BadValue

Shape: TypeAlias = tuple[int, ...]
Entry: TypeAlias = tuple[str, np.dtype[Any], Shape]
Place: TypeAlias = tuple[str, Shape, np.dtype[Any], int]  # the int is an offset into the data

_LENGTH = struct.Struct("<Q")
_DTYPES: dict[str, np.dtype[Any]] = {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in (("f", (2, 4, 8)), ("i", (1, 2, 4, 8)), ("u", (1, 2, 4, 8)))
    for size in sizes
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()} | {np.dtype(bool): "U8"}
_DTYPES["BOOL"] = np.dtype(np.uint8)
_METADATA = b'"__metadata__":'
_MAX_HEADER = 100_000_000  # bytes; the safetensors library refuses more
_MAX_CACHED_HEADER = 4096  # bytes; a longer header from a client is checked each time

# The headers that the library has passed, each with the size of its message.
_checked: dict[tuple[bytes, int], list[Place]] = {}


def pack(values: dict[str, Any]) -> bytes:
    """Arrays become tensors, bools as U8. Any other value goes into the metadata, as JSON text."""
    header, arrays = pack_parts(values)
    parts: list[Any] = [header, *arrays]
    return b"".join(parts)


def pack_parts(values: dict[str, Any]) -> tuple[bytes, list[Array]]:
    """Returns the header, and the arrays whose memory must follow it, without copying them."""
    entries, arrays, texts = [], [], {}
    for name, value in values.items():
        if type(value) is np.ndarray:
            entries.append((name, value.dtype, value.shape))
            arrays.append(value if value.flags.c_contiguous else value.copy())
        else:
            texts[name] = json_text(value)
    members, header, order = _header(tuple(entries))
    if texts:
        header = _with_metadata(members, texts)
        for name in sorted(texts, key=lambda name: -len(texts[name])):
            if len(header) <= _MAX_HEADER:
                break
            arrays.append(np.frombuffer(texts[name].encode(), np.uint8))
            entries.append((name, arrays[-1].dtype, arrays[-1].shape))
            texts[name] = ""
            members, _, order = _header(tuple(entries))
            header = _with_metadata(members, texts)
    return header, list(map(arrays.__getitem__, order))


def _with_metadata(members: bytes, texts: dict[str, str]) -> bytes:
    """Returns a whole header. The metadata goes last, where ``unpack`` looks for it."""
    metadata = _METADATA + json_text(texts).encode()
    return _wrap_header(members + b"," + metadata if members else metadata)


@functools.lru_cache(maxsize=512)
def _header(entries: tuple[Entry, ...]) -> tuple[bytes, bytes, list[int]]:
    """Returns the header's JSON members, the whole header, and the order of the arrays.

    The widest dtypes come first, so that every array is aligned.
    """
    order = sorted(range(len(entries)), key=lambda index: -entries[index][1].itemsize)
    members, end = {}, 0
    for name, dtype, shape in map(entries.__getitem__, order):
        start, end = end, end + math.prod(shape) * dtype.itemsize
        members[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json_text(members).encode()[1:-1]
    return text, _wrap_header(text), order


def _wrap_header(members: bytes) -> bytes:
    """Adds the length, the braces, and spaces up to a multiple of 8 bytes."""
    padding = -(len(members) + 2) % 8
    return _LENGTH.pack(len(members) + 2 + padding) + b"{%s}%s" % (members, b" " * padding)


def unpack(data: bytes | bytearray) -> tuple[dict[str, Array], dict[str, str]]:
    """Reads a message from ``pack`` that has a tensor. Returns views of it, and its metadata."""
    start = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    header, _, metadata = bytes(data[_LENGTH.size : start]).partition(b"," + _METADATA)
    places = _places(header + b"}" if metadata else header)
    arrays = {name: np.ndarray(shape, dtype, data, start + at) for name, shape, dtype, at in places}
    return _with_texts(arrays, json.loads(metadata.rstrip()[:-1])) if metadata else (arrays, {})


def unpack_untrusted(data: bytes) -> tuple[dict[str, Array], dict[str, str]]:
    """Reads a message from any writer, and returns copies. Raises ``BadValue`` if it is invalid."""
    start = _LENGTH.size + int.from_bytes(data[: _LENGTH.size], "little")
    header, texts = data[_LENGTH.size : start], dict[str, str]()
    try:
        places = _checked.get((header, len(data))) if start <= len(data) else None
        if places is None:
            safetensors.deserialize(data)  # type: ignore[no-untyped-call]
            members = json.loads(header)
            texts = members.pop("__metadata__", None) or {}
            places = _places_of(members)
            if not texts and len(header) <= _MAX_CACHED_HEADER:
                if len(_checked) >= 256:
                    _checked.clear()
                _checked[header, len(data)] = places
        arrays = {
            name: np.ndarray(shape, dtype, data, start + at).copy()
            for name, shape, dtype, at in places
        }
        return _with_texts(arrays, texts)
    except KeyError as error:
        raise BadValue(f"tensors of dtype {error} are not taken: send F32 or I64") from None
    except (safetensors.SafetensorError, ValueError, TypeError, OverflowError) as error:
        raise BadValue(f"the body is not valid safetensors ({error!s:.200})") from None


def _with_texts(
    arrays: dict[str, Array], texts: dict[str, str]
) -> tuple[dict[str, Array], dict[str, str]]:
    """Moves each text that came as a tensor back among the others."""
    for name, text in texts.items():
        if not text and name in arrays:
            texts[name] = arrays.pop(name).tobytes().decode()
    return arrays, texts


@functools.lru_cache(maxsize=512)
def _places(header: bytes) -> list[Place]:
    return _places_of(json.loads(header))


def _places_of(members: dict[str, Any]) -> list[Place]:
    return [
        (name, tuple(entry["shape"]), _DTYPES[entry["dtype"]], entry["data_offsets"][0])
        for name, entry in members.items()
    ]
