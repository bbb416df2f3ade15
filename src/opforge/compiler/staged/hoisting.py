"""From a traced step to a cell: checking that it works row by row, and moving out what depends on weights alone."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opforge import ops
from opforge.compiler.formulas.normalization import layer_norm
from opforge.compiler.staged.interleaving import deinterleaved
from opforge.compiler.staged.row_axis import MixesRows, rows_first
from opforge.compiler.vectors import functions
from opforge.core import dims
from opforge.core.dispatch import apply
from opforge.core.errors import ShapeError
from opforge.core.graph import Graph, Node, Value
from opforge.core.kinds import dtype_of
from opforge.core.operator import Attrs, Operator, Trait
from opforge.core.replay import rebuild, replay
from opforge.core.subgraphs import descendants
from opforge.core.tape import Unsaved
from opforge.core.tracing import Trace
from opforge.core.types import Shape, Tensor, TensorType, printable
from opforge.ops.recurrent.cell import Cell
from opforge.ops.recurrent.custom import ROWS
from opforge.transforms.prune import prune
from opforge.transforms.refusals import DRAW_BEFORE, Unfusable, unknown_operator

# Compiling both passes takes about a second for each 600 operations.
MAX_OPERATIONS = 2000

# A cell holds no integers. Its casts are between its dtype and bool.
ELEMENTWISE = frozenset(
    [*[name for name in functions.ELEMENTWISE if "bitwise" not in name], "astype", "identity", "stop_gradient"]
)
MOVES = frozenset({"broadcast_to", "concat", "pad", "reshape", "reverse", "slice", "take", "transpose"})
REDUCTIONS = frozenset({"max", "mean", "sum"})
_FUSED = ELEMENTWISE | MOVES | REDUCTIONS | {"matmul"}
# These have gradient rules that equal those of their decompositions. A user's rule may not, so it is kept.
_TRANSPARENT = frozenset({"expand_dims", "full", "log_softmax", "softmax", "split", "squeeze"})
ONE_DTYPE = "flatten the state, keep counters as floats, drop casts, and look up embeddings before the loop"
_NOT_WEIGHTS = "the right operand of its matmul is not a matrix of weights", "multiply and sum, for a few vectors"
BY_ROWS = "compute each row by itself, as layer norm does and batch norm does after eval()"


class _RowsMoved(Unfusable):
    """The batch is not on the first axis, which `rows_first` may mend."""


class Hoisted(NamedTuple):
    """`prelude` computes the cell's weights, then `per_row` values that differ between rows and so join `x`.

    Usually it computes nothing, and `picks` are the positions of the weights among its inputs after the states.
    """

    cell: Cell
    prelude: Graph
    per_row: int
    picks: tuple[int, ...] | None

    def operands(self, x: Tensor, others: Sequence[Tensor], seq_axis: int) -> list[Tensor]:
        """The cell's `x` and weights, for one direction. `others` are the step's inputs after the states."""
        if self.picks is not None and all(others[position].dtype == x.dtype for position in self.picks):
            return [x, *[others[position] for position in self.picks]]
        dtype, step = dtype_of(x), Unsaved(dtype_of(x), (x.shape[1 - seq_axis], x.shape[2]))
        values = replay(self.prelude, [x, step, *others])
        values = [value if value.dtype == x.dtype else ops.astype(value, dtype) for value in values]
        count = len(values) - self.per_row
        columns = []
        for value in values[count:]:
            flat = ops.reshape(value, (value.shape[0], _width(value.shape)), allowzero=True)
            columns.append(ops.broadcast_to(ops.expand_dims(flat, seq_axis), (*x.shape[:2], flat.shape[1])))
        return [ops.concat([x, *columns], 2) if columns else x, *values[:count]]


def hoist(graph: Graph, carries: int) -> Hoisted:
    """`graph` takes `x`, the states, then anything else, and returns `y` and the states. Raises `Unfusable`."""
    if any(Trait.RANDOM in node.operator.traits for node in graph.walk()):
        raise Unfusable("it draws random numbers", DRAW_BEFORE)
    x, *states = graph.inputs[: 1 + carries]
    for name, value in (("x", x), ("y", graph.outputs[0]), *[("a state", state) for state in states]):
        if value.dtype != x.dtype or x.dtype not in (np.float32, np.float64) or value.ndim != 2:
            cause = f"{name} is {value.type}; x, y and the states must be matrices of one floating-point dtype"
            raise Unfusable(cause, ONE_DTYPE)
    try:
        hoister = _Hoister(prune(rebuild(expanded(graph), _broadcasting_late), keep_checks=False), carries)
        try:
            return hoister.run()
        except _RowsMoved:
            if hoister.batch == 0:
                raise
        return _Hoister(expanded(rows_first(hoister.graph, carries, ELEMENTWISE)), carries).run()
    except MixesRows as error:
        raise _reason(error.node, hoister.rows) from None
    except ShapeError as error:
        raise Unfusable(f"a size is unknown ({error})", "give the features and the states fixed widths") from None


def _reason(node: Node, rows: set[Value]) -> Unfusable:
    name = printable(node.operator.label)
    if node.op not in _FUSED:
        return unknown_operator(name)
    if node.op == "matmul" and rows.issuperset(node.inputs):
        return Unfusable(*_NOT_WEIGHTS)
    return Unfusable(f"its {name} works across the rows of the batch", BY_ROWS)


def expanded(graph: Graph) -> Graph:
    """The graph in the operators that kernels are emitted for, as far as its nodes can be decomposed."""

    def rewrite(op: Operator, inputs: Sequence[Tensor], attrs: Attrs) -> Any:
        result = _expansion(op, inputs)(*inputs, **attrs) if _expansion(op, inputs) else NotImplemented
        changed.append(result is not NotImplemented)
        return apply(op, inputs, attrs) if result is NotImplemented else result

    graph, changed = prune(graph, keep_checks=False), [True]
    while any(changed) and any(_expansion(node.operator, node.inputs) for node in graph.nodes):
        changed = []
        graph = rebuild(graph, rewrite)
    return prune(graph, keep_checks=False)


def _expansion(op: Operator, inputs: Sequence[Tensor]) -> Any:
    if op.key == "matmul" and inputs[1].ndim == 1:
        return lambda a, b: ops.squeeze(ops.matmul(a, ops.expand_dims(b, 1)), -1)
    if op.key == "min":
        return lambda x, axes, keepdims: -ops.max(-x, axes, keepdims=keepdims)
    if op.key == "layer_norm":
        return layer_norm
    return op.decompose if op.key in _TRANSPARENT or (op.gradient is None and op.key not in _FUSED) else None


def _broadcasting_late(op: Operator, inputs: Sequence[Tensor], attrs: Attrs) -> Any:
    """`zeros_like(h) + bias` becomes a broadcast of the sum, which shows that its rows are alike."""
    result = apply(op, inputs, attrs)
    if not (op.key in ELEMENTWISE or op.key == "reshape") or result.shape is None:
        return result
    sources = list(map(_before_broadcast, inputs))
    if all(map(operator.is_, sources, inputs)) or any(x.shape is None for x in (*inputs, *sources)):
        return result
    if op.key == "reshape":
        before, source = inputs[0].shape, sources[0]
        if [size for size in before if size != 1] != [size for size in result.shape if size != 1]:
            return result
        padded = (1,) * (len(before) - len(_shape(source))) + _shape(source)
        kept = iter([own for own, size in zip(padded, before, strict=True) if size != 1])
        narrow = ops.reshape(source, tuple([1 if size == 1 else next(kept) for size in result.shape]), allowzero=True)
    else:
        narrow = apply(op, sources, attrs)
    return narrow if narrow.shape == result.shape else ops.broadcast_to(narrow, result.shape)


def _before_broadcast(value: Value) -> Value:
    if value.constant is not None and value.constant.size > 1 and (value.constant == value.constant.flat[0]).all():
        return Trace.active().constant(np.asarray(value.constant.flat[0]))
    node = value.producer
    return _before_broadcast(node.inputs[0]) if node is not None and node.op == "broadcast_to" else value


class _Hoister:
    def __init__(self, graph: Graph, carries: int) -> None:
        graph = deinterleaved(graph, carries, ELEMENTWISE)
        self.graph, self.carries = graph, carries
        self.x = graph.inputs[0]
        self.batch = _shape(self.x)[0]
        self.rows = descendants(graph, graph.inputs[: 1 + carries])
        self.nodes = [node for node in graph.nodes if node.outputs[0] in self.rows]
        self.trace = Trace()
        self.inner: dict[Value, Tensor] = {}
        # A weight that is both a matrix of a product and used elementwise is passed twice.
        self.weights: dict[tuple[int, bool], tuple[Value, Value]] = {}

    def run(self) -> Hoisted:
        if len(self.nodes) > MAX_OPERATIONS:
            cause = f"it has {len(self.nodes)} operations, and the limit is {MAX_OPERATIONS}"
            raise Unfusable(cause, "make a layer of each part, and apply what needs only x before the loop")
        for node in self.nodes:
            self._check(node)
        graph, (x, *states) = self.graph, self.graph.inputs[: 1 + self.carries]
        if _shape(graph.outputs[0])[0] != self.batch:
            raise Unfusable(f"y is {graph.outputs[0].type}, and has no row for each row of x", BY_ROWS)
        uses = [value for node in self.nodes for value in node.inputs if self._is_per_row(value, node)]
        uses += [value for value in graph.outputs if value not in self.rows]
        per_row = list({value: None for value in uses if _uniform_source(value) is None})
        with self.trace as trace:
            widths = [_width(_shape(value)) for value in (x, *per_row)]
            joined = trace.input("x", TensorType(x.dtype, (ROWS, sum(widths))))
            self.row_count = _shape(joined)[0]
            for position, state in enumerate(states):
                self.inner[state] = trace.input(f"state_{position}", TensorType(x.dtype, (ROWS, _shape(state)[1])))
            for value, part in zip((x, *per_row), ops.split(joined, widths, 1) if per_row else [joined], strict=True):
                self.inner[value] = (
                    part if value is x else self._as(value, ops.reshape(part, self._sizes(value), allowzero=True))
                )
            for node in self.nodes:
                self.inner[node.outputs[0]] = self._repeat(node)
            cell = Cell(trace.finish([self._for_each_row(value) for value in graph.outputs]), self.carries)
        needed = prune(graph, [*[outer for outer, _ in self.weights.values()], *per_row], keep_checks=False)
        # Replay takes the library from its first input, and only sizes from the second.
        inputs = [Value(x.trace, "like", TensorType(x.dtype, None)), x, *graph.inputs[1 + self.carries :]]
        places = {value: position for position, value in enumerate(inputs[2:])}
        picks = [places.get(_before_identity(outer), -1) for outer, _ in self.weights.values()]
        prelude = Graph(inputs, needed.outputs, needed.nodes, (), needed.sources)
        return Hoisted(cell, prelude, len(per_row), None if per_row or -1 in picks else tuple(picks))

    def _check(self, node: Node) -> None:
        name, attrs, result = printable(node.operator.label), node.attrs, node.outputs[0]
        if node.op not in _FUSED:
            raise _reason(node, self.rows)
        if result.dtype not in (self.x.dtype, np.bool_) or result.shape is None:
            raise Unfusable(f"its {name} gives {result.type}, where x is {self.x.dtype}", ONE_DTYPE)
        first, others = node.inputs[0], node.inputs[1:]
        if node.op == "matmul" and (others[0] in self.rows or others[0].ndim != 2):
            raise _RowsMoved(*_NOT_WEIGHTS)
        if node.op in ("take", "pad") and others[0].constant is None:
            raise Unfusable(f"its {name} has an operand that is not constant", "pick units with slices and where")
        rank = len(_shape(first))
        touched = attrs.get("axes", (attrs.get("axis", rank),))
        if node.op == "transpose":
            is_row_wise = touched[0] % rank == 0
        elif node.op == "pad":
            is_row_wise = attrs["widths"][0] == (0, 0)
        elif node.op in ELEMENTWISE or node.op == "broadcast_to":
            is_row_wise = all(value.ndim == result.ndim for value in node.inputs if value in self.rows)
        else:
            is_row_wise = touched is not None and 0 not in touched and -rank not in touched
        if not is_row_wise or result.shape[:1] != (self.batch,) or (node.op == "matmul" and rank < 2):
            reason = _reason(node, self.rows)
            raise _RowsMoved(reason.cause, reason.remedy)

    def _is_per_row(self, value: Value, node: Node) -> bool:
        """Whether a value that depends on no row has an entry for each."""
        if value in self.rows or not (node.op in ELEMENTWISE or node.op == "concat"):
            return False
        return node.op == "concat" or (value.ndim == node.outputs[0].ndim and _shape(value)[0] != 1)

    def _repeat(self, node: Node) -> Tensor:
        operands = [
            self._for_each_row(value)
            if value in self.rows or self._is_per_row(value, node)
            else value.constant
            if node.op in ("take", "pad")
            else self._shared(value, node.op == "matmul")
            for value in node.inputs
        ]
        attrs = {"shape": self._sizes(node.outputs[0])} if "shape" in node.attrs else node.attrs
        return apply(node.operator, operands, attrs)

    def _for_each_row(self, value: Value) -> Tensor:
        if value not in self.inner:
            source = _uniform_source(value)
            assert source is not None
            self.inner[value] = ops.broadcast_to(self._shared(source, False), self._sizes(value))
        return self.inner[value]

    def _shared(self, value: Value, is_matrix: bool) -> Tensor:
        if value.constant is not None and value.constant.size == 1 and not is_matrix:
            return self.trace.constant(value.constant)
        node = value.producer
        if is_matrix and node is not None and node.op in ("transpose", "slice") and node.attrs.get("step", 1) == 1:
            return apply(node.operator, [self._shared(node.inputs[0], True)], node.attrs)
        if (id(value), is_matrix) not in self.weights:
            inner = self.trace.input(f"weight_{len(self.weights)}", TensorType(self.x.dtype, _shape(value)))
            self.weights[id(value), is_matrix] = value, inner
        return self._as(value, self.weights[id(value), is_matrix][1])

    def _sizes(self, value: Value) -> Shape:
        return self.row_count, *_shape(value)[1:]

    @staticmethod
    def _as(outer: Value, inner: Tensor) -> Tensor:
        """A mask is passed as numbers."""
        return inner != 0 if outer.dtype == np.bool_ else inner


def _before_identity(value: Value) -> Value:
    node = value.producer
    return _before_identity(node.inputs[0]) if node is not None and node.op == "identity" else value


def _uniform_source(value: Value) -> Value | None:
    """For a value whose rows are known to be alike, such as zeros, one that broadcasts to it."""
    data, node = value.constant, value.producer
    if data is not None and data.size and (data == data.flat[0]).all():
        return Value(value.trace, value.name, TensorType(data.dtype, ()), np.asarray(data.flat[0]))
    if node is not None and node.op == "identity":
        return _uniform_source(node.inputs[0])
    if node is not None and node.op == "broadcast_to":
        source = node.inputs[0]
        return source if source.ndim != value.ndim or _shape(source)[0] == 1 else None
    return value if _shape(value)[0] == 1 else None


def _shape(value: Value) -> Shape:
    if value.shape is None:
        raise ShapeError(f"{value} has no known rank")
    return value.shape


def _width(shape: Shape) -> Any:
    return dims.product(shape[1:])
