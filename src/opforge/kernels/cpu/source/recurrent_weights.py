"""Before and after a pass: packing the weights, and adding up the workers' shares of the gradients."""

from collections.abc import Callable
from typing import Any

from opforge.kernels.cpu.layouts import (
    BY_COLUMNS,
    BY_ROWS,
    FIRST_OWN_ARRAY,
    BackwardArrays,
    GradientShare,
    Packing,
    WeightShape,
)
from opforge.kernels.cpu.processor import VectorUnit
from opforge.kernels.cpu.source.loops import share
from opforge.kernels.cpu.source.matrices import matrices
from opforge.kernels.cpu.source.schedule import read_script, read_sizes, totals_of
from opforge.kernels.cpu.source.vectors import argument, arguments, fields, integers

FLUSHES_DENORMALS = True

_read_packing, _read_shape, _read_share = fields(Packing), fields(WeightShape), fields(GradientShare)
_PACKING, _SHAPE, _SHARE = (len(record._fields) for record in (Packing, WeightShape, GradientShare))
_FIRST_LISTED = FIRST_OWN_ARRAY + len(BackwardArrays._fields)


def pack(element: str, unit: VectorUnit) -> Callable[..., None]:
    """The arrays are the sizes, the script, the packed weights, then the sources that the script numbers."""
    lanes, copy, clear, _, pack_rows, pack_transposed = matrices(element, unit)
    floats = argument(element, lanes)

    def work(arrays: Any, part: int, parts: int) -> None:
        n, script = read_sizes(integers(arrays, 0)), integers(arrays, 1)
        header = read_script(script)
        begin, end = share(n.directions * header.panels, part, parts)
        for direction in range(n.directions):
            for position in range(header.packing_count):
                entry = _read_packing(script + (header.packings + position * _PACKING))
                before = direction * header.panels + entry.first_panel
                first, last = max(begin - before, 0), min(end - before, entry.panels)
                if first >= last:
                    continue
                source = floats(arrays, 3 + entry.array) + (direction * entry.stride + entry.source)
                target = floats(arrays, 2) + (direction * header.packed_size + entry.target)
                if entry.kind == BY_ROWS:
                    columns = min(last * lanes, entry.columns) - first * lanes
                    pack_rows(
                        target + first * lanes * entry.depth, source + first * lanes, entry.pitch, entry.depth, columns
                    )
                elif entry.kind == BY_COLUMNS:
                    for column in range(first * lanes, last * lanes, lanes):
                        real = min(lanes, entry.columns - column)
                        pack_transposed(
                            target + column * entry.depth, source + column * entry.pitch, entry.pitch, entry.depth, real
                        )
                else:
                    copy(target, source, entry.columns)
                    clear(target + entry.columns, entry.depth)

    return work


def finish(element: str, unit: VectorUnit) -> Callable[..., None]:
    """Add up the workers' sums in a fixed order and the directions' shares of dx, and clear the padding of dx."""
    lanes, copy, clear, add, _, _ = matrices(element, unit)
    read_arrays, floats = arguments(BackwardArrays, element, lanes), argument(element, lanes)

    def work(arrays: Any, part: int, parts: int) -> None:
        n, script, schedule = read_sizes(integers(arrays, 0)), integers(arrays, 1), integers(arrays, 2)
        header, given = read_script(script), read_arrays(arrays, FIRST_OWN_ARRAY)
        for weight in range(header.weight_count):
            shape = _read_shape(script + (header.weights + weight * _SHAPE))
            first, last = share(n.directions * shape.rows, part, parts)
            for line in range(first, last):
                target = floats(arrays, _FIRST_LISTED + 2 * header.state_count + weight) + line * shape.columns
                scratch, row = given.scratch + line // shape.rows * n.workers * n.scratch_size, line % shape.rows
                is_new = shape.is_covered != 0
                clear(target, 0 if is_new else shape.columns)
                for position in range(shape.share_count):
                    own = _read_share(script + (shape.shares + position * _SHARE))
                    for worker in range(n.workers if own.row <= row < own.row + own.rows else 0):
                        sums = scratch + (worker * n.scratch_size + own.sums + (row - own.row) * own.pitch)
                        if is_new:
                            copy(target, sums, own.columns)
                        else:
                            add(target + own.column, sums, own.columns)
                        is_new = False
        first, last = share(n.rows, part, parts)
        for r in range(first, last):
            dx, length = given.dx + schedule[r] * n.dx_row, schedule[n.rows + r]
            second = given.dx_second + totals_of(n, schedule)[r] * header.features
            for time in range(length if n.directions == 2 else 0):
                add(dx + time * n.dx_step, second + time * header.features, header.features)
            for time in range(length, n.steps):
                clear(dx + time * n.dx_step, header.features)

    return work
