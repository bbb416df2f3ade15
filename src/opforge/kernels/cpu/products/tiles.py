"""Register tiles: the inner loop of a matrix product, and a transpose. They are unrolled for each shape as LLVM IR."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from opforge.kernels.cpu.runtime.processor import VectorUnit
from opforge.kernels.cpu.runtime.source.vectors import (
    BYTES,
    I64,
    advance,
    builtin,
    emit_prefetch,
    read,
    shuffle,
    splat,
    write,
)

CACHE_LINE = 64
SECOND_LEVEL = 2
_TILE_ARGUMENTS = [BYTES, I64, BYTES, I64, BYTES, I64, I64, BYTES, I64, I64, BYTES, I64]


def panels_per_tile(rows: int) -> int:
    """A tile of few rows spans several panels, to have enough independent sums to hide the latency of each."""
    return 4 if rows == 1 else 2 if rows <= 3 else 1


def tallest_tile(unit: VectorUnit) -> int:
    """The most rows that make one tile. Two low tiles in its place would each wait for the weights."""
    return 12 if unit.register_bytes == 64 else unit.tile_rows


class Arithmetic(NamedTuple):
    """How a tile multiplies. Without an `element`, its operands are of the result's type.

    `finish(builder, sums, start, of_row, of_column)` may call the last two for the floats that follow the depth.
    """

    name: str
    element: Any
    accumulate: Callable[..., Any]
    finish: Callable[..., Any]


def _fused(builder: Any, sums: Any, factors: Any, weights: Any) -> Any:
    return builder.fadd(sums, builder.fmul(factors, weights, flags=["contract"]), flags=["contract"])


FLOATS = Arithmetic("floats", None, _fused, lambda builder, sums, start, *_: builder.fadd(sums, start))


def _tile_function(
    module: Any, result: Any, itemsize: int, unit: VectorUnit, way: Arithmetic, strided: bool, rows: int, halves: int
) -> Any:
    scalar = way.element or result
    name = f"tile_{result}_{way.name}_{strided}_{unit.register_bytes}_{unit.panel_bytes}_{rows}x{halves}"
    function = cgutils.get_or_insert_function(module, ir.FunctionType(ir.VoidType(), _TILE_ARGUMENTS), name)
    if not function.is_declaration:
        return function
    # Inlined, LLVM unrolls the loop and spills the sums, which costs two thirds of the speed.
    function.linkage = "internal"
    function.attributes.add("noinline")
    c, c_pitch, start, start_pitch, a, a_pitch, a_step, b, b_pitch, depth, ahead, ahead_step = function.args
    entry, loop, done = (function.append_basic_block(label) for label in ("entry", "loop", "done"))
    builder, vector = ir.IRBuilder(entry), ir.VectorType(scalar, unit.register_bytes // itemsize)
    # A column is one register wide, and is named by its offset in bytes.
    columns, panels = range(0, halves * unit.panel_bytes // 2, unit.register_bytes), (halves + 1) // 2
    cells = [(row, column) for row in range(rows) for column in columns]

    def corner(base: Any, pitch: Any, row: int, column: int = 0) -> Any:
        return builder.gep(advance(builder, base, builder.mul(pitch, I64(row)), itemsize), [I64(column)])

    a_rows = [corner(a, a_pitch, row) for row in range(rows)]
    panel_pitch, b_step = (I64(unit.panel_bytes // itemsize), b_pitch)[:: 1 if strided else -1]
    b_panels = [corner(b, panel_pitch, panel) for panel in range(panels)]
    for row, column in cells:
        if column % CACHE_LINE == 0:
            emit_prefetch(builder, corner(c, c_pitch, row, column))
    builder.branch(loop)

    builder.position_at_end(loop)
    k, before = builder.phi(I64), {cell: builder.phi(vector) for cell in cells}

    @functools.cache
    def weights(column: int, k: Any, type: Any) -> Any:
        line = advance(builder, b_panels[column // unit.panel_bytes], builder.mul(k, b_step), itemsize)
        return read(builder, builder.gep(line, [I64(column % unit.panel_bytes)]), ir.VectorType(type, vector.count))

    @functools.cache
    def factor(row: int, k: Any, type: Any) -> Any:
        at = advance(builder, a_rows[row], builder.mul(k, a_step), itemsize)
        return splat(builder, read(builder, at, type), vector.count)

    # Whichever operand needs fewer registers stays loaded; the other passes through one register.
    sums = {}
    for row, column in cells if len(columns) <= rows else sorted(cells, key=lambda cell: cell[1]):
        operands = factor(row, k, scalar), weights(column, k, scalar)
        sums[row, column] = way.accumulate(builder, before[row, column], *operands)
    if panels == 1:
        emit_prefetch(builder, builder.gep(ahead, [builder.mul(k, ahead_step)]), SECOND_LEVEL)
    following = builder.add(k, I64(1))
    k.add_incoming(I64(0), entry)
    k.add_incoming(following, loop)
    for cell in cells:
        before[cell].add_incoming(ir.Constant(vector, None), entry)
        before[cell].add_incoming(sums[cell], loop)
    forbid_unrolling(module, builder.cbranch(builder.icmp_signed("<", following, depth), loop, done))

    builder.position_at_end(done)
    past = [depth, builder.add(depth, I64(1))]
    for row, column in sorted(cells, key=lambda cell: cell[1] // unit.panel_bytes):
        total = way.finish(
            builder,
            sums[row, column],
            read(builder, corner(start, start_pitch, row, column), ir.VectorType(result, vector.count)),
            lambda position, row=row: factor(row, past[position], result),
            lambda position, column=column: weights(column, past[position], result),
        )
        write(builder, corner(c, c_pitch, row, column), total)
    builder.ret_void()
    return function


def forbid_unrolling(module: Any, branch: Any) -> None:
    # A loop's metadata must name itself first, which llvmlite can only express after the fact.
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")]))
    branch.set_metadata("llvm.loop", node)


def tile_multiplier(unit: VectorUnit, way: Arithmetic, strided: bool) -> Callable[..., Any]:
    """A function that computes one tile of c = start + a @ b.

    It covers `rows` rows, up to `tallest_tile`, and `halves` of a panel of b: 1, 2, or `2 * panels_per_tile(rows)`.
    Element (row, k) of a is at `row * a_pitch + k * a_step`. A panel is `depth` vectors, at least one, back to back.
    The panels of a `strided` b lie side by side, and `b_pitch` leads along the depth.
    Meanwhile it fetches the bytes from `ahead` on, `ahead_step` of them per step of k.
    """
    tallest = tallest_tile(unit)

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> None:
        pointer, (rows, halves, *operands) = sig.args[2], args
        scalar, after = context.get_value_type(pointer.scalar), builder.append_basic_block("after_tile")
        choice = builder.switch(builder.add(builder.mul(halves, I64(tallest)), rows), after)
        for count in range(1, tallest + 1):
            for width in sorted({1, 2, 2 * panels_per_tile(count)}):
                case = builder.append_basic_block("tile")
                choice.add_case(I64(width * tallest + count), case)
                builder.position_at_end(case)
                form = (unit, way, strided, count, width)
                builder.call(_tile_function(builder.module, scalar, pointer.itemsize, *form), operands)
                builder.branch(after)
        builder.position_at_end(after)

    def definition(
        typing: Any,
        rows: Any,
        halves: Any,
        c: Any,
        c_pitch: Any,
        start: Any,
        start_pitch: Any,
        a: Any,
        a_pitch: Any,
        a_step: Any,
        b: Any,
        b_pitch: Any,
        depth: Any,
        ahead: Any,
        ahead_step: Any,
    ) -> Any:
        n = types.int64
        return types.none(n, n, c, n, start, n, a, n, n, b, n, n, ahead, n), emit

    return builtin(definition)


def transposer(side: int) -> Callable[..., Any]:
    """`transpose(target, target_pitch, source, source_pitch, ahead)` for `side` by `side` target elements.

    Each pitch counts the elements of its own pointer. It fetches a square's worth of bytes from `ahead` on.
    """

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> None:
        pointer, (target, target_pitch, source, source_pitch, ahead) = sig.args[0], args
        # Shuffles within 16 bytes are cheap, so the 16-byte pieces are put in place by the loads.
        piece = 16 // pointer.itemsize
        piece_type = ir.VectorType(context.get_value_type(pointer.scalar), piece)

        def at(base: Any, pitch: Any, row: int, column: int) -> Any:
            line = advance(builder, base, builder.mul(pitch, I64(row)), sig.args[2 * (base is source)].itemsize)
            return advance(builder, line, I64(column), pointer.itemsize)

        def gathered(row: int, column: int) -> Any:
            parts = [read(builder, at(source, source_pitch, r, column), piece_type) for r in range(row, side, piece)]
            while len(parts) > 1:
                order = range(2 * parts[0].type.count)
                parts = [shuffle(builder, low, high, order) for low, high in zip(parts[::2], parts[1::2], strict=True)]
            return parts[0]

        def zipped(first: Any, second: Any, half: int) -> Any:
            starts = [base + half * piece // 2 + i for base in range(0, side, piece) for i in range(piece // 2)]
            return shuffle(builder, first, second, [lane for start in starts for lane in (start, start + side)])

        for line in range(0, side * side * pointer.itemsize, CACHE_LINE):
            emit_prefetch(builder, builder.gep(ahead, [I64(line)]))
        for column in range(0, side, piece):
            rows = [gathered(row, column) for row in range(piece)]
            for _ in range(piece.bit_length() - 1):
                rows = [zipped(rows[i], rows[i + piece // 2], half) for i in range(piece // 2) for half in (0, 1)]
            for offset, row in enumerate(rows):
                write(builder, at(target, target_pitch, column + offset, 0), row)

    def definition(typing: Any, target: Any, target_pitch: Any, source: Any, source_pitch: Any, ahead: Any) -> Any:
        return types.none(target, types.int64, source, types.int64, ahead), emit

    return builtin(definition)
