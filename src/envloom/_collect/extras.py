"""Stores the extras of a policy's decisions during a rollout, and joins them at its end."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from envloom._data.arrays import Arrays
from envloom._data.layout import Array
from envloom._data.trees import map_leaves
from envloom._data.values import as_numbers
from envloom._util.errors import BadValue, UsageError


class Extras:
    """Holds a copy of each decision's extras, because the policy may reuse its own arrays.

    For a torch batch, tensors stay on their device. Everything else is stored as NumPy arrays, so
    that JAX compiles nothing to join them, and the policy may donate its JAX buffers.
    """

    def __init__(self, arrays: Arrays, num_envs: int) -> None:
        self._arrays, self._num_envs = arrays, num_envs
        self._tensor = sys.modules["torch"].Tensor if arrays.name == "torch" else ()
        self._kept: list[dict[str, Any]] = []
        self._origins: list[tuple[int, Array]] = []  # the time and the env ids of each in _kept
        # The path, type and row shape of each array in the first decision. All must have the same.
        self._form: list[Any] | None = None

    def keep(self, extras: dict[str, Any], time: int, ids: Array) -> None:
        """Checks and copies the extras of the decision for these envs at this time."""
        if not extras and self._form == []:
            return
        form: list[Any] = []
        copies = {key: self._copy(value, (key,), len(ids), form) for key, value in extras.items()}
        if self._form is None:
            self._form = form
        elif form != self._form and set(form) != set(self._form):
            raise UsageError(
                f"the policy's extras must keep their form: at first it gave {_spell(self._form)}, "
                f"and now {_spell(form)}"
            )
        self._kept.append(copies)
        self._origins.append((time, ids))

    def joined(self, cells: Array) -> dict[str, Any]:
        """Arrays of the batch's library, with a row for each of these cells of ``[T, N]``."""
        if not self._form:
            return self._kept[0] if self._kept else {}
        joined: dict[str, Any] = map_leaves(self._for_user, self._rows(cells))
        return joined

    def only(self, cells: Array) -> Extras:
        """A copy of these cells' extras. They are numbered up to -1, for ``put_first``."""
        part = Extras(self._arrays, self._num_envs)
        part._form, part._kept = self._form, [self._rows(cells)]
        part._origins = [(0, np.arange(-len(cells), 0))]
        return part

    def put_first(self, earlier: Extras) -> bool:
        """Takes in the result of ``only``, unless its extras have another form."""
        if self._form is None:
            self._form = earlier._form
        if fits := {*(self._form or ())} == {*(earlier._form or ())}:
            self._kept[:0], self._origins[:0] = earlier._kept, earlier._origins
        return fits

    def _rows(self, cells: Array) -> Any:
        if not self._form:
            return self._kept[0]
        times, ids = zip(*self._origins, strict=True)
        own = np.repeat(times, [*map(len, ids)]) * self._num_envs + np.concatenate(ids)
        rows = None
        # With overlap the halves are out of order, and a failed step leaves a decision too many.
        if not np.array_equal(own, cells):
            order = own.argsort()
            rows = order[own.searchsorted(cells, sorter=order)]
        return map_leaves(functools.partial(self._join, rows), *self._kept)

    def _copy(self, value: Any, path: tuple[Any, ...], count: int, form: list[Any]) -> Any:
        """Copies an array, or dicts and tuples of them, and describes each array in ``form``."""
        copy: Any
        if type(value) is np.ndarray and value.dtype.kind in "biuf":
            copy = value.copy()
        elif isinstance(value, self._tensor):
            copy = (value.detach() if value.requires_grad else value).clone()
        elif isinstance(value, Mapping):
            return {key: self._copy(v, (*path, key), count, form) for key, v in value.items()}
        elif isinstance(value, tuple) and not any(map(np.isscalar, value)):
            parts = [self._copy(v, (*path, i), count, form) for i, v in enumerate(value)]
            return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
        else:
            try:
                copy = as_numbers(value, _name(path)).copy()
            except BadValue as error:
                raise UsageError(str(error)) from None
            if self._arrays.name == "jax" and hasattr(value, "at"):
                copy = copy.astype(value.dtype, copy=False)  # as_numbers widens bfloat16
        shape = copy.shape
        if not shape or shape[0] != count:
            raise UsageError(
                f"{_name(path)} must have a row for each of the {count} envs that the policy saw, "
                f"on its first axis, got shape {tuple(shape)}"
            )
        form.append((path, type(copy), shape[1:]))
        return copy

    def _join(self, rows: Array | None, *parts: Any) -> Any:
        on_host = isinstance(parts[0], np.ndarray)
        joined = np.concatenate(parts) if on_host else sys.modules["torch"].cat(parts)
        return joined if rows is None else joined[rows]

    def _for_user(self, joined: Any) -> Any:
        arrays = self._arrays
        if isinstance(joined, np.ndarray):
            return arrays.adopt(joined, "an extra")
        return joined if joined.device == arrays.device else arrays.move(joined)


def _name(path: tuple[Any, ...]) -> str:
    return "extras" + "".join(f"[{key!r}]" for key in path)


def _spell(form: list[Any]) -> str:
    leaves = [f"{_name(path)} ({kind.__name__}, rows of {tuple(row)})" for path, kind, row in form]
    return ", ".join(leaves) or "none"
