"""Recurrent layers that no runtime has a node for, as loops."""

from opforge.core.bodies import Body
from opforge.core.graph import Node
from opforge.core.replay import replay
from opforge.core.types import Tensor
from opforge.ops.recurrent.layer import LayerOperator, has_role
from opforge.transforms.simplify import simplify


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
