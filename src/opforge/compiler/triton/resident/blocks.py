"""Cutting a statement into blocks. Triton computes on a whole block at once, and each side is a power of two.

for i < 384, k < 128: y[i] += w[128*i + k] * h[k]   ->   12 blocks of 32 by 128
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opforge.compiler.ir.nodes import LANE, STEP, Apply, Element, Phase, Statement, axes_of
from opforge.core.dims import Size
from opforge.ops.loops.bodies import usual_size

WARP, _MOST_WARPS = 32, 8
# The elements of a block for each thread.
_SHARE = 16
# The side for a size that is left open, and for the steps of a chunk.
_OPEN_SIDE, CHUNK_STEPS = 64, 32
# A product on tensor cores: the least side, the greatest, and the greatest depth.
_LEAST, _WIDEST, _DEEPEST = 16, 64, 32


class Blocks(NamedTuple):
    """`sides` has the block's dimensions, in order. Blocks follow each other along the axes in `loops`.

    An axis that has a loop and no side is walked entry by entry. A product that `is_dot` has the sides of its result's
    rows, of its depth, and of its result's columns.
    """

    sides: Mapping[str, int]
    loops: tuple[str, ...]
    is_dot: bool = False


def warps_for(statements: Sequence[Statement]) -> int:
    """As few as hold the largest statement of a step, because the threads of one warp never wait for each other."""
    own = [statement for statement in statements if statement.phase in (Phase.REPLAY, Phase.STEP)]
    largest = max([math.prod(_sides(statement).values()) for statement in own], default=1)
    chunked = [statement for statement in statements if statement not in own and _dot_axes(statement)]
    return min(max(largest // (WARP * _SHARE), 4 if chunked else 1), _MOST_WARPS)


def blocks_of(statement: Statement, warps: int) -> Blocks:
    sides, most, sizes = _sides(statement), warps * WARP * _SHARE, dict(statement.axes)
    if dot := _dot_axes(statement):
        limits = dict(zip(dot, (_WIDEST, _DEEPEST, _WIDEST), strict=True))
        sides = {axis: min(max(sides[axis], _LEAST), limit) for axis, limit in limits.items()}
        while sides[dot[0]] * sides[dot[2]] > most:
            sides[max(dot[::2], key=sides.__getitem__)] //= 2
    else:
        if (shift := statement.target.shift) is not None:
            # Two entries of such an axis may add to one element.
            sides |= dict.fromkeys(axes_of(shift) - dict(statement.target.at.terms).keys(), 1)
        sides = {axis: sides[axis] for axis in _in_order(statement)}
        for axis in sides:
            sides[axis] = max(min(sides[axis], sides[axis] * most // math.prod(sides.values())), 1)
    loops = [axis for axis, size in sizes.items() if not (isinstance(size, int) and size <= sides.get(axis, 1))]
    return Blocks({axis: side for axis, side in sides.items() if side > 1}, tuple(loops), bool(dot))


def _sides(statement: Statement) -> dict[str, int]:
    return {axis: CHUNK_STEPS if axis == STEP else _side(size) for axis, size in statement.axes}


def _side(size: Size) -> int:
    return 1 << max(size - 1, 0).bit_length() if isinstance(size, int) else _OPEN_SIDE


def _in_order(statement: Statement) -> list[str]:
    """As the axes lie in the largest operand, with the lanes last. Triton then seldom moves values between threads."""
    sizes = dict(statement.axes)

    def count(element: Element) -> int:
        return math.prod(usual_size(sizes[axis]) for axis in axes_of(element) if axis in sizes)

    largest = max((statement.target, *statement.loads), key=count)
    strides = {axis: abs(usual_size(stride)) for axis, stride in largest.at.terms}
    return sorted(sizes, key=lambda axis: (axis == LANE, -strides.get(axis, math.inf)))


def _dot_axes(statement: Statement) -> tuple[str, str, str] | None:
    """The rows, the depth and the columns of a product that is large enough for tensor cores."""
    value, sizes = statement.value, {axis: usual_size(size) for axis, size in statement.axes}
    is_product = isinstance(value, Apply) and (value.op, value.dtype, statement.combine) == (
        "multiply",
        "float32",
        "add",
    )
    if not (isinstance(value, Apply) and is_product and statement.target.shift is None):
        return None
    left, right = (axes_of(operand) & sizes.keys() for operand in value.operands)
    groups = left - right - statement.reduced, left & right & statement.reduced, right - left - statement.reduced
    found = [max(sorted(group), key=sizes.__getitem__, default=None) for group in groups]
    rows, depth, columns = (axis if axis and sizes[axis] >= _LEAST // 2 else "" for axis in found)
    # Other axes are walked one by one, which pays only for a large block.
    is_large = rows and depth and columns and sizes[rows] * sizes[depth] * sizes[columns] >= _LEAST**3
    return (rows, depth, columns) if is_large else None
