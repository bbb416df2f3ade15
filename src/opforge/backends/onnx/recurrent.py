"""The built-in layers as ONNX's fused nodes, for graph values and for PyTorch's exporter. It does not import `onnx`."""

from collections.abc import Sequence
from typing import Any

from opforge import ops
from opforge.backends.recurrent import Emit, biases, hidden_size, reorder_gates
from opforge.core import dims
from opforge.core.kinds import dtype_of
from opforge.core.types import Tensor
from opforge.ops.recurrent.built_in import BuiltInLayer
from opforge.ops.recurrent.fused import Emptiness, around_fused
from opforge.ops.recurrent.signature import Operands

# ONNX has (update, reset, new) and (input, output, forget, cell).
_GATE_ORDER = {"rnn": (0,), "gru": (1, 0, 2), "lstm": (0, 3, 1, 2)}


def lower_layer(
    emit: Emit, built: BuiltInLayer, inputs: Sequence[Tensor], *, may_be_empty: Emptiness = None, **attrs: Any
) -> Any:
    """`y` and the final states, or NotImplemented where ONNX has no node. Lengths outside the axis are clamped."""
    if not built.has_runtime_node(attrs):
        return NotImplemented
    cell, order = built.built_in, _GATE_ORDER[built.name]

    def fused(layer: Operands, direction: str) -> Sequence[Tensor]:
        if may_be_empty is not None and dims.bounds(layer.w_ih.shape[2])[0] < 1 and may_be_empty(layer.w_ih.shape[2]):
            # ONNX Runtime 1.32 aborts the process on steps without features.
            widths = (0, 0), (0, 0), (0, 1)
            layer = layer._replace(x=ops.pad(layer.x, widths), w_ih=ops.pad(layer.w_ih, widths))
        (steps, rows, _), directions, hidden = layer.x.shape, layer.w_hh.shape[0], hidden_size(layer)
        dtype = dtype_of(layer.x)
        bias = None
        if layer.b_ih is not None or layer.b_hh is not None:
            bias = ops.concat([reorder_gates(part, order) for part in biases(layer)], 1)
        lengths = None if layer.lengths is None else ops.astype(layer.lengths, "int32")
        weights = [reorder_gates(part, order) for part in (layer.w_ih, layer.w_hh)]
        attributes: dict[str, Any] = {"hidden_size": hidden, "direction": direction}
        if "reset_after" in attrs:
            attributes["linear_before_reset"] = int(attrs["reset_after"])
        if "activation" in attrs:
            attributes["activations"] = [attrs["activation"].title()] * int(directions)
        return emit(
            cell.name.upper(),
            [layer.x, *weights, bias, lengths, *(getattr(layer, name) for name in cell.states)],
            attributes,
            [(dtype, (steps, directions, rows, hidden)), *[(dtype, (directions, rows, hidden))] * len(cell.states)],
        )

    operands, how = Operands.of(inputs, attrs["given"]), {name: attrs[name] for name in ("seq_axis", "reverse")}
    return around_fused(cell, operands, fused, may_be_empty=may_be_empty, **how)
