"""What the kinds of attention share: heads side by side along the last axis, and the scale of their products."""

import math

from opforge import ops
from opforge.core.conditions import require_at_least, require_equal
from opforge.core.dims import Size
from opforge.core.types import Tensor, require_rank
from opforge.ops.reshape import with_shape
from opforge.readers.onnx.site import Site


def split_heads(name: str, x: Tensor, heads: Size) -> Tensor:
    """[B, T, H * D] as [B, T, H, D]."""
    rows, steps, width = require_rank(name, x.type, 3)
    require_at_least(heads, 1, f"the number of heads of {name} must be positive, got {heads}")
    require_equal(width % heads, 0, f"the last size of {name}, {width}, does not divide into {heads} heads")
    return with_shape(x, (rows, steps, heads, width // heads))


def merged_heads(x: Tensor) -> Tensor:
    rows, steps, heads, width = x.shape
    return with_shape(x, (rows, steps, heads * width))


def scale_of(site: Site, width: Size) -> Tensor:
    """The attribute `scale`. Its default, 0, stands for one over the root of a head's width."""
    if scale := site.attrs["scale"]:
        return scale
    require_at_least(width, 1, "a head cannot be empty")
    return 1 / (math.sqrt(width) if isinstance(width, int) else ops.sqrt(ops.astype(ops.from_dims(width), "float32")))
