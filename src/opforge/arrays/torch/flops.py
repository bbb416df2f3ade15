"""What `FlopCounterMode` counts for a layer or a loop: its products, as it does for `torch.nn`'s."""

import math
from collections.abc import Sequence

import torch

from opforge.arrays.torch import buffers, modes
from opforge.core import dims
from opforge.core.graph import Node
from opforge.core.operator import Attrs, Operator
from opforge.core.replay import bind_sizes
from opforge.core.subgraphs import descendants
from opforge.core.types import Shape
from opforge.ops.loops.bodies import LoopBody
from opforge.ops.loops.timed import LOOPS, TIME_LOOP_BACKWARD, step_types
from opforge.ops.recurrent.layer import LayerOperator
from opforge.ops.recurrent.signature import named


def count(op: Operator, inputs: Sequence[torch.Tensor], attrs: Attrs) -> int:
    if op in LOOPS:
        is_backward, forward = op is TIME_LOOP_BACKWARD, _of_loop(inputs, attrs["body"], attrs["axes"])
    elif isinstance(op, LayerOperator):
        is_backward, forward = op.role == "backward", _of_layer(op, inputs, attrs)
    else:
        return 0
    # The backward pass has two products for each: with respect to either operand.
    return forward * (2 if is_backward else 1)


def _of_loop(inputs: Sequence[torch.Tensor], body: LoopBody, axes: tuple[int, ...]) -> int:
    steps, given = step_types([buffers.type_of(x) for x in inputs[: len(body.graph.inputs)]], body, axes)
    sizes = bind_sizes(body.graph, [type.shape for type in given])
    products = [node for node in body.graph.nodes if node.op == "matmul"]
    per_step = dims.total(dims.product(_product_sizes(node)) for node in products)
    total: int = 2 * steps * dims.substitute(per_step, sizes)
    return total


def _of_layer(op: LayerOperator, inputs: Sequence[torch.Tensor], attrs: Attrs) -> int:
    """Padding counts only where the lengths cannot be read, since the kernels skip it."""
    operands = named(inputs, attrs["given"])
    cell, lengths = op.layer.cell(operands, attrs), operands.get("lengths")
    steps: int = math.prod(operands["x"].shape[:2])
    if lengths is not None and lengths.is_cpu and modes.readable(lengths) is not None:
        steps = int(buffers.to_host(lengths).sum())
    per_row, per_step = descendants(cell.graph, cell.graph.inputs[: 1 + cell.carries]), 0
    for node in cell.graph.nodes:
        if node.op == "matmul" and node.outputs[0] in per_row:
            per_step += 2 * math.prod(map(int, _product_sizes(node)[1:]))
    directions = len(operands[(*cell.weights, *cell.states)[0]])
    return per_step * steps * directions


def _product_sizes(node: Node) -> Shape:
    """The result's shape, then the number of terms in each element."""
    return *(node.outputs[0].shape or ()), (node.inputs[0].shape or ())[-1]
