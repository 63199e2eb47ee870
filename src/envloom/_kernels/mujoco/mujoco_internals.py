"""Calls MuJoCo's C functions without the GIL, so that several threads can simulate at once.

A fatal error in C ends the process, unless the thread has a log handler that jumps out of the call.
MuJoCo's Python binding installs one around each call, through two private functions of the library.
So does the machine code here. If this MuJoCo lacks them, the physics goes through the binding.

The binding also gives MuJoCo a clock, with which it times each stage of a step for ``data.timer``.
That takes a fifth of Hopper's physics. The clock is one for the whole process, so it is replaced by
one that stands still inside these calls, and is the binding's for every other caller.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from pathlib import Path
from typing import Any, NoReturn

import mujoco
import numpy as np

from envloom._data.layout import Array

CALLBACKS = [name.removeprefix("get_") for name in dir(mujoco) if name.startswith("get_mjcb_")]

# What the machine code returns. It declines, and does nothing, if any of Python's functions is
# hooked into MuJoCo, since only the binding can pass on an exception from one.
DONE, FAILED, DECLINED = range(3)
# What a call does: an env's step, `mj_resetData` or `mj_forward`. JOB is the word that says which.
ADVANCE, CLEAR, FORWARD = range(3)
JOB = 3

_MESSAGE = {"level": "i4", "topic": "i4", "subject": "S1024", "body": "u8", "func": "u8"}
_DECLARED = ["int", "int", "char [1024]", "const char *", "const char *"]
# The argument of the machine code. `jump` has room for any platform's `jmp_buf`.
_CALL = np.dtype(
    [
        *((name, "i8") for name in ("model", "data", "frames", "job")),
        ("message", [*_MESSAGE.items()]),
        ("jump", "i8", (64,)),
    ]
)
_OFFSETS: Any = {name: field[1] for name, field in (_CALL.fields or {}).items()}
_FUNCTIONS = {
    "step": "mj_step",
    "find_forces": "mj_rnePostConstraint",
    "clear": "mj_resetData",
    "forward": "mj_forward",
    "set_handler": "_mjPRIVATE_setTlsLogHandler",
    "usual_handler": "_mjPRIVATE_getGlobalLogHandler",
}

_LLVM = """
declare i32 @_setjmp(i8*) returns_twice
declare void @_longjmp(i8*, i32) noreturn
declare i8* @pthread_getspecific(i64)
declare i32 @pthread_setspecific(i64, i8*)
declare i8* @memcpy(i8*, i8*, i64)

define void @on_message(i32* %message) {{
  %level = load i32, i32* %message
  %is_fatal = icmp eq i32 %level, {fatal}
  br i1 %is_fatal, label %leave, label %pass_on
pass_on:
  %usual = call void (i32*)* inttoptr (i64 {usual_handler} to void (i32*)* ()*)()
  call void %usual(i32* %message)
  ret void
leave:
  %call = call i8* @pthread_getspecific(i64 {key})
  %copy = getelementptr i8, i8* %call, i64 {message}
  %bytes = bitcast i32* %message to i8*
  call i8* @memcpy(i8* %copy, i8* %bytes, i64 {message_size})
  %jump = getelementptr i8, i8* %call, i64 {jump}
  call void @_longjmp(i8* %jump, i32 1)
  unreachable
}}

define double @clock() {{
  %call = call i8* @pthread_getspecific(i64 {key})
  %is_ours = icmp ne i8* %call, null
  br i1 %is_ours, label %stand_still, label %pass_on
stand_still:
  ret double 0.0
pass_on:
  %now = call double inttoptr (i64 {usual_clock} to double ()*)()
  ret double %now
}}

define void @advance([4 x i64]* %call) noinline {{
start:
  %arguments = load [4 x i64], [4 x i64]* %call
  %model = extractvalue [4 x i64] %arguments, 0
  %data = extractvalue [4 x i64] %arguments, 1
  %frames = extractvalue [4 x i64] %arguments, 2
  %job = extractvalue [4 x i64] %arguments, 3
  switch i64 %job, label %test [i64 {is_clear}, label %clear i64 {is_forward}, label %forward]
clear:
  call void inttoptr (i64 {clear} to void (i64, i64)*)(i64 %model, i64 %data)
  ret void
forward:
  call void inttoptr (i64 {forward} to void (i64, i64)*)(i64 %model, i64 %data)
  ret void
test:
  %done = phi i64 [0, %start], [%next, %frame]
  %goes_on = icmp slt i64 %done, %frames
  br i1 %goes_on, label %frame, label %end
frame:
  call void inttoptr (i64 {step} to void (i64, i64)*)(i64 %model, i64 %data)
  %next = add i64 %done, 1
  br label %test
end:
  call void inttoptr (i64 {find_forces} to void (i64, i64)*)(i64 %model, i64 %data)
  ret void
}}

define i64 @simulate(i8* %call) {{
  %our_clock = ptrtoint double ()* @clock to i64
  %clock = load i64, i64* inttoptr (i64 {clock_at} to i64*)
  %is_usual = icmp eq i64 %clock, {usual_clock}
  br i1 %is_usual, label %replace, label %look
replace:
  store i64 %our_clock, i64* inttoptr (i64 {clock_at} to i64*)
  br label %look
look:
  %in_use = load i64, i64* inttoptr (i64 {clock_at} to i64*)
  %is_other = icmp ne i64 %in_use, %our_clock
  %is_any = icmp ne i64 %in_use, 0
  %hooked0 = and i1 %is_other, %is_any
  {hook_tests}
  br i1 %hooked{hook_count}, label %decline, label %guard
decline:
  ret i64 {declined}
guard:
  call i32 @pthread_setspecific(i64 {key}, i8* %call)
  %ours = ptrtoint void (i32*)* @on_message to i64
  %earlier = call i64 inttoptr (i64 {set_handler} to i64 (i64)*)(i64 %ours)
  %jump = getelementptr i8, i8* %call, i64 {jump}
  %jumped = call i32 @_setjmp(i8* %jump) returns_twice
  %failed = icmp ne i32 %jumped, 0
  br i1 %failed, label %end, label %run
run:
  %arguments = bitcast i8* %call to [4 x i64]*
  call void @advance([4 x i64]* %arguments)
  br label %end
end:
  call i64 inttoptr (i64 {set_handler} to i64 (i64)*)(i64 %earlier)
  call i32 @pthread_setspecific(i64 {key}, i8* null)
  %result = select i1 %failed, i64 {failed}, i64 {done}
  ret i64 %result
}}
"""
_HOOK_TEST = """
  %hook{n} = load i64, i64* inttoptr (i64 {address} to i64*)
  %is_set{n} = icmp ne i64 %hook{n}, 0
  %hooked{n} = or i1 %hooked{before}, %is_set{n}
"""


@functools.cache
def simulator() -> int:
    """The address of a C function that takes a ``new_call``, or 0 if this MuJoCo allows none.

    The function does what ``call_binding`` does.
    """
    try:
        return _build() if sys.platform != "win32" else 0
    except (AttributeError, ImportError, LookupError, OSError, RuntimeError, ValueError):
        return 0


def new_call(model: Any, data: Any, frames: int) -> Array:
    """The argument of ``simulator``. The caller must keep the model and the data alive."""
    call = np.zeros((), _CALL)
    call["model"], call["data"] = model._address, data._address  # noqa: SLF001 (made for ctypes)
    call["frames"] = frames
    return call


def call_binding(model: Any, data: Any, call: Array) -> None:
    if call["job"] == ADVANCE:
        mujoco.mj_step(model, data, int(call["frames"]))
        mujoco.mj_rnePostConstraint(model, data)
    else:
        (mujoco.mj_resetData if call["job"] == CLEAR else mujoco.mj_forward)(model, data)


def raise_failure(call: Array) -> NoReturn:
    """Raises what the binding would have, for a call that has ``FAILED``."""
    text, function = call["message"]["subject"].item(), call["message"]["func"].item()
    text = (ctypes.string_at(function) + b": " if function else b"") + text.partition(b"\0")[0]
    raise mujoco.FatalError(text.decode(errors="replace"))


def _build() -> int:
    from mujoco.introspect.structs import STRUCTS  # type: ignore[import-untyped]

    from envloom._kernels.numba_internals import assemble

    fields = [(field.name, str(field.type)) for field in STRUCTS["mjLogMessage"].fields]
    if fields[: len(_MESSAGE)] != [*zip(_MESSAGE, _DECLARED, strict=True)]:
        return 0
    [path] = Path(mujoco.__file__).parent.glob("libmujoco.*")
    library, key = ctypes.CDLL(str(path)), ctypes.c_int64()
    functions = {
        ours: ctypes.cast(library[theirs], ctypes.c_void_p).value
        for ours, theirs in _FUNCTIONS.items()
    }
    hooks = {
        name: ctypes.c_int64.in_dll(library, name) for name in (*CALLBACKS, "mju_user_warning")
    }
    clock = hooks.pop("mjcb_time")  # the binding sets it when it makes the first MjData
    if mujoco.get_mjcb_time() is not None or not clock.value:
        return 0
    tests = (
        _HOOK_TEST.format(n=n + 1, before=n, address=ctypes.addressof(x))
        for n, (name, x) in enumerate(hooks.items())
    )
    if ctypes.CDLL(None).pthread_key_create(ctypes.byref(key), None):
        return 0
    source = _LLVM.format(
        **functions,
        **_OFFSETS,
        key=key.value,
        clock_at=ctypes.addressof(clock),
        usual_clock=clock.value,
        fatal=int(mujoco.mjtLogLevel.mjLOG_ERROR),
        message_size=_CALL["message"].itemsize,
        hook_tests="".join(tests),
        hook_count=len(hooks),
        is_clear=CLEAR,
        is_forward=FORWARD,
        done=DONE,
        failed=FAILED,
        declined=DECLINED,
    )
    return assemble(source, "simulate")
