"""The backward pass of a cell, on blocks. Each elementwise operator brings its own gradient rule."""

import bisect
import functools
import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from opforge.compiler.staged.blocks import REDUCING, Block, Buffer, Builder, Item, Matrix, Row, offsets
from opforge.compiler.staged.lowering import Forward, apply_elementwise
from opforge.core.graph import Graph, Value
from opforge.core.operator import Backward, registry
from opforge.core.tracing import Trace
from opforge.core.types import TensorType
from opforge.transforms.prune import prune

_FINITE_DERIVATIVES = ("add", "negative", "subtract", "where", "with_gradient_of")


class Outer(NamedTuple):
    """The gradient of a matrix: `operand.T @ gradient`, summed over rows and steps. The bias's is `gradient`'s."""

    operand: Block
    gradient: Block
    matrix: Matrix
    bias: Block | None


class Adjoint(NamedTuple):
    dy: Row
    dstates: list[Row]
    dx: Row
    preceding: list[Row]
    outers: list[Outer]
    # A view of a vector of weights, and what each step of each row adds to its gradient.
    sums: list[tuple[Block, Block]]


def derive(forward: Forward, builder: Builder) -> Adjoint:
    def width(row: Row) -> int:
        return offsets(row)[-1]

    dy = builder.given("dy", width(forward.y))
    dstates = [builder.given("dstate", width(row), index) for index, row in enumerate(forward.following)]
    pull = _Pull(builder, _possibly_unused(forward))
    for row, cotangent in zip((forward.y, *forward.following), (dy, *dstates), strict=True):
        pull.seed(row, cotangent)
    for item in reversed(builder.needed_by(itertools.chain(forward.y, *forward.following))):
        pull.through(item)
    dx, *preceding = (pull.of_buffer(row[0].buffer) if row else () for row in (forward.x, *forward.states))
    return Adjoint(dy, dstates, dx, preceding, pull.outers, pull.sums)


def _possibly_unused(forward: Forward) -> set[Item]:
    """The items whose cotangent may be absent at some step, when the loss reads only `y` or only one final state."""
    of_states = [_sources(row) for row in forward.following]
    everything, used = _sources(forward.y).union(*of_states), [_sources(forward.y)]
    for found in of_states:
        for _ in of_states:
            states = [item.index for item in found if isinstance(item, Buffer) and item.kind == "state"]
            found = found.union(*[of_states[index] for index in states])
        used.append(found)
    return everything - set.intersection(*used)


def _sources(row: Row) -> set[Item]:
    """All that a gradient of the row reaches."""
    found, pending = set[Item](), list[Item](row)
    while pending:
        if (item := pending.pop()) not in found:
            found.add(item)
            pending += [arg for position, arg in enumerate(item.args) if _passes_gradient(item, position)]
    return found


def _passes_gradient(item: Item, position: int) -> bool:
    if isinstance(item, Buffer) or item.op in ("view", "spread", *REDUCING):
        return True
    return _partial(item.op, len(item.args), position) is not None


class _Pull:
    def __init__(self, builder: Builder, possibly_unused: set[Item]) -> None:
        self.builder, self.possibly_unused = builder, possibly_unused
        self.outers: list[Outer] = []
        self.sums: list[tuple[Block, Block]] = []
        # For each item, parts of its cotangent and the unit at which each starts.
        self._parts: dict[Item, list[tuple[int, Block]]] = defaultdict(list)

    def seed(self, row: Row, cotangent: Row) -> None:
        for block, (first, last) in zip(row, itertools.pairwise(offsets(row)), strict=True):
            self._add(block, self.builder.cut(cotangent, first, last))

    def through(self, item: Item) -> None:
        if not self._parts[item]:
            return
        if isinstance(item, Buffer):
            self._through_buffer(item)
        elif item.width is None:
            self._through_scalar(item, self.builder.total(part for _, part in self._parts[item]))
        else:
            for first, cotangent in self._summed(item):
                self._through_block(item, first, cotangent)

    def of_buffer(self, buffer: Buffer) -> Row:
        """The whole cotangent, with zeros where nothing reads the buffer."""
        row, done = list[Block](), 0
        for first, part in self._summed(buffer):
            row += (*self.builder.zeros(first - done), part)
            done = first + part.units
        return (*row, *self.builder.zeros(buffer.width - done))

    def _add(self, item: Item, row: Row, first: int = 0) -> None:
        self._parts[item] += [(first + offset, block) for offset, block in zip(offsets(row), row, strict=False)]

    def _summed(self, item: Item) -> list[tuple[int, Block]]:
        """The parts of a cotangent, cut and added so that none overlap."""
        builder, parts = self.builder, self._parts[item]
        cuts = sorted({cut for first, part in parts for cut in (first, first + part.units)})
        covering: list[list[tuple[int, Block]]] = [[] for _ in cuts]
        for first, part in parts:
            for position in range(bisect.bisect_left(cuts, first), bisect.bisect_left(cuts, first + part.units)):
                covering[position].append((first, part))
        summed = []
        for (low, high), own in zip(itertools.pairwise(cuts), covering, strict=False):
            terms = [block for first, part in own for block in builder.cut((part,), low - first, high - first)]
            if terms:
                summed.append((low, functools.reduce(functools.partial(builder.compute, "add"), terms)))
        return summed

    def _through_buffer(self, buffer: Buffer) -> None:
        if buffer.kind == "join":
            self.seed(buffer.args, self.of_buffer(buffer))
        elif buffer.matrix is not None:
            gradient = self.builder.in_memory(self.of_buffer(buffer))
            self.outers.append(Outer(buffer.args[0], gradient, buffer.matrix, buffer.bias))
            self._add(buffer.args[0], self.builder.product((gradient,), buffer.matrix.T))

    def _through_scalar(self, scalar: Block, cotangent: Block) -> None:
        builder = self.builder
        if scalar.op == "sum":
            self._add(scalar.args[0], (builder.spread(cotangent, scalar.args[0].width),))
        elif scalar.op == "max":
            chosen = builder.compute("equal", scalar.args[0], scalar)
            share = builder.compute("divide", cotangent, builder.reduce("sum", chosen))
            self._add(scalar.args[0], (builder.compute("multiply", chosen, share),))
        elif scalar.op != "number":
            self._through_rule(scalar, scalar, 0, cotangent)

    def _through_block(self, block: Block, first: int, cotangent: Block) -> None:
        (part,) = self.builder.cut((block,), first, first + cotangent.units)
        if block.op == "spread":
            self._parts[block.args[0]].append((0, cotangent))
        elif block.op != "view":
            self._through_rule(block, part, first, cotangent)
        elif block.buffer.kind == "vector":
            self.sums.append((part, cotangent))
        else:
            self._add(block.buffer, (cotangent,), block.detail + first)

    def _through_rule(self, block: Block, part: Block, first: int, cotangent: Block) -> None:
        """`part` is the range of `block` from `first` on that the cotangent covers."""
        for position, arg in enumerate(block.args):
            rule = None if arg.op == "number" else _partial(block.op, len(block.args), position)
            if rule is not None:
                blocks = dict(zip(rule.inputs, (cotangent, part, *part.args), strict=True))
                for node in rule.nodes:
                    operands = [self._number(v) if v.constant is not None else blocks[v] for v in node.inputs]
                    blocks[node.outputs[0]] = apply_elementwise(self.builder, node, operands)
                result = blocks[rule.outputs[0]]
                if block in self.possibly_unused and block.op not in _FINITE_DERIVATIVES:
                    # A cotangent of zero then stands for none, and must not turn an infinite derivative into NaN.
                    compute, zero = self.builder.compute, self.builder.number(0)
                    result = compute("where", compute("equal", cotangent, zero), zero, result)
                self._parts[arg].append((first, result))

    def _number(self, value: Value) -> Block:
        return self.builder.number(float(np.asarray(value.constant)))


@functools.cache
def _partial(name: str, arity: int, position: int) -> Graph | None:
    """The gradient of one input, as a graph of scalars: the cotangent, the output, then the inputs."""
    if name == "with_gradient_of":
        return _partial("add", 2, position) if position else None
    gradient = registry[name].gradient
    if gradient is None or (name == "where" and position == 0):
        return None
    with Trace() as trace:
        dtypes = ["float64"] * 2 + ["bool" if name == "where" and i == 0 else "float64" for i in range(arity)]
        g, y, *inputs = (trace.input(str(i), TensorType(dtype, ())) for i, dtype in enumerate(dtypes))
        wanted = tuple([i == position for i in range(arity)])
        part = gradient.rule(Backward((g,), tuple(inputs), (y,), wanted))[position]
        return None if part is None else prune(trace.finish([part]))
