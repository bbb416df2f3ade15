"""The order in which the rows of a recurrent call run."""

import itertools
from typing import Any

import numpy as np

from opforge.core.lengths import check_lengths
from opforge.core.types import Array
from opforge.kernels.cpu.layouts import Recurrence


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
