"""Products of unsigned bytes with int8 weights. Each 32-bit lane takes four steps of the depth at once."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from opforge.kernels.cpu.layouts import BY_COLUMNS, INT8_EXTRA, Packing
from opforge.kernels.cpu.products import lanewise, outliers
from opforge.kernels.cpu.products.lanewise import filled, first_lane, first_of
from opforge.kernels.cpu.products.outliers import CUT
from opforge.kernels.cpu.products.tiles import Arithmetic, transposer
from opforge.kernels.cpu.runtime.processor import ByteProducts, VectorUnit
from opforge.kernels.cpu.runtime.source.vectors import (
    I8,
    I16,
    I32,
    I64,
    advance,
    as_integers,
    at_address,
    at_least,
    at_most,
    builtin,
    call_intrinsic,
    fields,
    inline,
    integers_at,
    load,
    read,
    routine,
    shuffle,
    splat,
    store,
    view,
    write,
)

# Adding this rounds a small float32 to an integer, and leaves that in the lowest bits.
_ROUNDER = 1.5 * 2.0**23


def _accumulate(way: ByteProducts, builder: Any, sums: Any, factors: Any, weights: Any) -> Any:
    lanes = sums.type.count
    if way == "vnni":
        return call_intrinsic(builder, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", sums.type, sums, factors, weights)
    factors, weights = (builder.bitcast(words, ir.VectorType(I8, 4 * lanes)) for words in (factors, weights))
    if way == "sdot":
        return call_intrinsic(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, factors, weights)
    if way == "pairs":
        first, second = {
            4: ("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
            8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
            16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
        }[lanes]
        pairs = call_intrinsic(builder, f"llvm.x86.{first}", ir.VectorType(I16, 2 * lanes), factors, weights)
        return builder.add(sums, call_intrinsic(builder, f"llvm.x86.{second}", sums.type, pairs, filled(pairs, 1)))
    short = ir.VectorType(I16, 4 * lanes)
    terms = builder.sext(
        builder.mul(builder.zext(factors, short), builder.sext(weights, short)), ir.VectorType(I32, 4 * lanes)
    )
    for _ in range(2):
        terms = builder.add(*[shuffle(builder, terms, terms, range(odd, terms.type.count, 2)) for odd in (0, 1)])
    return builder.add(sums, terms)


def arithmetic(way: ByteProducts) -> Arithmetic:
    """A line of `a` ends in its zero point and its scale, and a panel in its columns' sums and scales."""

    def finish(builder: Any, sums: Any, start: Any, of_row: Any, of_column: Any) -> Any:
        flags = ["contract"]
        offset = builder.fmul(of_row(0), of_column(0), flags=flags)
        exact = builder.fsub(builder.sitofp(sums, start.type), offset, flags=flags)
        return builder.fadd(builder.fmul(builder.fmul(exact, of_row(1)), of_column(1), flags=flags), start, flags=flags)

    return Arithmetic(way, I32, functools.partial(_accumulate, way), finish)


@builtin
def _store_low_bytes(typing: Any, target: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, sig: Any, args: Any) -> None:
        words = builder.bitcast(args[1], ir.VectorType(I32, value.lanes))
        write(builder, args[0], builder.trunc(words, ir.VectorType(I8, value.lanes)))

    return types.none(target, value), emit


def quantizer(unit: VectorUnit, way: ByteProducts) -> Callable[..., None]:
    """`quantize(target, line, depth, spare, usual)` for one line, which may be read and written in whole vectors.

    After the bytes come the zero point, the scale, and the magnitude from which elements were left out as outliers, or
    0. No outlier is looked for up to the magnitude `usual`. `spare` has room for a line, and may be that line.

    Only VNNI takes all 8 bits. Elsewhere a sum of two products would saturate, or the bytes are read as signed.
    """
    lanes, top = unit.register_bytes // 4, 255.0 if way == "vnni" else 127.0
    as_vectors, as_bytes = view("float32", lanes), view("uint8")
    largest, total, nearest = lanewise.max_of_lanes, lanewise.sum_of_lanes, lanewise.nearest
    has_outliers, leave_out = outliers.finder(lanes)

    @inline
    def extent(source: Any, depth: int) -> Any:
        """How far the line reaches below 0, which stays exact, and above. Then NaN if an element is not finite."""
        last = (depth - 1) // lanes * lanes
        x = first_of(load(source + last), depth - last)
        low, high, spoilt = at_most(x, 0.0), at_least(x, 0.0), x * 0.0
        for k in range(0, last, lanes):
            x = load(source + k)
            low, high, spoilt = at_most(low, x), at_least(high, x), spoilt + x * 0.0
        return largest(0.0 - low), largest(high), total(spoilt)

    @routine
    def quantize(target: Any, line: Any, depth: int, spare: Any, usual: Any) -> None:
        source, after = as_vectors(line), target + (depth + 3) // 4
        below, above, spoilt = extent(source, depth)
        peak, cut = at_least(above, below) + spoilt, spoilt
        while first_lane(peak) > usual and has_outliers(source, depth, peak):
            cut = peak * CUT
            leave_out(as_vectors(spare), source, depth, cut)
            source = as_vectors(spare)
            below, above, _ = extent(source, depth)
            peak = at_least(above, below)
        scale = at_least(above * (1 / top) + below * (1 / top), 1e-37)
        inverse = 1.0 / scale
        zero = nearest(below * inverse)
        for k in range(0, depth, lanes):
            level = at_most(at_least(load(source + k) * inverse + zero, 0.0), top)
            _store_low_bytes(as_bytes(target) + k, level + _ROUNDER)
        after[0], after[1], after[INT8_EXTRA] = first_lane(zero), first_lane(scale + spoilt), first_lane(cut)

    return quantize


def _column_summer(unit: VectorUnit, way: ByteProducts) -> Callable[..., Any]:
    """`add_up(panel, words)` writes the sums of a panel's columns after its last line."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> None:
        (panel, words), vector = args, ir.VectorType(I32, unit.register_bytes // 4)
        columns = range(0, unit.panel_bytes, unit.register_bytes)
        sums = [cgutils.alloca_once_value(builder, ir.Constant(vector, None)) for _ in columns]
        ones = splat(builder, I32(0x01010101), vector.count)

        def at(line: Any, column: int) -> Any:
            return builder.gep(advance(builder, panel, line, unit.panel_bytes), [I64(column)])

        with cgutils.for_range(builder, words) as loop:
            for column, total in zip(columns, sums, strict=True):
                weights = read(builder, at(loop.index, column), vector)
                builder.store(_accumulate(way, builder, builder.load(total), ones, weights), total)
        for column, total in zip(columns, sums, strict=True):
            write(
                builder,
                at(words, column),
                builder.sitofp(builder.load(total), ir.VectorType(ir.FloatType(), vector.count)),
            )

    return builtin(lambda typing, panel, words: (types.none(panel, types.int64), emit))


def pack(unit: VectorUnit, way: ByteProducts) -> Callable[..., None]:
    """`work(request, first, last)` packs a range of panels. It is given a `Packing`, the sources and the target."""
    lanes, side = unit.panel_bytes // 4, min(unit.register_bytes, 32) // 4
    transpose, add_up, read_packing = transposer(side), _column_summer(unit, way), fields(Packing)
    floats_at, bytes_at, as_bytes = at_address("float32", lanes), at_address("int8"), view("int8")

    @inline
    def pack_edge(panel: Any, source: Any, k_pitch: int, lane_pitch: int, first: int, depth: int, real: int) -> None:
        for index in range(first * lanes, (depth + 3) // 4 * 4 * lanes):
            panel[index] = 0
        for k in range(first, depth):
            for lane in range(real):
                panel[(k // 4 * lanes + lane) * 4 + k % 4] = source[k * k_pitch + lane * lane_pitch]

    def work(data: Any, first: int, last: int) -> None:
        request = as_integers(data)
        entry, sources = read_packing(integers_at(request[0])), integers_at(request[1])
        words, matrix = (entry.depth + 3) // 4, bytes_at(sources[entry.array]) + entry.source
        for index in range(first, last):
            panel, column = floats_at(request[2]) + index * (words + INT8_EXTRA) * lanes, index * lanes
            real, scales = min(lanes, entry.columns - column), panel + (words + 1) * lanes
            for lane in range(lanes):
                scales[lane] = 1
            if entry.kind == BY_COLUMNS:
                source, pitch = matrix + column * entry.pitch, entry.pitch
                squares = entry.depth // 4 if min(real, entry.depth // 4) >= side else 0
                for k in range(squares if real < lanes else 0):
                    store(panel + k * lanes, 0.0)
                # The last squares overlap those before them.
                for start in range(0, real, side):
                    for first_word in range(0, squares, side):
                        lane, k = min(start, real - side), min(first_word, squares - side)
                        ahead = source + ((lane + side) * pitch + 4 * k * side)
                        transpose(panel + (k * lanes + lane), lanes, source + (lane * pitch + 4 * k), pitch, ahead)
                pack_edge(as_bytes(panel), source, 1, entry.pitch, 4 * squares, entry.depth, real)
                for lane in range(real):
                    scales[lane] = floats_at(sources[entry.scales])[entry.first_scale + column + lane]
            else:
                pack_edge(as_bytes(panel), matrix + column, entry.pitch, 1, 0, entry.depth, real)
            add_up(panel, words)

    return work
