"""What compiled code needs to work with other threads: atomic words, clocks, and a way to sleep and be woken.

All of it is LLVM's, POSIX's or CPython's own, and none of it needs the GIL.
"""

import ctypes
import platform
import time
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_BYTES = ir.IntType(8).as_pointer()
_I32 = ir.IntType(32)
_I64 = ir.IntType(64)

WALL_CLOCK = time.CLOCK_MONOTONIC
THREAD_CLOCK = time.CLOCK_THREAD_CPUTIME_ID  # stands still while the thread is off its core

yield_core = types.ExternalFunction("sched_yield", types.int32())
sleep_microseconds = types.ExternalFunction("usleep", types.int32(types.uint32))

# A bell is one of CPython's locks, which any thread may release. macOS has no unnamed semaphores.
ring = types.ExternalFunction("PyThread_release_lock", types.void(types.intp))
acquire = types.ExternalFunction("PyThread_acquire_lock", types.int32(types.intp, types.int32))


def new_bell() -> int:
    """Each `ring(bell)` ends one `acquire(bell, 1)`, whichever comes first. It is never freed."""
    bell = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))(bell, 1)
    return int(bell)


def _external(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


@intrinsic
def load(_typing: Any, words: Any, _index: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.gep(args[0], [args[1]]), "seq_cst", 8)

    return types.int64(words, types.int64), generate


def _read_modify_write(name: str) -> Any:
    def define(_typing: Any, words: Any, _index: Any, _value: Any) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            return builder.atomic_rmw(name, builder.gep(args[0], [args[1]]), args[2], "seq_cst")

        return types.int64(words, types.int64, types.int64), generate

    return intrinsic(define)


# Each takes `(words, index, value)`, and returns what the word held before.
exchange = _read_modify_write("xchg")
fetch_add = _read_modify_write("add")


@intrinsic
def nanoseconds(_typing: Any, _clock: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        timespec = cgutils.alloca_once(builder, ir.ArrayType(_I64, 2))
        _external(builder, "clock_gettime", _I32, args[0], builder.bitcast(timespec, _BYTES))
        seconds, fraction = cgutils.unpack_tuple(builder, builder.load(timespec))
        return builder.add(builder.mul(seconds, _I64(10**9)), fraction)

    return types.int64(types.int32), generate


@intrinsic
def pause(_typing: Any) -> Any:
    """Tells the core that this is a spin, so that it favours its other hardware thread."""

    def generate(_context: Any, builder: Any, _signature: Any, _args: Any) -> None:
        if platform.machine() == "x86_64":
            _external(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif platform.machine() in ("aarch64", "arm64"):
            _external(builder, "llvm.aarch64.hint", ir.VoidType(), _I32(1))

    return types.void(), generate
