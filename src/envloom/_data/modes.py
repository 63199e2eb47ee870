"""Runs code outside the caller's torch modes and JAX traces.

A field of a ``Step`` is made when it is first read, and is then kept. If that read happened under
``torch.inference_mode`` or inside ``jax.jit``, the field would stay an inference tensor or a dead
tracer for every later reader.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

_T = TypeVar("_T")


def outside(
    make: Callable[..., _T], args: Sequence[Any], defaults: tuple[str, str], operands: Iterable[Any]
) -> _T:
    """Returns ``make(*args)``, run in no mode and no trace.

    Args:
        defaults: What ``torch_defaults`` gave when the batch was made. They hold during the call.
        operands: The user's own arrays that ``make`` works on. If one of them is being traced, the
            result must be traced too, so that trace is not left.
    """
    exits: list[Any] = []
    # A transform may use either library, whatever the batch's arrays are.
    if torch := sys.modules.get("torch"):
        if torch.compiler.is_dynamo_compiling():  # Dynamo cannot trace a question about a mode
            return make(*args)
        exits += of_torch().exits(defaults, operands)
    if jax := sys.modules.get("jax"):
        exits += _jax_exits(jax, operands)
    if not exits:
        return make(*args)
    if len(exits) == 1:  # as under no_grad, where an ExitStack would double the cost
        with exits[0]:
            return make(*args)
    with contextlib.ExitStack() as stack:
        for context in exits:
            stack.enter_context(context)
        return make(*args)


def torch_defaults() -> tuple[str, str]:
    """torch's default dtype and device. They are names, so that their pickle needs no torch."""
    return of_torch().defaults() if sys.modules.get("torch") else ("float32", "cpu")


def _private(library: Any, path: str, fallback: Callable[..., Any]) -> Any:
    """A private function of torch or JAX, or ``fallback`` if this version does not have it."""
    try:
        return operator.attrgetter(path)(library)
    except AttributeError:
        return fallback


class _TorchModes:
    """Finds which modes of torch are on, and gives the contexts that turn them off.

    torch has no public way to ask about ``torch.func`` or to leave it, so without its private
    functions that mode stays on. The other private functions only save time.
    """

    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        self.in_inference = torch.is_inference_mode_enabled
        self.in_func = _private(torch, "_C._are_functorch_transforms_active", lambda: False)
        self._in_autocast = _private(torch, "_C._is_any_autocast_enabled", lambda: True)
        self._has_function_modes = _private(torch, "_C._len_torch_function_stack", lambda: True)
        self._dtype_name = functools.cache(lambda dtype: str(dtype).removeprefix("torch."))

    def defaults(self) -> tuple[str, str]:
        torch = self._torch
        device = str(torch.get_default_device()) if self._has_function_modes() else "cpu"
        return self._dtype_name(torch.get_default_dtype()), device

    def exits(self, defaults: tuple[str, str], operands: Iterable[Any]) -> list[Any]:
        torch, exits = self._torch, []
        if self.in_func() and not self._any_traced(operands):
            path = "_functorch.pyfunctorch.temporarily_clear_interpreter_stack"
            exits.append(_private(torch, path, contextlib.nullcontext)())
        if self.in_inference():
            exits.append(torch.inference_mode(False))  # which also turns gradients on
        elif not torch.is_grad_enabled():
            exits.append(torch.enable_grad())
        if self._in_autocast():
            kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu"))
            exits += [torch.autocast(kind, enabled=False) for kind in kinds]
        dtype, device = self.defaults()
        if dtype != defaults[0]:
            exits.append(self._default_dtype(getattr(torch, defaults[0])))
        if device != defaults[1]:
            exits.append(torch.device(defaults[1]))
        return exits

    def _any_traced(self, operands: Iterable[Any]) -> bool:
        torch = self._torch
        is_traced = _private(torch, "_C._functorch.is_functorch_wrapped_tensor", lambda _: True)
        return any(isinstance(x, torch.Tensor) and is_traced(x) for x in operands)

    @contextlib.contextmanager
    def _default_dtype(self, dtype: Any) -> Iterator[None]:
        before = self._torch.get_default_dtype()
        self._torch.set_default_dtype(dtype)
        try:
            yield
        finally:
            self._torch.set_default_dtype(before)


of_torch = functools.cache(_TorchModes)


@functools.cache
def _jax_is_untraced(jax: Any) -> Any:
    """A private check, which only saves the 3 us of entering a context that is not needed."""
    return _private(jax, "_src.core.trace_state_clean", lambda: False)


def _jax_exits(jax: Any, operands: Iterable[Any]) -> list[Any]:
    if _jax_is_untraced(jax)():
        return []
    if any(isinstance(x, jax.core.Tracer) for x in operands):
        return [jax.ensure_compile_time_eval()]  # which traces only what depends on them
    return [getattr(jax.core, "eval_context", jax.ensure_compile_time_eval)()]
