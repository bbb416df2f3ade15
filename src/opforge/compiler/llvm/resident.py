"""A resident schedule as one function: the loops over tiles, chunks and steps, around its nests and moves."""

import enum
import itertools
from collections.abc import Iterable

from opforge.compiler.ir.nodes import CHUNK, REAL_LANES, STEP, STEPS, Buffer, Nest, Phase
from opforge.compiler.ir.tiles import MOST_TILED_AXES, open_symbol
from opforge.compiler.llvm.moves import Cursor, Move, set_word, word
from opforge.compiler.llvm.nests import Scope, write_nest
from opforge.compiler.schedule.blocking import Blocking
from opforge.compiler.schedule.resident import Schedule
from opforge.compiler.vectors.builder import Builder, Register, module_text


class Table(enum.IntEnum):
    """The kernel's first array. A move for each transfer follows from `MOVES` on, and then the open sizes.

    Its second array is the workspace, and then come those that the moves name. A part takes whole groups of tiles.
    """

    STEPS, CHUNK, GROUPS, GROUP_TILES, PART_BYTES, MOVER, LANE_AXIS, TILES = range(8)
    MOVES = TILES + MOST_TILED_AXES


# Some processors' own tuning schedules each block a second time, which takes a third of the compile time and gains
# nothing on a core that reorders instructions anyway.
_ATTRIBUTES = '"tune-cpu"="generic"'


def kernel_text(schedule: Schedule) -> str:
    return _KernelWriter(schedule).text()


class _Symbols(dict[str, Register]):
    """An open size is read where it is used. So the text is the same whether the graph had symbols or numbers."""

    def __init__(self, table: Register, first: int) -> None:
        self.table, self.first = table, first
        self[str(CHUNK)] = word(table.builder, table, Table.CHUNK)

    def __missing__(self, name: str) -> Register:
        position = next(position for position in itertools.count() if open_symbol(position).name == name)
        address = self.table.builder.at(self.table, self.first + position, "int64")
        return address.builder.assign(f"load i64, {address.typed}, !invariant.load !{{}}", "int64")


def _scope(schedule: Schedule, table: Register, workspace: Register, buffers: Iterable[Buffer]) -> Scope:
    """For a function that uses these buffers."""
    b, own = table.builder, set(buffers)
    scope = Scope(b, {}, _Symbols(table, Table.MOVES + Move.WORDS * len(schedule.program.transfers)), {})
    scope.addresses |= {x: b.at(workspace, scope.size(at)) for x, at in schedule.offsets.items() if x in own}
    scope.addresses |= {x: b.zeroed(int(x.nbytes)) for x in schedule.stack if x in own}
    return scope


class _KernelWriter:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.declarations, self.functions = schedule, set[str](), list[str]()
        b = self.builder = Builder("work", ["ptr", "int64", "int64"], self.declarations, _ATTRIBUTES)
        arrays, part, _ = b.parameters
        self.table, self.cursor = b.load(arrays, "ptr"), b.local(f"[{Cursor.WORDS} x i64]")
        self.workspace = b.at(b.load(b.at(arrays, 1, "ptr"), "ptr"), part * self._entry(Table.PART_BYTES))
        moved = [transfer.buffer for transfer in schedule.program.transfers]
        self.scope = _scope(
            schedule, self.table, self.workspace, moved if schedule.sections else [*schedule.offsets, *schedule.stack]
        )
        for position in range(Cursor.WORDS):
            set_word(b, self.cursor, position, 0)
        set_word(b, self.cursor, Cursor.ARRAYS, arrays)
        set_word(b, self.cursor, Cursor.PART, part)
        b.store(self.workspace, b.number(0, "int32"))

    def text(self) -> str:
        b, (_, part, parts) = self.builder, self.builder.parameters
        self._phase(Phase.ONCE)
        first, stop = ((self._entry(Table.GROUPS) * at + parts - 1) // parts for at in (part, part + 1))
        with b.loop(first * self._entry(Table.GROUP_TILES), stop * self._entry(Table.GROUP_TILES)) as tile:
            self._go_to(tile.opaque())
            self._phase(Phase.START)
            self._chunks()
            self._phase(Phase.END)
        return module_text([*self.functions, b.finish()], self.declarations)

    def _entry(self, position: int) -> Register:
        return word(self.builder, self.table, position)

    def _go_to(self, tile: Register) -> None:
        b, tiling = self.builder, self.schedule.tiling
        for position, axis in reversed(list(enumerate(tiling.axes))):
            count = self._entry(Table.TILES + position)
            tile, at = tile // count, tile % count
            set_word(b, self.cursor, Cursor.TILE + position, at)
            if axis is tiling.lanes:
                real = b.intrinsic("smin", self._entry(Table.LANE_AXIS) - at * tiling.width, tiling.width)
                self.scope.symbols[str(REAL_LANES)] = real
                set_word(b, self.cursor, Cursor.REAL_LANES, real)

    def _chunks(self) -> None:
        b, descends = self.builder, self.schedule.descends
        goes_back = descends != self.schedule.sweep.is_backward
        total, chunk = self._entry(Table.STEPS), self.scope.symbols[str(CHUNK)]
        count = (total + chunk - 1) // chunk
        with b.loop(0, count) as done:
            number = (count - 1 - done if goes_back else done).opaque()
            steps = self.scope.symbols[str(STEPS)] = b.intrinsic("smin", total - number * chunk, chunk)
            for field, value in ((Cursor.CHUNK, number), (Cursor.FIRST_STEP, number * chunk), (Cursor.STEPS, steps)):
                set_word(b, self.cursor, field, value)
            self._phase(Phase.BEFORE)
            for phase, is_reversed in ((Phase.REPLAY, descends), (Phase.STEP, goes_back)):
                with b.loop(0, steps) as step:
                    # LLVM would spend seconds on a pointer for each buffer, and have no registers for them.
                    self.scope.outer = {STEP: (steps - 1 - step if is_reversed else step).opaque()}
                    self._phase(phase)
            self.scope.outer = {}
            self._phase(Phase.AFTER)

    def _phase(self, phase: Phase) -> None:
        self._moves(phase, is_input=True)
        own = [pair for pair in self.schedule.nests if pair[0].phase is phase]
        for section, nests in itertools.groupby(own, key=lambda pair: self.schedule.sections.get(pair[0])):
            if section is not None:
                self._call_section(f"section{section}", list(nests))
                continue
            for nest, blocking in nests:
                write_nest(self.scope, nest, blocking)
        self._moves(phase, is_input=False)

    def _call_section(self, name: str, nests: list[tuple[Nest, Blocking]]) -> None:
        b = Builder(name, ["ptr", "ptr", "ptr", "int64"], self.declarations, _ATTRIBUTES)
        table, workspace, cursor, step = b.parameters
        used = [x.buffer for nest, _ in nests for own in nest.statements for x in (own.target, *own.loads)]
        scope = _scope(self.schedule, table, workspace, used)
        scope.symbols |= {
            str(STEPS): word(b, cursor, Cursor.STEPS),
            str(REAL_LANES): word(b, cursor, Cursor.REAL_LANES),
        }
        scope.outer = dict.fromkeys(self.scope.outer, step)
        for nest, blocking in nests:
            write_nest(scope, nest, blocking)
        self.functions.append(b.finish())
        self.builder.run(name, self.table, self.workspace, self.cursor, self.scope.outer.get(STEP, 0))

    def _moves(self, phase: Phase, is_input: bool) -> None:
        b = self.builder
        for position, (port, buffer, own, slot) in enumerate(self.schedule.program.transfers):
            if own is phase and port.role.is_input == is_input:
                move = b.at(self.table, Table.MOVES + Move.WORDS * position, "int64")
                start = b.at(self.scope.addresses[buffer], self.scope.size(slot * buffer.pitch), buffer.dtype)
                b.run(self._entry(Table.MOVER).converted("inttoptr", "ptr"), move, start, self.cursor)
