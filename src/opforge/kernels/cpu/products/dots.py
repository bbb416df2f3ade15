"""A register tile for a matrix that is read where it lies, as [columns, depth]: each result is a dot product."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from opforge.kernels.cpu.products.lanewise import filled, first_lanes
from opforge.kernels.cpu.products.tiles import CACHE_LINE, forbid_unrolling
from opforge.kernels.cpu.runtime.processor import VectorUnit
from opforge.kernels.cpu.runtime.source.vectors import (
    BYTES,
    I8,
    I16,
    I32,
    I64,
    advance,
    builtin,
    call_intrinsic,
    emit_prefetch,
    read,
    shuffle,
    write,
)

COLUMNS = 4
_ARGUMENTS = [BYTES, I64, BYTES, BYTES, I64, BYTES, I64, I64, I64, BYTES, I64, BYTES]


def rows_per_tile(unit: VectorUnit) -> int:
    """With 32 registers, and with 16."""
    return 6 if unit.register_bytes == 64 else 3


def _totals(builder: Any, vectors: Sequence[Any]) -> Any:
    """One vector that starts with the sum of each of these. Each round halves the partial sums of two vectors."""
    width = vectors[0].type.count
    while width > 1:
        low = [lane for lane in range(2 * vectors[0].type.count) if lane % width < width // 2]
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        width //= 2
        vectors = [
            builder.fadd(shuffle(builder, a, b, low), shuffle(builder, a, b, [lane + width for lane in low]))
            for a, b in pairs
        ]
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [shuffle(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    return vectors[0]


def _tile_function(module: Any, scalar: Any, itemsize: int, stored: Any, unit: VectorUnit, rows: int) -> Any:
    name = f"dots_{scalar}_{stored}_{unit.register_bytes}_{rows}"
    function = cgutils.get_or_insert_function(module, ir.FunctionType(ir.VoidType(), _ARGUMENTS), name)
    if not function.is_declaration:
        return function
    function.linkage = "internal"
    function.attributes.add("noinline")
    c, c_pitch, start, a, a_pitch, b, b_pitch, real, depth, ahead, pace, scales = function.args
    entry, loop, rest, edge, done = map(function.append_basic_block, ("entry", "loop", "rest", "edge", "done"))
    builder, lanes, is_bytes = ir.IRBuilder(entry), unit.register_bytes // itemsize, stored == I8
    vector, size = ir.VectorType(scalar, lanes), itemsize if stored == scalar else stored.width // 8
    cells = [(row, column) for row in range(rows) for column in range(COLUMNS)]
    # Columns past the last repeat it.
    last = builder.sub(real, I64(1))
    columns = [builder.select(builder.icmp_signed("<", I64(j), last), I64(j), last) for j in range(COLUMNS)]
    a_rows = [advance(builder, a, builder.mul(a_pitch, I64(row)), itemsize) for row in range(rows)]
    b_rows = [advance(builder, b, builder.mul(b_pitch, column), size) for column in columns]
    whole, zero = builder.and_(depth, I64(-lanes)), ir.Constant(vector, None)

    def added(before: Any, k: Any, mask: Any = None) -> dict[tuple[int, int], Any]:
        def fetch(line: Any, element: Any, size: int) -> Any:
            type, at = ir.VectorType(element, lanes), advance(builder, line, k, size)
            if mask is None:
                value = read(builder, at, type)
            else:
                label = f"llvm.masked.load.v{lanes}{element.intrinsic_name}.p0"
                value = call_intrinsic(builder, label, type, at, I32(1), mask, ir.Constant(type, None))
            if element == I16:
                words = builder.zext(value, ir.VectorType(I32, lanes))
                return builder.bitcast(builder.shl(words, filled(words, 16)), vector)
            return value if element == scalar else builder.sitofp(value, vector)

        factors, sums = [fetch(line, scalar, itemsize) for line in a_rows], {}
        for column, line in enumerate(b_rows):
            weights = fetch(line, stored, size)
            for row, factor in enumerate(factors):
                product = builder.fmul(factor, weights, flags=["contract"])
                sums[row, column] = builder.fadd(before[row, column], product, flags=["contract"])
        return sums

    def merged(*sources: tuple[Any, Any]) -> dict[tuple[int, int], Any]:
        result = {cell: builder.phi(vector) for cell in cells}
        for cell, phi in result.items():
            for values, block in sources:
                phi.add_incoming(zero if values is None else values[cell], block)
        return result

    builder.cbranch(builder.icmp_signed(">", whole, I64(0)), loop, rest)
    builder.position_at_end(loop)
    k, before = builder.phi(I64), merged((None, entry))
    sums, following = added(before, k), builder.add(k, I64(lanes))
    lines = -(-COLUMNS * lanes * size // CACHE_LINE)
    for line in range(lines):
        at = builder.mul(builder.add(k, I64(line * lanes // lines)), pace)
        emit_prefetch(builder, builder.gep(ahead, [at]))
    k.add_incoming(I64(0), entry)
    k.add_incoming(following, loop)
    for cell in cells:
        before[cell].add_incoming(sums[cell], loop)
    forbid_unrolling(module, builder.cbranch(builder.icmp_signed("<", following, whole), loop, rest))

    builder.position_at_end(rest)
    sums = merged((None, entry), (sums, loop))
    builder.cbranch(builder.icmp_signed("<", whole, depth), edge, done)
    builder.position_at_end(edge)
    with_edge = added(sums, whole, first_lanes(builder, builder.sub(depth, whole), lanes))
    builder.branch(done)

    builder.position_at_end(done)
    totals = _totals(builder, list(merged((sums, rest), (with_edge, edge)).values()))
    line = ir.VectorType(scalar, COLUMNS)
    for row in range(rows):
        total = shuffle(builder, totals, totals, range(row * COLUMNS, (row + 1) * COLUMNS))
        total = builder.fmul(total, read(builder, scales, line)) if is_bytes else total
        total = builder.fadd(total, read(builder, start, line))
        write(builder, advance(builder, c, builder.mul(c_pitch, I64(row)), itemsize), total)
    builder.ret_void()
    return function


def dot_multiplier(unit: VectorUnit) -> Callable[..., Any]:
    """A function that computes `COLUMNS` columns of c = start + a @ b.T, of which `real` exist in b.

    It covers up to `rows_per_tile` rows, which share the line `start`. A b in bfloat16 or int8 is widened as it is
    read, and the latter has `scales`.
    Meanwhile it fetches the bytes from `ahead` on, `pace` of them per step of the depth.
    """

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> None:
        pointer, (rows, *operands) = sig.args[1], args
        scalar, stored = (context.get_value_type(sig.args[position].scalar) for position in (1, 6))
        stored = I16 if sig.args[6].element == "bfloat16" else stored
        after = builder.append_basic_block("after_dots")
        choice = builder.switch(rows, after)
        for count in range(1, rows_per_tile(unit) + 1):
            case = builder.append_basic_block("dots")
            choice.add_case(I64(count), case)
            builder.position_at_end(case)
            builder.call(_tile_function(builder.module, scalar, pointer.itemsize, stored, unit, count), operands)
            builder.branch(after)
        builder.position_at_end(after)

    def definition(
        typing: Any,
        rows: Any,
        c: Any,
        c_pitch: Any,
        start: Any,
        a: Any,
        a_pitch: Any,
        b: Any,
        b_pitch: Any,
        real: Any,
        depth: Any,
        ahead: Any,
        pace: Any,
        scales: Any,
    ) -> Any:
        n = types.int64
        return types.none(n, c, n, start, a, n, b, n, n, n, ahead, n, scales), emit

    return builtin(definition)
