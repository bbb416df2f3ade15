"""Giving the recurrent layers of a graph int8 weights."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge.core.dispatch import apply
from opforge.core.graph import Graph, Value
from opforge.core.operator import Attrs, Operator
from opforge.core.replay import rebuild, with_nested
from opforge.ops.recurrent.layer import LayerOperator
from opforge.ops.recurrent.quantized import INT8_LAYER, multiplied_weights, rounded, run_int8, tiny_column_scales
from opforge.ops.recurrent.signature import named
from opforge.transforms.prune import prune


def with_int8_layers(graph: Graph) -> Graph:
    """Only a finite, constant float32 matrix is rounded. It warns if there is none."""
    result = _rewritten(graph)
    if not any(node.operator is INT8_LAYER for node in result.walk()):
        reason = "the graph has no fused recurrent layer with constant float32 weights"
        warnings.warn(f"compile: int8=True changed nothing, because {reason}", stacklevel=4)
    return result


def _rewritten(graph: Graph) -> Graph:
    return prune(rebuild(graph, _rewrite))


def _rewrite(op: Operator, inputs: Sequence[Value], attrs: Attrs) -> Any:
    if isinstance(op, LayerOperator) and op.role == "forward" and inputs[0].dtype == np.float32:
        operands = named(inputs, attrs["given"])
        known = {name: operands[name].constant for name in multiplied_weights(op.layer.cell(operands, attrs))}
        finite = {name: data for name, data in known.items() if data is not None and np.isfinite(data).all()}
        int8 = {name: rounded(data, tiny_column_scales(data)) for name, data in finite.items()}
        if int8:
            return run_int8(op.key, list((operands | int8).values()), attrs)
    return apply(op, inputs, with_nested(attrs, _rewritten))
