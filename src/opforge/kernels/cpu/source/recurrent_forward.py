"""The forward pass of a recurrent layer. Steps are addressed where they lie, and padding is never read."""

from collections.abc import Callable
from typing import Any

from opforge.kernels.cpu.layouts import RESERVE_HEADER, ForwardArrays, PackArrays
from opforge.kernels.cpu.processor import VectorUnit
from opforge.kernels.cpu.source.cells import KEPT_APART, OF_EXTRA, ORDINARY, make_cell
from opforge.kernels.cpu.source.loops import share
from opforge.kernels.cpu.source.matrices import matrices, multiplier
from opforge.kernels.cpu.source.schedule import group_of, read_sizes, time_of, totals_of
from opforge.kernels.cpu.source.vectors import arguments, inline, integers, store

FLUSHES_DENORMALS = True


@inline
def _sections(n: Any, packed: Any, direction: int) -> tuple[Any, Any, Any]:
    """A direction's input panels, hidden panels and biases."""
    start, width = packed + direction * n.packed_size, n.gates * n.hidden_padded
    return start, start + width * n.features, start + width * (n.features + n.hidden)


def pack(element: str, unit: VectorUnit) -> Callable[..., None]:
    """Weights into panels, each gate padded to whole panels, and the biases summed."""
    lanes, _, _, add, _, pack_transposed = matrices(element, unit)
    read_arrays = arguments(PackArrays, element, lanes)

    def work(arrays: Any, part: int, parts: int) -> None:
        n, given = read_sizes(integers(arrays, 0)), read_arrays(arrays, 1)
        per_gate = n.hidden_padded // lanes
        first, last = share(n.directions * n.gates * per_gate, part, parts)
        for panel in range(first, last):
            block, unit_start = panel // per_gate, panel % per_gate * lanes
            w_ih, w_hh, bias = _sections(n, given.packed, block // n.gates)
            gate, row, real = block % n.gates, block * n.hidden + unit_start, min(lanes, n.hidden - unit_start)
            column = gate * n.hidden_padded + unit_start
            pack_transposed(w_ih + column * n.features, given.w_ih + row * n.features, n.features, real)
            pack_transposed(w_hh + column * n.hidden, given.w_hh + row * n.hidden, n.hidden, real)
            hidden_bias = bias + (column + n.hidden_padded if n.split_bias and gate == n.gates - 1 else column)
            store(bias + column, 0.0)
            store(hidden_bias, 0.0)
            add(bias + column, given.b_ih + row, real * n.has_b_ih)
            add(hidden_bias, given.b_hh + row, real * n.has_b_hh)

    return work


def forward(cell_name: str, element: str, unit: VectorUnit) -> Callable[..., None]:
    (lanes, copy, clear, *_), multiply = matrices(element, unit), multiplier(element, unit)
    gates, last_gate, has_cell_state, cell_forward, _, cell_between, _ = make_cell(cell_name, element, lanes)
    plain_gates = gates if last_gate == ORDINARY else gates - 1
    read_arrays = arguments(ForwardArrays, element, lanes)

    @inline
    def recur(n: Any, slots: Any, h: Any, w_hh: Any, bias: Any, active: int, flip: bool) -> None:
        """Add the hidden products of one step to its records."""
        size, pitch = n.hidden_padded, n.record_pitch
        state, panels, panel_pitch = (h, n.state_pitch, 1), size // lanes, n.hidden * lanes
        last_weights, extra = (w_hh + plain_gates * size * n.hidden, panel_pitch), slots + gates * size
        if last_gate == KEPT_APART and flip:
            multiply((extra, pitch), (bias + gates * size, 0), state, last_weights, active, panels, n.hidden, flip)
        multiply(
            (slots, pitch), (slots, pitch), state, (w_hh, panel_pitch), active, plain_gates * panels, n.hidden, flip
        )
        if last_gate == KEPT_APART and not flip:
            multiply((extra, pitch), (bias + gates * size, 0), state, last_weights, active, panels, n.hidden, flip)
        if last_gate == OF_EXTRA:
            for r in range(active):
                cell_between(slots + r * pitch, h + r * n.state_pitch, size)
            last = (slots + plain_gates * size, pitch)
            multiply(last, last, (extra, pitch, 1), last_weights, active, panels, n.hidden, flip)

    def work(arrays: Any, part: int, parts: int) -> None:
        n, schedule, given = read_sizes(integers(arrays, 0)), integers(arrays, 1), read_arrays(arrays, 2)
        direction, size, pitch = part // n.workers, n.hidden_padded, n.record_pitch
        backwards = direction == 1 or n.reverse == 1
        w_ih, w_hh, bias = _sections(n, given.packed, direction)
        h = given.scratch + part * n.scratch_size
        c, chunk = h + n.group_rows * n.state_pitch, h + 2 * n.group_rows * n.state_pitch
        y = given.y + direction * n.hidden
        for group in range(n.groups):
            if group % n.workers != part % n.workers:
                continue
            rows, lengths, totals, count = group_of(n, schedule, group)
            clear(h, 2 * n.group_rows * n.state_pitch)
            for r in range(count):
                state = (direction * n.rows + rows[r]) * n.hidden
                copy(h + r * n.state_pitch, given.h0 + state, n.hidden * n.has_h0)
                copy(c + r * n.state_pitch, given.c0 + state, n.hidden * n.has_c0)
            records = given.reserve + (
                RESERVE_HEADER + (direction * totals_of(n, schedule)[n.rows] + totals[0]) * pitch
            )
            step, active = 0, count
            while step < lengths[0]:
                # The inputs of several steps are projected at once, which uses each weight many times.
                records = records if n.saving else chunk
                end, running, filled = step, active, 0
                while end < lengths[0] and filled < n.chunk:
                    while lengths[running - 1] <= end:
                        running -= 1
                    for r in range(running):
                        x = given.x + (rows[r] * n.x_row + time_of(end, lengths[r], backwards) * n.x_step)
                        record = records + (filled + r) * pitch
                        if n.features < n.features_padded:
                            store(record + (n.features_padded - lanes), 0.0)
                        copy(record, x, n.features)
                    end, filled = end + 1, filled + running
                projected, weights = (records + n.features_padded, pitch), (w_ih, n.features * lanes)
                multiply(
                    projected, (bias, 0), (records, pitch, 1), weights, filled, gates * size // lanes, n.features, False
                )
                while step < end:
                    while lengths[active - 1] <= step:
                        active -= 1
                    slots = records + n.features_padded
                    recur(n, slots, h, w_hh, bias, active, step & 1 == 1)
                    for r in range(active):
                        cell_forward(
                            slots + r * pitch, h + r * n.state_pitch, c + r * n.state_pitch, size, n.saving == 1
                        )
                        output = y + (rows[r] * n.y_row + time_of(step, lengths[r], backwards) * n.y_step)
                        copy(output, h + r * n.state_pitch, n.hidden)
                    step, records = step + 1, records + active * pitch
            for r in range(count):
                state = (direction * n.rows + rows[r]) * n.hidden
                copy(given.h + state, h + r * n.state_pitch, n.hidden)
                if has_cell_state:
                    copy(given.c + state, c + r * n.state_pitch, n.hidden)
                # Each direction clears its share of the padded steps, over their full width.
                first, last = share(n.steps - lengths[r], direction, n.directions)
                for time in range(lengths[r] + first, lengths[r] + last):
                    clear(given.y + (rows[r] * n.y_row + time * n.y_step), n.directions * n.hidden)

    return work
