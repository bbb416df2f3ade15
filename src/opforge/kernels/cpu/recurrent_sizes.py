"""How a recurrent call is cut up: buffer sizes, groups of rows, and the order in which rows run."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge.core.lengths import check_lengths
from opforge.core.operator import Attrs
from opforge.core.types import Array
from opforge.kernels.cells.memory import round_up
from opforge.kernels.cpu.launch import CACHE_LINE
from opforge.kernels.cpu.layouts import FETCH_ELEMENTS, FRAME_ELEMENTS, Recurrence, Script

# More rows than this would push a group's states and one step's records out of the second-level cache.
_MOST_GROUP_ROWS = 96
# Steps of rows that share one pass over the input weights, and one update of the weights' gradients.
_FORWARD_CHUNK = 128
_BACKWARD_CHUNK = 80
# Below this many multiply-adds per thread, waking a thread costs more than it saves.
_WORK_PER_PART = 400_000
# What a worker's second-level cache can be expected to hold.
_CACHED_BYTES = 1 << 20


def useful_threads(work: int, x: Array, directions: int) -> int:
    """`work` is that of one step of one row."""
    return max(directions * int(x.shape[0]) * int(x.shape[1]) * work // _WORK_PER_PART, 1)


def measure(
    script: Script,
    x: Array,
    attrs: Attrs,
    threads: int,
    *,
    directions: int,
    absent_states: int,
    saving: bool,
    packer: tuple[int, int],
    backward_groups: int | None = None,
    y_strides: Sequence[int] | None = None,
) -> Recurrence:
    """The sizes for the forward pass, or with `backward_groups` for the backward pass over a reserve of that many."""
    time_major = attrs["seq_axis"] == 0
    rows, steps = x.shape[1::-1] if time_major else x.shape[:2]

    def row_and_step(strides: Sequence[int] | None, inner: int) -> Sequence[int]:
        outer = [x.shape[1] * inner, inner] if strides is None else [stride // x.itemsize for stride in strides[:2]]
        return outer[::-1] if time_major else outer

    workers = max(min(threads // directions, backward_groups or rows), 1)
    groups = backward_groups or min(round_up(-(-rows // _MOST_GROUP_ROWS), workers), rows)
    group_rows = -(-rows // groups)
    scratch = FRAME_ELEMENTS + group_rows * (FETCH_ELEMENTS + script.temporary_pitch + 2 * script.state_pitch)
    if backward_groups is None:
        chunk = _FORWARD_CHUNK
        scratch += 0 if saving else (chunk + group_rows) * script.record_pitch
    else:
        chunk = _BACKWARD_CHUNK
        # Each record of a chunk has its slopes, its share of the panels, and the place of its dx.
        scratch += script.sums_size + (chunk + group_rows) * (script.slope_pitch + script.widest + 8 // x.itemsize)
    per_step = script.features + script.outputs + saving * script.record_pitch
    return Recurrence(
        directions,
        rows,
        steps,
        attrs["reverse"],
        saving,
        "resets" in attrs["given"],
        rows * steps * per_step * x.itemsize > workers * _CACHED_BYTES,
        absent_states,
        # With a thread for each direction, packing needs no launch, and leaves the panels in the right cache.
        *(packer if threads <= directions else (0, 0)),
        groups,
        workers,
        group_rows,
        chunk,
        *row_and_step(x.strides, script.features),
        *row_and_step(y_strides, directions * script.outputs),
        *row_and_step(None, script.features),
        *row_and_step(None, 1),
        round_up(scratch, CACHE_LINE // x.itemsize),
    )  # type: ignore[call-arg]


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
        self.nbytes = self._dealt.nbytes + self._full.nbytes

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
