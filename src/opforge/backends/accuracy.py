"""Slower and more exact forms of a few operators, for the places where a runtime's last bits would show.

Runtimes multiply by the reciprocal of a divisor, so `floor(x / 41)` misses on multiples of 41. Their sigmoid and
softplus are right to 1e-7 but not to seven digits, so a logarithm of them can be infinite.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.core import dims
from opforge.core.dispatch import apply
from opforge.core.graph import Graph, Node, Value
from opforge.core.operator import Attrs, Operator
from opforge.core.replay import Rewrite
from opforge.core.types import Tensor

# A division whose result is correctly rounded.
Divide = Callable[[Tensor, Tensor], Tensor]

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_JUMPS = ("floor", "ceil", "round", "sign", "floor_divide", "remainder", *_COMPARISONS)
# An exact operand can give these an exact result.
_TRANSPARENT = (
    *("add", "subtract", "multiply", "divide", "negative", "abs", "maximum", "minimum", "relu", "where", "astype"),
    *("sum", "mean", "max", "min", "cumulative_sum", "concat", "split", "pad", "take", "gather_nd", "cond"),
    *("slice", "reverse", "reverse_sequence", "transpose", "reshape", "reshape_dynamic", "broadcast_to", "identity"),
)
# Below this, three terms of the series of log(1 + e) are exact in float32.
_SERIES_BELOW = -5.0


def _jumps(node: Node) -> Sequence[Value]:
    """The operands whose last bit can change the result altogether."""
    return node.inputs if node.op in _JUMPS or (node.op == "astype" and node.outputs[0].dtype.kind in "biu") else ()


def _magnifies(node: Node) -> Sequence[Value]:
    """The operands whose relative error matters, however small they are."""
    if node.op == "pow" and node.inputs[1].constant is not None and (node.inputs[1].constant >= 1).all():
        return ()
    return node.inputs[:1] if node.op in ("log", "sqrt", "pow") else node.inputs[1:] if node.op == "divide" else ()


def _normalizes(node: Node) -> bool:
    """A division by a root is not exact in any case, and runtimes fuse it with the statistics before it."""
    return node.op == "divide" and node.inputs[1].producer is not None and node.inputs[1].producer.op == "sqrt"


def _reaching(graph: Graph, sensitive: Callable[[Node], Sequence[Value]], outputs: bool) -> set[Value]:
    found = set(graph.outputs if outputs else ())
    for node in reversed(graph.nodes):
        if _normalizes(node):
            found.difference_update(node.outputs)
        found.update(sensitive(node))
        nested = [inner for attr in node.attrs.values() if isinstance(attr, Graph) for inner in attr.walk()]
        if any(map(sensitive, nested)) or (node.op in _TRANSPARENT and not found.isdisjoint(node.outputs)):
            found.update(node.inputs)
    return found


def _divide(divide: Divide, a: Tensor, b: Tensor) -> Tensor:
    # A constant divisor would become a scale of the node before. Where `a` is NaN, so is the result.
    return divide(a, ops.where(ops.isnan(a), a, b))


def _mean(divide: Divide, x: Value, *, axes: tuple[int, ...] | None, keepdims: bool) -> Tensor:
    assert x.shape is not None
    count = dims.product(x.shape if axes is None else [x.shape[axis] for axis in axes])
    return _divide(divide, ops.sum(x, axes, keepdims=keepdims), ops.astype(ops.from_dims(count, like=x), x.dtype))


def _softplus(x: Value) -> Tensor:
    e = ops.exp(ops.minimum(x, _SERIES_BELOW))
    return ops.where(x < _SERIES_BELOW, e * (1 - e * (0.5 - e / 3)), ops.softplus(x))


def with_exact_forms(graph: Graph, divide: Divide, *, is_branch: bool) -> Rewrite:
    """What to apply in place of each node while replaying `graph`. A branch cannot see what reads its results."""
    forms: dict[str, tuple[Callable[..., Tensor], Callable[[Node], Sequence[Value]]]] = {
        "divide": (functools.partial(_divide, divide), _jumps),
        "mean": (functools.partial(_mean, divide), _jumps),
        "sigmoid": (lambda x: 1 / (1 + ops.exp(-x)), _magnifies),
        "silu": (lambda x: x / (1 + ops.exp(-x)), _magnifies),
        "softplus": (_softplus, _magnifies),
    }
    tests = {sensitive for _, sensitive in forms.values()}
    reaching = {sensitive: _reaching(graph, sensitive, is_branch) for sensitive in tests}
    # Replay meets the nodes of each operator in this same order.
    needed = {
        name: iter([node.outputs[0] in reaching[sensitive] for node in graph.nodes if node.op == name])
        for name, (_, sensitive) in forms.items()
    }

    def rewrite(op: Operator, inputs: Sequence[Tensor], attrs: Attrs) -> Any:
        wanted = op.key in needed and next(needed[op.key])
        if wanted and all(x.dtype == np.float32 and x.shape is not None and 0 not in x.shape for x in inputs):
            return forms[op.key][0](*inputs, **attrs)
        return apply(op, inputs, attrs)

    return rewrite
