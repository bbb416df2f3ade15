"""What the backends share in turning a recurrent layer into their own fused node, or into loops."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from opforge import ops
from opforge.core.bodies import Body
from opforge.core.dims import Dim
from opforge.core.dtypes import DType
from opforge.core.errors import ShapeError
from opforge.core.graph import Node
from opforge.core.kinds import dtype_of
from opforge.core.replay import replay
from opforge.core.types import Tensor
from opforge.ops.recurrent.layer import LayerOperator, has_role
from opforge.ops.recurrent.signature import Operands
from opforge.transforms.simplify import simplify

# `emit(op_type, inputs, attributes, outputs)` makes one node of the target format and returns a sequence of its
# results. An input may be None, for an optional one left out. `outputs` holds a (dtype, shape) per result.
Emit: TypeAlias = Callable[
    [str, Sequence[Tensor | None], dict[str, Any], list[tuple[DType, tuple[Any, ...]]]], Sequence[Tensor]
]


def hidden_size(operands: Operands) -> int:
    if isinstance(operands.w_hh.shape[2], Dim):
        raise ShapeError(f"the hidden size must be known, got {operands.w_hh.shape[2]}")
    return int(operands.w_hh.shape[2])


def reorder_gates(weights: Tensor, order: Sequence[int]) -> Tensor:
    """Weights or biases with their blocks along axis 1 in another order."""
    hidden = weights.shape[1] // len(order)
    return ops.concat([ops.slice(weights, gate * hidden, (gate + 1) * hidden, axis=1) for gate in order], 1)


def biases(operands: Operands) -> list[Tensor]:
    """`b_ih` and `b_hh`, with zeros for an absent one."""
    w_hh = operands.w_hh
    return [
        ops.zeros(tuple(w_hh.shape[:2]), dtype=dtype_of(w_hh), like=w_hh) if bias is None else bias
        for bias in (operands.b_ih, operands.b_hh)
    ]


def needs_scans(node: Node) -> bool:
    """Whether this is a layer's backward pass, or a layer with resets or with a cell of its own."""
    is_unusual = has_role(node.operator, "forward") and ("cell" in node.attrs or "resets" in node.attrs["given"])
    return is_unusual or has_role(node.operator, "backward")


def as_scans(node: Node) -> list[Tensor]:
    """The node's results. The scans are simplified first, so that no unused one is translated."""
    assert isinstance(node.operator, LayerOperator)
    with Body() as trace:
        graph = trace.finish(node.operator.by_steps(*map(trace.lift, node.inputs), **node.attrs))
    return replay(simplify(graph), trace.operands, traced=True)
