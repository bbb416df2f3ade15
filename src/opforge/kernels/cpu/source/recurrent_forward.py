"""The forward pass of a recurrent layer, for any cell. Steps are read where they lie, and padding never is."""

from collections.abc import Callable
from typing import Any

from opforge.kernels.cpu.layouts import FIRST_OWN_ARRAY, NEXT, RECORD, STATE, TEMPORARY, ForwardArrays
from opforge.kernels.cpu.processor import VectorUnit
from opforge.kernels.cpu.source.loops import share
from opforge.kernels.cpu.source.matrices import matrices
from opforge.kernels.cpu.source.schedule import (
    fetch_piece,
    fetch_run,
    group_of,
    is_reset,
    line_reader,
    open_frame,
    pack_if_asked,
    point,
    read_script,
    read_sizes,
    state_of,
    time_of,
    totals_of,
)
from opforge.kernels.cpu.source.stages import stage_runner
from opforge.kernels.cpu.source.vectors import argument, arguments, integers

FLUSHES_DENORMALS = True

_FIRST_STATE = FIRST_OWN_ARRAY + len(ForwardArrays._fields)


def forward(element: str, unit: VectorUnit) -> Callable[..., None]:
    """After the `ForwardArrays` come the initial states, then the final ones."""
    (lanes, copy, clear, *_), run_stages = matrices(element, unit), stage_runner(element, unit)
    read_arrays, floats = arguments(ForwardArrays, element, lanes), argument(element, lanes)
    line_of = line_reader(element, lanes)

    def work(arrays: Any, part: int, parts: int) -> None:
        n, script, schedule = read_sizes(integers(arrays, 0)), integers(arrays, 1), integers(arrays, 2)
        cell, given = read_script(script), read_arrays(arrays, FIRST_OWN_ARRAY)
        direction, pitch = part // n.workers, cell.record_pitch
        backwards = direction == 1 or n.reverse == 1
        pack_if_asked(n, arrays, direction)
        packed, y = given.packed + direction * cell.packed_size, given.y + direction * cell.outputs
        # A step reads one table of states and writes the other.
        frame, states, chunk = open_frame(n, cell, given.scratch + part * n.scratch_size, packed)
        swap = n.group_rows * cell.state_pitch
        # Lanes past a width reach the reserve, which should repeat from call to call.
        clear(line_of(frame, TEMPORARY, 0), n.saving * n.group_rows * cell.temporary_pitch)
        for group in range(n.groups):
            if group % n.workers != part % n.workers:
                continue
            rows, lengths, totals, count = group_of(n, schedule, group)
            clear(states, 2 * swap)
            for k in range(cell.state_count):
                offset, width, is_given = state_of(n, script, k)
                for r in range(count if is_given else 0):
                    initial = floats(arrays, _FIRST_STATE + k) + (direction * n.rows + rows[r]) * width
                    copy(states + (r * cell.state_pitch + offset), initial, width)
            records = given.reserve + (cell.header + (direction * totals_of(n, schedule)[n.rows] + totals[0]) * pitch)
            step, active = 0, count
            while step < lengths[0]:
                # What needs no state is done for several steps at once, which uses each weight many times.
                records = records if n.saving else chunk
                end, running, filled = step, active, 0
                while end < lengths[0] and filled < n.chunk:
                    while lengths[running - 1] <= end:
                        running -= 1
                    for r in range(running):
                        x = given.x + (rows[r] * n.x_row + time_of(end, lengths[r], backwards) * n.x_step)
                        copy(records + ((filled + r) * pitch + cell.x), x, cell.features)
                    end, filled = end + 1, filled + running
                point(frame, RECORD, records)
                run_stages(frame, script, 0, cell.first_count, packed, chunk, filled, False)
                span = end - step
                while step < end:
                    while lengths[active - 1] <= step:
                        active -= 1
                    point(frame, RECORD, records)
                    point(frame, STATE, states + (step & 1) * swap)
                    point(frame, NEXT, states + (~step & 1) * swap)
                    for r in range(active if n.outgrows_cache else 0):
                        time, later = time_of(step, lengths[r], backwards), time_of(step + span, lengths[r], backwards)
                        fetch_piece(frame, y + (rows[r] * n.y_row + time * n.y_step), cell.outputs)
                        if step + span < lengths[r]:
                            fetch_piece(frame, given.x + (rows[r] * n.x_row + later * n.x_step), cell.features)
                    fetch_run(frame, records, n.outgrows_cache * n.saving * active * cell.fetched_bytes)
                    for r in range(active if n.has_resets else 0):
                        if is_reset(n, arrays, rows[r], step, lengths[r], backwards):
                            clear(line_of(frame, STATE, r), cell.state_pitch)
                    run_stages(
                        frame, script, cell.first_count, cell.instruction_count, packed, chunk, active, step & 1 == 1
                    )
                    for r in range(active):
                        output = y + (rows[r] * n.y_row + time_of(step, lengths[r], backwards) * n.y_step)
                        copy(output, line_of(frame, cell.y_place, r) + cell.y, cell.outputs)
                    step, records = step + 1, records + active * pitch
            for r in range(count):
                for k in range(cell.state_count):
                    offset, width, _ = state_of(n, script, k)
                    final = floats(arrays, _FIRST_STATE + cell.state_count + k) + (direction * n.rows + rows[r]) * width
                    copy(final, states + ((lengths[r] & 1) * swap + r * cell.state_pitch + offset), width)
                # Each direction clears its share of the padded steps, over their full width.
                first, last = share(n.steps - lengths[r], direction, n.directions)
                for time in range(lengths[r] + first, lengths[r] + last):
                    clear(given.y + (rows[r] * n.y_row + time * n.y_step), n.directions * cell.outputs)

    return work
