"""Turns NumPy columns into the user's kind of array: NumPy, torch or JAX, on some device."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from envloom._data import modes
from envloom._data.layout import Array
from envloom._data.uploads import upload
from envloom._data.values import fit, integer_range
from envloom._util.errors import BadValue, UsageError, summary
from envloom._util.machine import installed

_JAX_ALIGNMENT = 64  # XLA borrows a host buffer only at this alignment, and copies any other
_FLOAT32 = np.dtype(np.float32)
_GIVEN = "an array that you put in the Step"
_T = TypeVar("_T")


@dataclass(frozen=True)
class Dtype:
    """A dtype of some library, and the range in which it holds every integer."""

    native: Any
    low: int
    high: int
    largest_float: float | None  # None for an integer type

    @staticmethod
    def of_floats(native: Any, info: Any) -> Dtype:
        limit = int(2 / float(info.eps))
        return Dtype(native, -limit, limit, float(info.max))


class Arrays:
    """Makes NumPy arrays. Its subclasses make those of the other libraries."""

    name = "numpy"
    adopts = True  # `adopt` makes no copy

    def __init__(self, device: Any) -> None:
        if device is not None and str(device) != "cpu":
            raise UsageError(f'device={device!r} needs array="torch" or array="jax"')
        self.device: Any = None
        self._defaults = modes.torch_defaults()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._device_name(),), {"_defaults": self._defaults}

    def outside_modes(
        self, make: Callable[..., _T], *args: Any, operands: Iterable[Any] = ()
    ) -> _T:
        """``make(*args)``, as if the caller were in no mode of torch's and no trace of JAX's."""
        return modes.outside(make, args, self._defaults, operands)

    def _device_name(self) -> Any:
        """The device, in a form that can be pickled."""
        return self.device

    def copy(self, host: Array, name: str, dtype: Any = None) -> Any:
        """A new array with the values of ``host``, cast on the device if ``dtype`` is given."""
        return host.copy() if dtype is None else host.astype(dtype)

    def adopt(self, host: Array, name: str) -> Any:
        """As ``copy``, but ``host`` has no other owner and may become the result's memory."""
        return host

    def move(self, array: Any) -> Any:
        """A copy on this device of an array of this library, or of NumPy."""
        return array.copy()

    def concat(self, parts: list[Any]) -> Any:
        return np.concatenate(parts)

    def dtype(self, given: Any) -> Dtype:
        """Raises ``TypeError`` or ``ValueError`` if ``given`` names no type of real numbers."""
        native = np.dtype(given)
        if native.kind == "f":
            return Dtype.of_floats(native, np.finfo(native))
        return Dtype(native, *integer_range(native), None)


class TorchArrays(Arrays):
    name = "torch"

    def __init__(self, device: Any) -> None:
        self._torch = torch = _import_extra("torch")
        try:
            self.device = torch.empty(0, device="cpu" if device is None else device).device
        except Exception as error:
            raise UsageError(f"torch cannot use device={device!r}: {summary(error)}") from None
        self._on_cpu = self.device.type == "cpu"
        self.adopts = self._on_cpu
        self._defaults = modes.torch_defaults()
        self._compiling = torch.compiler.is_dynamo_compiling
        # Only these two modes change the result of from_numpy or a cast, so only they are checked.
        self._in_inference, self._in_func = modes.of_torch().in_inference, modes.of_torch().in_func

    def copy(self, host: Array, name: str, dtype: Any = None) -> Any:
        if not self._compiling() and (self._in_inference() or self._in_func()):
            return self.outside_modes(self._copy, host, name, dtype)
        return self._copy(host, name, dtype)

    def adopt(self, host: Array, name: str) -> Any:
        if not self._on_cpu:
            return self.copy(host, name)
        if not self._compiling() and (self._in_inference() or self._in_func()):
            return self.outside_modes(self._torch.from_numpy, host)
        return self._torch.from_numpy(host)

    def _copy(self, host: Array, name: str, dtype: Any) -> Any:
        if not self._on_cpu:
            tensor = self._upload(host, name)
            return tensor if dtype is None else tensor.to(dtype)
        if dtype is None:
            return self._torch.from_numpy(host.copy())
        return self._torch.from_numpy(host).to(dtype, copy=True)

    def _upload(self, host: Array, name: str) -> Any:
        if self.device.type == "mps" and host.dtype == np.float64:
            host = _narrowed(host, _FLOAT32, name, "MPS has no float64")
        tensor = self._torch.from_numpy(host)
        if self.device.type != "cuda":
            return tensor.to(self.device)
        return upload(tensor, self.device, self._torch.Tensor.pin_memory, self._wait)

    def _wait(self) -> None:
        self._torch.cuda.current_stream(self.device).synchronize()

    def move(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return self.adopt(array.copy(), _GIVEN)
        if self.device.type == "mps" and array.dtype == self._torch.float64:
            _narrowed(array.numpy(force=True), _FLOAT32, "a tensor", "MPS has no float64")
            array = array.float()  # unlike the result above, this keeps the gradient
        return array.to(self.device, copy=True)

    def concat(self, parts: list[Any]) -> Any:
        torch = self._torch  # as_tensor would move a tensor to the default device
        return torch.cat([p if torch.is_tensor(p) else torch.as_tensor(p) for p in parts])

    def dtype(self, given: Any) -> Dtype:
        torch = self._torch
        native = getattr(torch, given, given) if isinstance(given, str) else given
        if not isinstance(native, torch.dtype):
            native = torch.from_numpy(np.empty(0, given)).dtype
        if native == torch.float64 and self.device.type == "mps":
            native = torch.float32
        if native.is_floating_point:
            return Dtype.of_floats(native, torch.finfo(native))
        return Dtype(native, *integer_range(torch.empty(0, dtype=native).numpy().dtype), None)


class JaxArrays(Arrays):
    name = "jax"
    adopts = False

    def __init__(self, device: Any) -> None:
        self._jax = jax = _import_extra("jax")
        self.device = device
        if isinstance(device, str):
            platform, _, index = device.partition(":")
            try:
                self.device = jax.local_devices(backend=platform)[int(index or 0)]
            except (RuntimeError, ValueError, IndexError) as error:
                raise UsageError(f"JAX cannot use device={device!r}: {summary(error)}") from None
        elif device is not None and not isinstance(device, jax.Device):
            raise UsageError(f'device must be a jax.Device or a name such as "gpu", got {device!r}')
        self._defaults = modes.torch_defaults()

    def _device_name(self) -> Any:
        if (device := self.device) is None:
            return None
        return f"{device.platform}:{self._jax.local_devices(backend=device.platform).index(device)}"

    def copy(self, host: Array, name: str, dtype: Any = None) -> Any:
        narrow = self._jax.dtypes.canonicalize_dtype(host.dtype)
        if narrow != host.dtype:
            host = _narrowed(host, narrow, name, "JAX has 64-bit types only with jax_enable_x64")
        size = host.size * narrow.itemsize
        memory = np.empty(size + _JAX_ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _JAX_ALIGNMENT
        aligned = memory[start : start + size].view(narrow).reshape(host.shape)
        aligned[...] = host
        return self.outside_modes(self._put, aligned, dtype)

    def _put(self, aligned: Array, dtype: Any) -> Any:
        array = self._jax.device_put(aligned, self.device, may_alias=True)
        return array if dtype is None else array.astype(dtype)

    def adopt(self, host: Array, name: str) -> Any:
        return self.copy(host, name)

    def move(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return self.copy(array, _GIVEN)
        # An alias cannot be written to, but it dies when the original is donated or deleted.
        return self._jax.device_put(array, self.device, may_alias=False)

    def concat(self, parts: list[Any]) -> Any:
        parts = [self.copy(p, _GIVEN) if isinstance(p, np.ndarray) else p for p in parts]
        joined = self._jax.numpy.concatenate(parts)
        return joined.copy() if len(parts) == 1 else joined  # JAX gives a lone part back

    def dtype(self, given: Any) -> Dtype:
        jnp = self._jax.numpy
        native = self._jax.dtypes.canonicalize_dtype(jnp.dtype(given))
        if jnp.issubdtype(native, jnp.floating):
            return Dtype.of_floats(native, jnp.finfo(native))
        return Dtype(native, *integer_range(native), None)


def arrays_for(name: str, device: Any) -> Arrays:
    for kind in (Arrays, TorchArrays, JaxArrays):
        if name == kind.name:
            return kind(device)
    raise UsageError(f'array must be "numpy", "torch" or "jax", got {name!r}')


def _narrowed(host: Array, dtype: np.dtype[Any], name: str, reason: str) -> Array:
    """``host`` in a type of 32 bits. A float may be rounded, and any other change is refused."""
    try:
        return fit(host, host.shape, dtype, name)
    except BadValue as error:
        raise UsageError(f"{error}: {reason}") from None


def _import_extra(name: str) -> Any:
    try:
        if not installed(name):
            raise ImportError("it is not installed")
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(
            f'array="{name}" needs the extra envloom[{name}], or `pip install {name}` ({error})'
        ) from error
