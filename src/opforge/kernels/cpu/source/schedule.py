"""Reading the schedule of a recurrent call: which rows form a group, and where their records lie.

It holds the rows in group order, each group longest first; their lengths; the running total of those from 0; and the
position of each group's first row, with one more for the end. At step `s` the rows of a group that are still running
are therefore its first few, and a group's records are ordered by step, then by row.
"""

from typing import Any

from opforge.kernels.cpu.layouts import Recurrence
from opforge.kernels.cpu.source.vectors import fields, inline

read_sizes = fields(Recurrence)


@inline
def totals_of(n: Any, schedule: Any) -> Any:
    return schedule + 2 * n.rows


@inline
def group_of(n: Any, schedule: Any, group: int) -> tuple[Any, Any, Any, int]:
    """The group's rows, lengths and running totals, and how many rows it has."""
    first, last = schedule[3 * n.rows + 1 + group], schedule[3 * n.rows + 2 + group]
    return schedule + first, schedule + (n.rows + first), totals_of(n, schedule) + first, last - first


@inline
def time_of(step: int, length: int, backwards: bool) -> int:
    return length - 1 - step if backwards else step
