"""How a recurrent call is cut up: buffer sizes, groups of rows, and the order in which rows run."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge.core.lengths import check_lengths
from opforge.core.operator import Attrs
from opforge.core.types import Array
from opforge.kernels.cpu.launch import CACHE_LINE
from opforge.kernels.cpu.layouts import RESERVE_HEADER, Recurrence
from opforge.kernels.cpu.processor import VectorUnit
from opforge.ops.recurrent.cells import Cell
from opforge.ops.recurrent.signature import Operands

# More rows than this would push a group's states and one step's records out of the second-level cache.
_MOST_GROUP_ROWS = 96
# Steps of rows that share one pass over the input weights, and one update of the weights' gradients.
_FORWARD_CHUNK = 128
_BACKWARD_CHUNK = 80
# Below this many multiply-adds per thread, waking a thread costs more than it saves.
_WORK_PER_PART = 400_000


def useful_threads(cell: Cell, operands: Operands) -> int:
    (first, second, features), (directions, _, hidden) = operands.x.shape, operands.w_hh.shape
    return max(int(directions * first * second * cell.gates * hidden * (features + hidden)) // _WORK_PER_PART, 1)


def measure(
    cell: Cell,
    operands: Operands,
    attrs: Attrs,
    unit: VectorUnit,
    threads: int,
    *,
    saving: bool,
    backward_groups: int | None = None,
    y_strides: Sequence[int] | None = None,
) -> Recurrence:
    """The sizes for the forward pass, or with `backward_groups` for the backward pass over a reserve of that many."""
    x, time_major = operands.x, attrs["seq_axis"] == 0
    rows, steps = x.shape[1::-1] if time_major else x.shape[:2]
    features, (directions, _, hidden), gates = x.shape[2], operands.w_hh.shape, cell.gates
    lanes, line = unit.panel_bytes // x.itemsize, CACHE_LINE // x.itemsize
    width, size = _round_up(features, lanes), _round_up(hidden, lanes)

    def pitch(elements: int) -> int:
        """An odd number of cache lines spreads the rows of a matrix over all cache sets."""
        return int((_round_up(elements, line) // line | 1) * line)

    def row_and_step(strides: Sequence[int] | None, inner: int) -> Sequence[int]:
        outer = [x.shape[1] * inner, inner] if strides is None else [stride // x.itemsize for stride in strides[:2]]
        return outer[::-1] if time_major else outer

    workers = max(min(threads // directions, backward_groups or rows), 1)
    groups = backward_groups or min(_round_up(-(-rows // _MOST_GROUP_ROWS), workers), rows)
    group_rows = -(-rows // groups)
    record_pitch, state_pitch = pitch(width + (gates + 1 + saving) * size), pitch(size)
    slope_pitch, states = pitch((gates + 1) * size), 2 * group_rows * state_pitch
    if backward_groups is None:
        chunk = _FORWARD_CHUNK
        packed = gates * size * (features + hidden) + (gates + 1) * size
        scratch = states + (0 if saving else (chunk + group_rows) * record_pitch)
    else:
        chunk, widest = _BACKWARD_CHUNK, max(size, width)
        packed = gates * hidden * (width + size)
        per_record = slope_pitch + widest + lanes + 8 // x.itemsize
        scratch = packed + (gates + 2) * size + widest + states + (chunk + group_rows) * per_record
    x_row, x_step = row_and_step(x.strides, features)
    y_row, y_step = row_and_step(y_strides, directions * hidden)
    dx_row, dx_step = row_and_step(None, features)
    return Recurrence(
        directions=directions,
        rows=rows,
        steps=steps,
        features=features,
        hidden=hidden,
        gates=gates,
        features_padded=width,
        hidden_padded=size,
        reverse=attrs["reverse"],
        has_b_ih=operands.b_ih is not None,
        has_b_hh=operands.b_hh is not None,
        has_h0=operands.h0 is not None,
        has_c0=operands.c0 is not None,
        split_bias=attrs.get("reset_after", False),
        saving=saving,
        groups=groups,
        workers=workers,
        group_rows=group_rows,
        chunk=chunk,
        x_row=x_row,
        x_step=x_step,
        y_row=y_row,
        y_step=y_step,
        dx_row=dx_row,
        dx_step=dx_step,
        record_pitch=record_pitch,
        state_pitch=state_pitch,
        slope_pitch=slope_pitch,
        packed_size=_round_up(packed, line),
        scratch_size=_round_up(scratch, line),
    )


def reserve_size(sizes: Recurrence, real_steps: int) -> int:
    return RESERVE_HEADER + sizes.directions * real_steps * sizes.record_pitch


class Scheduler:
    """Makes the schedule that `source.schedule` describes, and counts the real steps."""

    def __init__(self, op: str, sizes: Recurrence) -> None:
        self._op, self._rows, self._steps = op, sizes.rows, sizes.steps
        # Rows are dealt longest first, back and forth, which gives the groups nearly equal work.
        lap, seat = np.divmod(np.arange(sizes.rows), sizes.groups)
        group = np.where(lap % 2, sizes.groups - 1 - seat, seat)
        self._dealt = np.argsort(group, kind="stable")
        bounds = list(itertools.accumulate(np.bincount(group).tolist(), initial=0))
        full: list[Any] = [
            self._dealt,
            np.full(sizes.rows, sizes.steps),
            np.arange(sizes.rows + 1) * sizes.steps,
            bounds,
        ]
        self._full = np.concatenate(full, dtype=np.int64)

    def __call__(self, lengths: Array | None) -> tuple[Array, int]:
        rows = self._rows
        if lengths is None:
            return self._full, rows * self._steps
        # The kernels trust the schedule, so it is made from a checked copy that no other thread can change.
        private = lengths.astype(np.int64)
        check_lengths(self._op, private, self._steps)
        schedule = self._full.copy()
        if rows == 1:
            schedule[1] = schedule[3] = total = private.item()
            return schedule, total
        schedule[:rows] = order = (-private).argsort(kind="stable")[self._dealt]
        schedule[rows : 2 * rows] = ordered = private[order]
        np.add.accumulate(ordered, out=schedule[2 * rows + 1 : 3 * rows + 1])
        return schedule, schedule.item(3 * rows)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
