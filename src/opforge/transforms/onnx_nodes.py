"""Layers and `reverse_sequence` as ONNX's fused nodes, for the ONNX backend and for PyTorch's exporter."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from opforge import ops
from opforge.core import dims
from opforge.core.dtypes import DType, name_of
from opforge.core.kinds import dtype_of
from opforge.core.types import Tensor, known_shape
from opforge.ops.lengths import bounded_lengths
from opforge.ops.recurrent.built_in import LAYERS, BuiltInLayer
from opforge.ops.recurrent.cells import BuiltIn
from opforge.ops.recurrent.fused import Emptiness, around_fused, biases, hidden_size, reorder_gates
from opforge.ops.recurrent.signature import Operands, named
from opforge.ops.reverse_sequence import REVERSE_SEQUENCE

# `emit(op_type, inputs, attributes, outputs)` makes one node and returns a sequence of its
# results. An input may be None, for an optional one left out. `outputs` holds a (dtype, shape) per result.
Emit: TypeAlias = Callable[
    [str, Sequence[Tensor | None], dict[str, Any], list[tuple[DType, tuple[Any, ...]]]], Sequence[Tensor]
]
# OpenVINO's ReverseSequence rounds wide integers through float32, and ONNX's takes no bfloat16. A gather does neither.
_GATHERED = ("int32", "int64", "uint32", "uint64", "bfloat16")
# ONNX has (update, reset, new) and (input, output, forget, cell).
_GATE_ORDER = {"rnn": (0,), "gru": (1, 0, 2), "lstm": (0, 3, 1, 2)}


def lower_reverse_sequence(emit: Emit, x: Tensor, lengths: Tensor, *, seq_axis: int, batch_axis: int) -> Tensor:
    """`reverse_sequence` along any two axes."""
    shape, dtype = known_shape("reverse_sequence", x), dtype_of(x)
    seq_axis, batch_axis = seq_axis % len(shape), batch_axis % len(shape)
    if name_of(dtype) in _GATHERED:
        assert REVERSE_SEQUENCE.decompose is not None
        return REVERSE_SEQUENCE.decompose(x, lengths, seq_axis=seq_axis, batch_axis=batch_axis)
    lengths = bounded_lengths("reverse_sequence", lengths, shape[seq_axis], x)
    # ONNX takes only axes 0 and 1.
    leading = sorted((seq_axis, batch_axis))
    order = [*leading, *(axis for axis in range(len(shape)) if axis not in leading)]
    moved = x if leading == [0, 1] else ops.transpose(x, order)
    attributes = {"batch_axis": leading.index(batch_axis), "time_axis": leading.index(seq_axis)}
    (result,) = emit("ReverseSequence", [moved, lengths], attributes, [(dtype, tuple(moved.shape))])
    return result if moved is x else ops.transpose(result, [order.index(axis) for axis in range(len(shape))])


def lower_layer(
    emit: Emit, built: BuiltInLayer, inputs: Sequence[Tensor], *, may_be_empty: Emptiness = None, **attrs: Any
) -> Any:
    """`y` and the final states, or NotImplemented where ONNX has no node. `bounded` is as in `around_fused`."""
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

    how = {name: attrs[name] for name in ("seq_axis", "reverse", "bounded") if name in attrs}
    return around_fused(cell, operands, fused, may_be_empty=may_be_empty, **how)
