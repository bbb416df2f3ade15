"""A cell's arithmetic for one row, on blocks of consecutive units.

Slices and joins cost nothing here: a value is a sequence of blocks, and a slice of a result is the same arithmetic on
slices of its operands, down to views of buffers. Equal blocks are one object. Bools are the numbers 0 and 1.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from opforge.core.dtypes import DType

# Slicing can multiply the operations of a cell, as `x[:, ::2]` does.
MAX_BLOCKS = 20000
# Other numbers reach the kernel as data, so that a new size or setting does not compile it again.
LITERALS = (0.0, 1.0, -1.0, 2.0, 0.5)
_LONG_ROW = 16


class TooLarge(Exception):
    """Why a cell is past what can be compiled."""


class Matrix(NamedTuple):
    """A rectangle of a weight, whose rows are `pitch` apart. A product may read it `transposed`."""

    weight: int
    dtype: DType
    pitch: int
    row: int
    column: int
    rows: int
    columns: int
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)

    @property
    def T(self) -> Matrix:
        return self._replace(transposed=not self.transposed)

    def part(self, axis: int, first: int, count: int) -> Matrix:
        if axis ^ self.transposed:
            return self._replace(column=self.column + first, columns=count)
        return self._replace(row=self.row + first, rows=count)


@dataclass(eq=False, slots=True)
class Buffer:
    """Consecutive elements in memory, one run per row.

    The driver provides "x", a "state", a "vector" of weights, "dy" and a state's cotangent, "dstate". A "product" is
    `bias + args[0] @ matrix`, and a "join" holds its `args` side by side.
    """

    kind: Literal["x", "state", "vector", "dy", "dstate", "product", "join"]
    width: int
    index: int = 0
    args: tuple[Block, ...] = ()
    matrix: Matrix | None = None
    bias: Block | None = None


@dataclass(eq=False, slots=True)
class Block:
    """`width` units of a row, or with a width of None one number per row.

    `op` is an elementwise operator, or one of: "view" of the buffer `args[0]` from the offset `detail`; the "number"
    `detail`; "spread" of one number over the units; the reductions "sum" and "max"; and "with_gradient_of", which is
    its first argument and passes its gradient to the second.
    """

    op: str
    width: int | None
    args: tuple[Any, ...] = ()
    detail: Any = None

    @property
    def units(self) -> int:
        assert self.width is not None
        return self.width

    @property
    def buffer(self) -> Buffer:
        buffer: Buffer = self.args[0]
        return buffer


Row: TypeAlias = tuple[Block, ...]
Item: TypeAlias = Block | Buffer
REDUCING = ("sum", "max")
# These have the value of their first argument.
PASSING = ("spread", "stop_gradient", "with_gradient_of")


class Builder:
    """Makes blocks and buffers. `order` numbers them so that each comes after its arguments."""

    def __init__(self) -> None:
        self.order: dict[Item, int] = {}
        self._made: dict[Any, Any] = {}
        self._offsets: dict[int, tuple[Row, list[int]]] = {}

    def given(self, kind: Any, width: int, index: int = 0) -> Row:
        return self.whole(self._keep((kind, index), Buffer(kind, width, index)))

    def whole(self, buffer: Buffer) -> Row:
        return (self._block("view", buffer.width, (buffer,), 0),) if buffer.width else ()

    def number(self, value: float, *, literal: bool = True) -> Block:
        """`detail` is the value, and whether source may spell it out."""
        return self._block("number", None, (), (float(value).hex(), literal and value in LITERALS))

    def spread(self, scalar: Block, width: int) -> Block:
        return self._block("spread", width, (scalar,))

    def zeros(self, width: int) -> Row:
        return (self.spread(self.number(0), width),) if width else ()

    def compute(self, op: str, *args: Block) -> Block:
        """An elementwise operator, on blocks of one width and on numbers."""
        width = next((arg.width for arg in args if arg.width is not None), None)
        args = tuple([arg.args[0] if arg.op == "spread" else arg for arg in args])
        if op == "add" and any(arg.op == "negative" for arg in args):
            first, second = sorted(args, key=lambda arg: arg.op == "negative")
            if first.op == "negative" and first.width == second.width:
                return self._widened(
                    self.compute("negative", self.compute("add", first.args[0], second.args[0])), width
                )
            return self._widened(self.compute("subtract", first, second.args[0]), width)
        neutral = {"add": 0, "multiply": 1}.get(op)
        kept = [arg for arg in args if not is_literal(arg, neutral)]
        if len(kept) < len(args):
            result = kept[0] if kept else args[0]
        else:
            result = self._block(op, width if any(arg.width for arg in args) else None, args)
        return self._widened(result, width)

    def _widened(self, block: Block, width: int | None) -> Block:
        return self.spread(block, width) if width and block.width is None else block

    def elementwise(self, op: str, *rows: Row) -> Row:
        return tuple([self.compute(op, *blocks) for blocks in self.aligned(rows)])

    def aligned(self, rows: Sequence[Row]) -> Iterable[Sequence[Block]]:
        """Rows of one width, cut wherever one of them is."""
        cuts = sorted({cut for row in rows for cut in offsets(row)})
        return [[self.cut(row, first, last)[0] for row in rows] for first, last in itertools.pairwise(cuts)]

    def cut(self, row: Row, first: int, last: int) -> Row:
        # A row of thousands of blocks is cut at each of them.
        if len(row) > _LONG_ROW and id(row) not in self._offsets:
            self._offsets[id(row)] = row, offsets(row)
        starts = self._offsets[id(row)][1] if len(row) > _LONG_ROW else offsets(row)
        met = range(max(bisect.bisect_right(starts, first) - 1, 0), min(bisect.bisect_left(starts, last), len(row)))
        return tuple(
            [self._narrow(row[k], max(first - starts[k], 0), min(last, starts[k + 1]) - starts[k]) for k in met]
        )

    def reduce(self, op: str, block: Block) -> Block:
        if block.op == "spread" and (op == "max" or block.width == 1):
            scalar: Block = block.args[0]
            return scalar
        if op == "sum" and block.op == "negative":
            return self.compute("negative", self.reduce(op, block.args[0]))
        return self._block(op, None, (block,))

    def total(self, blocks: Iterable[Block]) -> Block:
        """The sum of all units of these blocks. Those of one width are added first, which saves reductions."""
        by_width: dict[int | None, Block] = {}
        for block in blocks:
            by_width[block.width] = (
                self.compute("add", by_width[block.width], block) if block.width in by_width else block
            )
        result = self.number(0)
        for width, block in by_width.items():
            result = self.compute("add", result, block if width is None else self.reduce("sum", block))
        return result

    def join(self, row: Row, index: int = -1) -> Buffer:
        """The blocks side by side in memory. Joins that differ in `index` are apart, even with equal blocks."""
        buffer: Buffer = self._keep(("join", row, index), Buffer("join", offsets(row)[-1], index, row))
        return buffer

    def in_memory(self, row: Row) -> Block:
        """A view of a row that is not empty."""
        is_there = len(row) == 1 and row[0].op == "view" and row[0].buffer.kind != "vector"
        return row[0] if is_there else self.whole(self.join(row))[0]

    def product(self, row: Row, matrix: Matrix, bias: Row = ()) -> Row:
        """`bias` is nothing, or one view of a vector."""
        if not row or not matrix.shape[1]:
            return bias or self.zeros(matrix.shape[1])
        buffer = Buffer("product", matrix.shape[1], 0, (self.in_memory(row),), matrix, bias[0] if bias else None)
        return self.whole(self._keep(("product", buffer.args, matrix, bias), buffer))

    def _narrow(self, block: Block, first: int, last: int) -> Block:
        if last - first == block.width:
            return block
        pending = [block]
        # Not recursive, because a chain of operations can be longer than Python's stack.
        while pending:
            top = pending[-1]
            if top.op in ("view", "spread"):
                made = self._block(top.op, last - first, top.args, top.detail + first if top.op == "view" else None)
            elif missing := [arg for arg in top.args if arg.width and (arg, first, last) not in self._made]:
                pending += missing
                continue
            else:
                args = tuple([self._made[arg, first, last] if arg.width else arg for arg in top.args])
                made = self._block(top.op, last - first, args)
            self._made[pending.pop(), first, last] = made
        return made

    def _block(self, op: str, width: int | None, args: tuple[Any, ...], detail: Any = None) -> Block:
        block: Block = self._keep((op, width, args, detail), Block(op, width, args, detail))
        return block

    def _keep(self, key: Any, item: Item) -> Any:
        if key not in self._made:
            if len(self.order) >= MAX_BLOCKS:
                raise TooLarge(f"its slices cut it into more than {MAX_BLOCKS} operations")
            self._made[key], self.order[item] = item, len(self.order)
        return self._made[key]

    def needed_by(self, roots: Iterable[Item], known: Any = ()) -> list[Item]:
        """The roots and all that they are made from, in order. The search includes `known` items, and stops there."""
        found, pending = set(), list(roots)
        while pending:
            item = pending.pop()
            if item not in found:
                found.add(item)
                pending += () if item in known else item.args
        return sorted(found, key=self.order.__getitem__)


def offsets(row: Row) -> list[int]:
    """Where each block starts, and then the width of the row."""
    return list(itertools.accumulate((block.units for block in row), initial=0))


def value_of(number: Block) -> float:
    return float.fromhex(number.detail[0])


def is_literal(block: Block, value: float | None) -> bool:
    return block.op == "number" and block.detail[1] and value_of(block) == value
