"""Convolutions of an image that is empty, whose windows cover only padding."""

from collections.abc import Sequence

from opforge import ops
from opforge.backends.lowering import Translation, shape_of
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
