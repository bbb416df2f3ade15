"""How Paddle spells the layout and the padding of images."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from opforge import ops
from opforge.core.errors import ModelError
from opforge.core.types import Tensor

Layout: TypeAlias = Literal["NCHW", "NCDHW", "AnyLayout", "NHWC", "NDHWC"]
PaddingAlgorithm: TypeAlias = Literal["EXPLICIT", "SAME", "VALID"]


def channels_first(function: Callable[[Tensor], Tensor], x: Tensor, layout: Layout) -> Tensor:
    """Apply a function of [batch, channels, *spatial] to `x` in its own layout."""
    if not layout.endswith("C"):
        return function(x)
    return ops.moveaxis(function(ops.moveaxis(x, -1, 1)), 1, -1)


def pads_of(paddings: tuple[int, ...], algorithm: PaddingAlgorithm, rank: int) -> Any:
    """Our `pads`. Paddle gives one number for each axis, or a number before and after each."""
    if algorithm != "EXPLICIT":
        return "same_upper" if algorithm == "SAME" else [(0, 0)] * rank
    if len(paddings) not in (rank, 2 * rank):
        raise ModelError(f"paddings must have {rank} or {2 * rank} entries, got {list(paddings)}")
    each = len(paddings) // rank
    return [(paddings[axis * each], paddings[axis * each + each - 1]) for axis in range(rank)]
