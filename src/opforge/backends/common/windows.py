"""Convolutions and pools of an image that is empty."""

from collections.abc import Sequence
from typing import Any

from opforge import ops
from opforge.backends.common.lowering import Rule, Translation, shape_of
from opforge.core import dims
from opforge.core.dims import Size
from opforge.core.graph import Value
from opforge.core.types import Shape, Tensor
from opforge.ops.windows import Ints, Pads, spans_of


def only_padding(t: Translation, x: Value, kernel: Shape, dilations: Ints, pads: Pads) -> list[Size]:
    """The sizes of an image that may be 0 while a convolution's windows still fit, in the padding alone."""
    axes = zip(shape_of(x)[2:], spans_of(kernel, dilations), pads, strict=True)
    return [size for size, span, pair in axes if dims.bounds(span)[0] <= sum(pair) and t.may_be_empty(size)]


def zeros_if_empty(y: Tensor, sizes: Sequence[Size]) -> Tensor:
    """OpenVINO 2026.5 skips a convolution of an empty image, and leaves its result unwritten."""
    for size in sizes:
        y = ops.zeros_like(y) if size == 0 else ops.where(ops.from_dims(size) > 0, y, 0)
    return y


def pooling(rule: Rule) -> Rule:
    """Runtimes refuse to pool an empty batch, or no channels. A program pads an axis that may turn out so."""

    def padded(t: Translation, x: Value, **attrs: Any) -> Tensor:
        shape = shape_of(x)
        more = [dims.maximum(1 - size, 0) if t.reports and t.may_be_empty(size) else 0 for size in shape[:2]]
        if more == [0, 0]:
            return rule(t, x, **attrs)
        op, filled = t.node.operator, ops.pad(x, [(0, size) for size in (*more, *[0] * (len(shape) - 2))])
        t.known.positive.update(filled.shape[:2])
        return op(filled, **attrs)[: shape[0], : shape[1]]

    return padded
