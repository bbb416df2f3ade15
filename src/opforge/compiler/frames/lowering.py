"""From a graph in a frame's operators to its statements. A value is stored only if it is reduced or used twice."""

import contextlib
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from opforge.compiler.frames.layouts import Lazy
from opforge.compiler.frames.products import ProductWriter
from opforge.compiler.frames.program import Branch, FrameProgram, Loop, Packing
from opforge.compiler.ir.lowering import buffer_of
from opforge.compiler.ir.nodes import Element, Index, Number, Position
from opforge.compiler.ir.tensors import Tensor, element_of, filled, in_buffer
from opforge.compiler.schedule.blocking import Machine
from opforge.core.dtypes import name_of
from opforge.core.graph import Graph, Node, Value
from opforge.core.types import Array, known_shape
from opforge.ops.control import branch_operands


def lower(graph: Graph, machine: Machine) -> FrameProgram:
    lowering = _Lowering(graph, machine)
    program, writer = lowering.program, lowering.writer
    inputs, outputs = (
        [writer.new(_shape(x), 1, name_of(x.dtype), name) for x in values]
        for name, values in (("in", graph.inputs), ("out", graph.outputs))
    )
    program.inputs, program.outputs = list(map(buffer_of, inputs)), list(map(buffer_of, outputs))
    for target, result in zip(outputs, lowering.run(graph, inputs), strict=True):
        writer.put(target, result)
    return program


def constants_of(graph: Graph) -> dict[Value, Array]:
    """In the order by which a `Packing` numbers them."""
    return {x: x.constant for node in graph.walk() for x in node.inputs if x.constant is not None}


def fingerprint(graph: Graph) -> str:
    """A digest of all that `lower` reads. That leaves out the weights' values."""
    digest, numbers = hashlib.sha256(), dict[Value, int]()

    def named(x: Value) -> object:
        if x not in numbers:
            digest.update(f"{x.type}".encode())
            if (data := x.constant) is not None and (
                _number_of(data) or (data.dtype.kind in "iu" and data.itemsize > 1)
            ):
                digest.update(data.tobytes())
        return numbers.setdefault(x, len(numbers))

    def add(graph: Graph) -> None:
        digest.update(repr(list(map(named, graph.inputs))).encode())
        for node in graph.nodes:
            attrs = {name: add(attr) if isinstance(attr, Graph) else attr for name, attr in node.attrs.items()}  # type: ignore[func-returns-value]
            if node.op in ("take", "scatter_nd") and (indices := node.inputs[1].constant) is not None:
                digest.update(indices.tobytes())
            digest.update(repr((node.op, attrs, list(map(named, (*node.inputs, *node.outputs))))).encode())
        digest.update(repr(list(map(named, graph.outputs))).encode())

    add(graph)
    return digest.hexdigest()


def _number_of(data: Array) -> Number | None:
    """For a constant that is written into the code. A learned one is not, so that layers that are alike share it."""
    first = data.flat[:1]
    is_plain = data.ndim == 0 or (
        data.size and first[0] in (0, 1, 2, 0.5) and data.tobytes() == first.tobytes() * data.size
    )
    return Number(first.tobytes(), name_of(data.dtype)) if is_plain else None


def _shape(x: Value) -> tuple[Any, ...]:
    return known_shape("a frame", x)


class _Lowering:
    def __init__(self, graph: Graph, machine: Machine) -> None:
        self.program, self.depth = FrameProgram(), 0
        self.writer = ProductWriter(self.program, machine)
        self.numbers = {x: number for number, x in enumerate(constants_of(graph))}

    def run(self, graph: Graph, inputs: Sequence[Lazy]) -> list[Lazy]:
        uses = Counter([*graph.outputs, *[x for node in graph.nodes if node.op != "count" for x in node.inputs]])
        tensors = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            operands = [tensors[x] if x.constant is None else self._constant(x, x.constant) for x in node.inputs]
            for y, result in zip(node.outputs, self._apply(node, operands), strict=True):
                tensors[y] = self.writer.shared(result) if uses[y] > 1 else result
        return [tensors[y] for y in graph.outputs]

    def _constant(self, x: Value, data: Array) -> Tensor:
        if number := _number_of(data):
            return filled(number, data.shape)
        buffer = self.writer.weight(Packing(self.numbers[x], 0, (data.size,), (1,)), name_of(x.dtype))
        return in_buffer(Element(buffer, Index()), data.shape, 1)

    def _apply(self, node: Node, operands: list[Lazy]) -> Sequence[Lazy]:
        op, attrs, writer = node.op, node.attrs, self.writer
        if op in ("cond", "scan"):
            # Nothing may first be stored where only some calls, or every step, would store it.
            ready = [writer.computed(writer.whole(x)) for x in operands]
            return self._cond(node, ready, **attrs) if op == "cond" else self._scan(node, ready, **attrs)
        shape, dtype = _shape(node.outputs[0]), name_of(node.outputs[0].dtype)
        if 0 in shape:
            return [filled(Number.of(0, dtype), shape)]
        if op == "arange":
            return [writer.pointwise("astype", shape, 1, dtype, Tensor(shape, 1, "int64", lambda at: Position(at[0])))]
        second = node.inputs[1].constant if len(operands) > 1 else None
        if (moved := writer.moved(op, shape, operands, second, attrs)) is not None:
            return [moved]
        if op in ("conv", "conv_transpose"):
            return [getattr(writer, op)(shape, *operands, **attrs)]
        if op in ("avg_pool", "max_pool"):
            return [writer.pool(op, shape, *operands, **attrs)]
        if op == "count":
            operands = [filled(Number.of(0, dtype), operands[0].shape)]
        return [writer.finished(writer.applied(op, shape, 1, dtype, list(map(writer.whole, operands)), attrs))]

    @contextlib.contextmanager
    def _block(self, statements: list[Any]) -> Iterator[None]:
        outer, self.program.statements = self.program.statements, statements
        yield
        self.program.statements = outer

    def _new(self, values: Sequence[Value]) -> list[Tensor]:
        return [self.writer.new(_shape(x), 1, name_of(x.dtype)) for x in values]

    def _cond(self, node: Node, operands: list[Tensor], *, if_true: Graph, if_false: Graph) -> list[Tensor]:
        predicate, results = self.writer.stored(operands[0]), self._new(node.outputs)
        branch = Branch([[], []], element_of(predicate, (Index(),) * len(predicate.shape)))
        for block, graph, own in zip(
            branch.blocks, (if_true, if_false), branch_operands(operands[1:], if_true), strict=True
        ):
            with self._block(block):
                for target, result in zip(results, self.run(graph, own), strict=True):
                    self.writer.put(target, result)
        self.program.statements.append(branch)  # type: ignore[arg-type]
        return results

    def _scan(
        self, node: Node, operands: list[Tensor], *, body: Graph, carries: int, sequences: int, reverse: bool
    ) -> list[Tensor]:
        writer, results = self.writer, self._new(node.outputs)
        loop = Loop([[], [], []], f"step{self.depth}", int(operands[carries].shape[0]))
        step = Index.along(loop.axis).times(*((-1, loop.steps - 1) if reverse else (1, 0)))

        def now(x: Tensor) -> Tensor:
            return x.view(x.shape[1:], lambda at: (step, *at))

        with self._block(loop.blocks[0]):
            carried = list(map(writer.copied, operands[:carries]))
        self.depth += 1
        with self._block(loop.blocks[1]):
            slices = map(now, operands[carries : carries + sequences])
            found = self.run(body, [*carried, *slices, *operands[carries + sequences :]])
            for target, y in zip(results[carries:], found[carries:], strict=True):
                writer.put(now(target), y)
            # All next states are computed before any is replaced. Fusion removes most of these copies.
            following = list(map(writer.put, self._new(node.outputs[:carries]), found))
            for state, value in zip(carried, following, strict=True):
                writer.assign(state, value)
        self.depth -= 1
        with self._block(loop.blocks[2]):
            for target, state in zip(results, carried, strict=False):
                writer.assign(target, state)
        self.program.statements.append(loop)  # type: ignore[arg-type]
        return results
