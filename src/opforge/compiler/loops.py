"""What every front end calls: whether a step can be fused, and the loop over it on tensors of any library."""

import functools
from collections.abc import Sequence

from opforge.compiler.analysis.hoisting import hoisted
from opforge.compiler.analysis.independence import independence
from opforge.compiler.analysis.padding import masked
from opforge.compiler.analysis.sinking import sunk
from opforge.compiler.llvm.moves import MOST_DIMS, MOST_TILED_AXES
from opforge.compiler.schedule.tiling import Tiling
from opforge.compiler.sweeps import forward_sweep
from opforge.core.types import Tensor
from opforge.ops.lengths import as_lengths, spoiled_with_gradient, unchecked_bad_rows
from opforge.ops.loops import LoopBody, time_loop
from opforge.transforms.refusals import Unfusable

# Past this many multiplications for each row and step, the library's own products are as quick, and use every thread.
_LARGE_PRODUCTS = 1 << 20
# They dominate a step where they outnumber its other operations by this much.
_DOMINATING = 16
# A move also has dims for the steps and the lanes, and a tiled axis may cut a dim in two.
MAX_RANK = MOST_DIMS - MOST_TILED_AXES - 2


def require_fusable(body: LoopBody, *, has_lengths: bool = False) -> None:
    """Raise `Unfusable` for a step that must, or had better, run as written. Nothing is compiled."""
    if (reason := _obstacle(body, has_lengths)) is not None:
        raise reason.at("")


@functools.lru_cache(maxsize=256)
def _obstacle(body: LoopBody, has_lengths: bool) -> Unfusable | None:
    if any(len(x.shape or ()) > MAX_RANK for x in (*body.graph.inputs, *body.graph.outputs)):
        return Unfusable(f"it takes or returns a tensor of rank above {MAX_RANK}", "merge some of its axes")
    moved = hoisted(body, not has_lengths)
    body = body if moved is None else moved.body
    try:
        sweep = forward_sweep(body, False, None)
        if has_lengths:
            masked(body, True, False)
    except Unfusable as reason:
        return reason.at("")
    found = independence(sweep)
    by_row = Tiling(() if found.rows is None else (found.rows,), None, 1, {}, ())
    products, others = (
        sum(by_row.work(n) for n in sweep.nodes if n.outputs[0] in sweep.varying and (n.op == "matmul") is is_product)
        for is_product in (True, False)
    )
    if products > max(_LARGE_PRODUCTS, _DOMINATING * others):
        return Unfusable("large products take nearly all of its time, so fusing would gain nothing", "use smaller ones")
    return None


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

    `lengths` is [B] and `resets` is [T, B]. With either, rows are the first axis of each state and output, and of each
    step of a sequence that has rows at all.
    """
    if (moved := hoisted(body, lengths is None)) is not None:
        body, (operands, axes) = moved.body, moved.operands(operands, axes)
    if lengths is not None or resets is not None:
        lengths, marked = as_lengths(owner, lengths), masked(body, lengths is not None, resets is not None)
        body, (operands, axes) = marked.body, marked.operands(owner, operands, axes, reverse, lengths, resets)
    if lengths is None:
        parts = sunk(body)
        return (
            time_loop(body, operands, axes=axes, reverse=reverse)
            if parts is None
            else parts.run(operands, axes, reverse)
        )
    results = time_loop(body, operands, axes=axes, reverse=reverse)
    bad = unchecked_bad_rows(lengths, operands[body.states].shape[axes[0]])
    row_axes = [0] * body.states + [
        axis % len(y.shape) == 0 for axis, y in zip(axes[body.sequences :], results[body.states :], strict=True)
    ]
    return [spoiled_with_gradient(y, bad, int(axis)) for y, axis in zip(results, row_axes, strict=True)]
