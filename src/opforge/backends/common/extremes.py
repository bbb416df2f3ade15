"""NaN and infinities, which runtimes lose in maxima and minima, and where it is worth the nodes to restore them."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from opforge import ops
from opforge.core import dtypes
from opforge.core.graph import Value
from opforge.core.operator import Trait
from opforge.core.types import Tensor

Windowed = Callable[[Tensor], Tensor]

# How far back to look for a layer, and at how many values for an infinity.
_FUSION_DEPTH, _MOST_VISITED = 6, 64


def _follows_layer(x: Value, depth: int = _FUSION_DEPTH) -> bool:
    """Whether `x` comes from a convolution or matrix product, with which the runtime can fuse what reads it."""
    node = x.producer
    if node is None or Trait.LAYER in node.operator.traits:
        return node is not None
    # A pool there has dropped any NaN already.
    fuses = depth > 0 and (Trait.FUSIBLE in node.operator.traits or node.op == "max_pool")
    return fuses and any(_follows_layer(operand, depth - 1) for operand in node.inputs)


def may_lose_nan(x: Value) -> bool:
    """Whether to carry NaN past a node that drops it. After a layer, the extra nodes would undo the fusion."""
    if x.constant is not None:
        return x.dtype.kind == "f" and bool(np.isnan(x.constant).any())
    return dtypes.is_inexact(x.dtype) and not _follows_layer(x)


def _is_finite(x: Value) -> bool:
    """Whether `x` holds no infinity unless a layer has given one. A mask, which does, comes another way."""
    pending = [x]
    for value in itertools.islice(pending, _MOST_VISITED):
        node = value.producer
        if value.constant is not None or node is None:
            if value.constant is None or not np.isfinite(value.constant).all():
                return False
        elif Trait.LAYER not in node.operator.traits and node.op not in ("tanh", "sigmoid", "erf"):
            may_divide_by_zero = node.op == "divide" and not np.all(node.inputs[1].constant)
            if may_divide_by_zero or not node.operator.traits & (Trait.FUSIBLE | Trait.MOVES | Trait.RANKS):
                return False
            pending += [operand for operand in node.inputs if dtypes.is_inexact(operand.dtype)]
    return len(pending) <= _MOST_VISITED


def _has_a_floor(x: Value) -> bool:
    """Whether `x` is never minus infinity."""
    if x.constant is not None:
        return bool((x.constant > -math.inf).all())
    node = x.producer
    if node is not None and node.op in ("maximum", "minimum"):
        return (any if node.op == "maximum" else all)(map(_has_a_floor, node.inputs))
    return node is not None and node.op in ("relu", "hard_swish", "silu")


def extreme(x: Value, over_windows: Windowed, sign: int = 1, sums: Windowed | None = None) -> Tensor:
    """`over_windows(x)`, a maximum or with `sign=-1` a minimum, mended. `sums` adds up the same windows.

    Runtimes drop NaN, and start each window from the lowest finite number, so they never give minus infinity.
    """
    if not dtypes.is_inexact(x.dtype):
        return over_windows(x)
    worst, number = -sign * math.inf, x.dtype.type
    avoids_worst = (sign > 0 and _has_a_floor(x)) or _is_finite(x)
    if _follows_layer(x):
        if avoids_worst:
            return over_windows(x)
        # Halving fuses with the layer, and leaves the starting value to the windows that hold nothing finite.
        half = over_windows(x * 0.5)
        return ops.where(half == -sign * np.finfo(x.dtype).max, worst, half * 2)
    if avoids_worst and sums is not None:
        # With one infinity ruled out, only a NaN spoils a sum.
        return ops.where(ops.isnan(sums(x)), math.nan, over_windows(x))
    ranks = ops.where(ops.isnan(x), number(2 * sign), ops.where(x == worst, number(0), number(sign)))
    rank = over_windows(ranks)
    return ops.where(rank == 2 * sign, math.nan, ops.where(rank == sign, over_windows(x), worst))
