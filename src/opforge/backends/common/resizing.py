"""`resize` and `grid_sample` as a runtime's own nodes, for the calls on which those agree with us."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from opforge import ops
from opforge.backends.common.lowering import Rule, Translation, shape_of
from opforge.core.dims import Size
from opforge.core.graph import Value
from opforge.core.types import Shape, Tensor
from opforge.ops.resizing import whole_factor

Scales = tuple[float, ...] | None
# `node(t, x, scales, **keywords)`, or NotImplemented. Without scales, the node is given the sizes of its result.
ResizeNode = Callable[..., Tensor]

_RANKS = {"nearest": (3, 4, 5), "linear": (3, 4, 5), "cubic": (4,)}


def resizing(node: ResizeNode) -> Rule:
    def rule(t: Translation, x: Value, *, sizes: Shape, scales: Scales, antialias: bool, **how: Any) -> Any:
        shape = shape_of(x)
        is_image = len(shape) in _RANKS[how["mode"]] and shape[:2] == sizes[:2]
        if not is_image or x.dtype != np.float32 or antialias or how["coordinates"] == "tf_half_pixel_for_nn":
            return NotImplemented
        if scales is not None and not all(map(_is_implied, shape, sizes, scales)):
            return NotImplemented
        factors = [whole_factor(size, count) for size, count in zip(shape, sizes, strict=True)]
        if scales is None and all(factors):
            scales = tuple([float(factor or 1) for factor in factors])
        # A runtime divides by these sizes unless it has scales, and refuses a scale of 0.
        if scales is None and t.may_be_empty(*shape[1:], *sizes[1:]):
            return NotImplemented
        return NotImplemented if scales is not None and scales[:2] != (1, 1) else node(t, x, scales, **how)

    return rule


def _is_implied(size: Size, count: Size, scale: float) -> bool:
    """Whether a runtime finds `count` from this scale. It copies an axis whose size stays, whatever the scale."""
    if isinstance(size, int):
        return count == math.floor(np.float32(size) * np.float32(scale)) and (count != size or scale == 1)
    # Other scales would be rounded in a product with a large size.
    ratio = Fraction(scale)
    return ratio.denominator <= 64 and not 1 < ratio < 2 and count == size * ratio.numerator // ratio.denominator


def grid_sampling(node: Callable[..., Tensor]) -> Rule:
    """`node(t, x, grid, padding, align_corners)` interpolates an image. Runtimes differ in the other modes' edges."""

    def rule(t: Translation, x: Value, grid: Value, *, mode: str, padding: str, align_corners: bool) -> Any:
        if mode != "linear" or len(shape_of(x)) != 4 or not x.dtype == grid.dtype == np.float32:
            return NotImplemented
        # A runtime may read any element for a point that is huge or NaN. Beyond 3, only a reflection changes.
        points = grid if padding == "reflection" else ops.clip(grid, -4, 4)
        return node(t, x, points, padding, align_corners) + ops.expand_dims(ops.sum(points, -1) * 0, 1)

    return rule
