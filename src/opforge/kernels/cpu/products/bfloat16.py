"""Products whose operands are rounded to bfloat16, with float32 sums. Each 32-bit lane takes two steps of the depth."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from opforge.kernels.cpu.layouts import BY_COLUMNS, Packing
from opforge.kernels.cpu.products.lanewise import load_first
from opforge.kernels.cpu.products.matrices import matrices
from opforge.kernels.cpu.products.tiles import FLOATS
from opforge.kernels.cpu.runtime.processor import VectorUnit
from opforge.kernels.cpu.runtime.source.vectors import (
    I16,
    as_integers,
    at_address,
    builtin,
    call_intrinsic,
    fields,
    integers_at,
    load,
    routine,
    shuffle,
    stack_floats,
    store,
    view,
)

_LANES = 16
# The steps of the depth that are rounded at a time, before they are transposed.
_RUN = 256


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


_HALVES = ir.VectorType(_BFloat(), 2 * _LANES)


def _accumulate(builder: Any, sums: Any, factors: Any, weights: Any) -> Any:
    operands = [builder.bitcast(words, _HALVES) for words in (weights, factors)]
    return call_intrinsic(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *operands)


ARITHMETIC = FLOATS._replace(name="bfloat16", accumulate=_accumulate)


def _rounder(order: list[int]) -> Callable[..., Any]:
    """Two vectors of floats as one of pairs, with their elements in this order."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        both = call_intrinsic(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _HALVES, args[1], args[0])
        halves = builder.bitcast(both, ir.VectorType(I16, 2 * _LANES))
        return builder.bitcast(shuffle(builder, halves, halves, order), args[0].type)

    return builtin(lambda typing, first, second: (first(first, second), emit))


_one_after_the_other = _rounder(list(range(2 * _LANES)))
_side_by_side = _rounder([lane + side for lane in range(_LANES) for side in (0, _LANES)])


class Rounders(NamedTuple):
    line: Callable[..., None]
    panels: Callable[..., None]


@functools.cache
def rounders(unit: VectorUnit) -> Rounders:
    """Neither reads past its source. An odd depth is completed by a zero."""
    lanes, as_vectors = matrices("float32", unit).lanes, view("float32", _LANES)

    @routine
    def line(target: Any, source: Any, depth: int) -> None:
        """It writes whole vectors."""
        into, onto, whole = as_vectors(target), as_vectors(source), depth - depth % (2 * _LANES)
        for k in range(0, whole, 2 * _LANES):
            store(into + k // 2, _one_after_the_other(load(onto + k), load(onto + (k + _LANES))))
        if whole < depth:
            rest = depth - whole
            low, high = load_first(onto + whole, rest), load_first(onto + (whole + _LANES), rest - _LANES)
            store(into + whole // 2, _one_after_the_other(low, high))

    @routine
    def panels(target: Any, source: Any, pitch: int, depth: int, columns: int) -> None:
        """From a [depth, columns] matrix, with zeros past the last column."""
        into, words, width = as_vectors(target), (depth + 1) // 2, (columns + lanes - 1) // lanes * lanes
        # A few rows at a time, so that both the reads and the writes come in runs.
        for first in range(0, words, 4):
            for column in range(0, width, _LANES):
                place, real = column // lanes * words * lanes + column % lanes, columns - column
                for word in range(first, min(first + 4, words)):
                    even = as_vectors(source) + (2 * word * pitch + column)
                    odd = load_first(even + pitch, real if 2 * word + 1 < depth else 0)
                    store(into + (place + word * lanes), _side_by_side(load_first(even, real), odd))

    return Rounders(line, panels)


def pack(unit: VectorUnit) -> Callable[..., None]:
    """`work(request, first, last)` packs a range of panels. It is given a `Packing`, the sources and the target."""
    (lanes, *_, pack_transposed), (round_line, round_panels) = matrices("float32", unit), rounders(unit)
    floats_at, read_packing, room = (
        at_address("float32", lanes),
        fields(Packing),
        stack_floats(lanes * _RUN // 2, lanes),
    )

    def work(data: Any, first: int, last: int) -> None:
        request, lines = as_integers(data), room()
        entry, sources = read_packing(integers_at(request[0])), integers_at(request[1])
        words, matrix = (entry.depth + 1) // 2, floats_at(sources[entry.array]) + entry.source
        target = floats_at(request[2])
        if entry.kind != BY_COLUMNS:
            columns = min(last * lanes, entry.columns) - first * lanes
            round_panels(target + first * lanes * words, matrix + first * lanes, entry.pitch, entry.depth, columns)
            return
        for column in range(first * lanes, last * lanes, lanes):
            real = min(lanes, entry.columns - column)
            for k in range(0, entry.depth, _RUN):
                depth = min(_RUN, entry.depth - k)
                for lane in range(real):
                    round_line(lines + lane * (_RUN // 2), matrix + ((column + lane) * entry.pitch + k), depth)
                pack_transposed(target + (column * words + k // 2 * lanes), lines, _RUN // 2, (depth + 1) // 2, real)

    return work


def converter(source: str, target: str) -> Callable[..., None]:
    """`work(target, source, count)` converts a line."""
    as_target, source_at = view(target), at_address(source)

    def work(data: Any, address: int, count: int) -> None:
        into, line = as_target(data), source_at(address)
        for index in range(count):
            into[index] = line[index]

    return work
