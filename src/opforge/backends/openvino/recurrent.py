"""`gru` and `lstm` as OpenVINO's GRUSequence and LSTMSequence."""

from collections.abc import Sequence
from typing import Any

from opforge import ops
from opforge.backends.lowering import Translation, shape_of
from opforge.backends.recurrent import around_fused, biases, reorder_gates
from opforge.core.dims import Size
from opforge.core.graph import Value
from opforge.core.types import Tensor
from opforge.ops.recurrent.cells import Cell
from opforge.ops.recurrent.signature import Operands

# OpenVINO has (update, reset, new) and (forget, input, cell, output).
_GATE_ORDER = {"gru": (1, 0, 2), "lstm": (1, 0, 2, 3)}


def lower_layer(
    cell: Cell, t: Translation, *inputs: Value, given: Sequence[str], reset_after: bool = False, **attrs: Any
) -> Sequence[Tensor]:
    order = _GATE_ORDER[cell.name]

    def fused(layer: Operands, direction: str) -> Sequence[Tensor]:
        x, dtype = ops.transpose(layer.x, (1, 0, 2)), layer.x.dtype
        if t.may_be_empty(x.shape[2]):
            # OpenVINO 2026.5 skips a product over no features, and leaves its result unwritten.
            widths = (0, 0), (0, 0), (0, 1)
            x, layer = ops.pad(x, widths), layer._replace(w_ih=ops.pad(layer.w_ih, widths))
        (rows, steps, _), (directions, _, hidden) = x.shape, layer.w_hh.shape
        state = (rows, directions, hidden)
        initial = [
            ops.zeros(state, dtype=dtype, like=x) if given is None else ops.transpose(given, (1, 0, 2))
            for given in (getattr(layer, name) for name in cell.states)
        ]
        b_ih, b_hh = (reorder_gates(part, order) for part in biases(layer))
        bias = b_ih + b_hh
        if reset_after:
            bias = ops.concat([bias[:, : 2 * hidden], b_ih[:, 2 * hidden :], b_hh[:, 2 * hidden :]], 1)
        attributes: dict[str, Any] = {"hidden_size": int(hidden), "direction": direction, "clip": 0.0}
        if cell.name == "gru":
            attributes |= {"linear_before_reset": reset_after, "activations": ["sigmoid", "tanh"]}
        else:
            attributes |= {"activations": ["sigmoid", "tanh", "tanh"]}
        # Full rows, whatever the real lengths: given others, OpenVINO replaces its kernel with a slow loop.
        lengths = ops.broadcast_to(ops.from_dims([steps]), (rows,))
        y, *finals = t.emit(
            f"{cell.name.upper()}Sequence",
            [x, *initial, lengths, reorder_gates(layer.w_ih, order), reorder_gates(layer.w_hh, order), bias],
            attributes,
            [(dtype, (rows, directions, steps, hidden)), *[(dtype, state)] * len(cell.states)],
        )
        return ops.transpose(y, (2, 1, 0, 3)), *(ops.transpose(final, (1, 0, 2)) for final in finals)

    operands = Operands.of(inputs, given)
    # Only OpenVINO's kernel, which needs constant weights, survives an empty batch. The loop that replaces it does not.
    takes_no_rows = operands.lengths is None and all(w is None or w.constant is not None for w in operands[2:6])

    def needs_padding(size: Size) -> bool:
        # OpenVINO 2026.5 divides by zero while compiling if it can prove a batch empty, which an input's never is.
        is_batch = size != shape_of(operands.x)[attrs["seq_axis"]] and t.is_given(size)
        return not (takes_no_rows and is_batch) and t.may_be_empty(size)

    with t.trusting():
        return around_fused(cell, operands, fused, may_be_empty=needs_padding, **attrs)
