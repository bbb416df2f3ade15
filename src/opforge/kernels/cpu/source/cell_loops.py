"""Compiling the source that `compiler.llvm.staged` writes, and the memory accesses that it is written in.

A loop is `loop(frame, n, first, last)`, for the rows from `first` to `last`. `n` is its table: a range of units, then
offsets. `read(line, n, k, j)` is the vector at `line + n[k] + j`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from opforge.kernels.cpu import layouts
from opforge.kernels.cpu.processor import VectorUnit
from opforge.kernels.cpu.source import vectors
from opforge.kernels.cpu.source.elementwise import functions
from opforge.kernels.cpu.source.lanewise import first_lanes
from opforge.kernels.cpu.source.schedule import line_reader
from opforge.kernels.cpu.source.vectors import (
    I32,
    I64,
    Pointer,
    Vector,
    advance,
    as_integers,
    builtin,
    inline,
    integers_at,
    routine,
    splat,
)


def loops(text: str, element: str, unit: VectorUnit) -> Callable[..., None]:
    """`work(frame, first, last)` runs the loop that the frame names."""
    namespace = dict(_vocabulary(element, unit.panel_bytes // np.dtype(element).itemsize))
    exec(text, namespace)
    names = [name for name in namespace if name.startswith("loop_")]
    table = Pointer("int64")
    namespace |= {name: routine(namespace[name], types.none(table, table, types.int64, types.int64)) for name in names}
    lines = [
        f"    if frame[{layouts.FRAME_LOOP}] == {k}: {name}(frame, n, first, last)" for k, name in enumerate(names)
    ]
    start = ["def work(address, first, last):", "    frame = as_integers(address)"]
    exec("\n".join([*start, f"    n = integers_at(frame[{layouts.FRAME_TABLE}])", *lines]), namespace)
    work: Callable[..., None] = namespace["work"]
    return work


@functools.cache
def _vocabulary(element: str, lanes: int) -> dict[str, Any]:
    pointer, n = Pointer(element, lanes), types.int64
    vector, table = Vector(pointer.scalar, lanes), Pointer("int64")

    def entry(builder: Any, table: Any, position: Any) -> Any:
        return vectors.read(builder, advance(builder, table, position, 8), I64)

    def address(builder: Any, line: Any, table: Any, position: Any, unit: Any = I64(0)) -> Any:  # noqa: B008
        return advance(
            builder, advance(builder, line, unit, pointer.itemsize), entry(builder, table, position), pointer.itemsize
        )

    @builtin
    def constant(typing: Any, value: Any) -> Any:
        return vector(pointer.scalar), lambda context, builder, sig, args: splat(builder, args[0], lanes)

    @builtin
    def read(typing: Any, line: Any, offsets: Any, position: Any, unit: Any) -> Any:
        def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
            return vectors.read(builder, address(builder, *args), context.get_value_type(vector))

        return vector(pointer, table, n, n), emit

    @builtin
    def read_one(typing: Any, line: Any, offsets: Any, position: Any) -> Any:
        def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
            return splat(
                builder, vectors.read(builder, address(builder, *args), context.get_value_type(pointer.scalar)), lanes
            )

        return vector(pointer, table, n), emit

    @builtin
    def write(typing: Any, line: Any, offsets: Any, position: Any, unit: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, sig: Any, args: Any) -> None:
            vectors.write(builder, address(builder, *args[:4]), args[4])

        return types.none(pointer, table, n, n, vector), emit

    @builtin
    def write_one(typing: Any, line: Any, offsets: Any, position: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, sig: Any, args: Any) -> None:
            vectors.write(builder, address(builder, *args[:3]), builder.extract_element(args[3], I32(0)))

        return types.none(pointer, table, n, vector), emit

    @builtin
    def write_exactly(typing: Any, line: Any, offsets: Any, position: Any, unit: Any, value: Any) -> Any:
        """Leaves the elements past the loop's last unit as they are."""

        def emit(context: Any, builder: Any, sig: Any, args: Any) -> None:
            at, value = address(builder, *args[:4]), args[4]
            left = builder.sub(entry(builder, args[1], I64(1)), args[3])
            with builder.if_else(builder.icmp_signed(">=", left, I64(lanes)), likely=True) as (whole, part):
                with whole:
                    vectors.write(builder, at, value)
                with part:
                    old = vectors.read(builder, at, value.type)
                    vectors.write(builder, at, builder.select(first_lanes(builder, left, lanes), value, old))

        return types.none(pointer, table, n, n, vector), emit

    @builtin
    def within(typing: Any, value: Any, count: Any, other: Any) -> Any:
        """The first `count` lanes of `value`, then `other`."""

        def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
            return builder.select(first_lanes(builder, args[1], lanes), args[0], splat(builder, args[2], lanes))

        return vector(vector, n, pointer.scalar), emit

    accesses = (constant, read, read_one, write, write_one, write_exactly, within)
    return {
        **functions(element),
        **{access.__name__: access for access in accesses},
        "as_integers": as_integers,
        "inf": math.inf,
        "integers_at": integers_at,
        "is_training": _is_training,
        "lanes": lanes,
        "line_of": line_reader(element, lanes),
    }


@inline
def _is_training(frame: Any) -> bool:
    return frame[layouts.FRAME_TRAINING] != 0  # type: ignore[no-any-return]
