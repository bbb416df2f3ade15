"""`recurrent` and `explain_cell`, for steps that the user wrote. They import the compiler on first use."""

import sys
from collections.abc import Callable
from typing import Any

from opforge.core import dtypes, first_use
from opforge.core.errors import ArgumentError, DTypeError
from opforge.core.kinds import as_tensor, dtype_of
from opforge.core.types import Tensor
from opforge.ops.loops import LoopBody

_FRONT_END = "opforge.compiler.steps.recurrent"
_TARGETS = ("cpu", "llvm", "triton")


def recurrent(
    step: Callable[[Tensor, Any, Any], tuple[Tensor, Any]],
    x: Tensor,
    lengths: Any,
    state: Any,
    weights: Any,
    *,
    seq_axis: int = 1,
    reverse: bool = False,
    resets: Any = None,
) -> tuple[Tensor, Any]:
    """`y_t, state = step(x_t, state, weights)` over a padded batch, fused. Returns `y` and the last state.

    `step` is written in `opforge.ops`, or for JAX's arrays in `jax.numpy`, on values of any rank and dtype whose first
    axis is the rows. `state` is an array or a tuple of arrays, and `weights` a tuple or dict of arrays. `x`, `lengths`,
    `resets` and padding follow the rules of `gru`.

    A step that cannot be fused, such as one that sorts or has an effect, gives the same results step by step, with one
    warning that names the cause. `step` is traced on every call, so what it closes over is always current, and gets its
    gradient.

    >>> import numpy as np
    >>> from opforge import ops
    >>> def step(x, h, weights):
    ...     h = ops.relu(x @ weights[0] + h * weights[1])
    ...     return h, h
    >>> y, h = recurrent(step, np.ones((2, 3, 1)), [3, 2], np.zeros((2, 1)), (np.ones((1, 1)), np.full(1, 2.0)))
    >>> y[..., 0].tolist(), h.tolist()
    ([[1.0, 3.0, 7.0], [1.0, 3.0, 0.0]], [[7.0], [3.0]])
    """
    y, state = first_use.module(_FRONT_END).run(step, x, lengths, state, weights, seq_axis, reverse, resets)
    return y, state


def explain_cell(
    cell: Any, x: Tensor, state: Any = None, weights: Any = None, *, seq_axis: int | None = None, target: str = "cpu"
) -> str:
    """The products and loops of a cell's forward and backward passes, then their source. Or why it is not fused.

    `cell` is a step function, with the other arguments of `recurrent`, or an `opforge.torch.Recurrent` layer, with its
    input and `hx`. `target` is "cpu" for the loops in a plain form, "llvm" for their LLVM IR, or "triton", which needs
    neither a GPU nor Triton. Nothing is compiled. The text is for reading, and its form may change.

    >>> import numpy as np
    >>> def step(x, h, weights):
    ...     return h, h + x @ weights[0]
    >>> text = explain_cell(step, np.ones((1, 5, 3)), np.ones((1, 2)), [np.ones((3, 2))])
    >>> "x @ weight_0" in text and "def loop_0" in text
    True
    """
    if target not in _TARGETS:
        raise ArgumentError(f"explain_cell: target must be 'cpu', 'llvm' or 'triton', got {target!r}")
    if "torch" in sys.modules and isinstance(cell, sys.modules["torch"].nn.Module):
        if not isinstance(cell, first_use.module("opforge.torch").Recurrent):
            raise DTypeError(f"explain_cell: a module must be an opforge.torch.Recurrent, got {type(cell).__name__}")
        if weights is not None or seq_axis is not None:
            raise ArgumentError("explain_cell: a layer has its own weights and seq_axis, so pass neither")
        cells = first_use.module("opforge.torch.cell_layer").cells_of(cell, x, state)
    else:
        weights, seq_axis = () if weights is None else weights, 1 if seq_axis is None else seq_axis
        cells = [first_use.module(_FRONT_END).cell_of(cell, x, state, weights, seq_axis)]
    dtype, listing = dtype_of(as_tensor(x)), first_use.module("opforge.compiler.listing").listing
    dot = dtypes.name_of(dtype) if dtypes.is_half(dtype) else "tf32x3"
    panel_bytes = first_use.module("opforge.kernels.cpu.runtime.processor").vector_unit().panel_bytes

    def text(own: Any, directions: int) -> str:
        if isinstance(own, LoopBody):
            if target == "llvm":
                raise ArgumentError("explain_cell: only a flat cell has target='llvm'; pass 'cpu' for this one")
            return str(first_use.module("opforge.compiler.loops").explain(own, target == "triton"))
        return str(listing(own, target, dot, directions, panel_bytes))

    if len(set(cells)) == 1:
        return text(cells[0], len(cells))
    return f"=== cell\n\n{text(cells[0], 1)}\n\n=== reverse_cell\n\n{text(cells[1], 1)}"
