"""One pass of a cell as a script: a table of integers that the drivers follow, with the address of its loops."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opforge.core.types import Array
from opforge.kernels.cells import program_for
from opforge.kernels.cells.emit import numba_source
from opforge.kernels.cells.memory import ALIGNMENT, Place, round_up
from opforge.kernels.cells.program import RESERVE_HEADER, OuterSum, Program
from opforge.kernels.cells.stages import Loop, Product, Stage, loops_of
from opforge.kernels.cpu import layouts
from opforge.kernels.cpu.launch import kernel
from opforge.kernels.cpu.layouts import GradientShare, Instruction, Packing, Script, WeightShape
from opforge.kernels.cpu.processor import VectorUnit
from opforge.ops.recurrent.cell import Cell

# A panel of weights is cut into blocks of at most this size.
_PANEL_BYTES = 64 << 10
# Weights of a step up to this many bytes stay in the second-level cache.
_CACHED_WEIGHTS = 512 << 10


class Compiled(NamedTuple):
    header: Script
    table: Array
    # The first source of packing. The weights follow it.
    numbers: Array
    work: int


@functools.lru_cache(maxsize=256)
def compiled(cell: Cell, unit: VectorUnit, backward: bool) -> Compiled:
    program, dtype = program_for(cell), cell.graph.inputs[0].dtype
    assert not isinstance(program, str)
    sizes = [math.prod(map(int, value.shape or ())) for value in cell.graph.inputs[1 + cell.carries :]]
    header, table = _Writer(program, sizes, dtype, unit).write(backward)
    return Compiled(header, np.array(table, np.int64), np.array(program.number_values, dtype), program.work)


def loop_source(program: Program, backward: bool) -> Any:
    phases: Any = (program.step_back, program.behind) if backward else (program.ahead, program.step)
    return numba_source(loops_of(*phases), program.numbers)


class _Writer:
    def __init__(self, program: Program, weight_sizes: Sequence[int], dtype: Any, unit: VectorUnit) -> None:
        self.program, self.weight_sizes, self.dtype, self.unit = program, weight_sizes, dtype, unit
        self.lanes = unit.panel_bytes // dtype.itemsize
        self.table = [0] * len(Script._fields)
        self.packings: list[Packing] = []
        self.packed_size = round_up(program.pitches[Place.VECTORS], ALIGNMENT)
        self.panels = 0

    def write(self, backward: bool) -> tuple[Script, list[int]]:
        program, source = self.program, loop_source(self.program, backward)
        phases: Any = (program.step_back, program.behind) if backward else (program.ahead, program.step)
        self._pack_vectors()
        tables = enumerate(source.tables)
        first, second = ([self._instruction(stage, tables) for stage in phase] for phase in phases)
        x, y = (program.dx, program.dy) if backward else (program.x, program.y)
        outers = [stage for stage in program.behind if isinstance(stage, OuterSum) and stage.left is not None]
        step_weights = (
            sum(math.prod(s.matrix.shape) for s in program.step if isinstance(s, Product)) * self.dtype.itemsize
        )
        header = Script(
            loops=kernel("cell_loops.loops", source.text, self.dtype.name, self.unit).entry,
            header=RESERVE_HEADER,
            features=x.width,
            outputs=y.width,
            x=x.spot.offset,
            y=y.spot.offset,
            y_place=y.spot.place,
            record_pitch=program.pitches[Place.RECORD],
            slope_pitch=program.pitches[Place.SLOPES],
            temporary_pitch=program.pitches[Place.TEMPORARY],
            state_pitch=program.pitches[Place.STATE],
            sums_size=program.pitches[Place.SUMS],
            packed_size=self.packed_size,
            fetched_bytes=program.pitches[Place.RECORD] * self.dtype.itemsize * (step_weights <= _CACHED_WEIGHTS),
            widest=max([round_up(outer.right.width, ALIGNMENT) for outer in outers], default=0),
            instructions=self._append([*first, *second]),
            first_count=len(first),
            instruction_count=len(first) + len(second),
            states=self._append([(state.spot.offset, state.width) for state in program.states]),
            state_count=len(program.states),
            packings=self._append(self.packings),
            packing_count=len(self.packings),
            panels=self.panels,
            weights=self._append([self._gradient(weight) for weight in range(len(self.weight_sizes))]),
            weight_count=len(self.weight_sizes),
        )
        self.table[: len(header)] = header
        return header, self.table

    def _append(self, records: Sequence[Sequence[int]]) -> int:
        start = len(self.table)
        self.table += itertools.chain(*records)
        return start

    def _pack(self, kind: int, panels: int, **fields: int) -> None:
        self.packings.append(Packing(kind, self.panels, panels, **fields))
        self.panels += panels

    def _pack_vectors(self) -> None:
        program = self.program
        for weight, (spot, width) in program.vectors.items():
            self._pack(
                layouts.AS_IT_IS,
                1,
                array=1 + weight,
                stride=width,
                target=spot.offset,
                columns=width,
                depth=spot.slot.size - width,
            )
        for spot in itertools.islice(program.numbers.values(), 1):
            self._pack(layouts.AS_IT_IS, 1, target=spot.offset, columns=len(program.numbers))
        self._pack(layouts.AS_IT_IS, 1, target=program.zeros.spot.offset, depth=program.zeros.width)

    def _instruction(self, stage: Stage | OuterSum, tables: Iterator[tuple[int, list[int]]]) -> Instruction:
        if isinstance(stage, Loop):
            number, table = next(tables)
            only_saves = all(store.only_training for stores in stage.stores.values() for store in stores)
            return Instruction(layouts.LOOP, a=number, b=only_saves, table=self._append([table]))
        return self._product(stage) if isinstance(stage, Product) else self._outer_sum(stage)

    def _product(self, stage: Product) -> Instruction:
        matrix, (depth, columns) = stage.matrix, stage.matrix.shape
        panels, count = -(-columns // self.lanes), -(-depth * self.unit.panel_bytes // _PANEL_BYTES)
        block, start = min(round_up(-(-depth // count), 8), depth), self.packed_size
        for first in range(0, depth, block):
            part = matrix.part(0, first, min(block, depth - first))
            self._pack(
                layouts.BY_COLUMNS if matrix.transposed else layouts.BY_ROWS,
                panels,
                array=1 + matrix.weight,
                stride=self.weight_sizes[matrix.weight],
                source=part.row * part.pitch + part.column,
                pitch=part.pitch,
                target=start + first * panels * self.lanes,
                depth=part.shape[0],
                columns=columns,
            )
        self.packed_size += round_up(depth * panels * self.lanes, ALIGNMENT)
        return Instruction(
            layouts.PRODUCT,
            a_place=stage.operand.place,
            a=stage.operand.offset,
            b=(stage.start or self.program.zeros.spot).offset,
            c_place=stage.result.place,
            c=stage.result.offset,
            depth=depth,
            columns=columns,
            repeats=-(-depth // block),
            block=block,
            table=start,
        )

    @staticmethod
    def _outer_sum(stage: OuterSum) -> Instruction:
        (right, columns), sums = stage.right, stage.sums
        line_sum = Instruction(
            layouts.LINE_SUM, b_place=right.place, b=right.offset, c_place=sums.place, c=sums.offset, columns=columns
        )
        if stage.left is None:
            return line_sum
        left, depth = stage.left
        return line_sum._replace(
            kind=layouts.OUTER_SUM, a_place=left.place, a=left.offset, depth=depth, block=round_up(columns, ALIGNMENT)
        )

    def _gradient(self, weight: int) -> WeightShape:
        own = [share for share in self.program.shares if share.matrix.weight == weight]
        shares = [
            GradientShare(m.row, m.column, m.rows, m.columns, sums.offset, round_up(m.columns, ALIGNMENT))
            for m, sums in own
        ]
        size = self.weight_sizes[weight]
        columns = own[0].matrix.pitch if own else size
        is_covered = bool(own) and math.prod(own[0].matrix.shape) == size
        return WeightShape(size // columns if size else 0, columns, self._append(shares), len(shares), is_covered)
