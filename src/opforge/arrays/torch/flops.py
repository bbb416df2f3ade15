"""What `FlopCounterMode` counts for a layer: its products with weights, as it does for `torch.nn`'s."""

import math
from collections.abc import Sequence

import torch

from opforge.arrays.torch import buffers, modes
from opforge.core.operator import Attrs, Operator
from opforge.core.subgraphs import descendants
from opforge.ops.recurrent.layer import LayerOperator
from opforge.ops.recurrent.signature import named


def count(op: Operator, inputs: Sequence[torch.Tensor], attrs: Attrs) -> int:
    """Padding counts only where the lengths cannot be read, since the kernels skip it."""
    if not isinstance(op, LayerOperator):
        return 0
    operands = named(inputs, attrs["given"])
    cell, lengths = op.layer.cell(operands, attrs), operands.get("lengths")
    steps: int = math.prod(operands["x"].shape[:2])
    if lengths is not None and lengths.is_cpu and modes.readable(lengths) is not None:
        steps = int(buffers.to_host(lengths).sum())
    per_row, per_step = descendants(cell.graph, cell.graph.inputs[: 1 + cell.carries]), 0
    for node in cell.graph.nodes:
        if node.op == "matmul" and node.outputs[0] in per_row:
            sizes = (*(node.outputs[0].shape or ())[1:], (node.inputs[0].shape or ())[-1])
            per_step += 2 * math.prod(map(int, sizes))
    directions = len(operands[(*cell.weights, *cell.states)[0]])
    # The backward pass has two products for each: with respect to either operand.
    return per_step * steps * directions * (2 if op.role == "backward" else 1)
