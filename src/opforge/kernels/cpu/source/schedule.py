"""Finding things in a recurrent call: the rows of a group, the states, and the lines of each place.

The schedule holds the rows in group order, each group longest first; their lengths; the running total of those from 0;
and the position of each group's first row, with one more for the end. At step `s` the rows of a group that are still
running are therefore its first few, and a group's records are ordered by step, then by row.
"""

import functools
from collections.abc import Callable
from typing import Any

from opforge.kernels.cpu import layouts
from opforge.kernels.cpu.layouts import (
    FETCH_ELEMENTS,
    FRAME_ELEMENTS,
    FRAME_FETCH,
    FRAME_PLACES,
    FRAME_TRAINING,
    RESETS_ARRAY,
)
from opforge.kernels.cpu.source.vectors import address, argument, at_address, call_kernel, fields, inline, view

read_sizes, read_script = fields(layouts.Recurrence), fields(layouts.Script)
as_integers, integers_at = view("int64"), at_address("int64")
_flags = argument("uint8")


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


@inline
def is_reset(n: Any, arrays: Any, row: int, step: int, length: int, backwards: bool) -> bool:
    """Whether the state is zeroed before this step. Going backwards, a mark is met just after its own step."""
    time = time_of(step, length, backwards) + backwards
    return time < length and _flags(arrays, RESETS_ARRAY)[row * n.reset_row + time * n.reset_step] != 0


@inline
def state_of(n: Any, script: Any, position: int) -> tuple[int, int, bool]:
    """A state's offset in its line, its width, and whether it has an initial array."""
    entry = script + (read_script(script).states + 2 * position)
    return entry[0], entry[1], position > 62 or n.absent_states >> position & 1 == 0


@inline
def point(frame: Any, place: int, first_line: Any) -> None:
    frame[FRAME_PLACES + 2 * place] = address(first_line)


@inline
def fetch_run(frame: Any, records: Any, size: int) -> None:
    """Have the next product fetch these bytes. Only a product has the time to wait for memory."""
    frame[FRAME_FETCH], frame[FRAME_FETCH + 1] = address(records), size


@inline
def fetch_piece(frame: Any, start: Any, count: int) -> None:
    """Likewise for one step of one row of a sequence, at most twice per row. The address need not be valid."""
    entry = integers_at(frame[FRAME_FETCH + 2]) + 2 * frame[FRAME_FETCH + 3]
    entry[0], entry[1] = address(start), address(start + count) - address(start)
    frame[FRAME_FETCH + 3] += 1


@inline
def forget_fetches(frame: Any) -> None:
    frame[FRAME_FETCH + 1] = frame[FRAME_FETCH + 3] = 0


@inline
def pitch_of(frame: Any, place: int) -> Any:
    return frame[FRAME_PLACES + 2 * place + 1]


@functools.cache
def line_reader(element: str, lanes: int) -> Callable[..., Any]:
    floats_at = at_address(element, lanes)

    @inline
    def line_of(frame: Any, place: int, row: int) -> Any:
        return floats_at(frame[FRAME_PLACES + 2 * place]) + row * pitch_of(frame, place)

    return line_of


@inline
def pack_if_asked(n: Any, arrays: Any, direction: int) -> None:
    if n.packer:
        call_kernel(n.packer, as_integers(arrays) + n.packer_arrays, direction, n.directions)


@inline
def open_frame(n: Any, cell: Any, scratch: Any, packed: Any) -> tuple[Any, Any, Any]:
    """Set up a frame at the start of a worker's scratch. Returns it, two tables of states, and what is left."""
    frame, temporary = as_integers(scratch), scratch + (FRAME_ELEMENTS + n.group_rows * FETCH_ELEMENTS)
    pitches = (cell.record_pitch, cell.slope_pitch, cell.temporary_pitch, cell.state_pitch, cell.state_pitch, 0, 0)
    for place in range(len(pitches)):
        frame[FRAME_PLACES + 2 * place + 1] = pitches[place]
    frame[FRAME_TRAINING], frame[FRAME_FETCH + 2] = n.saving, address(scratch + FRAME_ELEMENTS)
    forget_fetches(frame)
    point(frame, layouts.TEMPORARY, temporary)
    point(frame, layouts.VECTORS, packed)
    states = temporary + n.group_rows * cell.temporary_pitch
    return frame, states, states + 2 * n.group_rows * cell.state_pitch
