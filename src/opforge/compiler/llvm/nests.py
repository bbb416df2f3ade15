"""A loop nest in LLVM IR, with its blocking's vectors and unrolling, and its sums in registers."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from opforge.compiler.ir.nodes import (
    Apply,
    Buffer,
    Element,
    Expression,
    Index,
    Nest,
    Number,
    Position,
    Statement,
    axes_of,
    parts,
)
from opforge.compiler.ir.tensors import neutral
from opforge.compiler.schedule.blocking import (
    INTERLEAVED,
    Blocking,
    is_every_other,
    is_far,
    is_long,
    rotations,
    transposing_axis,
)
from opforge.compiler.vectors.builder import Builder, Operand, Register, Variable
from opforge.compiler.vectors.functions import COMBINING, ELEMENTWISE
from opforge.compiler.vectors.shuffles import joined, sums_of_lanes, transposed
from opforge.core import dims
from opforge.core.dims import Size


@dataclass
class Scope:
    """What a nest refers to. `outer` holds the axes of the loops around it.

    With `as_numpy`, a sum starts from 0.0, not from the -0.0 that LLVM can leave out.
    """

    builder: Builder
    addresses: dict[Buffer, Register]
    symbols: dict[str, Register]
    outer: dict[str, Register]
    as_numpy: bool = False

    def size(self, size: Size) -> Any:
        """An int or a register. No quotient in a size has a negative part, so C's division will do."""
        if isinstance(size, int):
            return size

        def unless_one(a: Operand, b: Operand) -> Register:
            return self.builder.select(self.builder.alike(a)[0].equals(1), b, a)

        larger = functools.partial(self.builder.intrinsic, "smax")
        return dims.evaluate(size, self.symbols.__getitem__, larger, unless_one)


class _Piece(NamedTuple):
    """`width` indices of an axis, from `offset` after its loop's counter."""

    offset: int
    width: int = 1


class _Span(NamedTuple):
    """What one pass through the body covers of an axis."""

    counter: Register | None
    pieces: list[_Piece]


Point = Mapping[str, _Piece]
Block = Mapping[str, _Span]


def write_nest(scope: Scope, nest: Nest, blocking: Blocking) -> None:
    _NestWriter(scope, nest, blocking).run()


class _NestWriter:
    def __init__(self, scope: Scope, nest: Nest, blocking: Blocking) -> None:
        self.scope, self.builder, self.nest, self.blocking = scope, scope.builder, nest, blocking
        self.sizes, order = dict(nest.axes), blocking.order
        self.loops = blocking.loops(nest.axes)
        # A sum stays in registers through the innermost loops that it reduces.
        self.depths = {
            s: len(order) - len(list(itertools.takewhile(s.reduced.__contains__, order[::-1])))
            for s in nest.statements
            if s.reduced
        }
        self.sums: dict[Statement, dict[Any, dict[int, list[Variable]]]] = {}
        self.axes_of: Callable[[Expression], list[str]] = functools.cache(
            lambda x: sorted(axes_of(x) & self.sizes.keys())
        )
        has_long = any(is_long(x) for statement in nest.statements for x in parts(statement.value))
        self.together = INTERLEAVED if has_long and not nest.statements[0].serial else 1
        self._forget({})
        self.starts = {
            self._origin(x): self.builder.at(scope.addresses[x.buffer], self._counted(x.at, scope.outer), x.dtype)
            for statement in nest.statements
            for x in (statement.target, *statement.loads)
            if x.buffer not in nest.private
        }

    def _origin(self, x: Element) -> tuple[Buffer, tuple[tuple[str, Size], ...]]:
        """A step may read both its own row of a sequence and all of it, so a buffer can have several starts."""
        return x.buffer, tuple([term for term in x.at.terms if term[0] in self.scope.outer])

    def run(self) -> None:
        for statement in self.depths:
            if not statement.continues and self._is_interrupted(statement):
                self._clear(statement)
        self._descend(0, {})

    def _is_interrupted(self, statement: Statement) -> bool:
        """Whether a sum passes through memory between its terms."""
        return any(
            axis in statement.reduced and axis in self.loops for axis in self.blocking.order[: self.depths[statement]]
        )

    def _clear(self, statement: Statement) -> None:
        assert statement.combine is not None
        axes = tuple([axis for axis in self.nest.axes if axis[0] not in statement.reduced])
        clearing = Statement(statement.target, neutral(statement.combine, statement.target.dtype), axes)
        order = tuple([axis for axis in self.blocking.order if axis not in statement.reduced])
        write_nest(self.scope, Nest(self.nest.phase, axes, [clearing]), self.blocking._replace(order=order))

    def _descend(self, depth: int, block: Block) -> None:
        opened = [statement for statement, own in self.depths.items() if own == depth]
        for statement in opened:
            self._open(statement, block)
        if depth < len(self.blocking.order):
            for span in self._spans(axis := self.blocking.order[depth]):
                self._descend(depth + 1, {**block, axis: span})
        else:
            self._body(block)
        self._forget(block)
        for statement in opened:
            self._close(statement)

    def _spans(self, axis: str) -> Iterator[_Span]:
        """Whole blocks in a loop, then what remains."""
        stride, width = self.blocking.stride(axis), self.blocking.width if axis == self.blocking.vector else 1

        def pieces(first: int, stop: int) -> list[_Piece]:
            return [_Piece(offset, min(width, stop - offset)) for offset in range(first, stop, width)]

        def shown(counter: Register) -> Register:
            """LLVM's search for the best pointers takes seconds in a deep nest, and pays only in the loop of a sum."""
            return (
                counter
                if axis == self.blocking.order[-1] and len(self.nest.statements) == len(self.depths)
                else counter.opaque()
            )

        size = self.scope.size(self.sizes[axis])
        if isinstance(size, int):
            done = size - size % stride if size >= 2 * stride else 0
            if done:
                with self.builder.loop(0, done, stride) as counter:
                    yield _Span(shown(counter), pieces(0, stride))
            yield from (_Span(None, pieces(at, min(at + stride, size))) for at in range(done, size, stride))
            return
        first: Operand = 0
        for step in dict.fromkeys((stride, width, 1)):
            stop = size - size % step if step > 1 else size
            with self.builder.loop(first, stop, step) as counter:
                yield _Span(shown(counter), pieces(0, step))
            first = stop

    def _forget(self, block: Block) -> None:
        self.block, self.known, self.bases = block, dict[Any, Register](), dict[Any, Register]()

    def _points(self, axes: list[str], block: Block) -> list[Point]:
        return [dict(zip(axes, own, strict=True)) for own in itertools.product(*[block[axis].pieces for axis in axes])]

    def _body(self, block: Block) -> None:
        self._forget(block)
        self._fetch_ahead(block)
        # The operands along the innermost axis stay in registers, so it is the one with the fewest.
        axes = sorted(self.sizes, key=lambda axis: -len(block[axis].pieces)) if self.depths else list(self.sizes)
        points = self._points(axes, block)
        for first in range(0, len(points), self.together):
            for statement in self.nest.statements:
                self._interleave(statement, group := points[first : first + self.together])
                for point in group:
                    self._execute(statement, point)

    def _fetch_ahead(self, block: Block) -> None:
        """A product reads several rows of large weights at once. The rows that come next lie in one run behind them."""
        if len(self.loops) < 2 or not self.depths:
            return
        outer, inner = self.blocking.order[-2:]
        rows, columns, counter = self.blocking.stride(outer), self.sizes[inner], block[inner].counter
        for x in self.nest.statements[0].loads:
            if counter is not None and is_far(x) and dict(x.at.terms) == {outer: columns, inner: 1}:
                first = self._counted(x.at.renamed({inner: None})) + self.scope.size(
                    self._offset(x.at, {outer: block[outer].pieces[0]}) + rows * columns
                )
                ahead = self.builder.at(self.starts[self._origin(x)], counter * rows + first, x.dtype)
                for offset in range(0, rows * self.blocking.stride(inner) * x.buffer.itemsize, 64):
                    self.builder.prefetch(self.builder.at(ahead, offset))

    def _interleave(self, statement: Statement, points: list[Point]) -> None:
        """A long function takes several points as one wide vector, since a core cannot look that far ahead."""
        for call in [x for x in parts(statement.value) if isinstance(x, Apply) and is_long(x)][::-1]:
            new = {key: point for point in points if (key := self._key(call, point)) not in self.known}
            operands = [self.builder.alike(*[self._value(x, point) for x in call.operands]) for point in new.values()]
            if len(operands) > 1 and len({own[0].lanes for own in operands}) == 1:
                wide, lanes = ELEMENTWISE[call.op](*map(joined, zip(*operands, strict=True))), operands[0][0].lanes
                self.known |= {key: wide.shuffled(range(k * lanes, (k + 1) * lanes)) for k, key in enumerate(new)}

    def _execute(self, statement: Statement, point: Point) -> None:
        width, target = self._width(point), statement.target
        value = self._value(statement.value, point).spread(width)
        if statement.reduced:
            turns = self.sums[statement][self._key(target, point)][width]
            turns.append(turns.pop(0))
            turns[0].value = self._combined(statement, turns[0].value, value)
            return
        value = self._combined(statement, self._load(target, point), value) if statement.combine else value
        self.known[self._key(target, point)] = value
        if target.buffer not in self.nest.private:
            self._store(target, point, value)

    def _width(self, point: Point) -> int:
        return point.get(self.blocking.vector or "", _Piece(0)).width

    def _combined(self, statement: Statement, a: Register, b: Register) -> Register:
        assert statement.combine is not None
        return COMBINING[statement.combine](*self.builder.alike(a, b))

    def _open(self, statement: Statement, block: Block) -> None:
        assert statement.combine is not None
        target, (vector, width, unrolls, order, _) = statement.target, self.blocking
        points, first = self._points(self.axes_of(target), block), neutral(statement.combine, target.dtype)
        first = Number.of(0, target.dtype) if self.scope.as_numpy and statement.combine == "add" else first
        terms = functools.reduce(int.__mul__, [unrolls[axis] for axis in statement.reduced])
        turns = (
            rotations(len(points), terms)
            if self.loops.intersection(order[self.depths[statement] :]) or terms > 8
            else 1
        )
        self.sums[statement] = {}
        for point in points:
            widths = {self._width(point): turns}
            if vector in statement.reduced:
                size = self.sizes[vector]
                widths = {(size % width or width) if isinstance(size, int) else 1: 1, width: turns}
            self.sums[statement][self._key(target, point)] = {
                lanes: [
                    self.builder.variable(self.builder.number(first.value, first.dtype, lanes)) for _ in range(count)
                ]
                for lanes, count in widths.items()
            }

    def _close(self, statement: Statement) -> None:
        target, combine = statement.target, functools.partial(self._combined, statement)
        points = self._points(self.axes_of(target), self.block)
        found = [
            [functools.reduce(combine, [turn.value for turn in turns]) for turns in own.values()]
            for own in self.sums.pop(statement).values()
        ]
        results = [(point, totals[0]) for point, totals in zip(points, found, strict=True)]
        if self.blocking.vector in statement.reduced:
            results = list(self._across_lanes(target, points, found, combine))
        for point, total in results:
            if statement.continues or self._is_interrupted(statement):
                total = combine(self._load(target, point, total.lanes), total)
            self._store(target, point, total)

    def _across_lanes(
        self, target: Element, points: list[Point], found: list[list[Register]], combine: Callable[..., Register]
    ) -> Iterator[tuple[Point, Register]]:
        """Four sums at a time share their shuffles, and their store if they lie side by side."""
        for at in range(0, len(points), 4):
            own = points[at : at + 4]
            totals = [sums_of_lanes(vectors, combine) for vectors in zip(*found[at : at + 4], strict=True)]
            total = functools.reduce(combine, totals)
            offsets = [self._offset(target.at, point) for point in own]
            if all(offset - offsets[0] == position for position, offset in enumerate(offsets)):
                yield own[0], total
            else:
                yield from ((point, total.lane(position)) for position, point in enumerate(own))

    def _key(self, expression: Expression, point: Point) -> Any:
        return expression, *[point[axis] for axis in self.axes_of(expression)]

    def _value(self, expression: Expression, point: Point) -> Register:
        """A scalar unless the expression varies along the vector."""
        if isinstance(expression, Number):
            return self.builder.number(expression.value, expression.dtype)
        if (key := self._key(expression, point)) not in self.known:
            self.known[key] = self._computed(expression, point)
        return self.known[key]

    def _computed(self, expression: Apply | Element | Position, point: Point) -> Register:
        if isinstance(expression, Element):
            return self._load(expression, point)
        if isinstance(expression, Position):
            own = self._each_lane(point) if expression.at.stride(self.blocking.vector or "") != 0 else [point]
            offsets = [self.scope.size(self._offset(expression.at, one)) for one in own]
            return self.builder.vector(offsets, "int64") + self._counted(expression.at)
        operands = [self._value(operand, point) for operand in expression.operands]
        if expression.op == "astype":
            return operands[0].astype(expression.dtype)
        lanes = max(operand.lanes for operand in operands)
        return ELEMENTWISE[expression.op](*[operand.spread(lanes) for operand in operands])

    def _each_lane(self, point: Point) -> list[Point]:
        vector = self.blocking.vector
        assert vector is not None
        return [{**point, vector: _Piece(point[vector].offset + lane)} for lane in range(point[vector].width)]

    def _is_scattered(self, element: Element, point: Point) -> bool:
        vector = self.blocking.vector or ""
        is_shifted = element.shift is not None and vector in self.axes_of(element.shift)
        return self._width(point) > 1 and (is_shifted or element.at.stride(vector) not in (0, 1))

    def _load(self, element: Element, point: Point, lanes: int = 1) -> Register:
        if (width := self._width(point)) > 1 and is_every_other(element, self.blocking.vector):
            # The two overlap by one element, so that the second ends with the last that is wanted.
            first = self._address(element, point)
            low, high = (
                self.builder.load(self.builder.at(first, at, element.dtype), element.dtype, width)
                for at in (0, width - 1)
            )
            return low.shuffled([at + (at >= width) for at in range(0, 2 * width, 2)], high)
        if self._is_scattered(element, point):
            if (turned := self._transposed_load(element, point)) is not None:
                return turned
            return self.builder.vector([self._load(element, one) for one in self._each_lane(point)], element.dtype)
        lanes = self._width(point) if element.at.stride(self.blocking.vector or "") != 0 else lanes
        return self.builder.load(self._address(element, point), element.dtype, lanes)

    def _transposed_load(self, element: Element, point: Point) -> Register | None:
        """Where the body also covers the four elements beside each lane's, all are loaded at once and transposed."""
        axis, width = transposing_axis(element, self.nest), self._width(point)
        if axis is None or axis not in point or width % 4:
            return None
        pieces = self.block[axis].pieces
        beside = pieces[pieces.index(point[axis]) // 4 * 4 :][:4]
        if len(beside) < 4:
            return None
        rows = [self._address(element, one) for one in self._each_lane({**point, axis: beside[0]})]
        lines = transposed([self.builder.load(row, element.dtype, 4) for row in rows])
        self.known |= {self._key(element, {**point, axis: own}): line for own, line in zip(beside, lines, strict=True)}
        return lines[beside.index(point[axis])]

    def _store(self, element: Element, point: Point, value: Register) -> None:
        if not self._is_scattered(element, point):
            return self.builder.store(self._address(element, point), value)
        for lane, one in enumerate(self._each_lane(point)):
            self.builder.store(self._address(element, one), value.lane(lane))
        return None

    def _address(self, element: Element, point: Point) -> Register:
        builder, key = self.builder, (element.buffer, element.at.terms)
        if key not in self.bases:
            self.bases[key] = builder.at(self.starts[self._origin(element)], self._counted(element.at), element.dtype)
        base = self.bases[key]
        base = base if element.shift is None else builder.at(base, self._value(element.shift, point), element.dtype)
        return builder.at(base, self.scope.size(self._offset(element.at, point)), element.dtype)

    def _counted(self, index: Index, outer: Mapping[str, Register] | None = None) -> Operand:
        """The part of an index that the counters of the nest's loops give, or else the `outer` ones."""
        counters = {axis: span.counter for axis, span in self.block.items()} if outer is None else outer
        terms = [counter * self.scope.size(stride) for axis, stride in index.terms if (counter := counters.get(axis))]
        return functools.reduce(Register.__add__, terms) if terms else 0

    def _offset(self, index: Index, point: Point) -> Size:
        return sum([point[axis].offset * stride for axis, stride in index.terms if axis in point], index.constant)
