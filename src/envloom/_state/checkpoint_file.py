"""Packs a checkpoint into bytes, and writes and reads those as a file or a state dict.

The bytes are a safetensors file with one tensor, ``state``, which holds the result of
``plain.dumps``. The metadata names the format and its version, and holds a checksum and a summary
in JSON. ``_batch.checkpoint`` decides what goes into the state.
"""

from __future__ import annotations

import contextlib
import gc
import hashlib
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium
import numpy as np

from envloom._util import plain
from envloom._util.errors import CheckpointError, UsageError, summary

FORMAT, VERSION = "envloom checkpoint", 2
# The major versions of the libraries that decide how envs round. A file that names none is from
# before envloom ran on any others than `_FIRST_LIBRARIES`.
_LIBRARIES = "NumPy {} and Gymnasium {}".format(
    *(library.__version__.partition(".")[0] for library in (np, gymnasium))
)
_FIRST_LIBRARIES = "NumPy 2 and Gymnasium 1"

Where: TypeAlias = str | os.PathLike[str]


def pack(state: dict[str, Any], about: dict[str, Any]) -> bytes:
    from safetensors.numpy import save

    with _no_collections():
        data = plain.dumps(state, scope=plain.Scope.RECORDS)
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "sha256": hashlib.sha256(data).hexdigest(),
        "libraries": _LIBRARIES,
        "about": json.dumps(about),
    }
    return bytes(save({"state": np.frombuffer(data, np.uint8)}, metadata))


def unpack(content: bytes, name: str) -> dict[str, Any]:
    """Checks and decodes what ``pack`` made. An error calls the bytes ``name``."""
    from safetensors.numpy import load

    try:
        length = int.from_bytes(content[:8], "little")
        metadata = dict(json.loads(content[8 : 8 + length]).get("__metadata__") or {})
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise CheckpointError(f"{name} is cut short, damaged, or no checkpoint at all") from None
    if metadata.get("format") != FORMAT:
        raise CheckpointError(f"{name} is damaged, or is not a checkpoint of envloom's")
    _require_version(metadata.get("version"), name)
    try:
        data = load(content)["state"].tobytes()
    except Exception as error:  # safetensors has its own class, and raises KeyError for a dtype
        raise CheckpointError(f"{name} is cut short or damaged ({summary(error)})") from None
    if hashlib.sha256(data).hexdigest() != metadata.get("sha256"):
        raise CheckpointError(f"{name} is damaged: its checksum does not match")
    if (theirs := metadata.get("libraries", _FIRST_LIBRARIES)) != _LIBRARIES:
        warnings.warn(
            f"{name} was saved with {theirs!s:.80}, and this is {_LIBRARIES}. An env may compute "
            "other numbers here, so the load may be refused, or the future may differ",
            RuntimeWarning,
            stacklevel=2,
        )
    try:
        with _no_collections():
            return dict(plain.loads(data, defer=True))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{name} is damaged ({summary(error)})") from None


def as_state_dict(content: bytes) -> dict[str, Any]:
    """A dict of text, an int and bytes, so that any way of storing a model can store it too."""
    return {"format": FORMAT, "version": VERSION, "content": content}


def from_state_dict(state: Any) -> dict[str, Any]:
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise CheckpointError(f"expected what state_dict() returned, got {state!r:.80}")
    _require_version(state.get("version"), "the state")
    if not isinstance(state.get("content"), bytes | bytearray):
        raise CheckpointError("the state is damaged: its content is missing")
    return unpack(bytes(state["content"]), "the state")


def read(path: Where) -> dict[str, Any]:
    return unpack(_checked(path).read_bytes(), os.fspath(path))


def write(path: Where, content: bytes) -> None:
    """Writes atomically: even after a power cut, the file is the whole old one or the new one."""
    target = _checked(path).resolve()  # a link stays a link
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[:200]}.{os.urandom(4).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # not every file system can do this for a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """For making a tree of many lists, none of which is in a cycle.

    With 4,096 envs, the garbage collector's vain searches of that tree took a third of a save.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _checked(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"path must be a str or a Path, got {path!r:.80}")
    if Path(path).exists() and not Path(path).is_file():
        raise UsageError(f"path must name a regular file, and {os.fspath(path)!r} is none")
    return Path(path)


def _require_version(version: Any, name: str) -> None:
    if str(version) in map(str, range(1, VERSION + 1)):
        return
    if str(version).isdecimal() and int(version) > VERSION:
        raise CheckpointError(
            f"{name} has format version {version}, which is newer than this envloom's {VERSION}: "
            "upgrade envloom"
        )
    raise CheckpointError(f"{name} is damaged: its format version is {version!r:.40}")
