"""From a cell's graph to blocks. A value becomes one flat row, whatever its rank."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opforge.compiler.staged.blocks import Block, Builder, Matrix, Row, offsets, value_of
from opforge.compiler.staged.hoisting import ELEMENTWISE, MOVES, expanded
from opforge.core.graph import Graph, Node, Value
from opforge.core.subgraphs import descendants
from opforge.core.types import Array
from opforge.ops.recurrent.cell import Cell
from opforge.ops.slicing import slice_span


class Forward(NamedTuple):
    x: Row
    y: Row
    states: list[Row]
    following: list[Row]


def lower(cell: Cell, builder: Builder) -> Forward:
    graph = expanded(cell.graph)
    lowering = _Lowering(graph, cell.carries, builder)
    x, *states = (lowering.row(value) for value in graph.inputs[: 1 + cell.carries])
    for node in graph.nodes:
        if node.outputs[0] in lowering.per_row:
            lowering.row(node.outputs[0])
    y, *following = map(lowering.row, graph.outputs)
    return Forward(x, y, states, following)


def apply_elementwise(builder: Builder, node: Node, blocks: Sequence[Block]) -> Block:
    """One of our elementwise operators, in the fewer that emitters spell."""
    compute, number = builder.compute, builder.number
    if node.op == "astype" and node.attrs["dtype"].kind == "b":
        return compute("not_equal", blocks[0], number(0))
    if node.op in ("astype", "identity"):
        return blocks[0]
    exponent = blocks[-1].args[0] if blocks[-1].op == "spread" else blocks[-1]
    if node.op == "pow" and exponent.op == "number" and (power := value_of(exponent)) in _SIMPLE_POWERS:
        factors = [compute("sqrt", blocks[0])] if abs(power) == 0.5 else [blocks[0]] * int(abs(power))
        result = functools.reduce(functools.partial(compute, "multiply"), factors)
        return compute("divide", number(1), result) if power < 0 else result
    return compute(node.op, *blocks)


_SIMPLE_POWERS = (-2, -1, -0.5, 0.5, 1, 2, 3, 4)


class _Lowering:
    def __init__(self, graph: Graph, carries: int, builder: Builder) -> None:
        self.graph, self.builder, self.carries = graph, builder, carries
        self.positions = {value: position for position, value in enumerate(graph.inputs)}
        self.per_row = descendants(graph, graph.inputs[: 1 + carries])
        self.readers = Counter([*graph.outputs, *[value for node in graph.nodes for value in node.inputs]])
        self.rows: dict[Value, Row] = {}
        self.stateful: dict[Any, bool] = {}

    def row(self, value: Value) -> Row:
        if value not in self.rows:
            self.rows[value] = self._leaf(value) if value.producer is None else self._node(value.producer)
        return self.rows[value]

    def _leaf(self, value: Value) -> Row:
        builder = self.builder
        if value.constant is not None:
            numbers = [builder.spread(builder.number(item), 1) for item in np.unique(value.constant).tolist()]
            return self._gathered(tuple(numbers), np.unique(value.constant, return_inverse=True)[1])
        position, width = self.positions[value], math.prod(_shape(value))
        if position > self.carries:
            return builder.given("vector", width, position - 1 - self.carries)
        return builder.given("state", width, position - 1) if position else builder.given("x", width)

    def _node(self, node: Node) -> Row:
        if node.op == "matmul":
            return self._product(node, ())
        if (biased := self._biased_product(node)) is not None:
            return biased
        if node.op in ELEMENTWISE:
            shape = _shape(node.outputs[0])
            rows = [self._gathered(self.row(v), np.broadcast_to(_positions(v), shape)) for v in node.inputs]
            return tuple([apply_elementwise(self.builder, node, blocks) for blocks in self.builder.aligned(rows)])
        return self._move(node) if node.op in MOVES else self._reduction(node)

    def _biased_product(self, node: Node) -> Row | None:
        """A product starts from its bias at no cost."""
        for product, bias in itertools.permutations(node.inputs) if node.op == "add" else ():
            if product.producer is None or product.producer.op != "matmul" or self.readers[product] > 1:
                continue
            row = self.row(bias)
            is_vector = len(row) == 1 and row[0].op == "view" and row[0].buffer.kind == "vector"
            if (
                is_vector
                and product.shape == node.outputs[0].shape
                and row[0].width == _shape(bias)[-1] == _shape(product)[-1]
            ):
                return self._product(product.producer, row)
        return None

    def _product(self, node: Node, bias: Row) -> Row:
        """A product of `concat([x, h])` is two products, so that the first can leave the loop."""
        builder, left, matrix = self.builder, self.row(node.inputs[0]), self._matrix(node.inputs[1])
        depth, result = matrix.shape[0], list[Block]()
        for line in range(math.prod(_shape(node.inputs[0])[:-1])):
            parts, first = list[Row](), 0
            for _, run in itertools.groupby(builder.cut(left, line * depth, (line + 1) * depth), self._is_stateful):
                row = tuple(run)
                parts.append(builder.product(row, matrix.part(0, first, offsets(row)[-1]), () if parts else bias))
                first += offsets(row)[-1]
            parts = parts or [builder.product((), matrix, bias)]
            result += functools.reduce(functools.partial(builder.elementwise, "add"), parts)
        return tuple(result)

    def _is_stateful(self, block: Block) -> bool:
        for item in self.builder.needed_by([block], self.stateful):
            if item not in self.stateful:
                self.stateful[item] = getattr(item, "kind", "") == "state" or any(map(self.stateful.get, item.args))
        return self.stateful[block]

    def _matrix(self, value: Value) -> Matrix:
        node = value.producer
        if node is None:
            rows, columns = _shape(value)
            return Matrix(self.positions[value] - 1 - self.carries, value.dtype, columns, 0, 0, rows, columns)
        matrix, attrs = self._matrix(node.inputs[0]), node.attrs
        if node.op == "transpose":
            return matrix.T if attrs["axes"][0] % 2 else matrix
        axis = attrs["axis"] % 2
        return matrix.part(axis, *map(int, slice_span(matrix.shape[axis], attrs["start"], attrs["stop"], 1)))

    def _move(self, node: Node) -> Row:
        """The operator's own reference, run on positions, says where each unit comes from."""
        row, operands = list[Block](), []
        for value in node.inputs:
            if value.dtype.kind in "iu":
                operands.append(value.constant)
            else:
                operands.append(_positions(value) + offsets(tuple(row))[-1])
                row += self.row(value)
        attrs = {"shape": _shape(node.outputs[0])} if "shape" in node.attrs else node.attrs
        if node.operator.check_values is not None:
            node.operator.check_values(*operands, **attrs)
        return self._gathered(tuple(row), node.operator.reference(*operands, **attrs))

    def _reduction(self, node: Node) -> Row:
        builder, row, positions = self.builder, self.row(node.inputs[0]), _positions(node.inputs[0])
        axes = sorted(axis % positions.ndim for axis in node.attrs["axes"])
        count, width = math.prod(positions.shape[axis] for axis in axes), math.prod(_shape(node.outputs[0]))
        lines = np.moveaxis(positions, axes, range(-len(axes), 0)).reshape(width, count)
        if positions.ndim - 1 not in axes:
            columns = [self._gathered(row, column) for column in lines.T] or [builder.zeros(width)]
            result = self._largest(columns) if node.op == "max" else self._combined("add", columns)
        else:
            parts = [self._gathered(row, line) for line in lines]
            # One reduction over a whole line shares the gradient evenly between ties.
            scalars = [
                builder.reduce("max", part[0] if len(part) == 1 else builder.in_memory(part))
                if node.op == "max"
                else builder.total(part)
                for part in parts
            ]
            result = tuple([builder.spread(scalar, 1) for scalar in scalars])
        if node.op != "mean":
            return result
        share = builder.number(1 / count if count else math.nan, literal=False)
        return tuple([builder.compute("multiply", block, share) for block in result])

    def _combined(self, op: str, rows: Sequence[Row]) -> Row:
        return functools.reduce(functools.partial(self.builder.elementwise, op), rows)

    def _largest(self, rows: Sequence[Row]) -> Row:
        """Ties share the gradient evenly. A chain of `maximum` would give three of them a half and two quarters."""
        compute, top = self.builder.elementwise, self._combined("maximum", rows)
        if len(rows) < 3:
            return top
        chosen = [compute("equal", row, top) for row in rows]
        total = self._combined("add", [compute("multiply", *pair) for pair in zip(chosen, rows, strict=True)])
        return compute("with_gradient_of", top, compute("divide", total, self._combined("add", chosen)))

    def _gathered(self, row: Row, positions: Array) -> Row:
        """The units of `row` at these positions. Consecutive ones are a slice, and equal ones a spread."""
        builder, flat = self.builder, np.asarray(positions).reshape(-1)
        steps = np.diff(flat)
        changes = np.flatnonzero(np.diff(steps)) + 1
        blocks, first = list[Block](), 0
        while first < len(flat):
            step, start = int(steps[first]) if first < len(steps) else -1, int(flat[first])
            later = changes[np.searchsorted(changes, first, "right") :]
            last = first + 1 if step not in (0, 1) else int(later[0]) + 1 if len(later) else len(flat)
            if step == 0:
                blocks.append(
                    builder.spread(builder.reduce("sum", builder.cut(row, start, start + 1)[0]), last - first)
                )
            else:
                blocks += builder.cut(row, start, start + last - first)
            first = last
        return tuple(blocks)


def _shape(value: Value) -> tuple[int, ...]:
    """The shape for one row: only the number of rows is symbolic."""
    return tuple([size if isinstance(size, int) else 1 for size in value.shape or ()])


def _positions(value: Value) -> Array:
    return np.arange(math.prod(_shape(value))).reshape(_shape(value))
