"""The few elements of a line that would round the rest away. They are left out of its bytes, and multiplied as floats.

A line may be read and written in whole vectors. `peak` is its largest magnitude, in every lane.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from opforge.kernels.cpu.products import lanewise
from opforge.kernels.cpu.products.lanewise import absolute, first_lane, first_of, less, not_equal, where
from opforge.kernels.cpu.runtime.processor import VectorUnit
from opforge.kernels.cpu.runtime.source.vectors import I32, builtin, inline, load, routine, splat, store, view

# Shares of the peak. Where most of a line is below `_COARSE` it has about 8 of 127 levels, and below `_LOST` 4.
# What reaches `CUT` is set aside.
_COARSE, _LOST, CUT = 1 / 16, 1 / 32, 1 / 4
# A float costs several times what a byte does. So a line that is merely coarse gives up one element in this many,
# and 4 more.
_FEW = 16


class Finder(NamedTuple):
    has_outliers: Callable[..., Any]
    leave_out: Callable[..., None]


def finder(lanes: int) -> Finder:
    total, at_or_below = lanewise.sum_of_lanes, lanewise.less_equal

    @inline
    def votes(x: Any, limit: Any) -> Any:
        """1 for an element up to the limit, and -1 for one above it. Zeros stay exact, so they have no say."""
        return not_equal(x, 0.0) - 2.0 * less(limit, absolute(x))

    @routine
    def is_mostly_below(line: Any, depth: int, limit: Any) -> Any:
        last = (depth - 1) // lanes * lanes
        balance = votes(first_of(load(line + last), depth - last), limit)
        for k in range(0, last, lanes):
            balance = balance + votes(load(line + k), limit)
        return first_lane(total(balance)) >= 0

    @routine
    def count_above(line: Any, depth: int, limit: Any) -> Any:
        count = less(limit, limit)
        for k in range(0, depth, lanes):
            count = count + less(limit, absolute(first_of(load(line + k), depth - k)))
        return first_lane(total(count))

    @inline
    def has_outliers(line: Any, depth: int, peak: Any) -> Any:
        if not is_mostly_below(line, depth, peak * _COARSE):
            return False
        return count_above(line, depth, peak * CUT) <= depth // _FEW + 4 or is_mostly_below(line, depth, peak * _LOST)

    @routine
    def leave_out(target: Any, line: Any, depth: int, cut: Any) -> None:
        """A copy with zeros for the magnitudes from `cut` up. NaN stays."""
        for k in range(0, depth, lanes):
            x = load(line + k)
            store(target + k, where(at_or_below(cut, absolute(x)), 0.0, x))

    return Finder(has_outliers, leave_out)


@builtin
def _byte_of_words(typing: Any, words: Any, position: Any) -> Any:
    """One of the four signed bytes in each lane, as a float."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        above = builder.sub(I32(24), builder.shl(builder.trunc(args[1], I32), I32(3)))
        bits = builder.shl(
            builder.bitcast(args[0], ir.VectorType(I32, words.lanes)), splat(builder, above, words.lanes)
        )
        return builder.sitofp(builder.ashr(bits, lanewise.filled(bits, 24)), args[0].type)

    return words(words, types.int64), emit


def adder(unit: VectorUnit) -> Callable[..., None]:
    """`add(result, line, depth, cut, panels, pitch, columns)` adds the products of the elements that were left out."""
    lanes = unit.panel_bytes // 4
    # A product computes its columns in whole halves of a panel.
    half, in_halves = lanes // 2, view("float32", lanes // 2)

    @routine
    def add(result: Any, line: Any, depth: int, cut: Any, panels: Any, pitch: int, columns: int) -> None:
        to_scales = ((depth + 3) // 4 + 1) * lanes
        for k in range(depth):
            x = line[k]
            if abs(x) >= cut:
                for column in range(0, columns, half):
                    own, into = (
                        in_halves(panels) + (column // lanes * pitch + column % lanes),
                        in_halves(result) + column,
                    )
                    weights = _byte_of_words(load(own + k // 4 * lanes), k % 4) * load(own + to_scales)
                    store(into, load(into) + weights * x)

    return add
