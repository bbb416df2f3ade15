"""Gates that lie interleaved in a product, as in `(x @ w).reshape(rows, -1, 4)[..., 0]`.

Kernels work on runs of consecutive units, and would need a loop for each unit of such a gate. Picking the same columns
from the weights gives the gate in one run: `pick(x @ w)` is `x @ pick(w)`.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from opforge import ops
from opforge.core.dispatch import apply
from opforge.core.graph import Graph, Node, Value
from opforge.core.operator import Attrs, Operator
from opforge.core.replay import rebuild
from opforge.core.types import Tensor
from opforge.ops.reshape import with_shape
from opforge.transforms.prune import prune

# A few runs cost less than copying the weights on every call.
MAX_RUNS = 8

# Takes a matrix with any number of rows, and gives some of its columns.
Pick: TypeAlias = Callable[[Tensor], Tensor]


class _NoProduct(Exception):
    """The units do not all come from products with weights."""


def deinterleaved(graph: Graph, carries: int, elementwise: frozenset[str]) -> Graph:
    """`graph` takes `x`, the states, then weights."""
    if not any(map(_scatters, graph.nodes)):
        return graph
    picker = _Picker({value.name for value in graph.inputs[: 1 + carries]}, elementwise)
    return prune(rebuild(graph, picker.rewrite), keep_checks=False)


class _Picker:
    def __init__(self, varying_inputs: set[str], elementwise: frozenset[str]) -> None:
        self.varying_inputs, self.elementwise = varying_inputs, elementwise
        self.varying: dict[Value, bool] = {}
        self.picked: dict[tuple[Value, Pick], Tensor] = {}

    def rewrite(self, op: Operator, inputs: Sequence[Tensor], attrs: Attrs) -> Tensor:
        result = apply(op, inputs, attrs)
        if not isinstance(result, Value) or result.shape is None:
            return result
        if self._varies(result) and result.producer and _scatters(result.producer):
            with contextlib.suppress(_NoProduct):
                return with_shape(self._pick(result, lambda x: x), result.shape)
        return result

    def _varies(self, value: Value) -> bool:
        """Whether it depends on `x` or a state."""
        if value.producer is None:
            return value.constant is None and value.name in self.varying_inputs
        if value not in self.varying:
            self.varying[value] = any(map(self._varies, value.producer.inputs))
        return self.varying[value]

    def _pick(self, value: Tensor, pick: Pick) -> Tensor:
        """`pick(_flat(value))`, computed from picked weights."""
        if (value, pick) in self.picked:
            return self.picked[value, pick]
        node = value.producer
        if node is None or not all(map(_has_known_width, (value, *node.inputs))) or math.prod(value.shape[1:]) == 1:
            raise _NoProduct
        source, last = node.inputs[0], node.inputs[-1]
        if node.op == "matmul" and last.ndim == 2 and not self._varies(last) and math.prod(value.shape[1:-1]) == 1:
            result = _flat(source) @ pick(last)
        elif node.op in self.elementwise:
            result = apply(node.operator, [self._operand(x, value.shape, pick) for x in node.inputs], node.attrs)
        elif node.op == "reshape" and source.shape[:1] == value.shape[:1]:
            result = self._pick(source, pick)
        elif _moves_within_rows(node):
            result = self._pick(source, lambda x: pick(_moved(node, x)))
        else:
            raise _NoProduct
        self.picked[value, pick] = result
        return result

    def _operand(self, x: Tensor, whole: Sequence[int], pick: Pick) -> Tensor:
        rows, *sizes = (1,) * (len(whole) - x.ndim) + x.shape
        if math.prod(sizes) == 1:
            return with_shape(x, (rows, 1)) if x.ndim else x
        if not self._varies(x):
            return pick(_flat(ops.broadcast_to(x, (rows, *whole[1:]))))
        if x.shape != whole:
            raise _NoProduct
        return self._pick(x, pick)


def _moves_within_rows(node: Node) -> bool:
    if node.op not in ("reverse", "slice", "take", "transpose") or not _has_known_width(node.outputs[0]):
        return False
    source: Tensor = node.inputs[0]
    if not _has_known_width(source) or source.ndim < 2 or any(x.constant is None for x in node.inputs[1:]):
        return False
    axes = [axis % source.ndim for axis in node.attrs.get("axes", [node.attrs.get("axis")]) or ()]
    return axes[0] == 0 if node.op == "transpose" else bool(axes) and 0 not in axes


def _scatters(node: Node) -> bool:
    if not _moves_within_rows(node):
        return False
    source: Tensor = node.inputs[0]
    positions = np.arange(math.prod(source.shape[1:])).reshape(1, *source.shape[1:])
    indices = [x.constant for x in node.inputs[1:]]
    if node.operator.check_values is not None:
        node.operator.check_values(positions, *indices, **node.attrs)
    steps = np.diff(node.operator.reference(positions, *indices, **node.attrs).ravel())
    return bool(np.count_nonzero(steps != 1) >= MAX_RUNS)


def _moved(node: Node, matrix: Tensor) -> Tensor:
    """The move on other rows, from a matrix to a matrix."""
    source: Tensor = node.inputs[0]
    operands = [with_shape(matrix, (matrix.shape[0], *source.shape[1:])), *[x.constant for x in node.inputs[1:]]]
    return _flat(apply(node.operator, operands, node.attrs))


def _has_known_width(value: Value) -> bool:
    return value.shape is not None and all(isinstance(size, int) for size in value.shape[1:])


def _flat(x: Tensor) -> Tensor:
    return with_shape(x, (x.shape[0], math.prod(x.shape[1:])))
