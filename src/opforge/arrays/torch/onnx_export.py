"""Fused nodes for `torch.onnx.export`, the same that the ONNX backend writes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from opforge.arrays.torch.buffers import torch_dtype
from opforge.arrays.torch.onnx_loops import lower_by_steps
from opforge.arrays.torch.routes import Tensors
from opforge.core.operator import Attrs, Operator
from opforge.ops.lengths import BOUND_LENGTHS, bounded_lengths
from opforge.ops.loops import timed
from opforge.ops.recurrent.built_in import BuiltInLayer
from opforge.ops.recurrent.layer import LayerOperator
from opforge.ops.recurrent.signature import Named, named
from opforge.ops.reverse_sequence import REVERSE_SEQUENCE
from opforge.transforms import onnx_nodes
from opforge.transforms.length_check import checked_in_file


def lower(op: Operator, tensors: Tensors, attrs: Attrs) -> Any:
    """The result as ONNX's own node, or NotImplemented where ONNX has none."""
    # ONNX Runtime has no Where for bools, and a pad is exported with one.
    if op.key == "where" and tensors[1].dtype == torch.bool:
        return (tensors[0] & tensors[1]) | (~tensors[0] & tensors[2])
    if op.key == "pad" and tensors[0].dtype == torch.bool:
        return op(*[x.int() for x in tensors], **attrs).bool()
    if op is BOUND_LENGTHS:
        return checked_in_file(_emit, tensors[0], attrs["steps"], tensors[0], time_axis="time_axis")
    if op is timed.TIME_LOOP:
        return lower_by_steps(timed.by_steps, tensors, attrs)
    if op is REVERSE_SEQUENCE:
        return onnx_nodes.lower_reverse_sequence(_emit, *tensors, **attrs)
    if isinstance(op, LayerOperator) and op.role == "forward" and ("cell" in attrs or "resets" in attrs["given"]):
        return lower_by_steps(op.by_steps, tensors, {**attrs, "needs_gradients": False})
    if isinstance(op, LayerOperator) and op.role == "forward" and isinstance(op.layer, BuiltInLayer):
        if "w_hr" in attrs["given"]:
            return op.layer.decompose(*tensors, **attrs)
        if op.layer.has_runtime_node(attrs):
            return _on_filled_axes(op.layer, named(tensors, attrs["given"]), attrs)
    return NotImplemented


def _on_filled_axes(layer: BuiltInLayer, operands: Named, attrs: Attrs) -> Tensors:
    """The layer on at least one row and one step. ONNX Runtime aborts the process on a node with none."""
    x, seq_axis = operands["x"], attrs["seq_axis"]
    steps, rows = x.shape[seq_axis], x.shape[1 - seq_axis]
    # 1 for an empty axis. PyTorch takes its symbolic sizes to be positive, and would simplify `max(1 - size, 0)` away.
    more_steps, more_rows = 1 // (steps + 1), 1 // (rows + 1)

    def padded(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name == "x":
            more = (more_rows, more_steps) if seq_axis else (more_steps, more_rows)
            return functional.pad(tensor, (0, 0, 0, more[1], 0, more[0]))
        if name == "lengths":
            return functional.pad(bounded_lengths(layer.name, tensor, steps, x), (0, more_rows))
        return functional.pad(tensor, (0, 0, 0, more_rows)) if name in layer.built_in.states else tensor

    def cut(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
        part: torch.Tensor = torch.ops.aten.slice(tensor, axis, 0, size)
        return part

    inputs = [padded(*item) for item in operands.items()]
    y, *finals = onnx_nodes.lower_layer(_emit, layer, inputs, bounded=True, **attrs)
    finals = [cut(final, 1, rows) for final in finals]
    if "lengths" not in operands:
        ran = torch.full((), steps, dtype=torch.int64, device=x.device) > 0
        initial = [operands.get(name, x.new_zeros(())) for name in layer.built_in.states]
        finals = [torch.where(ran, new, old) for new, old in zip(finals, initial, strict=True)]
    return cut(cut(y, seq_axis, steps), 1 - seq_axis, rows), *finals


def _emit(name: str, inputs: Sequence[Any], attributes: dict[str, Any], types: Sequence[Any]) -> Tensors:
    dtypes, shapes = [torch_dtype(dtype) for dtype, _ in types], [shape for _, shape in types]
    return torch.onnx.ops.symbolic_multi_out(name, inputs, attributes, dtypes=dtypes, shapes=shapes)
