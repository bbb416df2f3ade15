"""One statement as Triton source.

    for k < 17, i < 17: t[i] += a[17*k + i] * x[k]
 -> t_2 = tl.sum(tl.where(k < 17, a_0 * x_1[:, None], 0), 0)

A block's padding may hold anything, so every reduction, load and store masks it.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from opforge.compiler.ir.nodes import LANE, Apply, Buffer, Element, Expression, Index, Number, Position, Statement
from opforge.compiler.ir.tensors import neutral
from opforge.compiler.triton.resident.blocks import Blocks
from opforge.compiler.triton.resident.lines import Lines, Side, arranged
from opforge.compiler.triton.resident.memory import Memory, View
from opforge.compiler.triton.spellings import FLOAT_POWERS, POWERS, number_text, spelling, type_text
from opforge.core.dims import Size

_REDUCTIONS = {"add": "sum_along", "multiply": "product_along", "maximum": "max_along", "minimum": "min_along"}


@dataclass(frozen=True)
class _Block:
    """The `sides` of the values at hand, and the variable of each axis that is walked entry by entry."""

    sides: Mapping[str, Side]
    variables: Mapping[str, str]

    def only(self, axes: Collection[str]) -> "_Block":
        return _Block({axis: side for axis, side in self.sides.items() if axis in axes}, self.variables)

    def split(self, at: Index) -> tuple[Index, dict[str, Size]]:
        """What is the same all over the block, and the stride along each of its sides."""
        strides = {axis: stride for axis, stride in at.terms if axis in self.sides}
        return at.renamed({**self.variables, **dict.fromkeys(strides)}), strides

    @property
    def shape(self) -> list[int]:
        return [side.width for side in self.sides.values()]


class StatementWriter:
    """Of the lanes, those below `real_lanes` are real."""

    def __init__(self, statement: Statement, blocks: Blocks, memory: Memory, real_lanes: Size) -> None:
        self.statement, self.blocks, self.memory = statement, blocks, memory
        self.lines: Lines = memory.lines
        self.ends = {axis: real_lanes if axis == LANE else size for axis, size in statement.axes}
        self.starts = {axis: self.lines.new(f"{axis}_") for axis in blocks.loops}
        sides = {
            axis: Side(width, self.ends[axis], self.starts.get(axis, ""), axis == LANE)
            for axis, width in blocks.sides.items()
        }
        self.block = _Block(sides, {axis: name for axis, name in self.starts.items() if axis not in sides})
        self.kept = self.block.only(sides.keys() - statement.reduced)

    @property
    def writes(self) -> tuple[Buffer, View | None]:
        """With the view, if that is all that the statement writes."""
        target, is_cut = self.statement.target, self.starts.keys() - self.statement.reduced
        view = self.memory.view_of(target.buffer, *self.kept.split(target.at), self.kept.sides)
        return target.buffer, None if is_cut or target.shift else view

    def write(self) -> None:
        statement, target = self.statement, self.statement.target
        with self._loops([axis for axis in self.starts if axis not in statement.reduced], writes=True):
            if statement.serial in self.block.sides:
                value = self._running_sum()
            else:
                value = self._reduced() if statement.reduced else self._value(statement.value, self.block)
            if statement.continues:
                value = self._combined(self._value(target, self.kept), value)
            if target.shift is None:
                self.memory.write(target.buffer, *self.kept.split(target.at), self.kept.sides, value)
            else:
                base, strides, shift = self._shifted(target, self.kept)
                self.memory.scatter(target.buffer, base, strides, self.kept.sides, value, shift)

    @contextlib.contextmanager
    def _loops(self, axes: Sequence[str], writes: bool) -> Iterator[None]:
        """A turn of a loop that `writes` may read what the last one wrote."""
        if not axes:
            yield
            return
        statement, name = self.statement, self.starts[axes[0]]
        self.memory.settle([element.buffer for element in (statement.target, *statement.loads)])
        self.lines.add(f"{name} = 0")
        head = f"while {name} < {self.lines.size(self.ends[axes[0]])}:"
        with self.lines.under(head), self.memory.loop([self.writes] * writes):
            with self._loops(axes[1:], writes):
                yield
            if writes and (statement.serial or statement.target.shift):
                self.memory.settle([statement.target.buffer])
            self.lines.add(f"{name} += {self.blocks.sides.get(axes[0], 1)}")

    def _reduced(self) -> str:
        statement, lines, block = self.statement, self.lines, self.kept if self.blocks.is_dot else self.block
        assert statement.combine is not None
        first, loops = neutral(statement.combine, statement.value.dtype), [*self.starts.keys() & statement.reduced]
        if loops or self.blocks.is_dot:
            total = lines.new("total")
            lines.add(f"{total} = {self._whole(self._value(first, block), block)}")
            with self._loops(sorted(loops), writes=False):
                more = self._dot(total) if self.blocks.is_dot else self._combined(total, self._terms(first))
                lines.add(f"{total} = {more}")
        else:
            total = lines.named(self._whole(self._terms(first), block))
        for dim, axis in reversed(list(enumerate(block.sides))):
            if axis in statement.reduced:
                total = lines.named(f"{_REDUCTIONS[statement.combine]}({total}, {dim})")
        return total

    def _terms(self, first: Number) -> str:
        return self._masked(self._value(self.statement.value, self.block), self.block, first)

    def _dot(self, total: str) -> str:
        """Three products in TF32 are as exact as one in float32."""
        value, (rows, depth, columns) = self.statement.value, self.block.sides
        assert isinstance(value, Apply)
        operands = []
        for operand, axes in zip(value.operands, ((rows, depth), (depth, columns)), strict=True):
            block = self.block.only(axes)
            operands.append(
                self._whole(self._masked(self._value(operand, block), block, Number.of(0, "float32")), block)
            )
        return f'tl.dot({operands[0]}, {operands[1]}, {total}, input_precision="tf32x3")'

    def _running_sum(self) -> str:
        """`later = earlier + terms`, where each entry of `earlier` is the one before in `later`."""
        value, axis, block = self.statement.value, self.statement.serial or "", self.block
        assert isinstance(value, Apply)
        before = _Block(block.only(block.sides.keys() - {axis}).sides, {**block.variables, axis: self.starts.get(axis)})  # type: ignore[dict-item]
        earlier = self._whole(self._value(value.operands[0], before), before)
        terms = self._whole(self._value(value.operands[1], block), block)
        sums = f"sums_along({terms}, {list(block.sides).index(axis)})"
        return self.lines.named(f"{arranged(earlier, list(before.sides), list(block.sides))} + {sums}")

    def _masked(self, value: str, block: _Block, padding: Number) -> str:
        sides, reduced = list(block.sides.values()), self.statement.reduced
        masks = [
            mask for dim, axis in enumerate(block.sides) if axis in reduced for mask in self.lines.mask(sides, dim)
        ]
        if not masks:
            return value
        return self.lines.named(f"tl.where({' & '.join(masks)}, {value}, {self._value(padding, block)})")

    def _whole(self, value: str, block: _Block) -> str:
        return f"tl.broadcast_to({value}, {block.shape})" if block.sides else value

    def _combined(self, a: str, b: str) -> str:
        return self.lines.named(spelling(self.statement.combine or "", self.statement.value.dtype).format(a, b))

    def _value(self, x: Expression, block: _Block) -> str:
        """Emit the expression, and return the name that holds its value."""
        lines = self.lines
        if isinstance(x, Number):
            return lines.constant(number_text(x.value, x.dtype))
        if isinstance(x, Position):
            base, strides = block.split(x.at)
            terms = lines.terms(base, [(side, strides.get(axis)) for axis, side in block.sides.items()])
            return lines.named(" + ".join([self._value(Number.of(0, "int64"), block), *terms]))
        if isinstance(x, Element) and x.shift is None:
            return self.memory.read(x.buffer, *block.split(x.at), block.sides)
        if isinstance(x, Element):
            base, strides, shift = self._shifted(x, block)
            return self.memory.gather(x.buffer, base, strides, block.sides, shift)
        return lines.named(_applied(x).format(*[self._value(operand, block) for operand in x.operands]))

    def _shifted(self, x: Element, block: _Block) -> tuple[Index, dict[str, Size], str]:
        assert x.shift is not None
        base, strides = block.split(x.at)
        return base, dict.fromkeys(block.split(x.shift.at)[1], 0) | strides, self._value(x.shift, block)


def _applied(x: Apply) -> str:
    last = x.operands[-1]
    if x.op == "astype":
        return "{0} != 0" if x.dtype == "bool" else f"{{0}}.to({type_text(x.dtype)})"
    if x.op == "pow" and isinstance(last, Number):
        known: Mapping[float, str] = {**POWERS, **(FLOAT_POWERS if x.dtype.startswith("float") else {})}  # type: ignore[dict-item]
        return known.get(last.value) or spelling("pow", x.dtype)
    return spelling(x.op, last.dtype)
