"""All that envloom needs from the internals of Numba and llvmlite, which may change in any release.

That is the machine code for ``intrinsics`` and ``exact``, two compiler passes, and some compiler
options. ``kernel.why_no_numba`` imports this module before anything else does. If that fails, it
names Numba's version, and the envs run as Python.
"""

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-subclassing-any

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, compiler, compiler_machinery, errors, typed_passes, types
from numba.core.ir import Assign, Expr, Global, SetAttr, SetItem, StaticSetItem
from numba.extending import intrinsic
from numba.np.random import generator_core  # which also registers the layout of a Generator

from envloom._kernels import exact, intrinsics

_I32, _I64, _FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
_BYTES = ir.IntType(8).as_pointer()
_INTEGERS = {*types.integer_domain, types.boolean}

# With NumPy's error model, a division by zero gives inf or NaN and raises nothing.
_njit: Any = functools.partial(numba.njit, error_model="numpy", no_cfunc_wrapper=True)


def inlined(function: Callable[..., Any], checked: bool) -> Any:
    """Wraps a function for other compiled code to call. It is compiled into its caller.

    Args:
        checked: Check its indices when it runs, and its stores when it is compiled.
    """
    pipeline = _CheckingCompiler if checked else compiler.Compiler
    return _njit(
        boundscheck=checked, pipeline_class=pipeline, forceinline=True, no_cpython_wrapper=True
    )(function)


def entry_point(function: Callable[..., Any], signature: tuple[Any, ...], cached: bool) -> Any:
    """Compiles a function for Python to call. The result releases the GIL.

    It does not check its arguments' types, as Numba's dispatcher would at a cost of 1 us a call.
    """
    for _ in range(2 if cached else 0):
        try:
            return _njit(nogil=True, cache=True)(function).compile(signature)
        except errors.NumbaError:
            raise
        except Exception:  # a file in the cache is damaged, or no folder can be written
            with contextlib.suppress(Exception):
                _njit(nogil=True, cache=True)(function).recompile()  # empties that cache entry
    return _njit(nogil=True)(function).compile(signature)


def assemble(source: str, name: str) -> int:
    """Compiles LLVM's assembly, and returns the address of one of its functions."""
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        jit=True
    )
    module = binding.parse_assembly(source)
    module.verify()
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    address = int(engine.get_function_address(name))
    engine.detach()  # so the code is never freed: a library may call it until the process ends
    return address


@contextlib.contextmanager
def bool_fields() -> Iterator[None]:
    """Lets a record have an array of bools, such as an action mask, while a loop is compiled.

    Numba asks such an array's type for a width, which only its numbers have, and can do the rest.
    """
    with contextlib.ExitStack() as undo:
        if not hasattr(types.boolean, "bitwidth"):
            vars(types.boolean)["bitwidth"] = 8
            undo.callback(vars(types.boolean).pop, "bitwidth")
        yield


def _field_of(state, store):
    """The name of the record's field that this statement sets, if it sets one."""
    record = state.typemap[store.target.name]
    if isinstance(store, SetItem) or not isinstance(record, types.Record):
        return None
    key = store.attr if isinstance(store, SetAttr) else store.index
    return key if isinstance(key, str) else list(record.fields)[key]


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=True)
class _NoDroppedFractions(compiler_machinery.AnalysisPass):
    """Refuses to store a float in an integer, which Numba would truncate in silence.

    The usual cause is ``state={"x": 0}`` where ``0.0`` was meant.
    """

    _name = "envloom_no_dropped_fractions"

    def __init__(self):
        super().__init__()

    def run_pass(self, state):
        for block in state.func_ir.blocks.values():
            for store in block.find_insts((SetAttr, SetItem, StaticSetItem)):
                target, value = (state.typemap[v.name] for v in (store.target, store.value))
                if (name := _field_of(state, store)) is not None:
                    target = target.typeof(name)
                held, given = (getattr(kind, "dtype", kind) for kind in (target, value))
                if isinstance(given, types.Float) and held in _INTEGERS:
                    raise errors.TypingError(
                        f"a {given} is stored where the type is {held}: declare that as a float, "
                        "or round the value with int()",
                        store.loc,
                    )
        return False


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class _CheckedArrayStores(compiler_machinery.FunctionPass):
    """Puts a check of the shape before each ``record.field = array``.

    Numba would copy as many bytes as the field has, even from an array that has fewer.
    """

    _name = "envloom_checked_array_stores"

    def __init__(self):
        super().__init__()

    def run_pass(self, state):
        for block in state.func_ir.blocks.values():
            block.body = [new for old in block.body for new in self._checked(state, block, old)]
        return True

    def _checked(self, state, block, store):
        name = _field_of(state, store) if isinstance(store, SetAttr | StaticSetItem) else None
        if name is None:
            return [store]
        kind, given = state.typemap[store.target.name].typeof(name), state.typemap[store.value.name]
        if not isinstance(kind, types.NestedArray) or given == kind:
            return [store]
        loc, context = store.loc, state.typingctx
        form = [getattr(given, part, None) for part in ("dtype", "ndim", "layout")]
        if form != [kind.dtype, kind.ndim, "C"]:
            raise errors.TypingError(
                f"the field {name!r} is an array of {kind.dtype}, and cannot be set to a {given}: "
                "fill it with [:] =",
                loc,
            )
        if isinstance(store, SetAttr):  # or else Numba tries a cast that it does not have
            state.calltypes[store] = types.none(state.calltypes.pop(store).args[0], given)
        check, field, result = (block.scope.redefine("$envloom_store", loc) for _ in range(3))
        function, call = (
            numba.typeof(_require_shape),
            Expr.call(check, [field, store.value], (), loc),
        )
        state.typemap.update({check.name: function, field.name: kind, result.name: types.none})
        state.calltypes[call] = context.resolve_function_type(function, (kind, given), {})
        return [
            Assign(Global("_require_shape", _require_shape, loc), check, loc),
            Assign(Expr.getattr(store.target, name, loc), field, loc),
            Assign(call, result, loc),
            store,
        ]


@_njit(forceinline=True, no_cpython_wrapper=True)
def _require_shape(field, value):
    if field.shape != value.shape:
        raise ValueError("an array is stored in a field that has another shape")


class _CheckingCompiler(compiler.CompilerBase):
    def define_pipelines(self):
        passes = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(_NoDroppedFractions, typed_passes.NopythonTypeInference)
        passes.add_pass_after(_CheckedArrayStores, _NoDroppedFractions)
        passes.finalize()
        return [passes]


def _value_of(struct):
    return struct._getvalue()  # noqa: SLF001 (Numba has no public way to finish a struct)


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
        item = _I64(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
        strides = [item]
        for size in reversed(sizes[1:]):
            strides.insert(0, builder.mul(strides[0], size))
        data = builder.inttoptr(arguments[0], array.data.type)
        context.populate_array(
            array, data=data, shape=sizes, strides=strides, itemsize=item, meminfo=None
        )
        return _value_of(array)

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
        generator.bit_generator = _value_of(bits)
        return _value_of(generator)

    return kind(types.intp), emit


@intrinsic
def _call_python(typing, address):
    def emit(context, builder, signature, arguments):
        python = context.get_python_api(builder)
        lock = python.gil_ensure()
        result = python.call_function_objargs(builder.inttoptr(arguments[0], python.pyobj), [])
        failed = cgutils.is_null(builder, result)
        python.decref(result)  # which allows a null
        python.gil_release(lock)
        with cgutils.if_unlikely(builder, failed):
            context.call_conv.return_exc(builder)
        return context.get_dummy_value()

    return types.none(types.intp), emit


@intrinsic
def _call_c(typing, function, argument):
    def emit(context, builder, signature, arguments):
        pointer = builder.inttoptr(arguments[0], ir.FunctionType(_I64, [_I64]).as_pointer())
        return builder.call(pointer, arguments[1:])

    return types.int64(types.int64, types.int64), emit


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
def _yield_core(typing):
    def emit(context, builder, signature, arguments):
        return _call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", _I32)

    return types.int32(), emit


@intrinsic
def _clock(typing):
    def emit(context, builder, signature, arguments):
        now = cgutils.alloca_once(builder, _I64, 2)
        if sys.platform == "win32":
            rate = builder.gep(now, [_I64(1)])
            _call(builder, "QueryPerformanceCounter", _I32, now)
            _call(builder, "QueryPerformanceFrequency", _I32, rate)
            ticks, rate = (builder.sitofp(builder.load(x), ir.DoubleType()) for x in (now, rate))
            return builder.fptosi(builder.fmul(builder.fdiv(ticks, rate), rate.type(1e9)), _I64)
        _call(builder, "clock_gettime", _I32, _I32(time.CLOCK_MONOTONIC), now)
        seconds, rest = builder.load(now), builder.load(builder.gep(now, [_I64(1)]))
        return builder.add(builder.mul(seconds, _I64(10**9)), rest)

    return types.int64(), emit


def _of_libm(name, kind, *constants):
    """Calls the C library's function on one float of this kind, followed by the constants."""

    @intrinsic
    def function(typing, x):
        def emit(context, builder, signature, arguments):
            [x] = arguments
            return _call(builder, name, x.type, x, *map(x.type, constants))

        return kind(kind), emit

    return function


class _Ufunc(ctypes.Structure):
    """The start of ``PyUFuncObject``, in NumPy's C API."""

    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        ("counts", ctypes.c_int * 3),  # of inputs, of outputs, and of both
        ("identity", ctypes.c_int),
        ("functions", ctypes.POINTER(ctypes.c_void_p)),
    )


def _of_numpy(ufunc):
    """Calls the ufunc's own float32 loop on one value.

    The call goes by a symbol's name, since code that holds an address cannot be cached.
    """
    name, struct = f"envloom_{ufunc.__name__}32", _Ufunc.from_address(id(ufunc))
    if list(struct.counts) != [1, 1, 2]:
        raise RuntimeError(f"the ufuncs of NumPy {np.__version__} have an unknown layout")
    binding.add_symbol(name, struct.functions[ufunc.types.index("f->f")])

    @intrinsic
    def function(typing, x):
        def emit(context, builder, signature, arguments):
            given = cgutils.alloca_once_value(builder, arguments[0])
            result = cgutils.alloca_once(builder, _FLOAT)
            # A ufunc's loop takes three lists: its operands, their count and their strides.
            operands = [builder.bitcast(cell, _BYTES) for cell in (given, result)]
            stored = [
                cgutils.alloca_once_value(builder, cgutils.pack_array(builder, values))
                for values in (operands, [_I64(1)], [_I64(4), _I64(4)])
            ]
            _call(builder, name, ir.VoidType(), *stored, _BYTES(None))
            return builder.load(result)

        return types.float32(types.float32), emit

    return function


@intrinsic
def _fma(typing, a, b, c):
    def emit(context, builder, signature, arguments):
        return builder.fma(*arguments)

    return types.float64(types.float64, types.float64, types.float64), emit


# What compiled code calls in place of each of these Python functions.
REPLACEMENTS: dict[Any, Any] = {
    intrinsics.array_at: _array_at,
    intrinsics.read_only: _read_only,
    intrinsics.generator_at: _generator_at,
    intrinsics.next_uint32: generator_core.next_uint32,
    intrinsics.call_python: _call_python,
    intrinsics.call_c: _call_c,
    intrinsics.load: _load,
    intrinsics.swap: _atomic("xchg"),
    intrinsics.add: _atomic("add"),
    intrinsics.yield_core: _yield_core,
    intrinsics.clock: _clock,
    intrinsics.fma: _fma,
    exact.sin: _of_libm("sin", types.float64),
    exact.cos: _of_libm("cos", types.float64),
    exact.sin32: _of_numpy(np.sin),
    exact.cos32: _of_numpy(np.cos),
    exact.pow_two: _of_libm("pow", types.float64, 2.0),
    exact.square32: _of_libm("powf", types.float32, 2.0),
    **exact.SHORT_CUTS,
}
