"""The forward pass of a recurrent layer, for any cell. Steps are read where they lie, and padding never is.

Every member of a thread group walks through all of this. What they share is written only within phases.
"""

from collections.abc import Callable
from typing import Any

from opforge.kernels.cpu.layouts import (
    FIRST_FLOAT_ARRAY,
    FIRST_STATE_ARRAY,
    FRAME_ALIKE,
    FRAME_FLIP,
    FRAME_INPUTS,
    FRAME_MARKS,
    FRAME_OUTPUTS,
    FRAME_SHARE,
    NEXT,
    RECORD,
    STATE,
    TEMPORARY,
    Arrays,
)
from opforge.kernels.cpu.products.matrices import matrices
from opforge.kernels.cpu.recurrent.source.schedule import (
    close_frame,
    fetch_piece,
    fetch_run,
    group_of,
    is_reset,
    open_frame,
    pack_if_asked,
    point,
    read_header,
    read_sizes,
    state_of,
    time_of,
    totals_of,
)
from opforge.kernels.cpu.recurrent.source.stages import stage_runner
from opforge.kernels.cpu.recurrent.source.thread_groups import is_dismissed, take
from opforge.kernels.cpu.runtime.processor import VectorUnit
from opforge.kernels.cpu.runtime.source.loops import share
from opforge.kernels.cpu.runtime.source.vectors import address, argument, arguments, at_address, integers, integers_at

FLUSHES_DENORMALS = True


def forward(element: str, unit: VectorUnit) -> Callable[..., None]:
    (lanes, copy, clear, *_), run_stages = matrices(element, unit), stage_runner(element, unit)
    read_arrays, floats = arguments(Arrays, element, lanes), argument(element, lanes)
    floats_at = at_address(element, lanes)

    def work(arrays: Any, part: int, parts: int) -> None:
        n, table, schedule = read_sizes(integers(arrays, 0)), integers(arrays, 1), integers(arrays, 2)
        cell, given, thread_group = read_header(table), read_arrays(arrays, FIRST_FLOAT_ARRAY), part // n.members
        direction, pitch = thread_group // n.thread_groups, cell.record_pitch
        backwards, y = direction == 1 or n.reverse == 1, given.y + direction * cell.outputs
        frame = open_frame(n, cell, arrays, given.scratch, given.packed + direction * cell.packed_size, part)
        if is_dismissed(frame):
            return
        pack_if_asked(n, frame, arrays, direction)
        inputs, outputs = integers_at(frame[FRAME_INPUTS]), integers_at(frame[FRAME_OUTPUTS])
        # A step reads one table of states and writes the other.
        temporary, swap = (
            floats_at(address(given.scratch) + n.thread_group_start + thread_group * n.thread_group_size),
            n.group_rows * cell.state_pitch,
        )
        states = temporary + n.group_rows * cell.temporary_pitch
        point(frame, TEMPORARY, temporary)
        for group in range(n.groups):
            if group % n.thread_groups != thread_group % n.thread_groups:
                continue
            rows, lengths, totals, count = group_of(n, schedule, group)
            shares = min(n.members, count)
            while take(frame, shares):
                first, last = share(count, frame[FRAME_SHARE], shares)
                # Lanes past a width reach the saved values, which should repeat from call to call.
                clear(temporary + first * cell.temporary_pitch, n.saving * (last - first) * cell.temporary_pitch)
                for lines in (states, states + swap):
                    clear(lines + first * cell.state_pitch, (last - first) * cell.state_pitch)
                for k in range(cell.state_count):
                    offset, width, is_given = state_of(n, table, k)
                    for r in range(first, last if is_given else 0):
                        initial = floats(arrays, FIRST_STATE_ARRAY + k) + (direction * n.rows + rows[r]) * width
                        copy(states + (r * cell.state_pitch + offset), initial, width)
            records = given.saved + (cell.header + (direction * totals_of(n, schedule)[n.rows] + totals[0]) * pitch)
            step, active = 0, count
            while step < lengths[0]:
                # What needs no state is done for several steps at once, which uses each weight many times.
                records = records if n.saving else states + 2 * swap
                end, running, filled = step, active, 0
                while end < lengths[0] and filled < n.chunk:
                    while lengths[running - 1] <= end:
                        running -= 1
                    for r in range(running):
                        time = time_of(end, lengths[r], backwards)
                        inputs[filled + r] = address(given.x + (rows[r] * n.x_row + time * n.x_step))
                    end, filled = end + 1, filled + running
                point(frame, RECORD, records)
                frame[FRAME_FLIP] = 0
                run_stages(frame, table, 0, cell.first_count, filled)
                span = end - step
                while step < end:
                    while lengths[active - 1] <= step:
                        active -= 1
                    point(frame, RECORD, records)
                    point(frame, STATE, states + (step & 1) * swap)
                    point(frame, NEXT, states + (~step & 1) * swap)
                    for r in range(active):
                        output = y + (rows[r] * n.y_row + time_of(step, lengths[r], backwards) * n.y_step)
                        outputs[r], later = address(output), time_of(step + span, lengths[r], backwards)
                        if n.outgrows_cache:
                            fetch_piece(frame, output, cell.outputs)
                            if step + span < lengths[r]:
                                fetch_piece(frame, given.x + (rows[r] * n.x_row + later * n.x_step), cell.features)
                        if n.has_resets:
                            integers_at(frame[FRAME_MARKS])[r] = is_reset(
                                n, arrays, rows[r], step, lengths[r], backwards
                            )
                    fetch_run(frame, records, n.outgrows_cache * n.saving * active * cell.fetched_bytes)
                    frame[FRAME_FLIP], frame[FRAME_ALIKE] = step & 1, step == 0 and n.starts_from_zeros == 1
                    run_stages(frame, table, cell.first_count, cell.instruction_count, active)
                    step, records = step + 1, records + active * pitch
            while take(frame, shares):
                first, last = share(count, frame[FRAME_SHARE], shares)
                for r in range(first, last):
                    for k in range(cell.state_count):
                        offset, width, _ = state_of(n, table, k)
                        final = floats(arrays, FIRST_STATE_ARRAY + cell.state_count + k)
                        line = states + ((lengths[r] & 1) * swap + r * cell.state_pitch + offset)
                        copy(final + (direction * n.rows + rows[r]) * width, line, width)
                    # Each direction clears its share of the padded steps, over their full width.
                    begin, end = share(n.steps - lengths[r], direction, n.directions)
                    for time in range(lengths[r] + begin, lengths[r] + end):
                        clear(given.y + (rows[r] * n.y_row + time * n.y_step), n.directions * cell.outputs)
        close_frame(frame, arrays, part)

    return work
