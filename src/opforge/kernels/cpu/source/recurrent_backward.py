"""The backward pass of a recurrent layer, for any cell, from the records that the forward pass saved.

Each worker sums weight gradients into its own scratch, and `recurrent_weights.finish` adds those up.
"""

from collections.abc import Callable
from typing import Any

from opforge.kernels.cpu.layouts import FIRST_OWN_ARRAY, NEXT, RECORD, SLOPES, STATE, SUMS, BackwardArrays
from opforge.kernels.cpu.processor import VectorUnit
from opforge.kernels.cpu.source.matrices import matrices
from opforge.kernels.cpu.source.schedule import (
    as_integers,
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

_FIRST_STATE = FIRST_OWN_ARRAY + len(BackwardArrays._fields)


def backward(element: str, unit: VectorUnit) -> Callable[..., None]:
    """After the `BackwardArrays` come the cotangents of the final states, then the initial states' gradients."""
    (lanes, copy, clear, *_), run_stages = matrices(element, unit), stage_runner(element, unit)
    read_arrays, floats = arguments(BackwardArrays, element, lanes), argument(element, lanes)
    line_of = line_reader(element, lanes)

    def work(arrays: Any, part: int, parts: int) -> None:
        n, script, schedule = read_sizes(integers(arrays, 0)), integers(arrays, 1), integers(arrays, 2)
        cell, given = read_script(script), read_arrays(arrays, FIRST_OWN_ARRAY)
        direction, capacity = part // n.workers, n.chunk + n.group_rows
        backwards = direction == 1 or n.reverse == 1
        pack_if_asked(n, arrays, direction)
        packed, dy = given.packed + direction * cell.packed_size, given.dy + direction * cell.outputs
        sums, dx = given.scratch + part * n.scratch_size, given.dx_second if direction else given.dx
        frame, states, chunk = open_frame(n, cell, sums + cell.sums_size, packed)
        swap, panels = n.group_rows * cell.state_pitch, chunk + capacity * cell.slope_pitch
        places = as_integers(panels + capacity * cell.widest)
        point(frame, SUMS, sums)
        clear(sums, cell.sums_size)
        for group in range(n.groups):
            if group % n.workers != part % n.workers:
                continue
            rows, lengths, totals, count = group_of(n, schedule, group)
            for k in range(cell.state_count):
                offset, width, _ = state_of(n, script, k)
                for r in range(count):
                    final = floats(arrays, _FIRST_STATE + k) + (direction * n.rows + rows[r]) * width
                    copy(states + ((lengths[r] & 1) * swap + r * cell.state_pitch + offset), final, width)
            position = direction * totals_of(n, schedule)[n.rows] + totals[count]
            records = given.reserve + (cell.header + position * cell.record_pitch)
            # Slopes fill the chunk from its end, which keeps them in the order of their records.
            active, free = 0, capacity
            for step in range(lengths[0] - 1, -1, -1):
                while active < count and lengths[active] > step:
                    active += 1
                free, records = free - active, records + -active * cell.record_pitch
                point(frame, RECORD, records)
                point(frame, SLOPES, chunk + free * cell.slope_pitch)
                point(frame, STATE, states + (~step & 1) * swap)
                point(frame, NEXT, states + (step & 1) * swap)
                for r in range(active):
                    time = time_of(step, lengths[r], backwards)
                    cotangent = dy + (rows[r] * n.y_row + time * n.y_step)
                    copy(line_of(frame, cell.y_place, r) + cell.y, cotangent, cell.outputs)
                    places[free + r] = (
                        (totals[r] + time) * cell.features if direction else rows[r] * n.dx_row + time * n.dx_step
                    )
                    if n.outgrows_cache:
                        fetch_piece(frame, cotangent + (n.y_step if backwards else -n.y_step), cell.outputs)
                        fetch_piece(frame, dx + places[free + r], cell.features)
                fetch_run(frame, records + -active * cell.record_pitch, n.outgrows_cache * active * cell.fetched_bytes)
                run_stages(frame, script, 0, cell.first_count, packed, panels, active, step & 1 == 1)
                for r in range(active if n.has_resets else 0):
                    if is_reset(n, arrays, rows[r], step, lengths[r], backwards):
                        clear(line_of(frame, NEXT, r), cell.state_pitch)
                filled = capacity - free
                if filled >= n.chunk or step == 0:
                    run_stages(frame, script, cell.first_count, cell.instruction_count, packed, panels, filled, False)
                    for r in range(filled):
                        copy(dx + places[free + r], line_of(frame, SLOPES, r) + cell.x, cell.features)
                    free = capacity
            for k in range(cell.state_count):
                offset, width, is_given = state_of(n, script, k)
                for r in range(count if is_given else 0):
                    initial = (
                        floats(arrays, _FIRST_STATE + cell.state_count + k) + (direction * n.rows + rows[r]) * width
                    )
                    copy(initial, states + (r * cell.state_pitch + offset), width)

    return work
