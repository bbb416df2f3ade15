"""A scan whose body is a cell, as the recurrent layer that kernels run.

Exporters keep a counter and read each step with a gather. That work needs no state, so it is done for all steps at
once. Its results, side by side, are the layer's `x`, and the rest of the body is the cell.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from opforge import ops
from opforge.compiler.staged.hoisting import ELEMENTWISE, ONE_DTYPE, hoist
from opforge.core import dims
from opforge.core.bodies import Body
from opforge.core.dims import Dim, Size
from opforge.core.dispatch import apply
from opforge.core.errors import OpforgeError
from opforge.core.graph import Graph, Node, Value
from opforge.core.operator import Attrs, Operator, Trait
from opforge.core.replay import bind_sizes, rebuild, replay, with_nested
from opforge.core.tracing import Trace
from opforge.core.types import Shape, Tensor, TensorType, known_shape, pad_rank
from opforge.ops.loops import SCAN, scan_operands
from opforge.ops.loops.counting import counters, stride_of
from opforge.ops.recurrent.custom import run_cell
from opforge.ops.reshape import with_shape
from opforge.transforms.refusals import Unfusable
from opforge.transforms.simplify import simplify


def fuse_loops(graph: Graph) -> Graph:
    """The graph with a layer in place of each scan that has one. Other scans stay as they are."""
    if not any(node.operator is SCAN and _may_be_a_cell(node.attrs["body"]) for node in graph.walk()):
        return graph

    def rewrite(op: Operator, inputs: Sequence[Value], attrs: Attrs) -> Any:
        if op is SCAN and _may_be_a_cell(attrs["body"]):
            # In a trace of its own, so that an attempt that fails leaves nothing behind.
            with contextlib.suppress(Unfusable, OpforgeError):
                with Body() as trace:
                    layer = trace.finish(_Fusion([trace.lift(x) for x in inputs], **attrs).results())
                return tuple(replay(layer, trace.operands, traced=True))
        return apply(op, inputs, with_nested(attrs, fuse_loops))

    return rebuild(simplify(graph), rewrite)


def _may_be_a_cell(body: Graph) -> bool:
    """A kernel takes seconds to compile, which a loop without a product would seldom repay."""
    has_known_sizes = all(value.producer is None for value, _ in body.sources.values())
    is_random = any(Trait.RANDOM in node.operator.traits for node in body.walk())
    return has_known_sizes and not is_random and any(node.op == "matmul" for node in body.nodes)


class _Fusion:
    """Each value of the body is `shared` by all steps, `stacked` over them, or computed in the cell."""

    def __init__(self, operands: Sequence[Value], *, body: Graph, carries: int, sequences: int, reverse: bool) -> None:
        self.body, self.carries, self.reverse = body, carries, reverse
        self.initial, xs, closed = scan_operands(operands, carries, sequences)
        self.before, slices, free = scan_operands(body.inputs, carries, sequences)
        self.steps = _shape(xs[0])[0]
        self.sizes = bind_sizes(body, [*map(_shape, self.initial), *[_shape(x)[1:] for x in xs], *map(_shape, closed)])
        self.shared: dict[Value, Tensor] = dict(zip(free, closed, strict=True))
        self.stacked: dict[Value, Tensor] = dict(zip(slices, xs, strict=True))
        self.finals: dict[Value, Tensor] = {}
        for x, first, new in zip(self.before, self.initial, body.outputs, strict=False):
            if _source(new) is x:
                self.shared[x] = self.finals[x] = first
        self.index = ops.arange(self.steps, like=xs[0])
        self._stack_counters()
        self.states = [position for position, x in enumerate(self.before) if x not in self.finals]
        if not self.states:
            raise Unfusable("it has no state", ONE_DTYPE)
        first = self.initial[self.states[0]]
        self.dtype, self.rows = first.dtype, _rows(_shape(first))
        self.cell_nodes = [node for node in body.nodes if not self._move_out(node)]

    def results(self) -> list[Tensor]:
        outputs = self.body.outputs
        ys = list(dict.fromkeys(_source(y) for y in outputs[self.carries :] if y not in self.stacked))
        stacked, finals = self._layer(ys)
        found = self.stacked | dict(zip(ys, stacked, strict=True))
        last = self.finals | {self.before[i]: final for i, final in zip(self.states, finals, strict=True)}
        return [
            *[last[x] for x in self.before],
            *[found[y if y in found else _source(y)] for y in outputs[self.carries :]],
        ]

    def _stack_counters(self) -> None:
        found, _ = counters(self.before, self.body.outputs[: self.carries], self.initial, self.shared)
        done = ops.reverse(self.index, 0) if self.reverse else self.index
        for x, size in found.items():
            # Past 2**24, a floating-point sum of ones is no longer a count.
            if (line := stride_of(size)) is not None and x.dtype.kind == "i" and x not in self.shared:
                start, stride = line
                counts = done if line == (0, 1) else done * stride + ops.from_dims(start)
                self.stacked[x] = with_shape(ops.astype(counts, x.dtype), (self.steps, *_shape(x)))
                last = ops.astype(ops.from_dims(start + stride * self.steps, like=done), x.dtype)
                self.finals[x] = with_shape(last, _shape(x))

    def _move_out(self, node: Node) -> bool:
        """Compute a node before the loop, unless it needs the state or the cell can do it as well."""
        if not all(x in self.shared or x in self.stacked or x.constant is not None for x in node.inputs):
            return False
        inputs = [self.stacked[x] if x in self.stacked else self._shared(x) for x in node.inputs]
        moving, attrs = [x in self.stacked for x in node.inputs], _evaluated(node.attrs, self.sizes)
        if not any(moving):
            results = Trace.active().record(node.operator, inputs, attrs)
            self.shared.update(zip(node.outputs, node.operator.unpack(results), strict=True))
            return True
        values = [*[x for x in node.inputs if x in self.stacked], *node.outputs]
        if node.op != "identity" and all(x.ndim == 2 and x.dtype in (self.dtype, bool) for x in values):
            return False
        result = self._for_all_steps(node, inputs, moving, attrs)
        if result is not None:
            self.stacked[node.outputs[0]] = result
        return result is not None

    def _for_all_steps(self, node: Node, inputs: list[Tensor], moving: list[bool], attrs: Attrs) -> Tensor | None:
        shape: Shape = dims.substitute(_shape(node.outputs[0]), self.sizes)
        x, rank = inputs[0], len(_shape(node.inputs[0]))

        def aligned(x: Tensor) -> Tensor:
            return with_shape(x, (self.steps, *pad_rank(_shape(x)[1:], len(shape))))

        if node.op in ELEMENTWISE:
            return apply(node.operator, [aligned(x) if m else x for x, m in zip(inputs, moving, strict=True)], attrs)
        if node.op == "reshape":
            return with_shape(x, (self.steps, *shape))
        if node.op == "broadcast_to":
            return ops.broadcast_to(aligned(x), (self.steps, *shape))
        if node.op == "transpose":
            return ops.transpose(x, (0, *[axis % rank + 1 for axis in attrs["axes"]]))
        if node.op in ("slice", "take") and not any(moving[1:]):
            return apply(node.operator, inputs, {**attrs, "axis": attrs["axis"] % rank + 1})
        if node.op == "take" and not moving[0]:
            axis = attrs["axis"] % rank
            reads_all = _counts_up(inputs[1]) and _shape(x)[axis] == self.steps
            return ops.moveaxis(x if reads_all else ops.take(x, inputs[1], axis), axis, 0)
        return None

    def _layer(self, ys: Sequence[Value]) -> tuple[list[Tensor], list[Tensor]]:
        """These values of the body for all steps, and the final states."""
        after = [self.body.outputs[position] for position in self.states]
        read = [*[x for node in self.cell_nodes for x in node.inputs], *after]
        columns = list(dict.fromkeys(x for x in read if x in self.stacked))
        parts = [self._as_columns(self.stacked[x]) for x in columns]
        x = ops.concat(parts, 2) if parts else ops.zeros((self.steps, self.rows, 1), dtype=self.dtype, like=self.index)
        states = [self._as_matrix(self.initial[position]) for position in self.states]
        # Exporters give each input a name of its own for the batch.
        batches = {_rows(_shape(self.stacked[column])[1:]) for column in columns}
        sizes = {name: self.rows if size in batches else size for name, size in self.sizes.items()}

        with Body() as trace:
            joined = trace.input("x", TensorType(self.dtype, _shape(x)[1:]))
            given = [trace.input(f"state_{position}", state.type) for position, state in enumerate(states)]
            given += (
                ops.split(joined, [part.shape[2] for part in parts], 1) if len(parts) > 1 else [joined][: len(parts)]
            )
            found: dict[Value, Tensor] = {}
            for value, flat in zip([*[self.before[i] for i in self.states], *columns], given, strict=True):
                flat = flat != 0 if value.dtype == bool else flat
                found[value] = with_shape(flat, dims.substitute(_shape(value), sizes))

            def lookup(value: Value) -> Tensor:
                return found[value] if value in found else trace.lift(self._shared(value))

            for node in self.cell_nodes:
                results = trace.record(node.operator, list(map(lookup, node.inputs)), _evaluated(node.attrs, sizes))
                found.update(zip(node.outputs, node.operator.unpack(results), strict=True))
            shown = [self._as_matrix(lookup(y)) for y in ys or after[:1]]
            y = ops.concat(shown, 1) if len(shown) > 1 else shown[0]
            step = trace.finish([y, *[self._as_matrix(lookup(state)) for state in after]])

        hoisted = hoist(simplify(step), len(states))
        x, *weights = hoisted.operands(x, trace.operands, 0)
        named = zip((*hoisted.cell.states, *hoisted.cell.weights), (*states, *weights), strict=True)
        operands = {"x": x, **{name: ops.expand_dims(tensor) for name, tensor in named}}
        y, *finals = run_cell(hoisted.cell, operands, seq_axis=0, reverse=self.reverse)
        stacked = ops.split(y, [part.shape[1] for part in shown], 2) if len(shown) > 1 else [y]
        return (
            [
                with_shape(a, (self.steps, *dims.substitute(_shape(b), self.sizes)))
                for a, b in zip(stacked, ys, strict=False)
            ],
            [with_shape(final, _shape(self.initial[i])) for final, i in zip(finals, self.states, strict=True)],
        )

    def _shared(self, x: Value) -> Tensor:
        return self.shared[x] if x.constant is None else Trace.active().lift(x)

    def _as_matrix(self, x: Tensor) -> Tensor:
        if x.dtype != self.dtype or _rows(_shape(x)) != self.rows:
            raise Unfusable(f"{x} has no row of {self.dtype} for each row of the state", ONE_DTYPE)
        return with_shape(x, (self.rows, _shape(x)[-1]))

    def _as_columns(self, x: Tensor) -> Tensor:
        """As [steps, rows, width]. A mask is passed as numbers."""
        rows, width = _rows(_shape(x)[1:]), _shape(x)[-1]
        may_agree = rows == self.rows or (isinstance(rows, Dim) and isinstance(self.rows, Dim))
        if x.dtype not in (self.dtype, bool) or not may_agree:
            raise Unfusable(f"{x} has no row of {self.dtype} for each row of the state", ONE_DTYPE)
        x = with_shape(ops.astype(x, self.dtype), (self.steps, rows, width))
        return x if rows == self.rows else ops.broadcast_to(x, (self.steps, self.rows, width))


def _rows(shape: Shape) -> Size:
    """The batch of a [B, width] value, which may have more axes of size 1, as PyTorch's states do."""
    if len(shape) < 2 or sum(size != 1 for size in shape[:-1]) > 1:
        raise Unfusable("a value is no matrix", ONE_DTYPE)
    return dims.product(shape[:-1])


def _counts_up(indices: Value) -> bool:
    """Whether this is 0, 1, 2 and so on."""
    if indices.constant is not None:
        return indices.ndim == 1 and indices.constant.tolist() == list(range(indices.constant.size))
    node = indices.producer
    if node is not None and node.op == "astype" and indices.dtype.itemsize >= 4 and node.inputs[0].dtype.kind == "i":
        return _counts_up(node.inputs[0])
    return node is not None and node.op == "arange"


def _source(y: Value) -> Value:
    return y.producer.inputs[0] if y.producer is not None and y.producer.op == "identity" else y


def _evaluated(attrs: Attrs, sizes: Mapping[str, Size]) -> Attrs:
    return {key: dims.substitute(attr, sizes) for key, attr in attrs.items()}


def _shape(x: Tensor) -> Shape:
    return known_shape("scan", x)
