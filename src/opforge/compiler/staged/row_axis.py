"""Keeping the batch on the first axis, in steps that move it away as `einsum`, `w @ h.T` and `stack` do.

The rows of a value lie along one of its axes, each taking a run of entries. In the new graph the value has one more
axis, the first, for the rows, and that run is all that is left of the old one.
"""

import math
from typing import Any, NamedTuple

from opforge import ops
from opforge.core import dims
from opforge.core.dispatch import apply
from opforge.core.graph import Graph, Node, Value
from opforge.core.replay import replay
from opforge.core.subgraphs import descendants
from opforge.core.tracing import Trace
from opforge.core.types import Tensor, known_shape
from opforge.ops.reshape import with_shape

# A product with a stack of matrices becomes a product with each.
MAX_MATRICES = 32


class MixesRows(Exception):
    """The node has no form that works on each row by itself."""

    def __init__(self, node: Node) -> None:
        self.node = node


class _Rows(NamedTuple):
    """`axis` is where the rows lie in the original value."""

    tensor: Tensor
    axis: int


def rows_first(graph: Graph, carries: int, elementwise: frozenset[str]) -> Graph:
    """`graph` takes and returns matrices whose rows are the batch, then weights. Raises `MixesRows`."""
    inputs = graph.inputs[: 1 + carries]
    moving = descendants(graph, inputs)
    nodes = [node for node in graph.nodes if node.outputs[0] in moving]
    used = [*graph.outputs, *[value for node in nodes for value in node.inputs]]
    fixed = list({value: None for value in used if value not in moving})
    others = [node for node in graph.nodes if node.outputs[0] not in moving]
    with Trace() as trace:
        given = [trace.input(value.name, value.type) for value in graph.inputs]
        found = replay(Graph(graph.inputs, fixed, others, (), graph.sources), given, traced=True)
        mover = _Mover(known_shape("x", given[0])[0], elementwise)
        known: dict[Value, Any] = dict(zip(fixed, found, strict=True))
        known |= {value: _Rows(ops.expand_dims(x, 1), 0) for value, x in zip(inputs, given, strict=False)}
        for node in nodes:
            moved = mover.move(node, [known[value] for value in node.inputs])
            if moved is None:
                raise MixesRows(node)
            known[node.outputs[0]] = moved
        results = []
        for value in graph.outputs:
            result = known[value]
            if isinstance(result, _Rows):
                if value.producer is not None and mover.rows != 1 and (result.axis or result.tensor.shape[1] != 1):
                    raise MixesRows(value.producer)
                result = with_shape(result.tensor, known_shape("a result", value))
            results.append(result)
        return trace.finish(results)


class _Mover:
    """A batch of one row lies along any axis, so nothing that is done to it mixes rows."""

    def __init__(self, rows: Any, elementwise: frozenset[str]) -> None:
        self.rows, self.elementwise = rows, elementwise

    def move(self, node: Node, operands: list[Any]) -> _Rows | None:
        shape, attrs = node.outputs[0].shape, node.attrs
        if shape is None or any(value.shape is None for value in node.inputs):
            return None
        if node.op in self.elementwise or node.op in ("broadcast_to", "concat"):
            return self._aligned(node, operands, shape)
        if node.op == "matmul":
            return self._product(*operands)
        if not isinstance(operands[0], _Rows) or any(isinstance(other, _Rows) for other in operands[1:]):
            return None
        (x, axis), rank = operands[0], operands[0].tensor.ndim - 1
        if node.op == "reshape":
            return self._reshape(x, axis, shape)
        if node.op == "transpose":
            return _transposed(operands[0], [position % rank for position in attrs["axes"]])
        if node.op == "pad":
            touched = [position for position, widths in enumerate(attrs["widths"]) if widths != (0, 0)]
            shifted: dict[str, Any] = {"widths": ((0, 0), *attrs["widths"])}
        elif node.op in ("slice", "take"):
            touched = [attrs["axis"] % rank]
            shifted = {"axis": touched[0] + 1}
        elif node.op in ("max", "mean", "reverse", "sum"):
            touched = list(range(rank)) if attrs["axes"] is None else [position % rank for position in attrs["axes"]]
            shifted = {"axes": tuple([position + 1 for position in touched])}
        else:
            return None
        if axis in touched and self.rows != 1:
            return None
        if touched:
            axis += (len(shape) - rank) * sum(position < axis for position in touched) // len(touched)
        return _Rows(apply(node.operator, [x, *operands[1:]], {**attrs, **shifted}), axis)

    def _run(self, size: Any) -> int | None:
        """The entries that each row has of an axis of this size."""
        run = size // self.rows
        return run if isinstance(run, int) and run * self.rows == size else None

    def _reshape(self, x: Tensor, axis: int, shape: Any) -> _Rows | None:
        if self.rows == 1:
            return _Rows(with_shape(x, (1, *shape)), 0)
        for position, size in enumerate(shape):
            if dims.product(shape[:position]) == math.prod(x.shape[1 : 1 + axis]) and (run := self._run(size)):
                return _Rows(with_shape(x, (self.rows, *shape[:position], run, *shape[position + 1 :])), position)
        return None

    def _aligned(self, node: Node, operands: list[Any], shape: Any) -> _Rows | None:
        rank, attrs = len(shape), node.attrs
        operands = [_with_rank(operand, rank) if isinstance(operand, _Rows) else operand for operand in operands]
        moving = [operand for operand in operands if isinstance(operand, _Rows)]
        axis = moving[0].axis if self.rows != 1 else -1
        if self.rows != 1 and any(
            x.axis != axis or x.tensor.shape[1 + axis] * self.rows != shape[axis] for x in moving
        ):
            return None
        tensors = [x.tensor if isinstance(x, _Rows) else self._spread(x, rank, axis) for x in operands]
        if node.op == "broadcast_to":
            sizes = [size // self.rows if position == axis else size for position, size in enumerate(shape)]
            attrs = {"shape": (self.rows, *sizes)}
        elif node.op == "concat":
            tensors = [
                x if x.shape[0] == self.rows else ops.broadcast_to(x, (self.rows, *x.shape[1:])) for x in tensors
            ]
            attrs = {"axis": attrs["axis"] % rank + 1}
        return _Rows(apply(node.operator, tensors, attrs), max(axis, 0))

    def _spread(self, x: Tensor, rank: int, axis: int) -> Tensor:
        """A value that depends on no row, laid out like those that it meets."""
        shape = (1,) * (rank - x.ndim) + x.shape
        if self.rows == 1 or shape[axis] == 1:
            return ops.expand_dims(x, 0) if x.ndim == rank else x
        run = (*shape[:axis], shape[axis] // self.rows, *shape[axis + 1 :])
        if x.producer is not None and x.producer.op == "broadcast_to":
            # Left as a broadcast, it is known to be alike in all rows.
            return ops.broadcast_to(self._spread(x.producer.inputs[0], rank, axis), (self.rows, *run))
        split = with_shape(x, (*run[:axis], self.rows, *run[axis:]))
        return ops.moveaxis(split, axis, 0) if axis else split

    def _product(self, a: Any, b: Any) -> _Rows | None:
        if isinstance(a, _Rows) and isinstance(b, _Rows):
            return self._dot(a, b)
        if isinstance(b, _Rows):
            if a.ndim < 2 or b.tensor.ndim < 3:
                return None
            product = self._product(_flipped(b), ops.matrix_transpose(a))
            return None if product is None else _flipped(product)
        x, axis = _with_rank(a, max(a.tensor.ndim - 1, b.ndim))
        stack = (1,) * (x.ndim - 1 - b.ndim) + b.shape[:-2]
        count = dims.product(stack)
        if a.tensor.ndim < 3 or not isinstance(count, int) or not 0 < count <= MAX_MATRICES:
            return None
        if self.rows != 1 and (axis == x.ndim - 2 or (axis < len(stack) and stack[axis] != 1)):
            return None
        return _Rows(_by_matrices(x, with_shape(b, (*stack, *b.shape[-2:])) if b.ndim > 2 else b, 1), axis)

    def _dot(self, a: _Rows, b: _Rows) -> _Rows | None:
        """Two vectors of one row. Matrices of its own would compile to a stage for each of their lines."""
        if (
            min(a.tensor.ndim, b.tensor.ndim) < 3
            or a.tensor.shape[-2] != 1
            or a.tensor.shape != _flipped(b).tensor.shape
        ):
            return None
        if self.rows != 1 and not a.axis == b.axis < a.tensor.ndim - 3:
            return None
        return _Rows(ops.sum(a.tensor * _flipped(b).tensor, -1, keepdims=True), a.axis)


def _by_matrices(x: Tensor, stack: Tensor, axis: int) -> Tensor:
    """`x @ stack`, where the first axis of `stack` meets this `axis` of `x`."""
    if stack.ndim == 2:
        return x @ stack
    if stack.shape[0] == 1:
        return _by_matrices(x, ops.squeeze(stack, 0), axis + 1)
    parts = [
        _by_matrices(x if x.shape[axis] == 1 else ops.slice(x, i, i + 1, axis=axis), stack[i], axis + 1)
        for i in range(stack.shape[0])
    ]
    return ops.concat(parts, axis)


def _with_rank(x: _Rows, rank: int) -> _Rows:
    rows, *shape = x.tensor.shape
    return _Rows(with_shape(x.tensor, (rows, *[1] * (rank - len(shape)), *shape)), x.axis + rank - len(shape))


def _transposed(x: _Rows, order: list[int]) -> _Rows:
    axis = order.index(x.axis) if x.axis in order else 0
    return _Rows(ops.transpose(x.tensor, (0, *[position + 1 for position in order])), axis)


def _flipped(x: _Rows) -> _Rows:
    rank = x.tensor.ndim - 1
    return _transposed(x, [*range(rank - 2), rank - 1, rank - 2])
