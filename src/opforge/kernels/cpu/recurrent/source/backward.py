"""The backward pass of a recurrent layer, for any cell, from the records that the forward pass saved.

A direction's first thread group sums the matrices' gradients in place, and every other in its own scratch.
`weights.finish` adds those up.
"""

from collections.abc import Callable
from typing import Any

from opforge.kernels.cpu.layouts import (
    FIRST_FLOAT_ARRAY,
    FIRST_STATE_ARRAY,
    FRAME_FLIP,
    FRAME_FRESH,
    FRAME_GRADIENTS,
    FRAME_INPUTS,
    FRAME_MARKS,
    FRAME_OUTPUTS,
    FRAME_SHARE,
    GRADIENTS,
    NEXT,
    RECORD,
    STATE,
    SUMS,
    TEMPORARY,
    Arrays,
)
from opforge.kernels.cpu.products.matrices import matrices
from opforge.kernels.cpu.recurrent.source.schedule import (
    close_frame,
    fetch_piece,
    fetch_run,
    gradients_of,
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


def backward(element: str, unit: VectorUnit) -> Callable[..., None]:
    (lanes, copy, clear, *_), run_stages = matrices(element, unit), stage_runner(element, unit)
    read_arrays, floats = arguments(Arrays, element, lanes), argument(element, lanes)
    floats_at = at_address(element, lanes)

    def work(arrays: Any, part: int, parts: int) -> None:
        n, table, schedule = read_sizes(integers(arrays, 0)), integers(arrays, 1), integers(arrays, 2)
        cell, given, thread_group = read_header(table), read_arrays(arrays, FIRST_FLOAT_ARRAY), part // n.members
        direction, capacity = thread_group // n.thread_groups, n.chunk + n.group_rows
        backwards, dy = direction == 1 or n.reverse == 1, given.y + direction * cell.outputs
        frame = open_frame(n, cell, arrays, given.scratch, given.packed + direction * cell.packed_size, part)
        if is_dismissed(frame):
            return
        pack_if_asked(n, frame, arrays, direction)
        inputs, outputs = integers_at(frame[FRAME_INPUTS]), integers_at(frame[FRAME_OUTPUTS])
        dx = floats_at(address(given.scratch) + n.second_dx) if direction else given.x
        sums, swap = (
            floats_at(address(given.scratch) + n.thread_group_start + thread_group * n.thread_group_size),
            n.group_rows * cell.state_pitch,
        )
        states = sums + (cell.sums_size + n.group_rows * cell.temporary_pitch)
        point(frame, SUMS, sums)
        point(frame, TEMPORARY, sums + cell.sums_size)
        frame[FRAME_FRESH] = 1
        frame[FRAME_GRADIENTS] = (
            0 if thread_group % n.thread_groups else address(gradients_of(n, cell, arrays, direction))
        )
        while take(frame, 1):
            for k in range(cell.cleared, cell.cleared + 2 * cell.cleared_count, 2):
                clear(sums + table[k], table[k + 1])
        for group in range(n.groups):
            if group % n.thread_groups != thread_group % n.thread_groups:
                continue
            rows, lengths, totals, count = group_of(n, schedule, group)
            shares = min(n.members, count)
            while take(frame, shares):
                first, last = share(count, frame[FRAME_SHARE], shares)
                for k in range(cell.state_count):
                    offset, width, _ = state_of(n, table, k)
                    for r in range(first, last):
                        final = floats(arrays, FIRST_STATE_ARRAY + k) + (direction * n.rows + rows[r]) * width
                        copy(states + ((lengths[r] & 1) * swap + r * cell.state_pitch + offset), final, width)
            position = direction * totals_of(n, schedule)[n.rows] + totals[count]
            records = given.saved + (cell.header + position * cell.record_pitch)
            # Gradients fill the chunk from its end, which keeps them in the order of their records.
            active, free = 0, capacity
            for step in range(lengths[0] - 1, -1, -1):
                while active < count and lengths[active] > step:
                    active += 1
                free, records = free - active, records + -active * cell.record_pitch
                point(frame, RECORD, records)
                point(frame, GRADIENTS, states + (2 * swap + free * cell.gradient_pitch))
                point(frame, STATE, states + (~step & 1) * swap)
                point(frame, NEXT, states + (step & 1) * swap)
                for r in range(active):
                    time = time_of(step, lengths[r], backwards)
                    cotangent = dy + (rows[r] * n.y_row + time * n.y_step)
                    output = dx + (
                        (totals[r] + time) * cell.features if direction else rows[r] * n.dx_row + time * n.dx_step
                    )
                    inputs[r], outputs[free + r] = address(cotangent), address(output)
                    if n.outgrows_cache:
                        fetch_piece(frame, cotangent + (n.y_step if backwards else -n.y_step), cell.outputs)
                        fetch_piece(frame, output, cell.features)
                    if n.has_resets:
                        integers_at(frame[FRAME_MARKS])[r] = is_reset(n, arrays, rows[r], step, lengths[r], backwards)
                fetch_run(frame, records + -active * cell.record_pitch, n.outgrows_cache * active * cell.fetched_bytes)
                frame[FRAME_FLIP] = step & 1
                run_stages(frame, table, 0, cell.first_count, active)
                if capacity - free >= n.chunk or step == 0:
                    frame[FRAME_FLIP], frame[FRAME_OUTPUTS] = 0, address(outputs + free)
                    run_stages(frame, table, cell.first_count, cell.instruction_count, capacity - free)
                    frame[FRAME_FRESH], free = 0, capacity
            while take(frame, shares):
                first, last = share(count, frame[FRAME_SHARE], shares)
                for k in range(cell.state_count):
                    offset, width, is_given = state_of(n, table, k)
                    for r in range(first, last if is_given else 0):
                        initial = floats(arrays, FIRST_STATE_ARRAY + cell.state_count + k)
                        line = states + (r * cell.state_pitch + offset)
                        copy(initial + (direction * n.rows + rows[r]) * width, line, width)
        if frame[FRAME_FRESH]:
            run_stages(frame, table, cell.first_count, cell.instruction_count, 0)
        close_frame(frame, arrays, part)

    return work
