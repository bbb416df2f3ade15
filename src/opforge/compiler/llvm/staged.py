"""The loops of one pass of a staged program, as a module of LLVM IR.

`work(frame, first, last)` runs the loop that the frame names, on the rows from `first` to `last`. A loop reads its
width and offsets from a table, so the text holds no size, and loops that differ only in those are one function.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from opforge.compiler.staged.blocks import PASSING, REDUCING, Block, value_of
from opforge.compiler.staged.memory import FRAME_LOOP, FRAME_PLACES, FRAME_TABLE, FRAME_TRAINING, Place, Spot
from opforge.compiler.staged.program import Program
from opforge.compiler.staged.stages import Loop, Store
from opforge.compiler.vectors.builder import Builder, Register, module_text
from opforge.compiler.vectors.functions import COMBINING, ELEMENTWISE

# A reduction's value for no units, and how it takes in more.
_REDUCTIONS = {"sum": (0.0, COMBINING["add"]), "max": (-math.inf, COMBINING["maximum"])}
_PARAMETERS = ("ptr", "int64", "int64")


class Source(NamedTuple):
    """`calls` has, for each loop, the number of its function and its table: its width, then offsets."""

    text: str
    calls: list[tuple[int, list[int]]]


def loops_source(program: Program, backward: bool, dtype: str, lanes: int) -> Source:
    declarations, numbers, calls = set[str](), dict[str, int](), []
    for loop in program.loops(backward):
        writer = _Writer(Builder("loop", _PARAMETERS, declarations), loop, program.numbers, dtype, lanes)
        calls.append((numbers.setdefault(writer.function(), len(numbers)), writer.table))
    functions = [text.replace("@loop(", f"@loop{number}(", 1) for text, number in numbers.items()]
    entries = ", ".join(f"ptr @loop{number}" for number in numbers.values())
    work = Builder("work", _PARAMETERS, declarations)
    number = _word(work.parameters[0], FRAME_LOOP)
    work.run(work.load(work.at(Register(work, "@loops", "ptr"), number, "ptr"), "ptr"), *work.parameters)
    table = f"@loops = internal constant [{len(numbers)} x ptr] [{entries}]"
    return Source(module_text([*functions, table, work.finish()], declarations), calls)


def _word(table: Register, position: int, dtype: str = "int64") -> Register:
    return table.builder.load(table.builder.at(table, position, "int64"), dtype)


class _Writer:
    """For each row: its numbers, then the loop over its units, then the results of its reductions.

    Slots have room for whole vectors, so the last vector of a row runs past its width.
    """

    def __init__(self, builder: Builder, loop: Loop, numbers: Mapping[Block, Spot], dtype: str, lanes: int) -> None:
        self.builder, self.loop, self.dtype, self.lanes = builder, loop, dtype, lanes
        self.loads = {block: numbers[block] for block in loop.blocks if block in numbers} | loop.loads
        self.table = [loop.width]
        self.values: dict[Block, Register] = {}
        self.lines: dict[Place, Register] = {}
        frame = builder.parameters[0]
        self.offsets, self.is_training = _word(frame, FRAME_TABLE, "ptr"), _word(frame, FRAME_TRAINING).astype("bool")
        self.width = _word(self.offsets, 0)

    def function(self) -> str:
        builder, loop, (frame, first, last) = self.builder, self.loop, self.builder.parameters
        spots = [*self.loads.values(), *[store.spot for stores in loop.stores.values() for store in stores]]
        reductions = [block for block in loop.blocks if block.op in REDUCING and block not in self.loads]
        with builder.loop(first, last) as row:
            for place in sorted({spot.place for spot in spots}):
                start, pitch = _word(frame, FRAME_PLACES + 2 * place, "ptr"), _word(frame, FRAME_PLACES + 2 * place + 1)
                self.lines[place] = builder.at(start, row * pitch, self.dtype)
            scalars = [block for block in loop.blocks if block.width is None and block not in reductions]
            for block in scalars:
                self._evaluate(block, 0)
            for block in scalars:
                self.values[block] = self._number(block).spread(self.lanes)
            totals = {
                b: builder.variable(builder.number(_REDUCTIONS[b.op][0], self.dtype, self.lanes)) for b in reductions
            }
            with builder.loop(0, self.width, self.lanes) as unit:
                for block in loop.blocks:
                    if block.width:
                        self._evaluate(block, unit)
                    elif block in totals:
                        neutral, combine = _REDUCTIONS[block.op]
                        term = builder.select(self._is_real(unit), self._number(block.args[0]), neutral)
                        totals[block].value = combine(totals[block].value, term)
            for block, total in totals.items():
                self.values[block] = _across_lanes(block.op, total.value)
                self._store_all(block, 0)
        return builder.finish()

    def _evaluate(self, block: Block, unit: Register | int) -> None:
        if block in self.loads:
            value = self.builder.load(self._at(self.loads[block], unit), self.dtype, self.lanes if block.width else 1)
        elif block.op == "number":
            value = self.builder.number(value_of(block), self.dtype)
        elif block.op in PASSING:
            value = self.values[block.args[0]]
        else:
            truths = len(block.args) if block.op.startswith("logical_") else int(block.op == "where")
            operands = [self.values[arg].astype("bool") for arg in block.args[:truths]]
            value = ELEMENTWISE[block.op](*operands, *map(self._number, block.args[truths:]))
        self.values[block] = value
        self._store_all(block, unit)

    def _number(self, block: Block) -> Register:
        """A block's value, with a bool as 0 or 1."""
        value = self.values[block]
        return value if value.is_float else self.builder.select(value, self.builder.number(1, self.dtype), 0)

    def _store_all(self, block: Block, unit: Register | int) -> None:
        for store in self.loop.stores.get(block, ()):
            if store.only_training:
                with self.builder.when(self.is_training):
                    self._store(store, self._number(block), unit)
            else:
                self._store(store, self._number(block), unit)

    def _store(self, store: Store, value: Register, unit: Register | int) -> None:
        builder, at = self.builder, self._at(store.spot, unit)
        if store.adds:
            value = builder.load(at, self.dtype, self.lanes) + value
        if store.exact:
            stored = builder.variable(value)
            with builder.when(self.width - unit < self.lanes, rarely=True):
                stored.value = builder.select(self._is_real(unit), value, builder.load(at, self.dtype, self.lanes))
            value = stored.value
        builder.store(at, value)

    def _is_real(self, unit: Register | int) -> Register:
        """Which lanes lie within the width."""
        left = self.builder.intrinsic("smin", self.width - unit, self.lanes)
        return self.builder.vector(range(self.lanes), "int32") < left.astype("int32")

    def _at(self, spot: Spot, unit: Register | int) -> Register:
        """An offset is read where it is used: a loop has more of them than the processor has registers."""
        builder = self.builder
        self.table.append(spot.offset)
        start = builder.at(self.lines[spot.place], unit, self.dtype)
        return builder.at(start, _word(self.offsets, len(self.table) - 1), self.dtype)


def _across_lanes(op: str, x: Register) -> Register:
    while half := x.lanes // 2:
        x = _REDUCTIONS[op][1](x.shuffled(range(half)), x.shuffled(range(half, 2 * half)))
    return x
