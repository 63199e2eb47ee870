"""Moves a tensor to a CUDA device through a bounded amount of pinned memory.

torch rounds each pinned buffer up to a power of two, and keeps it for good. So a rollout of 9 GiB
that was pinned whole would take 16 GiB that the system can never swap or give to anything else.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

PIECE_BYTES = 32 * 2**20  # a power of two, so that nothing is lost to rounding


def upload(tensor: Any, device: Any, pin: Callable[[Any], Any], wait: Callable[[], None]) -> Any:
    """A copy of ``tensor`` on the device, which may still be under way.

    Args:
        pin: Copies a tensor to a buffer from torch's pool. The pool lends the buffer again only
            once the stream has read it, so a later step cannot overwrite a copy that is under way.
        wait: Waits for the device's stream.
    """
    if tensor.nbytes <= PIECE_BYTES:
        return pin(tensor).to(device, non_blocking=True)
    result, size = tensor.new_empty(tensor.shape, device=device), PIECE_BYTES // tensor.itemsize
    for source, target in zip(
        tensor.reshape(-1).split(size), result.view(-1).split(size), strict=True
    ):
        pinned = pin(source)  # while the stream reads the piece before
        wait()  # or a busy stream would leave every piece pinned at once
        target.copy_(pinned, non_blocking=True)
    return result
