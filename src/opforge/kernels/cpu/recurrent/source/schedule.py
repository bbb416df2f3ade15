"""Finding things in a recurrent call: the rows of a group, the states, and the lines of each place.

The schedule holds the rows in group order, each group longest first; their lengths; the running total of those from 0;
and the position of each group's first row, with one more for the end. At step `s` the rows of a group that are still
running are therefore its first few, and a group's records are ordered by step, then by row.
"""

import functools
from collections.abc import Callable
from typing import Any

from opforge.kernels.cpu import layouts
from opforge.kernels.cpu.layouts import FRAME_FETCH, FRAME_PLACES, RESETS_ARRAY
from opforge.kernels.cpu.recurrent.source.thread_groups import dismiss, take
from opforge.kernels.cpu.runtime.source.vectors import (
    address,
    argument,
    as_integers,
    at_address,
    call,
    fields,
    inline,
    integers_at,
)

read_sizes, read_header = fields(layouts.Recurrence), fields(layouts.Header)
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
def state_of(n: Any, table: Any, position: int) -> tuple[int, int, bool]:
    """A state's offset in its line, its width, and whether it has an initial array."""
    entry = table + (read_header(table).states + 2 * position)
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
def open_frame(n: Any, cell: Any, arrays: Any, scratch: Any, packed: Any, part: int) -> Any:
    """Set up a frame, and its lists, in a part's own area. `packed` is that of its direction."""
    thread_group, lines = part // n.members, n.chunk + n.group_rows
    frame = integers_at(address(scratch) + n.own_start + part * n.own_size)
    for word in range(layouts.FRAME_WORDS):
        frame[word] = 0
    pitches = (cell.record_pitch, cell.gradient_pitch, cell.temporary_pitch, cell.state_pitch, cell.state_pitch)
    for place in range(len(pitches)):
        frame[FRAME_PLACES + 2 * place + 1] = pitches[place]
    point(frame, layouts.VECTORS, packed)
    frame[layouts.FRAME_TRAINING], frame[layouts.FRAME_YIELD] = n.saving, n.yield_core
    frame[layouts.FRAME_MEMBER], frame[layouts.FRAME_MEMBERS] = part % n.members, n.members
    frame[layouts.FRAME_TICKETS] = address(as_integers(scratch) + thread_group * n.members * layouts.TICKET_WORDS)
    sources = cell.first_source + thread_group // n.thread_groups * cell.source_count
    frame[layouts.FRAME_WEIGHTS] = address(as_integers(arrays) + sources)
    lists = frame + layouts.FRAME_WORDS
    frame[layouts.FRAME_INPUTS], frame[layouts.FRAME_OUTPUTS] = address(lists), address(lists + lines)
    frame[layouts.FRAME_MARKS], frame[FRAME_FETCH + 2] = address(lists + 2 * lines), address(lists + 3 * lines)
    frame[layouts.FRAME_SPARE] = address(lists + layouts.LINE_WORDS * lines)
    return frame


@inline
def gradients_of(n: Any, cell: Any, arrays: Any, direction: int) -> Any:
    return as_integers(arrays) + (cell.first_source + n.directions * cell.source_count + direction * cell.weight_count)


@inline
def pack_if_asked(n: Any, frame: Any, arrays: Any, direction: int) -> None:
    """Each member packs the panels that it will multiply by, which leaves them in its cache."""
    while n.packer and take(frame, n.members):
        call(n.packer, address(arrays), direction * n.members + frame[layouts.FRAME_SHARE], n.directions * n.members)


@inline
def close_frame(frame: Any, arrays: Any, part: int) -> None:
    dismiss(frame)
    if part == 0:
        as_integers(arrays)[layouts.STALLS_ARRAY] = frame[layouts.FRAME_STALLS]
