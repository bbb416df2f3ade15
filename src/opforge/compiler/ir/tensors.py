"""The core operators on a tile. A tensor is a function from an index to an expression until it has to be stored."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opforge.compiler.analysis.canonical import POINTWISE, REDUCTIONS
from opforge.compiler.ir.nodes import (
    LANE,
    REAL_LANES,
    Apply,
    Axes,
    Buffer,
    Element,
    Expression,
    Index,
    Number,
    Position,
    Statement,
    TileProgram,
    axes_of,
    reindexed,
)
from opforge.core import dims
from opforge.core.dims import Size
from opforge.core.types import Shape, replace_axis
from opforge.ops.loops.bodies import usual_size
from opforge.ops.slicing import slice_span

At = tuple[Index, ...]

# Past these limits an expression is cut and a chain of views is merged, so that no pass recurses far.
_LONGEST, _MOST_VIEWS = 48, 24
_COMBINES = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


@dataclass(frozen=True)
class Tensor:
    """`lanes` is 1 for a value that is the same in all lanes. `cost` counts the operations behind each element.

    `start` is the first element of a tensor that lies in a buffer in its own order, with the lanes innermost. `views`
    counts those that an index passes through.
    """

    shape: Shape
    lanes: int
    dtype: str
    at: Callable[[At], Expression]
    cost: int = 0
    start: Element | None = None
    views: int = 0

    @property
    def size(self) -> Size:
        return dims.product(self.shape) * self.lanes

    def view(self, shape: Shape, source: Callable[[At], Sequence[Index]]) -> "Tensor":
        read, views = (self.at, self.views) if self.views < _MOST_VIEWS else (_without_views(self), 0)
        return Tensor(shape, self.lanes, self.dtype, lambda at: read(tuple(source(at))), self.cost, views=views + 1)


@dataclass(frozen=True)
class Reduction:
    """A tensor that is `term(at, inner)`, combined over the sizes in `over`, and over the lanes if `lanes` is fewer."""

    shape: Shape
    lanes: int
    dtype: str
    combine: str
    over: Shape
    term_lanes: int
    term: Callable[[At, At], Expression]


def _without_views(x: Tensor) -> Callable[[At], Expression]:
    """`x.at`, as one substitution into its expression."""
    names = [f"view{dim}" for dim in range(len(x.shape))]
    expression = x.at(tuple(map(Index.along, names)))

    def substituted(index: Index, at: At) -> Index:
        result = index.renamed(dict.fromkeys(names))
        for name, position in zip(names, at, strict=True):
            result = result.plus(position.times(index.stride(name)))
        return result

    return lambda at: reindexed(expression, lambda own: own._replace(at=substituted(own.at, at)))


def in_buffer(start: Element, shape: Shape, lanes: int) -> Tensor:
    def at(index: At) -> Element:
        flat = Index()
        for position, size in zip(index, shape, strict=True):
            flat = flat.times(size).plus(position)
        flat = flat.times(lanes).plus(Index.along(LANE)) if lanes > 1 else flat
        return start._replace(at=start.at.plus(flat))

    return Tensor(shape, lanes, start.dtype, at, start=start)


def filled(number: Expression, shape: Shape = (), lanes: int = 1) -> Tensor:
    return Tensor(shape, lanes, number.dtype, lambda at: number)


def named_axes(shape: Shape, lanes: int = 1, prefix: str = "i") -> tuple[At, Axes]:
    """An index over `shape`, and its axes. One of size 1 needs none."""
    index = tuple([Index() if size == 1 else Index.along(f"{prefix}{dim}") for dim, size in enumerate(shape)])
    axes = [(f"{prefix}{dim}", size) for dim, size in enumerate(shape) if size != 1]
    return index, (*axes, *([(LANE, lanes)] if lanes > 1 else []))


def element_of(tensor: Tensor, at: At) -> Element:
    element = tensor.at(at)
    assert isinstance(element, Element)
    return element


def neutral(combine: str, dtype: str) -> Number:
    if combine in ("add", "multiply"):
        return Number.of(1 if combine == "multiply" else -0.0 if dtype[0] == "f" else 0, dtype)
    low, high = (-math.inf, math.inf) if dtype[0] == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return Number.of(low if combine == "maximum" else high, dtype)


def broadcast_index(x: Tensor, at: At) -> At:
    own = at[len(at) - len(x.shape) :]
    return tuple([Index() if size == 1 else position for position, size in zip(own, x.shape, strict=True)])


def _with(at: At, axis: int, *positions: Index) -> At:
    return (*at[:axis], *positions, *at[axis + 1 :])


class TensorWriter:
    """Adds statements to `program`. An operator's method takes the result's shape and lanes, then the operands."""

    def __init__(self, program: TileProgram, checks: bool) -> None:
        self.program, self.checks = program, checks
        self._count = 0

    def new(self, shape: Shape, lanes: int, dtype: str, name: str = "t") -> Tensor:
        self._count += 1
        buffer = Buffer(f"{name}{self._count}", dtype, dims.product(shape) * lanes)
        return in_buffer(Element(buffer, Index()), shape, lanes)

    def assign(self, target: Tensor, value: Tensor, **options: Any) -> Tensor:
        at, axes = named_axes(target.shape, target.lanes)
        if 0 not in target.shape:
            self.program.statements.append(Statement(element_of(target, at), value.at(at), axes, **options))
        return target

    def stored(self, x: Tensor) -> Tensor:
        return x if x.start is not None else self.copied(x)

    def copied(self, x: Tensor) -> Tensor:
        return self.assign(self.new(x.shape, x.lanes, x.dtype), x)

    def computed(self, x: Tensor) -> Tensor:
        """A tensor whose elements cost nothing to read again."""
        return self.stored(x) if x.cost else x

    def reduce_into(self, target: Tensor, reduction: Reduction, **options: Any) -> Tensor:
        (at, axes), (inner, summed) = named_axes(target.shape), named_axes(reduction.over, reduction.term_lanes, "k")
        value = reduction.term(at, inner)
        statement = Statement(element_of(target, at), value, (*axes, *summed), reduction.combine, **options)
        self.program.statements.append(statement)
        return target

    def finished(self, x: Tensor | Reduction) -> Tensor:
        if isinstance(x, Tensor):
            return self.stored(x) if x.cost > _LONGEST else x
        if 0 in x.over:
            return filled(neutral(x.combine, x.dtype), x.shape, x.lanes)
        if (factored := _factored(x)) is None:
            return self.reduce_into(self.new(x.shape, x.lanes, x.dtype), x)
        return self.pointwise("multiply", x.shape, x.lanes, x.dtype, self.finished(factored[0]), factored[1])

    def applied(
        self, op: str, shape: Shape, lanes: int, dtype: str, operands: Sequence[Tensor], attrs: Mapping[str, Any]
    ) -> Tensor | Reduction:
        result: Tensor | Reduction
        if op in REDUCTIONS:
            result = self.reduce(op, shape, lanes, *operands, **attrs)
        elif op in POINTWISE and not hasattr(self, op):
            result = self.pointwise(op, shape, lanes, dtype, *operands)
        else:
            result = getattr(self, op)(shape, lanes, *operands, **attrs)
        return result

    def pointwise(self, op: str, shape: Shape, lanes: int, dtype: str, *operands: Tensor) -> Tensor:
        size = dims.product(shape) * lanes
        xs = [x if x.size == size else self.computed(x) for x in operands]

        def at(index: At) -> Expression:
            return Apply(op, tuple([x.at(broadcast_index(x, index)) for x in xs]), dtype)

        return Tensor(shape, lanes, dtype, at, 1 + sum(x.cost for x in xs), views=max(x.views for x in xs))

    def _like(self, x: Tensor, op: str, *operands: Tensor | float, dtype: str | None = None) -> Tensor:
        own = next(item.dtype for item in operands[::-1] if isinstance(item, Tensor))
        tensors = [item if isinstance(item, Tensor) else filled(Number.of(item, own)) for item in operands]
        return self.pointwise(op, x.shape, x.lanes, dtype or own, *tensors)

    def broadcast_to(self, shape: Shape, lanes: int, x: Tensor, /, **unused: Any) -> Tensor:
        x = x if x.size == dims.product(shape) * lanes else self.computed(x)
        is_same = (x.shape, x.lanes) == (shape, lanes)
        return x if is_same else replace(x.view(shape, lambda at: broadcast_index(x, at)), lanes=lanes)

    def transpose(self, shape: Shape, lanes: int, x: Tensor, *, axes: Sequence[int]) -> Tensor:
        if (moved := [axis for axis in axes if x.shape[axis] != 1]) == sorted(moved):
            return self.reshape(shape, lanes, x)
        return x.view(shape, lambda at: [at[axes.index(dim)] for dim in range(len(axes))])

    def reshape(self, shape: Shape, lanes: int, x: Tensor, /, **unused: Any) -> Tensor:
        """Splitting an axis is index arithmetic. Merging axes needs the elements in their order."""
        if x.start is None and (groups := _split_axes(x.shape, shape)) is not None:

            def source(at: At) -> list[Index]:
                merged = []
                for group in groups:
                    merged.append(Index())
                    for dim in group:
                        merged[-1] = merged[-1].times(shape[dim]).plus(at[dim])
                return merged

            return x.view(shape, source)
        start = self.stored(x).start
        assert start is not None
        return in_buffer(start, shape, lanes)

    def slice(self, shape: Shape, lanes: int, x: Tensor, *, start: Any, stop: Any, step: int, axis: int) -> Tensor:
        first, _ = slice_span(x.shape[axis], start, stop, step)
        return x.view(shape, lambda at: _with(at, axis, at[axis].times(step, first)))

    def reverse(self, shape: Shape, lanes: int, x: Tensor, *, axes: Sequence[int]) -> Tensor:
        return x.view(shape, lambda at: [i.times(-1, shape[d] - 1) if d in axes else i for d, i in enumerate(at)])

    def concat(self, shape: Shape, lanes: int, *pieces: Tensor, axis: int) -> Tensor:
        whole, first = self.new(shape, lanes, pieces[0].dtype), 0
        for piece in pieces:
            self.assign(window(whole, piece.shape, {axis: first}), piece)
            first += piece.shape[axis]  # type: ignore[assignment]
        return whole

    def pad(self, shape: Shape, lanes: int, x: Tensor, value: Tensor, *, widths: Sequence[Shape]) -> Tensor:
        whole, value = self.new(shape, lanes, x.dtype), self.computed(value)
        for axis, (before, after) in enumerate(widths):
            for first, count in ((0, before), (shape[axis] - after, after)):
                border = replace_axis(shape, axis, count)
                self.assign(window(whole, border, {axis: first}), self.broadcast_to(border, lanes, value))
        self.assign(window(whole, x.shape, {axis: pair[0] for axis, pair in enumerate(widths)}), x)
        return whole

    def cumulative_sum(self, shape: Shape, lanes: int, x: Tensor, *, axis: int) -> Tensor:
        whole, first, rest = self.new(shape, lanes, x.dtype), replace_axis(shape, axis, 1), shape[axis] - 1
        self.assign(window(whole, first, {}), window(x, first, {}))
        earlier, later, terms = (
            window(y, replace_axis(shape, axis, rest), {axis: at}) for y, at in ((whole, 0), (whole, 1), (x, 1))
        )
        self.assign(later, self._like(later, "add", earlier, terms), serial=f"i{axis}")
        return whole

    def reduce(self, op: str, shape: Shape, lanes: int, x: Tensor, *, axes: Sequence[int], keepdims: bool) -> Any:
        over = tuple([x.shape[axis] for axis in axes])

        def source(at: At, inner: At) -> At:
            kept, own = iter([i for dim, i in enumerate(at) if not keepdims or dim not in axes]), dict(zip(axes, inner))  # noqa: B905
            return tuple([own[dim] if dim in own else next(kept) for dim in range(len(x.shape))])

        if x.lanes == lanes and all(size == 1 for size in over):
            return x.view(shape, lambda at: source(at, (Index(),) * len(axes)))
        return Reduction(shape, lanes, x.dtype, _COMBINES[op], over, x.lanes, lambda at, inner: x.at(source(at, inner)))

    def matmul(self, shape: Shape, lanes: int, a: Tensor, b: Tensor) -> Tensor | Reduction:
        depth, term_lanes = a.shape[-1], max(a.lanes, b.lanes)
        a, b = (x if x.size == dims.product(shape) * depth * term_lanes else self.computed(x) for x in (a, b))

        def term(at: At, inner: At) -> Expression:
            left, right = (*at[:-1], *inner), (*at[:-2], *inner, at[-1])
            return Apply("multiply", (a.at(broadcast_index(a, left)), b.at(broadcast_index(b, right))), a.dtype)

        if depth == 1 and term_lanes == lanes:
            return Tensor(shape, lanes, a.dtype, lambda at: term(at, (Index(),)), 1 + a.cost + b.cost)
        return Reduction(shape, lanes, a.dtype, "add", (depth,), term_lanes, term)

    def take(self, shape: Shape, lanes: int, table: Tensor, indices: Tensor, *, axis: int) -> Tensor:
        return replace(self._indexed(self.stored(table), indices, axis), lanes=lanes, cost=int(indices.lanes > 1))

    def scatter_add(
        self, shape: Shape, lanes: int, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int
    ) -> Tensor:
        return self.scatter_into(self.copied(x), indices, updates, axis)

    def scatter_into(self, table: Tensor, indices: Tensor, updates: Tensor, axis: int, **options: Any) -> Tensor:
        entries = replace(self._indexed(table, indices, axis), lanes=updates.lanes)
        self.assign(entries, updates, combine="add", continues=True, **options)
        return table

    def _indexed(self, table: Tensor, indices: Tensor, axis: int) -> Tensor:
        """The entries of a stored table. An index outside it is a fault, and reads the first."""
        count, rank = filled(Position(Index((), table.shape[axis]))), len(indices.shape)
        given = self.computed(self._like(indices, "astype", indices, dtype="int64"))
        if indices.dtype[0] == "i":
            is_negative = self._like(given, "less", given, 0, dtype="bool")
            given = self.stored(self._like(given, "where", is_negative, self._like(given, "add", given, count), given))
        unsigned = [self._like(x, "astype", x, dtype="uint64") for x in (given, count)]
        is_inside = self.stored(self._like(given, "less", *unsigned, dtype="bool"))
        self._require(is_inside, None)
        stride = filled(Position(Index((), dims.product(table.shape[axis + 1 :]) * table.lanes)))
        shifts = self.stored(self._like(given, "where", is_inside, self._like(given, "multiply", given, stride), 0))

        def at(index: At) -> Element:
            entry = element_of(table, (*index[:axis], Index(), *index[axis + rank :]))
            return entry._replace(shift=element_of(shifts, index[axis : axis + rank]))

        return Tensor(replace_axis(table.shape, axis, *indices.shape), table.lanes, table.dtype, at)

    def checked(self, shape: Shape, lanes: int, x: Tensor, holds: Tensor, *, problem: str) -> Tensor:
        self._require(holds, problem)
        return self.broadcast_to(shape, lanes, x)

    def _require(self, holds: Tensor, problem: str | None) -> None:
        """None stands for an index that is out of range."""
        if self.checks:
            problems = self.program.problems
            problems += [] if problem in problems else [problem]
            numbers = (Number.of(number, "int32") for number in (0, problems.index(problem) + 1))
            at, axes = named_axes(holds.shape, holds.lanes)
            found, fault = Apply("where", (holds.at(at), *numbers), "int32"), Element(self.program.fault, Index())
            self.program.statements.append(Statement(fault, found, axes, "maximum", continues=True))

    def filled_as_zero(self, shape: Shape, lanes: int, x: Tensor) -> Tensor:
        if lanes == 1:
            return x
        places = [Apply("astype", (Position(at),), "int32") for at in (Index.along(LANE), Index((), REAL_LANES))]
        return self._like(x, "where", filled(Apply("less", tuple(places), "bool"), (), lanes), x, 0)

    def count(self, shape: Shape, lanes: int, x: Tensor, *, axes: Sequence[int]) -> Tensor:
        size = dims.product([x.shape[axis] for axis in axes])
        return filled(Apply("astype", (Position(Index((), size)),), x.dtype))


def _factored(x: Reduction) -> tuple[Reduction, Tensor] | None:
    """A sum of `(a * scale) * b` as the sum of `a * b`, and the scale, if that is the same for all terms."""
    (at, _), (inner, summed) = named_axes(x.shape), named_axes(x.over, x.term_lanes // x.lanes, "k")
    if x.combine != "add" or not summed:
        return None

    def factors(at: At, inner: At) -> list[Expression]:
        term = x.term(at, inner)
        return [leaf for operand in _factors(term) for leaf in _factors(operand)]

    found = factors(at, inner)
    free = [i for i, own in enumerate(found) if isinstance(own, Element) and axes_of(own).isdisjoint(dict(summed))]
    if len(found) != 3 or not free:
        return None

    def term(at: At, inner: At) -> Expression:
        return Apply("multiply", tuple([own for i, own in enumerate(factors(at, inner)) if i != free[0]]), x.dtype)

    return replace(x, term=term), Tensor(x.shape, x.lanes, x.dtype, lambda at: factors(at, inner)[free[0]])


def _factors(expression: Expression) -> tuple[Expression, ...]:
    return expression.operands if isinstance(expression, Apply) and expression.op == "multiply" else (expression,)


def usual_elements(x: Tensor | Reduction) -> int:
    return math.prod(map(usual_size, x.shape)) * x.lanes


def window(x: Tensor, shape: Shape, firsts: dict[int, Any]) -> Tensor:
    return x.view(shape, lambda at: [position.times(1, firsts.get(dim, 0)) for dim, position in enumerate(at)])


def _split_axes(old: Shape, new: Shape) -> list[list[int]] | None:
    """For each old axis, the new ones that it is split into. None if any are merged."""
    groups, rest = list[list[int]](), [dim for dim, size in enumerate(new) if size != 1]
    for size in old:
        groups.append([])
        while rest and dims.product([new[dim] for dim in groups[-1]]) != size:
            groups[-1].append(rest.pop(0))
        if dims.product([new[dim] for dim in groups[-1]]) != size:
            return None
    return groups
