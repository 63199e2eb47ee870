"""Machine code for the functions of ``machine`` and ``exact``."""

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators

from __future__ import annotations

import ctypes
import math
import platform
import time
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numba.np.random import generator_core  # noqa: F401 (registers the layout of a Generator)

from envloom._kernels import exact, intrinsics

_I32, _I64, _FLOAT, _DOUBLE = ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.DoubleType()
_BYTES = ir.IntType(8).as_pointer()


def _call(builder, name, returns, *arguments):
    """Calls a C function, which the optimiser may not replace with something of its own."""
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    function.attributes.add("nobuiltin")
    function.attributes.add("nounwind")
    return builder.call(function, arguments)


@intrinsic
def _array_at(typing, address, shape, dtype):
    kind = types.Array(dtype.dtype, len(shape), "C")

    def emit(context, builder, signature, arguments):
        array = context.make_array(kind)(context, builder)
        sizes = cgutils.unpack_tuple(builder, arguments[1])
        item = context.get_constant(
            types.intp, context.get_abi_sizeof(context.get_data_type(kind.dtype))
        )
        strides = [item]
        for size in reversed(sizes[1:]):
            strides.insert(0, builder.mul(strides[0], size))
        data = builder.inttoptr(arguments[0], array.data.type)
        context.populate_array(
            array, data=data, shape=sizes, strides=strides, itemsize=item, meminfo=None
        )
        return array._getvalue()  # noqa: SLF001

    return kind(types.intp, types.UniTuple(types.intp, len(shape)), dtype), emit


@intrinsic
def _read_only(typing, array):
    return array.copy(readonly=True)(array), lambda context, builder, signature, given: given[0]


@intrinsic
def _generator_at(typing, address):
    kind = numba.typeof(np.random.default_rng(0))

    def emit(context, builder, signature, arguments):
        bits = cgutils.create_struct_proxy(numba.typeof(np.random.PCG64(0)))(context, builder)
        members = builder.inttoptr(arguments[0], _I64.as_pointer())
        names = ("state", "fnptr_next_uint64", "fnptr_next_uint32", "fnptr_next_double")
        for index, name in enumerate(names):  # in the order of NumPy's bitgen_t
            setattr(bits, name, builder.load(builder.gep(members, [_I64(index)])))
        generator = cgutils.create_struct_proxy(kind)(context, builder)
        generator.bit_generator = bits._getvalue()  # noqa: SLF001
        return generator._getvalue()  # noqa: SLF001

    return kind(types.intp), emit


def _cell(context, builder, signature, arguments):
    cells = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(cells.data, [arguments[1]])


@intrinsic
def _load(typing, cells, index):
    def emit(context, builder, *call):
        return builder.load_atomic(_cell(context, builder, *call), "acquire", 8)

    return types.int64(cells, types.intp), emit


def _atomic(operation):
    @intrinsic
    def change(typing, cells, index, value):
        def emit(context, builder, signature, arguments):
            cell = _cell(context, builder, signature, arguments)
            return builder.atomic_rmw(operation, cell, arguments[2], "acq_rel")

        return types.int64(cells, types.intp, types.int64), emit

    return change


@intrinsic
def _pause(typing):
    def emit(context, builder, signature, arguments):
        return _call(builder, "sched_yield", _I32)

    return types.int32(), emit


@intrinsic
def _clock(typing):
    def emit(context, builder, signature, arguments):
        now = cgutils.alloca_once(builder, _I64, 2)
        _call(builder, "clock_gettime", _I32, _I32(time.CLOCK_MONOTONIC), now)
        seconds, rest = builder.load(now), builder.load(builder.gep(now, [_I64(1)]))
        return builder.add(builder.mul(seconds, _I64(10**9)), rest)

    return types.int64(), emit


def _of_libm(name):
    @intrinsic
    def function(typing, x):
        def emit(context, builder, signature, arguments):
            return _call(builder, name, _DOUBLE, *arguments)

        return types.float64(types.float64), emit

    return function


class _Ufunc(ctypes.Structure):
    """The start of ``PyUFuncObject``, in NumPy's C API."""

    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("functions", ctypes.POINTER(ctypes.c_void_p)),
    )


def _of_numpy(ufunc):
    """The ufunc's own float32 loop, on one value. It is called by name, so it can be cached."""
    name = f"envloom_{ufunc.__name__}32"
    binding.add_symbol(name, _Ufunc.from_address(id(ufunc)).functions[ufunc.types.index("f->f")])

    @intrinsic
    def function(typing, x):
        def emit(context, builder, signature, arguments):
            given = cgutils.alloca_once_value(builder, arguments[0])
            result = cgutils.alloca_once(builder, _FLOAT)
            lists = (
                [builder.bitcast(cell, _BYTES) for cell in (given, result)],
                [_I64(1)],  # the count
                [_I64(4), _I64(4)],  # the strides
            )
            stored = [
                cgutils.alloca_once_value(builder, cgutils.pack_array(builder, values))
                for values in lists
            ]
            _call(builder, name, ir.VoidType(), *stored, _BYTES(None))
            return builder.load(result)

        return types.float32(types.float32), emit

    return function


def _pow_two(name, kind):
    @intrinsic
    def function(typing, x):
        def emit(context, builder, signature, arguments):
            [x] = arguments
            return _call(builder, name, x.type, x, x.type(2.0))

        return kind(kind), emit

    return function


def _fused(typing, a, b, c):
    def emit(context, builder, signature, arguments):
        return builder.fma(*arguments)

    return types.float64(types.float64, types.float64, types.float64), emit


_fma: Any = intrinsic(_fused)
_pow, _powf = _pow_two("pow", types.float64), _pow_two("powf", types.float32)


def _square(x):
    # glibc's `pow` errs by at most 0.54 of the last place, so it differs from the rounded product
    # only near a tie. The true one is far from a tie if its excess, enlarged, still rounds away.
    product = x * x
    if product > 1e-200 and product + 1.1 * _fma(x, x, -product) == product:
        return product
    return _pow(x)


_sin, _cos = _of_libm("sin"), _of_libm("cos")
# Taylor's coefficients, from the powers 13 and 12 down to 3 and 4.
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(6, 0, -1))
_COSINE = tuple((-1) ** n / math.factorial(2 * n) for n in range(6, 1, -1))


def _sin_cos(x):
    # As in _square: glibc errs by at most 0.55 of the last place, so far from a tie it gives the
    # rounded true value. The factors leave room for that, and for the rounding of the two tails.
    if not 1e-50 < abs(x) < 0.25:
        return _sin(x), _cos(x)
    z, odd, even = x * x, _SINE[0], _COSINE[0]
    for index in range(1, len(_SINE)):
        odd = _fma(odd, z, _SINE[index])
    for index in range(1, len(_COSINE)):
        even = _fma(even, z, _COSINE[index])
    tail = x * z * odd
    sine = x + tail
    if sine + (1.12 + 3 * z) * (x - sine + tail) != sine:
        sine = _sin(x)
    head = 1 - z / 2
    tail = (1 - head - z / 2) - _fma(x, x, -z) / 2 + z * z * even
    cosine = head + tail
    if cosine + 1.12 * (head - cosine + tail) != cosine:
        cosine = _cos(x)
    return sine, cosine


def _modulo(x, period):
    # With the right quotient this rounds once, as `%` does, in a fraction of fmod's time.
    if abs(x) < 1e9 * period:
        rest = _fma(-math.floor(x / period), period, x)
        if 0 < rest < period:
            return rest
    return x % period


STAND_INS: dict[Any, Any] = {
    intrinsics.array_at: _array_at,
    intrinsics.read_only: _read_only,
    intrinsics.generator_at: _generator_at,
    intrinsics.load: _load,
    intrinsics.swap: _atomic("xchg"),
    intrinsics.add: _atomic("add"),
    intrinsics.pause: _pause,
    intrinsics.clock: _clock,
    exact.sin: _sin,
    exact.cos: _cos,
    exact.sin32: _of_numpy(np.sin),
    exact.cos32: _of_numpy(np.cos),
    exact.square: _pow,
    exact.square32: _powf,
    exact.modulo: _modulo,
}
if platform.libc_ver()[0] == "glibc":  # whose bounds of error these rely on
    STAND_INS |= {exact.square: _square, exact.sin_cos: _sin_cos}
