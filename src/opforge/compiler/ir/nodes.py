"""Statements over buffers. Each one runs for all values of its named axes:

    for i < 64, lane < 8:  t3[lane] += state0[8*i + lane] * x1[i]

Broadcasts, transposes and slices are only index arithmetic. A product is a multiplication and a sum.
"""

import enum
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from opforge.compiler.analysis.sweeps import Port
from opforge.core import dims
from opforge.core.dims import Size

# The axis of a tile's lanes, and that of the steps in a chunk.
LANE, STEP = "lane", "step"
# The most steps in a chunk, the steps in this one, and the lanes that hold real entries.
CHUNK, STEPS, REAL_LANES = map(dims.symbol, ("chunk", "steps", "real_lanes"))

# A buffer of up to this many elements may live in registers.
SMALL_BUFFER = 256

Axes: TypeAlias = tuple[tuple[str, Size], ...]


class Phase(enum.IntEnum):
    """When a statement runs.

    ONCE
    for each tile:
        START
        for each chunk: { BEFORE;  for each step: REPLAY;  for each step: STEP;  AFTER }
        END
    """

    ONCE = enum.auto()
    START = enum.auto()
    BEFORE = enum.auto()
    REPLAY = enum.auto()
    STEP = enum.auto()
    AFTER = enum.auto()
    END = enum.auto()


IN_CHUNK = (Phase.BEFORE, Phase.REPLAY, Phase.STEP, Phase.AFTER)


class Index(NamedTuple):
    """A constant plus a multiple of each named axis."""

    terms: tuple[tuple[str, Size], ...] = ()
    constant: Size = 0

    @staticmethod
    def along(axis: str, stride: Size = 1) -> "Index":
        return Index(((axis, stride),))

    def plus(self, other: "Index") -> "Index":
        terms = dict(self.terms)
        for axis, stride in other.terms:
            terms[axis] = terms.get(axis, 0) + stride
        return Index(tuple(sorted(item for item in terms.items() if item[1] != 0)), self.constant + other.constant)

    def times(self, factor: Size, then_add: Size = 0) -> "Index":
        return Index(tuple([(axis, stride * factor) for axis, stride in self.terms]), self.constant * factor + then_add)

    def stride(self, axis: str) -> Size:
        return next((stride for own, stride in self.terms if own == axis), 0)

    def renamed(self, names: Mapping[str, str | None]) -> "Index":
        """An axis that is renamed to None is dropped."""
        terms = [(names.get(axis, axis), stride) for axis, stride in self.terms]
        return Index(tuple(sorted([(axis, stride) for axis, stride in terms if axis])), self.constant)


@dataclass(eq=False)
class Buffer:
    """`size` elements, or that many in each of its `slots`: a chunk's steps, and for a replayed state one more."""

    name: str
    dtype: str
    size: Size
    slots: Size | None = None

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def pitch(self) -> Size:
        """The elements from one slot to the next. A large power of two would put all slots in one set of a cache."""
        is_aliased = isinstance(self.size, int) and self.size * self.itemsize % 1024 == 0
        return self.size + 64 // self.itemsize if is_aliased else self.size

    @property
    def nbytes(self) -> Size:
        return (self.size if self.slots is None else self.pitch * self.slots) * self.itemsize


class Number(NamedTuple):
    """The bytes of a number, which tell -0.0 from 0.0 and make NaN equal to itself."""

    data: bytes
    dtype: str

    @staticmethod
    def of(value: float, dtype: str) -> "Number":
        return Number(np.array(value, dtype).tobytes(), dtype)

    @property
    def value(self) -> float:
        number: float = np.frombuffer(self.data, self.dtype).item()
        return number


class Position(NamedTuple):
    """The value of an index."""

    at: Index

    @property
    def dtype(self) -> str:
        return "int64"


class Element(NamedTuple):
    """An element of a buffer. `shift` is a further offset that depends on data, and is known to stay inside."""

    buffer: Buffer
    at: Index
    shift: "Element | None" = None

    @property
    def dtype(self) -> str:
        return self.buffer.dtype


@dataclass(frozen=True, eq=False)
class Apply:
    """One of the elementwise operators, or "astype"."""

    op: str
    operands: tuple["Expression", ...]
    dtype: str


Expression: TypeAlias = Number | Position | Element | Apply


def parts(expression: Expression) -> Iterator[Expression]:
    """The expression and all that it is made of."""
    yield expression
    if isinstance(expression, Apply):
        for operand in expression.operands:
            yield from parts(operand)
    elif isinstance(expression, Element) and expression.shift is not None:
        yield from parts(expression.shift)


def reindexed(expression: Expression, change: Callable[[Element | Position], Element | Position]) -> Expression:
    if isinstance(expression, Apply):
        return Apply(expression.op, tuple([reindexed(x, change) for x in expression.operands]), expression.dtype)
    if isinstance(expression, Element) and expression.shift is not None:
        shift = reindexed(expression.shift, change)
        assert isinstance(shift, Element)
        return change(expression._replace(shift=shift))
    return expression if isinstance(expression, Number) else change(expression)


def axes_of(expression: Expression) -> frozenset[str]:
    indexed = [part for part in parts(expression) if isinstance(part, Element | Position)]
    return frozenset([axis for part in indexed for axis, _ in part.at.terms])


@dataclass(frozen=True, eq=False)
class Statement:
    """`target = value`, or with `combine` the reduction of `value` over the axes that the target lacks.

    A reduction that `continues` starts from what the target holds. Along a `serial` axis, the value reads what the
    statement wrote just before.
    """

    target: Element
    value: Expression
    axes: Axes
    combine: str | None = None
    continues: bool = False
    serial: str | None = None
    phase: Phase | None = None

    @functools.cached_property
    def loads(self) -> tuple[Element, ...]:
        read = (*parts(self.value), *(parts(self.target.shift) if self.target.shift else ()))
        return tuple(dict.fromkeys(part for part in read if isinstance(part, Element)))

    @functools.cached_property
    def reduced(self) -> frozenset[str]:
        return frozenset(dict(self.axes)) - axes_of(self.target) if self.combine else frozenset()

    def reindexed(self, change: Callable[[Element | Position], Element | Position]) -> tuple[Element, Expression]:
        """The target and the value, with each element and position changed."""
        target = reindexed(self.target, change)
        assert isinstance(target, Element)
        return target, reindexed(self.value, change)


class Transfer(NamedTuple):
    """A copy between a port's array and a buffer, at the start of a phase or at its end. `slot` is the buffer's."""

    port: Port
    buffer: Buffer
    phase: Phase
    slot: Size = 0


@dataclass
class TileProgram:
    """`fault` takes the number of one of the `problems` that has occurred, counted from 1."""

    statements: list[Statement] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    fault: Buffer = field(default_factory=lambda: Buffer("fault", "int32", 1))
    problems: list[str | None] = field(default_factory=list)


@dataclass(eq=False)
class Nest:
    """Statements with the same axes, which run in turn for each index. Nothing else reads its `private` buffers."""

    phase: Phase
    axes: Axes
    statements: list[Statement]
    private: set[Buffer] = field(default_factory=set)
