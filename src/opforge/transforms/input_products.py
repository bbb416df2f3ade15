"""The products that an exporter has moved out of a cell, to compute them for all steps before its loop.

    p = x @ w;  y = recurrent(pad(p + b))        x @ w is such a product

They belong to the layer, so they run in int8 when it does: each as a layer of its own that only multiplies.
"""

from collections.abc import Mapping

from opforge import ops
from opforge.core import dims
from opforge.core.graph import Graph, Node, Value
from opforge.core.operator import Trait
from opforge.core.types import Tensor, TensorType, known_shape
from opforge.ops.control import COND, branch_operands
from opforge.ops.loops.timed import TIME_LOOP
from opforge.ops.recurrent.cell import Cell, States
from opforge.ops.recurrent.custom import RECURRENT, ROWS
from opforge.ops.recurrent.quantized import Int8, run_int8
from opforge.ops.reshape import with_shape

_PASSED = Trait.MOVES | Trait.ELEMENTWISE


def input_products(graph: Graph) -> set[Node]:
    """Products with a constant matrix that reach a fused loop through no other product."""
    products = [value.producer for value in _feeding(graph) if value.producer and value.producer.op == "matmul"]
    return {node for node in products if node.inputs[0].shape and _is_matrix(node.inputs[1])}


def _is_matrix(w: Value) -> bool:
    return w.constant is not None and w.ndim == 2 and w.constant.size > 0 and w.dtype == "float32"


def _feeding(graph: Graph) -> set[Value]:
    feeding: set[Value] = set()
    for node in reversed(graph.nodes):
        if node.operator is RECURRENT.forward:
            feeding.add(node.inputs[0])
        elif node.operator is TIME_LOOP:
            feeding.update(node.inputs)
        elif node.operator is COND:
            # A written loop stands in a branch, which an empty input skips.
            branches = node.attrs["if_true"], node.attrs["if_false"]
            for branch, operands in zip(branches, branch_operands(node.inputs[1:], branches[0]), strict=True):
                inner = _feeding(branch)
                feeding.update(x for x, own in zip(operands, branch.inputs, strict=True) if own in inner)
        elif (node.operator.traits & _PASSED or node.op == "layer_norm") and not feeding.isdisjoint(node.outputs):
            feeding.update(node.inputs)
    return feeding


def multiplied(x: Value, weight: Int8) -> Tensor:
    """`x @ weight.T`, for a weight of one direction. Each row of `x` is a step of one sequence."""
    (*outer, _), (_, units, width) = known_shape("matmul", x), weight.values.shape
    types = [TensorType(x.dtype, shape) for shape in ((ROWS, width), (ROWS, 1), (units, width))]
    cell = Cell.trace(_step, types[0], {"unused": types[1]}, {"w": types[2]})
    inputs = [with_shape(x, (1, dims.product(outer), width)), ops.zeros((1, 1, 1), dtype=x.dtype, like=x), weight]
    attrs = {"given": ("x", "unused", "w"), "seq_axis": 1, "reverse": False, "cell": cell}
    return with_shape(run_int8(RECURRENT.name, inputs, attrs)[0], (*outer, units))


def _step(x: Tensor, states: States, weights: Mapping[str, Tensor]) -> tuple[Tensor, States]:
    return x @ ops.transpose(weights["w"], (1, 0)), states
