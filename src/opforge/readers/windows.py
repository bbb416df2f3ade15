"""Where a pooling window found its maximum."""

from collections.abc import Sequence

import numpy as np

from opforge import ops
from opforge.core import dims
from opforge.core.types import Tensor, known_shape
from opforge.readers.nodes import traced


def positions_of_maxima(
    x: Tensor, y: Tensor, kernel: Sequence[int], strides: Sequence[int], before: Sequence[int], dilations: Sequence[int]
) -> Tensor:
    """The first place in its window that holds each entry of `y`, a max pool of `x`, as a flat spatial index."""
    (batch, channels, *sizes), counts, rank = known_shape("a pool", x), known_shape("a pool", y)[2:], len(kernel)
    index: Tensor = np.int64(0)
    inside: Tensor = np.True_
    for axis, size in enumerate(sizes):
        # [*counts, *kernel], with size 1 along those of other axes.
        starts = ops.arange(counts[axis], like=traced()) * strides[axis] - before[axis]
        offsets = ops.arange(kernel[axis], like=traced()) * dilations[axis]
        place = ops.expand_dims(starts, range(1, 2 * rank - axis)) + ops.expand_dims(offsets, range(1, rank - axis))
        index, inside = ops.multiply(index, size) + place, inside & (place >= 0) & ops.less(place, size)
    area, windows = dims.product(sizes), (*counts, dims.product(kernel))
    index, inside = (ops.reshape(each, windows, allowzero=True) for each in (index, inside))
    found = ops.gather(ops.reshape(x, (batch, channels, area), allowzero=True), ops.where(inside, index, 0), 2)
    holds = inside & ((found == y[..., None]) | (found != found))
    return ops.min(ops.where(holds, index, area), axis=-1)
