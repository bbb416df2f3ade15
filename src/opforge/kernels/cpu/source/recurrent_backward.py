"""The backward pass of a recurrent layer, from the records that the forward pass saved.

Each worker sums weight gradients into its own scratch, and `finish` adds those in a fixed order.
"""

from collections.abc import Callable
from typing import Any

from opforge.kernels.cpu.layouts import RESERVE_HEADER, BackwardArrays, PackArrays
from opforge.kernels.cpu.processor import VectorUnit
from opforge.kernels.cpu.source.cells import KEPT_APART, OF_EXTRA, make_cell
from opforge.kernels.cpu.source.loops import share
from opforge.kernels.cpu.source.matrices import matrices, multiplier
from opforge.kernels.cpu.source.schedule import group_of, read_sizes, time_of, totals_of
from opforge.kernels.cpu.source.vectors import arguments, inline, integers, prefetch, view

FLUSHES_DENORMALS = True

_as_integers = view("int64")


@inline
def _gate_weights(n: Any, packed: Any, direction: int, gate: int) -> tuple[Any, Any]:
    """The input and hidden panels of one gate."""
    start = packed + (direction * n.packed_size + gate * n.hidden * (n.features_padded + n.hidden_padded))
    return start, start + n.hidden * n.features_padded


@inline
def _sums(n: Any, scratch: Any, part: int) -> tuple[Any, Any, Any, Any]:
    """A worker's sums for the input weights, the hidden weights and each slot's bias, and the rest of its scratch."""
    dw_ih = scratch + part * n.scratch_size
    dw_hh = dw_ih + n.gates * n.hidden * n.features_padded
    db = dw_hh + n.gates * n.hidden * n.hidden_padded
    return dw_ih, dw_hh, db, db + (n.gates + 1) * n.hidden_padded


def pack(element: str, unit: VectorUnit) -> Callable[..., None]:
    lanes, _, _, _, pack_rows, _ = matrices(element, unit)
    read_arrays = arguments(PackArrays, element, lanes)

    def work(arrays: Any, part: int, parts: int) -> None:
        n, given = read_sizes(integers(arrays, 0)), read_arrays(arrays, 1)
        first, last = share(n.directions * n.gates, part, parts)
        for block in range(first, last):
            w_ih, w_hh = _gate_weights(n, given.packed, block // n.gates, block % n.gates)
            pack_rows(w_ih, given.w_ih + block * n.hidden * n.features, n.features, n.hidden, n.features)
            pack_rows(w_hh, given.w_hh + block * n.hidden * n.hidden, n.hidden, n.hidden, n.hidden)

    return work


def backward(cell_name: str, element: str, unit: VectorUnit) -> Callable[..., None]:
    (lanes, copy, clear, add, pack_rows, _), multiply = matrices(element, unit), multiplier(element, unit)
    gates, last_gate, has_cell_state, _, cell_backward, _, cell_between = make_cell(cell_name, element, lanes)
    read_arrays, tile_rows = arguments(BackwardArrays, element, lanes), unit.tile_rows
    plain_gates = gates - 1 if last_gate == OF_EXTRA else gates
    slots_with_slopes = gates + (last_gate == KEPT_APART)

    @inline
    def hidden_slot(gate: int) -> int:
        """The slot that holds the slope of a gate's hidden product."""
        return gates if last_gate == KEPT_APART and gate == gates - 1 else gate

    @inline
    def recur(n: Any, packed: Any, slots: Any, slopes: Any, dh: Any, zeros: Any, active: int, flip: bool) -> None:
        """Pass one step's slopes back through the hidden weights."""
        size, pitch, state = n.hidden_padded, n.slope_pitch, (dh, n.state_pitch)
        panels, panel_pitch = size // lanes, n.hidden * lanes
        if last_gate == OF_EXTRA:
            weights, slope = (_gate_weights(n, packed, 0, gates - 1)[1], panel_pitch), slopes + (gates - 1) * size
            multiply((slope + size, pitch), (zeros, 0), (slope, pitch, 1), weights, active, panels, n.hidden, flip)
            for r in range(active):
                cell_between(slots + r * n.record_pitch, slopes + r * pitch, dh + r * n.state_pitch, size)
        for index in range(plain_gates):
            gate = plain_gates - 1 - index if flip else index
            weights = (_gate_weights(n, packed, 0, gate)[1], panel_pitch)
            multiply(
                state, state, (slopes + hidden_slot(gate) * size, pitch, 1), weights, active, panels, n.hidden, flip
            )

    @inline
    def add_outer_products(n: Any, sums: Any, width: int, slopes: Any, panels: Any, count: int) -> None:
        """sums += slopes.T @ panels, a tile of rows at a time so that its strided slopes stay in the nearest cache."""
        for first in range(0, n.hidden, tile_rows):
            into, height = (sums + first * width, width), min(tile_rows, n.hidden - first)
            multiply(
                into,
                into,
                (slopes + first, 1, n.slope_pitch),
                (panels, count * lanes),
                height,
                width // lanes,
                count,
                False,
            )

    @inline
    def add_weight_gradients(n: Any, sums: Any, records: Any, slopes: Any, panels: Any, count: int) -> None:
        size, width, slots = n.hidden_padded, n.features_padded, records + n.features_padded
        pack_rows(panels, records, n.record_pitch, count, width)
        for gate in range(gates):
            add_outer_products(n, sums[0] + gate * n.hidden * width, width, slopes + gate * size, panels, count)
        for gate in range(gates):
            if gate == 0 or gate == plain_gates:
                pack_rows(panels, slots + (gates if gate else gates + 1) * size, n.record_pitch, count, size)
            add_outer_products(
                n, sums[1] + gate * n.hidden * size, size, slopes + hidden_slot(gate) * size, panels, count
            )
        for r in range(count):
            add(sums[2], slopes + r * n.slope_pitch, slots_with_slopes * size)

    def work(arrays: Any, part: int, parts: int) -> None:
        n, schedule, given = read_sizes(integers(arrays, 0)), integers(arrays, 1), read_arrays(arrays, 2)
        direction, size, width = part // n.workers, n.hidden_padded, n.features_padded
        backwards, capacity = direction == 1 or n.reverse == 1, n.chunk + n.group_rows
        packed, dy = given.packed + direction * n.packed_size, given.dy + direction * n.hidden
        sums = _sums(n, given.scratch, part)
        zeros = sums[3]
        dy_row = zeros + max(size, width)
        dh = dy_row + size
        dc = dh + n.group_rows * n.state_pitch
        chunk = dc + n.group_rows * n.state_pitch
        panels = chunk + capacity * n.slope_pitch
        places = _as_integers(panels + capacity * (max(size, width) + lanes))
        dx = given.dx_second if direction else given.dx
        clear(sums[0], n.gates * n.hidden * (width + size) + (n.gates + 2) * size + max(size, width))
        for group in range(n.groups):
            if group % n.workers != part % n.workers:
                continue
            rows, lengths, totals, count = group_of(n, schedule, group)
            clear(dh, 2 * n.group_rows * n.state_pitch)
            for r in range(count):
                state = (direction * n.rows + rows[r]) * n.hidden
                copy(dh + r * n.state_pitch, given.dh + state, n.hidden)
                if has_cell_state:
                    copy(dc + r * n.state_pitch, given.dc + state, n.hidden)
            position = direction * totals_of(n, schedule)[n.rows] + totals[count]
            records = given.reserve + (RESERVE_HEADER + position * n.record_pitch)
            # Slopes fill the chunk from its end, which keeps them in the order of their records.
            active, free = 0, capacity
            for step in range(lengths[0] - 1, -1, -1):
                while active < count and lengths[active] > step:
                    active += 1
                free, records = free - active, records + -active * n.record_pitch
                slots, slopes = records + width, chunk + free * n.slope_pitch
                for r in range(active):
                    time = time_of(step, lengths[r], backwards)
                    cotangent = dy + (rows[r] * n.y_row + time * n.y_step)
                    copy(dy_row, cotangent, n.hidden)
                    for j in range(0, n.hidden, lanes):
                        prefetch(cotangent + (j + (n.y_step if backwards else -n.y_step)))
                    state = r * n.state_pitch
                    cell_backward(
                        slots + r * n.record_pitch, slopes + r * n.slope_pitch, dy_row, dh + state, dc + state, size
                    )
                    places[free + r] = (
                        (totals[r] + time) * n.features if direction else rows[r] * n.dx_row + time * n.dx_step
                    )
                recur(n, packed, slots, slopes, dh, zeros, active, step & 1 == 1)
                filled = capacity - free
                if filled >= n.chunk or step == 0:
                    add_weight_gradients(n, sums, records, slopes, panels, filled)
                    into = (panels, width + lanes)
                    for gate in range(gates):
                        slope, weights = slopes + gate * size, (_gate_weights(n, packed, 0, gate)[0], n.hidden * lanes)
                        onto = into if gate else (zeros, 0)
                        multiply(
                            into, onto, (slope, n.slope_pitch, 1), weights, filled, width // lanes, n.hidden, False
                        )
                    for r in range(filled):
                        copy(dx + places[free + r], panels + r * (width + lanes), n.features)
                    free = capacity
            for r in range(count):
                state = (direction * n.rows + rows[r]) * n.hidden
                copy(given.dh0 + state, dh + r * n.state_pitch, n.hidden * n.has_h0)
                copy(given.dc0 + state, dc + r * n.state_pitch, n.hidden * n.has_c0)

    return work


def finish(element: str, unit: VectorUnit) -> Callable[..., None]:
    """Add up the workers' sums and the directions' shares of dx, and clear the padding of dx."""
    lanes, copy, clear, add, _, _ = matrices(element, unit)
    read_arrays = arguments(BackwardArrays, element, lanes)

    @inline
    def total(n: Any, target: Any, first_worker: Any, count: int) -> None:
        copy(target, first_worker, count)
        for worker in range(1, n.workers):
            add(target, first_worker + worker * n.scratch_size, count)

    def work(arrays: Any, part: int, parts: int) -> None:
        n, schedule, given = read_sizes(integers(arrays, 0)), integers(arrays, 1), read_arrays(arrays, 2)
        first, last = share(n.directions * n.gates * n.hidden, part, parts)
        for row in range(first, last):
            own = row % (n.gates * n.hidden)
            dw_ih, dw_hh, db, _ = _sums(n, given.scratch, row // (n.gates * n.hidden) * n.workers)
            total(n, given.dw_ih + row * n.features, dw_ih + own * n.features_padded, n.features)
            total(n, given.dw_hh + row * n.hidden, dw_hh + own * n.hidden_padded, n.hidden)
            if own % n.hidden == 0:
                gate = own // n.hidden
                apart = gate + (n.split_bias if gate == n.gates - 1 else 0)
                total(n, given.db_ih + row, db + gate * n.hidden_padded, n.hidden * n.has_b_ih)
                total(n, given.db_hh + row, db + apart * n.hidden_padded, n.hidden * n.has_b_hh)
        first, last = share(n.rows, part, parts)
        for r in range(first, last):
            dx, length = given.dx + schedule[r] * n.dx_row, schedule[n.rows + r]
            second = given.dx_second + totals_of(n, schedule)[r] * n.features
            for time in range(length if n.directions == 2 else 0):
                add(dx + time * n.dx_step, second + time * n.features, n.features)
            for time in range(length, n.steps):
                clear(dx + time * n.dx_step, n.features)

    return work
