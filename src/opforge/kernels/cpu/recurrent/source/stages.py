"""Running an instruction table on some rows. Products and a cell's loops are kernels, called by address."""

import functools
from collections.abc import Callable
from typing import Any

from numba import types

from opforge.kernels.cpu.layouts import (
    FRAME_ALIKE,
    FRAME_INPUTS,
    FRAME_LOOP,
    FRAME_MARKS,
    FRAME_MEMBERS,
    FRAME_OUTPUTS,
    FRAME_SHARE,
    FRAME_TABLE,
    FRAME_TRAINING,
    GATHER,
    LINE_SUM,
    LOOP,
    OUTER_SUM,
    PRODUCT,
    SCATTER,
    STATE,
    Instruction,
)
from opforge.kernels.cpu.products.matrices import matrices
from opforge.kernels.cpu.recurrent.source.schedule import forget_fetches, line_reader, read_header
from opforge.kernels.cpu.recurrent.source.thread_groups import take
from opforge.kernels.cpu.runtime.processor import VectorUnit
from opforge.kernels.cpu.runtime.source.loops import share
from opforge.kernels.cpu.runtime.source.vectors import (
    Pointer,
    address,
    at_address,
    call,
    fields,
    inline,
    integers_at,
    routine,
)

_read_instruction = fields(Instruction)
_FIELDS = len(Instruction._fields)


@functools.cache
def stage_runner(element: str, unit: VectorUnit) -> Callable[..., None]:
    lanes, copy, clear, add, _, _ = matrices(element, unit)
    line_of, floats_at = line_reader(element, lanes), at_address(element, lanes)

    @inline
    def on_rows(frame: Any, table: Any, stage: Any, first: int, last: int) -> None:
        if stage.kind == LOOP:
            frame[FRAME_LOOP], frame[FRAME_TABLE] = stage.a, address(table + stage.table)
            if frame[FRAME_TRAINING] or not stage.b:
                call(stage.entry, address(frame), first, last)
            return
        for row in range(first, last):
            line = line_of(frame, stage.c_place, row) + stage.c
            if stage.entry and stage.kind == GATHER:
                call(stage.entry, address(line), integers_at(frame[FRAME_INPUTS])[row], stage.columns)
            elif stage.entry:
                call(stage.entry, integers_at(frame[FRAME_OUTPUTS])[row], address(line), stage.columns)
            elif stage.kind == GATHER:
                copy(line, floats_at(integers_at(frame[FRAME_INPUTS])[row]), stage.columns)
            elif stage.kind == SCATTER:
                copy(floats_at(integers_at(frame[FRAME_OUTPUTS])[row]), line, stage.columns)
            elif integers_at(frame[FRAME_MARKS])[row]:
                clear(line, stage.columns)

    @inline
    def own_columns(frame: Any, stage: Any, shares: int) -> tuple[int, int]:
        """The first of the share's columns, and how many it has."""
        first, end = share((stage.columns + lanes - 1) // lanes, frame[FRAME_SHARE], shares)
        return first * lanes, min(end * lanes, stage.columns) - first * lanes

    def run(frame: Any, table: Any, position: int, last: int, rows: int) -> None:
        """Without rows, only the outer sums have work: they start from zero."""
        instructions = table + read_header(table).instructions
        while position < last:
            head = _read_instruction(instructions + position * _FIELDS)
            shares = min(frame[FRAME_MEMBERS], head.most_shares)
            shares = min(shares, rows) if head.kind < PRODUCT else shares
            while (rows or head.kind == OUTER_SUM) and take(frame, shares):
                if head.kind < PRODUCT:
                    first, end = (0, rows) if shares == 1 else share(rows, frame[FRAME_SHARE], shares)
                    for index in range(position, position + head.run):
                        on_rows(frame, table, _read_instruction(instructions + index * _FIELDS), first, end)
                elif head.kind == LINE_SUM:
                    first, count = own_columns(frame, head, shares)
                    sums = line_of(frame, head.c_place, 0) + (head.c + first)
                    for row in range(rows):
                        add(sums, line_of(frame, head.b_place, row) + (head.b + first), count)
                elif frame[FRAME_ALIKE] and head.a_place == STATE and rows > 1:
                    # A product with zeros is not left out, since a weight may be infinite. One row stands for all.
                    call(head.entry, address(frame), address(instructions + position * _FIELDS), 1)
                    first, count = own_columns(frame, head, shares)
                    line = line_of(frame, head.c_place, 0) + (head.c + first)
                    for row in range(1, rows):
                        copy(line_of(frame, head.c_place, row) + (head.c + first), line, count)
                else:
                    call(head.entry, address(frame), address(instructions + position * _FIELDS), rows)
            position += head.run
        forget_fetches(frame)

    words, n = Pointer("int64"), types.int64
    return routine(run, types.none(words, words, n, n, n))
