"""Copies that a loop in a file needs on OpenVINO.

OpenVINO 2026.5 overwrites a body's inputs one by one for the next step, so a carry that is a view of another input,
as in a swap or a delay, gets the wrong step's value.
"""

from opforge import ops
from opforge.core.graph import Value
from opforge.core.kinds import dtype_of
from opforge.core.types import Tensor

# The first group always computes a new tensor. So does the second, unless a constant operand lets a runtime drop the
# node.
_WRITING = ("tanh", "sigmoid", "matmul", "less", "greater", "argmax", "gru", "lstm", "rnn")
_NEUTRAL_ELEMENTS = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}


def needs_copy(before: Value, y: Value, overwritten: set[Value]) -> bool:
    """Whether `y`, the carry that follows `before`, may lie in the memory of one of these inputs of the body."""
    if y is before:
        return False
    pending, seen = [y], {y}
    while pending:
        node = (x := pending.pop()).producer
        if x in overwritten:
            return True
        if node is None or node.op in _WRITING:
            continue
        constants = [operand.constant for operand in node.inputs if operand.constant is not None]
        if node.op in _NEUTRAL_ELEMENTS and not any((data == _NEUTRAL_ELEMENTS[node.op]).all() for data in constants):
            continue
        if node.op != "where" or node.inputs[0].constant is not None:
            pending += set(node.inputs) - seen
            seen.update(node.inputs)
    return False


def copied(x: Tensor) -> Tensor:
    """A copy that no runtime drops."""
    return ops.logical_or(x, x) if dtype_of(x).kind == "b" else ops.maximum(x, x)
