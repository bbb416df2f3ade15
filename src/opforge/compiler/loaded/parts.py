"""A scan's body, taken apart into what is done before the loop and what must be done step by step.

    for i in range(T): { x = gather(xs, i);  h = f(h, x, w);  w = w }      ->      for x in xs: { h = f(h, x, w) }

Exporters keep a counter, read each step with a gather, and carry what never changes.
"""

import abc
from collections.abc import Sequence

from opforge import ops
from opforge.compiler.staged.hoisting import ELEMENTWISE
from opforge.core import dims
from opforge.core.dispatch import apply
from opforge.core.graph import Graph, Node, Value, before_identity
from opforge.core.operator import Attrs
from opforge.core.replay import bind_sizes
from opforge.core.tracing import Trace
from opforge.core.types import Shape, Tensor, known_shape, pad_rank
from opforge.ops.loops import scan_operands
from opforge.ops.loops.counting import counters, stride_of
from opforge.ops.reshape import with_shape


class ScanParts(abc.ABC):
    """Each value of the body is `shared` by all steps, `stacked` over them, or computed in the loop.

    `states` are the positions of the carries that remain, and `nodes` are those whose results are neither.
    """

    def __init__(self, operands: Sequence[Value], *, body: Graph, carries: int, sequences: int, reverse: bool) -> None:
        self.body, self.carries, self.reverse = body, carries, reverse
        self.initial, xs, closed = scan_operands(operands, carries, sequences)
        self.before, slices, free = scan_operands(body.inputs, carries, sequences)
        self.steps = shape_of(xs[0])[0]
        self.sizes = bind_sizes(
            body, [*map(shape_of, self.initial), *[shape_of(x)[1:] for x in xs], *map(shape_of, closed)]
        )
        self.shared: dict[Value, Tensor] = dict(zip(free, closed, strict=True))
        self.stacked: dict[Value, Tensor] = dict(zip(slices, xs, strict=True))
        self.finals: dict[Value, Tensor] = {}
        for x, first, new in zip(self.before, self.initial, body.outputs, strict=False):
            if before_identity(new) is x:
                self.shared[x] = self.finals[x] = first
        self.index = ops.arange(self.steps, like=xs[0])
        self._stack_counters()
        self.states = [position for position, x in enumerate(self.before) if x not in self.finals]
        self.nodes = [node for node in body.nodes if not self._move_out(node)]

    @abc.abstractmethod
    def is_better_inside(self, node: Node) -> bool:
        """Whether a node that could be computed for all steps at once should stay in the loop."""

    @abc.abstractmethod
    def run(self, ys: Sequence[Value]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """These values of the body for all steps, and the final states."""

    def results(self) -> list[Tensor]:
        outputs = self.body.outputs
        ys = list(dict.fromkeys(before_identity(y) for y in outputs[self.carries :] if y not in self.stacked))
        stacked, finals = self.run(ys)
        found = self.stacked | dict(zip(ys, stacked, strict=True))
        last = self.finals | {self.before[i]: final for i, final in zip(self.states, finals, strict=True)}
        return [
            *[last[x] for x in self.before],
            *[found[y if y in found else before_identity(y)] for y in outputs[self.carries :]],
        ]

    def _stack_counters(self) -> None:
        found, _ = counters(self.before, self.body.outputs[: self.carries], self.initial, self.shared)
        done = ops.reverse(self.index, 0) if self.reverse else self.index
        for x, size in found.items():
            # Past 2**24, a floating-point sum of ones is no longer a count.
            if (line := stride_of(size)) is not None and x.dtype.kind == "i" and x not in self.shared:
                start, stride = line
                counts = done if line == (0, 1) else done * stride + ops.from_dims(start)
                self.stacked[x] = with_shape(ops.astype(counts, x.dtype), (self.steps, *shape_of(x)))
                last = ops.astype(ops.from_dims(start + stride * self.steps, like=done), x.dtype)
                self.finals[x] = with_shape(last, shape_of(x))

    def _move_out(self, node: Node) -> bool:
        """Compute a node before the loop, unless it needs the state or is better inside."""
        if not all(x in self.shared or x in self.stacked or x.constant is not None for x in node.inputs):
            return False
        inputs = [self.stacked[x] if x in self.stacked else self.shared_value(x) for x in node.inputs]
        moving, attrs = [x in self.stacked for x in node.inputs], dims.substitute_in_attrs(node.attrs, self.sizes)
        if not any(moving):
            results = Trace.active().record(node.operator, inputs, attrs)
            self.shared.update(zip(node.outputs, node.operator.unpack(results), strict=True))
            return True
        if node.op != "identity" and self.is_better_inside(node):
            return False
        result = self._for_all_steps(node, inputs, moving, attrs)
        if result is not None:
            self.stacked[node.outputs[0]] = result
        return result is not None

    def _for_all_steps(self, node: Node, inputs: list[Tensor], moving: list[bool], attrs: Attrs) -> Tensor | None:
        shape: Shape = dims.substitute(shape_of(node.outputs[0]), self.sizes)
        x, rank = inputs[0], len(shape_of(node.inputs[0]))

        def aligned(x: Tensor) -> Tensor:
            return with_shape(x, (self.steps, *pad_rank(shape_of(x)[1:], len(shape))))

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
            reads_all = _counts_up(inputs[1]) and shape_of(x)[axis] == self.steps
            return ops.moveaxis(x if reads_all else ops.take(x, inputs[1], axis), axis, 0)
        return None

    def shared_value(self, x: Value) -> Tensor:
        return self.shared[x] if x.constant is None else Trace.active().lift(x)


def _counts_up(indices: Value) -> bool:
    """Whether this is 0, 1, 2 and so on."""
    if indices.constant is not None:
        return indices.ndim == 1 and indices.constant.tolist() == list(range(indices.constant.size))
    node = indices.producer
    if node is not None and node.op == "astype" and indices.dtype.itemsize >= 4 and node.inputs[0].dtype.kind == "i":
        return _counts_up(node.inputs[0])
    return node is not None and node.op == "arange"


def shape_of(x: Tensor) -> Shape:
    return known_shape("scan", x)
