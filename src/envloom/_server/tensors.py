"""Named arrays and JSON values as one safetensors message."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import safetensors.numpy

from envloom._errors import Misfit
from envloom._layout import Array
from envloom._server.messages import LENGTH, json_text

_BOOL, _U8 = np.dtype(bool), np.dtype(np.uint8)


def pack(values: dict[str, Any]) -> bytes:
    """Arrays become tensors, bools as U8. Any other value goes into the metadata, as JSON text."""
    tensors, texts = {}, {}
    for name, value in values.items():
        if type(value) is not np.ndarray:
            texts[name] = json_text(value)
            continue
        value = np.ascontiguousarray(value)  # safetensors takes the bytes as they lie
        tensors[name] = value.view(_U8) if value.dtype == _BOOL else value
    return safetensors.numpy.save(tensors, texts or None)


def unpack(data: bytes) -> tuple[dict[str, Array], dict[str, str]]:
    """The tensors, and the metadata unparsed. Raises ``Misfit``."""
    try:
        tensors = safetensors.numpy.load(data)
    except KeyError as error:
        raise Misfit(f"tensors of dtype {error} are not taken: send F32 or I64") from None
    except (safetensors.SafetensorError, ValueError, OverflowError) as error:
        raise Misfit(f"the body is not valid safetensors ({error!s:.200})") from None
    header = data[LENGTH.size : LENGTH.size + LENGTH.unpack_from(data)[0]]
    # The library has checked the header, but gives its metadata only for files.
    if b"__metadata__" not in header:
        return tensors, {}
    return tensors, json.loads(header).get("__metadata__") or {}
