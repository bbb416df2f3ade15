"""Giving the recurrent layers of a graph int8 weights: those that a model stores, or else rounded ones."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opforge.core.dispatch import apply
from opforge.core.graph import Graph, Value
from opforge.core.operator import Attrs, Operator
from opforge.core.replay import rebuild, with_nested
from opforge.ops.loops.timed import TIME_LOOP
from opforge.ops.recurrent.layer import LayerOperator, has_role
from opforge.ops.recurrent.quantized import (
    INT8_LAYER,
    Int8,
    multiplied_weights,
    rounded,
    run_int8,
    tiny_column_scales,
)
from opforge.ops.recurrent.signature import named
from opforge.transforms.input_products import input_products, multiplied
from opforge.transforms.prune import prune
from opforge.transforms.stored_int8 import as_directions, is_widened, stored_int8

_AsInt8 = Callable[[Value], Int8 | None]


def with_int8_layers(graph: Graph) -> Graph:
    """Only a finite, constant float32 matrix is rounded. It warns if there is none."""
    result = _rewritten(lambda weight: stored_int8(weight) or _rounded(weight), graph)
    if not has_int8_layers(result):
        reason = "the graph has no fused recurrent layer with constant float32 weights"
        warnings.warn(f"compile: int8=True changed nothing, because {reason}", stacklevel=4)
    return result


def with_stored_int8(graph: Graph) -> Graph:
    """No weight changes its value."""
    nodes = list(graph.walk())
    has_loop = any(has_role(node.operator, "forward") or node.operator is TIME_LOOP for node in nodes)
    has_bytes = has_loop and any(is_widened(x) for node in nodes for x in node.inputs)
    return _rewritten(stored_int8, graph) if has_bytes else graph


def has_int8_layers(graph: Graph) -> bool:
    return any(node.operator is INT8_LAYER for node in graph.walk())


def _rounded(weight: Value) -> Int8 | None:
    if weight.constant is None or not np.isfinite(data := as_directions(weight.constant)).all():
        return None
    return rounded(data, tiny_column_scales(data))


def _rewritten(as_int8: _AsInt8, graph: Graph) -> Graph:
    products = input_products(graph)
    # Replay meets the products in this same order.
    belongs = iter([node in products for node in graph.nodes if node.op == "matmul"])

    def rewrite(op: Operator, inputs: Sequence[Value], attrs: Attrs) -> Any:
        if op.key == "matmul" and next(belongs) and (matrix := as_int8(inputs[1])) is not None:
            return multiplied(inputs[0], matrix)
        if isinstance(op, LayerOperator) and op.role == "forward" and inputs[0].dtype == np.float32:
            operands = named(inputs, attrs["given"])
            found = {name: as_int8(operands[name]) for name in multiplied_weights(op.layer.cell(operands, attrs))}
            if int8 := {name: weight for name, weight in found.items() if weight is not None}:
                return run_int8(op.key, list((operands | int8).values()), attrs)
        return apply(op, inputs, with_nested(attrs, functools.partial(_rewritten, as_int8)))

    return prune(rebuild(graph, rewrite))
