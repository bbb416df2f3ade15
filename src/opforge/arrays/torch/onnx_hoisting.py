"""Work that an exported Scan need not repeat at each step. No runtime moves it out by itself.

   for x in xs: { h = tanh(concat(x, h) @ w.T + b) }
-> u, v = split(w.T);  ps = xs @ u + b;  for p in ps: { h = tanh(p + h @ v) }
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from opforge import ops
from opforge.compiler.fusion import can_take_apart
from opforge.compiler.loaded.parts import ScanParts, shape_of
from opforge.core import dims
from opforge.core.dispatch import apply
from opforge.core.graph import Graph, Node, Value
from opforge.core.operator import Attrs, Operator
from opforge.core.replay import rebuild
from opforge.core.subgraphs import descendants, nodes_for
from opforge.core.tracing import Trace
from opforge.core.types import Tensor
from opforge.ops.loops import SCAN, scan_operands
from opforge.transforms.simplify import simplify


def with_lean_scans(graph: Graph) -> Graph:
    def rewrite(op: Operator, inputs: Sequence[Value], attrs: Attrs) -> Any:
        if op is not SCAN or not can_take_apart(attrs["body"]):
            return apply(op, inputs, attrs)
        body = _with_split_products(attrs["body"], attrs["carries"], attrs["sequences"])
        return tuple(_AsScan(inputs, **{**attrs, "body": body}).results())

    return simplify(rebuild(graph, rewrite))


class _AsScan(ScanParts):
    """Only products, with what they need and their biases, are stacked. Other work would only fill more memory."""

    @functools.cached_property
    def _for_products(self) -> set[Node]:
        body = self.body
        stateful = descendants(body, [self.before[position] for position in self.states])
        stepped = descendants(body, self.stacked)
        products = [
            node.outputs[0]
            for node in body.nodes
            if _is_product(node, stepped | stateful) and node.outputs[0] not in stateful
        ]
        return set(nodes_for(body, products))

    def is_better_inside(self, node: Node) -> bool:
        if node.op == "add" and sum(x in self.stacked for x in node.inputs) == 1:
            (x,) = [x for x in node.inputs if x in self.stacked]
            if x.producer is not None and x.producer.op == "matmul" and x.shape == node.outputs[0].shape:
                return False
        return node not in self._for_products

    def _for_all_steps(self, node: Node, inputs: list[Tensor], moving: list[bool], attrs: Attrs) -> Tensor | None:
        if node.op == "matmul" and moving == [True, False] and node.inputs[1].ndim == 2:
            return ops.matmul(*inputs)
        if node.op == "concat" and all(moving):
            return ops.concat(inputs, attrs["axis"] % len(shape_of(node.inputs[0])) + 1)
        return super()._for_all_steps(node, inputs, moving, attrs)

    def run(self, ys: Sequence[Value]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        after = [self.body.outputs[position] for position in self.states]
        nodes = nodes_for(self.body, [*after, *ys], [*self.stacked, *self.shared])
        read = [*[x for node in nodes for x in node.inputs], *after, *ys]
        slices = list(dict.fromkeys(x for x in read if x in self.stacked))

        def step(states: Sequence[Tensor], xs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            found = dict(zip([*[self.before[i] for i in self.states], *slices], [*states, *xs], strict=False))

            def lookup(value: Value) -> Tensor:
                return found[value] if value in found else self.shared_value(value)

            for node in nodes:
                operands, attrs = list(map(lookup, node.inputs)), dims.substitute_in_attrs(node.attrs, self.sizes)
                results = Trace.active().record(node.operator, operands, attrs)
                found.update(zip(node.outputs, node.operator.unpack(results), strict=True))
            return list(map(lookup, after)), list(map(lookup, ys))

        initial, sequences = [self.initial[i] for i in self.states], [self.stacked[x] for x in slices] or [self.index]
        finals, stacked = ops.scan(step, initial, sequences, reverse=self.reverse)
        return stacked, finals


def _is_product(node: Node, varying: set[Value]) -> bool:
    """Whether this multiplies by a matrix that is the same at every step."""
    return node.op == "matmul" and node.inputs[1] not in varying and node.inputs[1].ndim == 2


def _with_split_products(body: Graph, carries: int, sequences: int) -> Graph:
    """A product of joined values as a sum of products, where some of those need no state."""
    states, slices, _ = scan_operands(body.inputs, carries, sequences)
    stateful, varying = descendants(body, states), descendants(body, [*states, *slices])

    def runs_of(node: Node) -> list[int]:
        """How many joined values in a row need a state, or need none."""
        joined = node.inputs[0].producer
        if not _is_product(node, varying) or joined is None or joined.op != "concat":
            return []
        if joined.attrs["axis"] not in (-1, len(shape_of(node.inputs[0])) - 1):
            return []
        runs = itertools.groupby(joined.inputs, stateful.__contains__)
        return [len(list(run)) for _, run in runs]

    # Replay meets the products in this same order.
    plans = iter([runs_of(node) for node in body.nodes if node.op == "matmul"])

    def rewrite(op: Operator, inputs: Sequence[Value], attrs: Attrs) -> Any:
        counts = next(plans) if op.key == "matmul" else []
        if len(counts) < 2 or inputs[0].producer is None:
            return apply(op, inputs, attrs)
        joined = iter(inputs[0].producer.inputs)
        parts = [ops.concat(list(itertools.islice(joined, count)), -1) for count in counts]
        weights = ops.split(inputs[1], [part.shape[-1] for part in parts], 0)
        return functools.reduce(operator.add, map(ops.matmul, parts, weights))

    return simplify(rebuild(body, rewrite))
