"""Fused nodes for `torch.onnx.export`, from the lowerings of the ONNX backend."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch

from opforge.arrays.torch.buffers import torch_dtype
from opforge.arrays.torch.routes import Tensors
from opforge.core.operator import Attrs, Operator
from opforge.ops.recurrent.built_in import BuiltInLayer
from opforge.ops.recurrent.layer import LayerOperator
from opforge.ops.reverse_sequence import REVERSE_SEQUENCE


def lower(op: Operator, tensors: Tensors, attrs: Attrs) -> Any:
    """The result as ONNX's own node, or NotImplemented where ONNX has none."""
    # By name, because adapters and backends are siblings that otherwise know nothing of each other.
    if op is REVERSE_SEQUENCE:
        reversal = importlib.import_module("opforge.backends.onnx.reversal")
        return reversal.lower_reverse_sequence(_emit, *tensors, **attrs)
    if isinstance(op, LayerOperator) and op.role == "forward" and isinstance(op.layer, BuiltInLayer):
        if "w_hr" in attrs["given"]:
            return op.layer.decompose(*tensors, **attrs)
        return importlib.import_module("opforge.backends.onnx.recurrent").lower_layer(_emit, op.layer, tensors, **attrs)
    return NotImplemented


def _emit(name: str, inputs: Sequence[Any], attributes: dict[str, Any], types: Sequence[Any]) -> Tensors:
    dtypes, shapes = [torch_dtype(dtype) for dtype, _ in types], [shape for _, shape in types]
    return torch.onnx.ops.symbolic_multi_out(name, inputs, attributes, dtypes=dtypes, shapes=shapes)
