"""Slower and more exact forms of a few operators, for the places where a runtime's last bits would show.

Runtimes multiply by the reciprocal of a divisor, so `floor(x / 41)` misses on multiples of 41. Their sigmoid and
softplus are right to 1e-7 but not to seven digits, so a logarithm of them can be infinite.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.core import dims
from opforge.core.dispatch import apply
from opforge.core.graph import Graph, Node, Value, nested_nodes
from opforge.core.operator import Attrs, Operator, Trait
from opforge.core.types import Tensor

# A division whose result is correctly rounded.
Divide = Callable[[Tensor, Tensor], Tensor]
# The operands of a node in which one kind of small error would show.
Sensitivity = Callable[[Node], Sequence[Value]]

_CONTROL = ("cond", "scan", "while_loop", "loop")
# Below this, three terms of the series of log(1 + e) are exact in float32.
_SERIES_BELOW = -5.0


def _jumps(node: Node) -> Sequence[Value]:
    """The operands whose last bit can change the result altogether."""
    truncates = node.op == "astype" and node.outputs[0].dtype.kind in "biu"
    return node.inputs if truncates or Trait.JUMPS in node.operator.traits else ()


def _magnifies(node: Node) -> Sequence[Value]:
    """The operands whose relative error matters, however small they are."""
    if node.op == "pow" and node.inputs[1].constant is not None and (node.inputs[1].constant >= 1).all():
        return ()
    if _is_deviation(node) or (node.op == "divide" and _is_deviation(node.inputs[1].producer)):
        return ()
    return node.inputs[:1] if node.op in ("log", "sqrt", "pow") else node.inputs[1:] if node.op == "divide" else ()


def _is_deviation(node: Node | None) -> bool:
    """Whether this is the root of a mean plus an epsilon, which hides small errors."""
    total = node.inputs[0].producer if node is not None and node.op == "sqrt" else None
    if total is None or total.op != "add":
        return False
    mean, epsilon = total.inputs[0].producer, total.inputs[1].constant
    return mean is not None and mean.op == "mean" and epsilon is not None and bool((epsilon > 0).all())


def _normalizes(node: Node) -> bool:
    """A division by a root is not exact in any case, and runtimes fuse it with the statistics before it."""
    return node.op == "divide" and node.inputs[1].producer is not None and node.inputs[1].producer.op == "sqrt"


def _reaching(graph: Graph, sensitive: Sensitivity, outputs: bool) -> set[Value]:
    found = set(graph.outputs if outputs else ())
    for node in reversed(graph.nodes):
        if _normalizes(node):
            found.difference_update(node.outputs)
        found.update(sensitive(node))
        is_transparent = node.op in _CONTROL or node.operator.traits & (Trait.MOVES | Trait.KEEPS_EXACT)
        if any(map(sensitive, nested_nodes(node))) or (is_transparent and not found.isdisjoint(node.outputs)):
            found.update(node.inputs)
    return found


def _comes_round(node: Node, sensitive: Sensitivity) -> bool:
    """Whether a result of a loop's step may reach a sensitive node in the next step, or in the loop's condition."""
    bodies = [attr for attr in node.attrs.values() if isinstance(attr, Graph) and node.op != "cond"]
    carries = node.attrs.get("carries", len(node.outputs))
    return any(
        x.dtype.kind == "f"
        for body in bodies
        for x in _reaching(body, sensitive, False).intersection(body.inputs[:carries])
    )


def exact_quotient(divide: Divide, a: Tensor, b: Tensor) -> Tensor:
    # A constant divisor would become a scale of the node before. Where `a` is NaN, so is the result.
    return divide(a, b if b.constant is None else ops.where(ops.isnan(a), a, b))


def _mean(divide: Divide, x: Value, *, axes: tuple[int, ...] | None, keepdims: bool) -> Tensor:
    assert x.shape is not None
    count = dims.product(x.shape if axes is None else [x.shape[axis] for axis in axes])
    return exact_quotient(
        divide, ops.sum(x, axes, keepdims=keepdims), ops.astype(ops.from_dims(count, like=x), x.dtype)
    )


def softplus_with_tail(x: Value, rough: Tensor) -> Tensor:
    """`rough` is a runtime's own softplus of `x`, which is replaced where it is small."""
    e = ops.exp(ops.minimum(x, _SERIES_BELOW))
    return ops.where(x < _SERIES_BELOW, e * (1 - e * (0.5 - e / 3)), rough)


class ExactForms:
    """What to apply in place of each node while replaying `graph`. `outside` is what its outputs go on to meet."""

    def __init__(self, graph: Graph, divide: Divide, outside: Collection[Sensitivity]) -> None:
        self._forms: dict[str, tuple[Callable[..., Tensor], Sensitivity]] = {
            "divide": (functools.partial(exact_quotient, divide), _jumps),
            "mean": (functools.partial(_mean, divide), _jumps),
            "sigmoid": (lambda x: 1 / (1 + ops.exp(-x)), _magnifies),
            "silu": (lambda x: x / (1 + ops.exp(-x)), _magnifies),
            "softplus": (lambda x: softplus_with_tail(x, ops.softplus(x)), _magnifies),
        }
        reaching = {
            kind: _reaching(graph, kind, kind in outside) for kind in {form[1] for form in self._forms.values()}
        }

        def met_by(node: Node) -> list[Sensitivity]:
            return [
                kind
                for kind, values in reaching.items()
                if not values.isdisjoint(node.outputs) or _comes_round(node, kind)
            ]

        # Replay meets the nodes of each operator in this same order.
        self._met = {name: map(met_by, [n for n in graph.nodes if n.op == name]) for name in (*self._forms, *_CONTROL)}
        # What the results of the current node go on to meet.
        self.ahead: Collection[Sensitivity] = ()

    def __call__(self, op: Operator, inputs: Sequence[Tensor], attrs: Attrs) -> Any:
        self.ahead = next(self._met[op.key]) if op.key in self._met else ()
        form, kind = self._forms.get(op.key, (None, None))
        if form is not None and kind in self.ahead and all(map(_is_filled_float32, inputs)):
            return form(*inputs, **attrs)
        return apply(op, inputs, attrs)


def _is_filled_float32(x: Tensor) -> bool:
    return bool(x.dtype == np.float32) and x.shape is not None and 0 not in x.shape
