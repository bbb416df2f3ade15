"""The built-in layers as OpenVINO's RNNSequence, GRUSequence and LSTMSequence."""

from collections.abc import Sequence
from typing import Any

from opforge import ops
from opforge.backends.common.calls import TargetCall
from opforge.backends.common.lowering import Translation, shape_of
from opforge.core.dims import Size
from opforge.core.graph import Value
from opforge.core.types import Tensor, replace_axis
from opforge.ops.recurrent.built_in import BuiltInLayer
from opforge.ops.recurrent.fused import around_fused, biases, hidden_size, reorder_gates
from opforge.ops.recurrent.signature import Operands

# OpenVINO has (update, reset, new) and (forget, input, cell, output).
_GATE_ORDER = {"rnn": (0,), "gru": (1, 0, 2), "lstm": (1, 0, 2, 3)}
_ACTIVATIONS = {"gru": ["sigmoid", "tanh"], "lstm": ["sigmoid", "tanh", "tanh"]}


def is_sequence_node(call: TargetCall) -> bool:
    return call.op_type in ("RNNSequence", "GRUSequence", "LSTMSequence")


def lower_layer(built: BuiltInLayer, t: Translation, *inputs: Value, **attrs: Any) -> Any:
    if not built.has_runtime_node(attrs):
        return NotImplemented
    cell, order, reset_after = built.built_in, _GATE_ORDER[built.name], attrs.get("reset_after", False)

    def fused(layer: Operands, direction: str) -> Sequence[Tensor]:
        # OpenVINO 2026.5 cannot compile a node whose state is a constant unless it knows the batch size of x too.
        for given in (getattr(layer, name) for name in cell.states):
            if given is not None and given.constant is not None and given.shape[1] != layer.x.shape[1]:
                shape = replace_axis(layer.x.shape, 1, given.shape[1])
                layer = layer._replace(x=ops.reshape(layer.x, shape, allowzero=True))
        x, dtype = ops.transpose(layer.x, (1, 0, 2)), layer.x.dtype
        if t.may_be_empty(x.shape[2]):
            # OpenVINO 2026.5 skips a product over no features, and leaves its result unwritten.
            widths = (0, 0), (0, 0), (0, 1)
            x, layer = ops.pad(x, widths), layer._replace(w_ih=ops.pad(layer.w_ih, widths))
        (rows, steps, _), directions, hidden = x.shape, layer.w_hh.shape[0], hidden_size(layer)
        state = (rows, directions, hidden)
        initial = [
            ops.zeros(state, dtype=dtype, like=x) if given is None else ops.transpose(given, (1, 0, 2))
            for given in (getattr(layer, name) for name in cell.states)
        ]
        b_ih, b_hh = (reorder_gates(part, order) for part in biases(layer))
        bias = b_ih + b_hh
        if reset_after:
            bias = ops.concat([bias[:, : 2 * hidden], b_ih[:, 2 * hidden :], b_hh[:, 2 * hidden :]], 1)
        attributes: dict[str, Any] = {"hidden_size": hidden, "direction": direction, "clip": 0.0}
        attributes["activations"] = _ACTIVATIONS.get(cell.name) or [attrs["activation"]]
        if "reset_after" in attrs:
            attributes["linear_before_reset"] = reset_after
        # Full rows, whatever the real lengths: given others, OpenVINO replaces its kernel with a slow loop.
        lengths = ops.broadcast_to(ops.from_dims([steps]), (rows,))
        y, *finals = t.emit(
            f"{cell.name.upper()}Sequence",
            [x, *initial, lengths, reorder_gates(layer.w_ih, order), reorder_gates(layer.w_hh, order), bias],
            attributes,
            [(dtype, (rows, directions, steps, hidden)), *[(dtype, state)] * len(cell.states)],
        )
        return ops.transpose(y, (2, 1, 0, 3)), *(ops.transpose(final, (1, 0, 2)) for final in finals)

    operands = Operands.of(inputs, attrs["given"])
    # Only OpenVINO's kernel, which needs constant weights, survives an empty batch. The loop that replaces it does not.
    takes_no_rows = operands.lengths is None and all(w is None or w.constant is not None for w in operands[2:6])

    def needs_padding(size: Size) -> bool:
        # OpenVINO 2026.5 divides by zero while compiling if it can prove a batch empty, which an input's never is.
        is_batch = size != shape_of(operands.x)[attrs["seq_axis"]] and t.known.is_given(size)
        return not (takes_no_rows and is_batch) and t.may_be_empty(size)

    with t.trusting():
        return around_fused(
            cell, operands, fused, seq_axis=attrs["seq_axis"], reverse=attrs["reverse"], may_be_empty=needs_padding
        )
