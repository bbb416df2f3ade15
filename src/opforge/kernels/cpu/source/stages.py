"""Running the stages of a script on some rows. Products are the driver's own; loops are a cell's, called by address."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from opforge.kernels.cpu.layouts import (
    FRAME_FETCH,
    FRAME_LOOP,
    FRAME_TABLE,
    FRAME_TRAINING,
    LOOP,
    OUTER_SUM,
    PRODUCT,
    Fetch,
    Instruction,
)
from opforge.kernels.cpu.processor import VectorUnit
from opforge.kernels.cpu.source.matrices import matrices, multiplier
from opforge.kernels.cpu.source.schedule import forget_fetches, line_reader, pitch_of, read_script
from opforge.kernels.cpu.source.vectors import Pointer, address, call_kernel, fields, inline, routine

_read_instruction, _read_fetch = fields(Instruction), fields(Fetch)
_FIELDS = len(Instruction._fields)


@functools.cache
def stage_runner(element: str, unit: VectorUnit) -> Callable[..., None]:
    (lanes, _, _, add, pack_rows, _), multiply = matrices(element, unit), multiplier(element, unit)
    line_of, tile_rows = line_reader(element, lanes), unit.tile_rows

    @inline
    def product(frame: Any, stage: Any, packed: Any, rows: int, flip: bool) -> None:
        """The depth is taken in blocks, so that a panel stays in cache for all its tiles."""
        operand, pitch = line_of(frame, stage.a_place, 0) + stage.a, pitch_of(frame, stage.a_place)
        result = (line_of(frame, stage.c_place, 0) + stage.c, pitch_of(frame, stage.c_place))
        start, panels = (packed + stage.b, np.int64(0)), (stage.columns + lanes - 1) // lanes
        for index in range(stage.repeats):
            first = (stage.repeats - 1 - index if flip else index) * stage.block
            depth = min(stage.block, stage.depth - first)
            weights = (packed + (stage.table + first * panels * lanes), depth * lanes)
            multiply(
                result,
                start,
                (operand + first, pitch, 1),
                weights,
                rows,
                panels,
                depth,
                flip,
                _read_fetch(frame + FRAME_FETCH),
            )
            forget_fetches(frame)
            start = result

    @inline
    def outer_sum(frame: Any, stage: Any, panels: Any, rows: int) -> None:
        """A tile of rows of the sums at a time, so that its strided operand stays in the nearest cache."""
        left, pitch = line_of(frame, stage.a_place, 0) + stage.a, pitch_of(frame, stage.a_place)
        count = (stage.columns + lanes - 1) // lanes
        pack_rows(
            panels, line_of(frame, stage.b_place, 0) + stage.b, pitch_of(frame, stage.b_place), rows, count * lanes
        )
        for first in range(0, stage.depth, tile_rows):
            sums = (line_of(frame, stage.c_place, 0) + (stage.c + first * stage.block), stage.block)
            height = min(tile_rows, stage.depth - first)
            multiply(
                sums,
                sums,
                (left + first, 1, pitch),
                (panels, rows * lanes),
                height,
                count,
                rows,
                False,
                _read_fetch(frame + FRAME_FETCH),
            )

    def run(frame: Any, script: Any, first: int, last: int, packed: Any, panels: Any, rows: int, flip: bool) -> None:
        """`flip` goes through the weights from their end, where the previous step left off."""
        header = read_script(script)
        for position in range(first, last):
            stage = _read_instruction(script + (header.instructions + position * _FIELDS))
            if stage.kind == PRODUCT:
                product(frame, stage, packed, rows, flip)
            elif stage.kind == LOOP:
                frame[FRAME_LOOP], frame[FRAME_TABLE] = stage.a, address(script + stage.table)
                if frame[FRAME_TRAINING] or not stage.b:
                    call_kernel(header.loops, frame, 0, rows)
            elif stage.kind == OUTER_SUM:
                outer_sum(frame, stage, panels, rows)
            else:
                for row in range(rows):
                    add(
                        line_of(frame, stage.c_place, 0) + stage.c,
                        line_of(frame, stage.b_place, row) + stage.b,
                        stage.columns,
                    )
        forget_fetches(frame)

    table, floats, n = Pointer("int64"), Pointer(element, lanes), types.int64
    return routine(run, types.none(table, table, n, n, floats, floats, n, types.boolean))
