"""Recurrent layers as ONNX's fused nodes, for graph values and for PyTorch's exporter. It does not import `onnx`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.backends.recurrent import Emit, biases, hidden_size, reorder_gates
from opforge.core import dims
from opforge.core.kinds import dtype_of
from opforge.core.types import Tensor
from opforge.ops.recurrent.built_in import LAYERS, BuiltInLayer
from opforge.ops.recurrent.cells import BuiltIn
from opforge.ops.recurrent.fused import Emptiness, around_fused
from opforge.ops.recurrent.signature import Operands, named

# ONNX has (update, reset, new) and (input, output, forget, cell).
_GATE_ORDER = {"rnn": (0,), "gru": (1, 0, 2), "lstm": (0, 3, 1, 2)}


def lower_layer(
    emit: Emit, built: BuiltInLayer, inputs: Sequence[Tensor], *, may_be_empty: Emptiness = None, **attrs: Any
) -> Any:
    """`y` and the final states, or NotImplemented where ONNX has no node. Lengths outside the axis are clamped."""
    if not built.has_runtime_node(attrs):
        return NotImplemented
    attributes: dict[str, Any] = {}
    if "reset_after" in attrs:
        attributes["linear_before_reset"] = int(attrs["reset_after"])
    if "activation" in attrs:
        attributes["activations"] = [attrs["activation"].title()]
    operands = Operands.of(inputs, attrs["given"])
    return _as_nodes(emit, built.built_in, operands, attributes, may_be_empty, attrs)


def lower_variant(emit: Emit, inputs: Sequence[Tensor], *, may_be_empty: Emptiness, **attrs: Any) -> Any:
    """A cell that was read from one of ONNX's nodes, as that node. NotImplemented for any other."""
    if attrs["cell"].recipe is None or dtype_of(inputs[0]) != np.float32 or "resets" in attrs["given"]:
        return NotImplemented
    (kind, attributes), given = attrs["cell"].recipe, named(inputs, attrs["given"])
    peepholes, operands = given.pop("P", None), Operands(**given)
    if peepholes is not None:
        # Behind a bias, they are split by direction with it.
        operands = operands._replace(b_hh=ops.concat([biases(operands)[1], peepholes], 1))
    # Other activations may not saturate, so the last cell state rests on the node's own lengths.
    cell = next(layer.built_in for layer in LAYERS if layer.name == kind.lower())._replace(freezing=None)
    return _as_nodes(emit, cell, operands, attributes, may_be_empty, attrs, has_peepholes=peepholes is not None)


def _as_nodes(
    emit: Emit,
    cell: BuiltIn,
    operands: Operands,
    options: Mapping[str, Any],
    may_be_empty: Emptiness,
    attrs: Mapping[str, Any],
    *,
    has_peepholes: bool = False,
) -> Sequence[Tensor]:
    """`options` are the node's attributes for one direction."""
    order = _GATE_ORDER[cell.name]

    def fused(layer: Operands, direction: str) -> Sequence[Tensor]:
        if may_be_empty is not None and dims.bounds(layer.w_ih.shape[2])[0] < 1 and may_be_empty(layer.w_ih.shape[2]):
            # ONNX Runtime 1.32 aborts the process on steps without features.
            widths = (0, 0), (0, 0), (0, 1)
            layer = layer._replace(x=ops.pad(layer.x, widths), w_ih=ops.pad(layer.w_ih, widths))
        (steps, rows, _), directions, hidden = layer.x.shape, layer.w_hh.shape[0], hidden_size(layer)
        dtype = dtype_of(layer.x)
        bias, peepholes = None, []
        if has_peepholes:
            b_hh, *peepholes = ops.split(layer.b_hh, [4 * hidden, 3 * hidden], 1)
            layer = layer._replace(b_hh=b_hh)
        if layer.b_ih is not None or layer.b_hh is not None:
            bias = ops.concat([reorder_gates(part, order) for part in biases(layer)], 1)
        lengths = None if layer.lengths is None else ops.astype(layer.lengths, "int32")
        weights = [reorder_gates(part, order) for part in (layer.w_ih, layer.w_hh)]
        attributes = {key: item * int(directions) if isinstance(item, list) else item for key, item in options.items()}
        return emit(
            cell.name.upper(),
            [layer.x, *weights, bias, lengths, *(getattr(layer, name) for name in cell.states), *peepholes],
            {"hidden_size": hidden, "direction": direction, **attributes},
            [(dtype, (steps, directions, rows, hidden)), *[(dtype, (directions, rows, hidden))] * len(cell.states)],
        )

    how = {name: attrs[name] for name in ("seq_axis", "reverse")}
    return around_fused(cell, operands, fused, may_be_empty=may_be_empty, **how)
