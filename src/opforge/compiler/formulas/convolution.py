"""A convolution along one axis, as a product with the windows."""

from collections.abc import Sequence

from opforge import ops
from opforge.core import dims
from opforge.core.conditions import require_at_least, require_equal
from opforge.core.types import Tensor
from opforge.ops.reshape import with_shape


def conv1d(
    x: Tensor, w: Tensor, *, stride: int = 1, padding: int | Sequence[int] = 0, dilation: int = 1, groups: int = 1
) -> Tensor:
    """Correlate `x` [..., C, L] with the filters `w` [M, C / groups, K], to give [..., M, windows].

    `padding` is the zeros at each end, or a (before, after) pair. A negative number cuts the end.
    """
    (*leading, channels, length), (filters, depth, taps) = x.shape, w.shape
    before, after = (padding, padding) if isinstance(padding, int) else padding
    require_equal(channels, depth * groups, lambda: f"conv1d: x must have {depth * groups} channels, got {channels}")
    require_equal(filters % groups, 0, lambda: f"conv1d: groups={groups} must divide the {filters} filters")
    padded, span = length + before + after, (taps - 1) * dilation + 1
    require_at_least(padded, span, f"conv1d: a filter spans {span} elements, but x has {padded} with its padding")
    count = (padded - span) // stride + 1
    if before > 0 or after > 0:
        x = ops.pad(x, [*[(0, 0)] * (x.ndim - 1), (max(before, 0), max(after, 0))])
    starts = ops.arange(count, like=x) * stride + max(-before, 0)
    windows = ops.take(x, ops.expand_dims(ops.arange(taps, like=x) * dilation, -1) + starts, axis=-1)
    grouping, terms = (groups,) if groups > 1 else (), dims.product((depth, taps))
    y = ops.matmul(
        with_shape(w, (*grouping, filters // groups, terms)), with_shape(windows, (*leading, *grouping, terms, count))
    )
    return with_shape(y, (*leading, filters, count))
