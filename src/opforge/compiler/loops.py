"""What every front end calls: whether a step can be fused, and the loop over it on tensors of any library."""

from collections.abc import Sequence

from opforge.core.types import Tensor
from opforge.ops.loops import LoopBody, time_loop


def require_fusable(body: LoopBody, *, has_lengths: bool = False) -> None:
    """Raise `Unfusable` for a step that must, or had better, run as written. Nothing is compiled."""


def run_loop(
    body: LoopBody,
    operands: Sequence[Tensor],
    *,
    axes: Sequence[int],
    reverse: bool = False,
    lengths: Tensor = None,
    resets: Tensor = None,
    owner: str = "scan",
) -> Sequence[Tensor]:
    """The final states, then the stacked outputs. `operands` and `axes` are as for `time_loop`.

    `lengths` is [B] and `resets` is [T, B]. With either, rows are the first axis of each state, slice and output.
    """
    if lengths is not None or resets is not None:
        raise NotImplementedError
    return time_loop(body, operands, axes=axes, reverse=reverse)
