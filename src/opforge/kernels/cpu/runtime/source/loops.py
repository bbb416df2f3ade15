"""Walking the loops that a planner describes, and sharing them between threads."""

from typing import Any

from opforge.kernels.cpu.layouts import Axis
from opforge.kernels.cpu.runtime.source.vectors import fields, inline

_read_axis = fields(Axis)
_AXIS_FIELDS = len(Axis._fields)
# With fewer lines than this per part, whole lines would share the work unevenly.
_LINES_PER_PART = 8


@inline
def offsets(axes: Any, count: int, index: int) -> tuple[int, int, int]:
    """Where iteration `index` of `count` nested loops is in each of three arrays."""
    first = second = third = 0
    for position in range(count - 1, -1, -1):
        axis = _read_axis(axes + position * _AXIS_FIELDS)
        step = index
        if position:
            index, step = index // axis.size, index % axis.size
        first, second, third = first + step * axis.first, second + step * axis.second, third + step * axis.third
    return first, second, third


@inline
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    return count * part // parts, count * (part + 1) // parts


@inline
def share_lines(lines: int, line: int, part: int, parts: int) -> tuple[int, int, int, int]:
    """A part's range of lines and its range within each: some whole lines, or a piece of every line."""
    if lines >= _LINES_PER_PART * parts or lines % parts == 0 or lines > line:
        first, last = share(lines, part, parts)
        return first, last, 0, line
    begin, end = share(line, part, parts)
    return 0, lines, begin, end
