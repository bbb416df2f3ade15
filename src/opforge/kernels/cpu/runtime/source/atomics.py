"""Words that threads share, and waiting for them."""

from typing import Any

from llvmlite import ir
from numba import types

from opforge.kernels.cpu.runtime.processor import host
from opforge.kernels.cpu.runtime.source.vectors import I32, I64, builtin, call, call_intrinsic, inline

# After this many looks, some tens of microseconds, the thread that is awaited has probably lost its core.
PATIENCE = 2048
_LOOKS_PER_YIELD = 64


def _word(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, I64.as_pointer())


@builtin
def observe(typing: Any, word: Any) -> Any:
    """Read a word, and from then on see all that its writer did before."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return builder.load_atomic(_word(builder, args[0]), "acquire", 8, typ=I64)

    return types.int64(word), emit


@builtin
def publish(typing: Any, word: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, sig: Any, args: Any) -> None:
        builder.store_atomic(args[1], _word(builder, args[0]), "release", 8)

    return types.none(word, types.int64), emit


@builtin
def replace(typing: Any, word: Any, old: Any, new: Any) -> Any:
    """Whether the word held `old`, in which case it now holds `new`."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(_word(builder, args[0]), *args[1:], "acq_rel", "acquire"), 1)

    return types.boolean(word, types.int64, types.int64), emit


@builtin
def increment(typing: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, sig: Any, args: Any) -> None:
        builder.atomic_rmw("add", _word(builder, args[0]), I64(1), "acq_rel")

    return types.none(word), emit


@builtin
def ticks(typing: Any) -> Any:
    """A steady clock of unknown rate: the time-stamp counter on x86, the virtual counter on ARM."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return call_intrinsic(builder, "llvm.readcyclecounter", I64)

    return types.int64(), emit


@builtin
def _pause(typing: Any) -> Any:
    def emit(context: Any, builder: Any, sig: Any, args: Any) -> None:
        if host().is_x86:
            call_intrinsic(builder, "llvm.x86.sse2.pause", ir.VoidType())
        else:
            call_intrinsic(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))

    return types.none(), emit


@inline
def relax(looks: int, yield_core: int) -> int:
    """Pass the time between two looks, and count them. A long wait lets other threads have the core."""
    _pause()
    if looks >= PATIENCE and looks % _LOOKS_PER_YIELD == 0:
        call(yield_core, 0, 0, 0)
    return looks + 1
