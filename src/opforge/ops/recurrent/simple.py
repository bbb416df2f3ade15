"""The plain recurrent layer, `h = activation(w_ih @ x + b_ih + w_hh @ h + b_hh)`, which model files use."""

from collections.abc import Sequence

from opforge import ops
from opforge.core.types import Tensor
from opforge.ops.recurrent.cells import Cell, States, affine
from opforge.ops.recurrent.signature import Operands

# A sigmoid of this is 1 in float64, and its exponential still fits float32.
_SATURATING = 60.0


def tanh_as_gru(layer: Operands) -> Operands:
    """The operands of an equal GRU, whose reset gate is always open and whose update gate is always shut."""
    directions, hidden, _ = layer.w_hh.shape

    def after_gates(part: Tensor) -> Tensor:
        return None if part is None else ops.pad(part, [(0, 0), (2 * hidden, 0), (0, 0)][: part.ndim])

    levels = (_SATURATING, -_SATURATING, 0)
    *gates, zeros = (ops.full((directions, hidden), level, dtype=layer.x.dtype, like=layer.x) for level in levels)
    b_ih = ops.concat([*gates, zeros if layer.b_ih is None else layer.b_ih], 1)
    return layer._replace(
        w_ih=after_gates(layer.w_ih), w_hh=after_gates(layer.w_hh), b_ih=b_ih, b_hh=after_gates(layer.b_hh)
    )


def _relu_step(projected: Tensor, states: Sequence[Tensor], w_hh: Tensor, b_hh: Tensor) -> States:
    return (ops.relu(projected + affine(states[0], w_hh, b_hh)),)


# It has no operator of its own, so it is for `composed.step_by_step`.
RELU_CELL = Cell("rnn", 1, ("h0",), _relu_step, saved=0)
