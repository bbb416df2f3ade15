"""Before and after a pass: packing the weights, and adding up the thread groups' shares of the gradients."""

from collections.abc import Callable
from typing import Any

from opforge.kernels.cpu.layouts import (
    AS_IT_IS,
    BY_COLUMNS,
    BY_ROWS,
    FIRST_FLOAT_ARRAY,
    Arrays,
    GradientShare,
    Packing,
    WeightShape,
)
from opforge.kernels.cpu.products.matrices import matrices
from opforge.kernels.cpu.recurrent.source.schedule import gradients_of, read_header, read_sizes, totals_of
from opforge.kernels.cpu.runtime.processor import VectorUnit
from opforge.kernels.cpu.runtime.source.loops import share
from opforge.kernels.cpu.runtime.source.vectors import (
    address,
    arguments,
    as_integers,
    at_address,
    call,
    fields,
    integers,
    words,
)

FLUSHES_DENORMALS = True

_read_packing, _read_shape, _read_share = fields(Packing), fields(WeightShape), fields(GradientShare)
_PACKING, _SHAPE, _SHARE = (len(record._fields) for record in (Packing, WeightShape, GradientShare))


def pack(element: str, unit: VectorUnit) -> Callable[..., None]:
    """It takes the arrays of either pass."""
    lanes, copy, clear, _, pack_rows, pack_transposed = matrices(element, unit)
    read_arrays, floats_at = arguments(Arrays, element, lanes), at_address(element, lanes)

    def work(arrays: Any, part: int, parts: int) -> None:
        n, table = read_sizes(integers(arrays, 0)), integers(arrays, 1)
        header, given = read_header(table), read_arrays(arrays, FIRST_FLOAT_ARRAY)
        for position in range(header.packings, header.packings + header.packing_count * _PACKING, _PACKING):
            entry = _read_packing(table + position)
            begin, end = share(n.directions * entry.panels, part, parts)
            for direction in range(n.directions):
                first, last = (
                    max(begin - direction * entry.panels, 0),
                    min(end - direction * entry.panels, entry.panels),
                )
                if first >= last:
                    continue
                sources = as_integers(arrays) + (header.first_source + direction * header.source_count)
                source = (given.numbers if entry.array < 0 else floats_at(sources[entry.array])) + entry.source
                target = given.packed + (direction * header.packed_size + entry.target)
                if entry.entry and entry.kind == AS_IT_IS:
                    call(entry.entry, address(target), address(source), entry.columns)
                    clear(target + entry.columns, entry.depth)
                elif entry.entry:
                    request = words((address(table + position), address(sources), address(target)))
                    call(entry.entry, address(request), first, last)
                elif entry.kind == BY_ROWS:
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
    """Add up the thread groups' sums in a fixed order and the directions' shares of dx, and clear the padding of dx."""
    lanes, copy, clear, add, _, _ = matrices(element, unit)
    read_arrays, floats_at = arguments(Arrays, element, lanes), at_address(element, lanes)

    def work(arrays: Any, part: int, parts: int) -> None:
        n, table, schedule = read_sizes(integers(arrays, 0)), integers(arrays, 1), integers(arrays, 2)
        header, given = read_header(table), read_arrays(arrays, FIRST_FLOAT_ARRAY)
        for index in range(n.directions * header.weight_count):
            direction, weight = index // header.weight_count, index % header.weight_count
            shape = _read_shape(table + (header.weights + weight * _SHAPE))
            gradient = floats_at(gradients_of(n, header, arrays, direction)[weight])
            first, last = share(shape.rows, part, parts)
            clear(gradient + first * shape.columns, 0 if shape.is_tiled else (last - first) * shape.columns)
            for position in range(shape.share_count):
                own = _read_share(table + (shape.shares + position * _SHARE))
                if n.thread_groups == 1 and own.direct == own.columns:
                    continue
                for row in range(max(first, own.row), min(last, own.row + own.rows)):
                    target = gradient + (row * shape.columns + own.column)
                    for thread_group in range(n.thread_groups):
                        scratch = (
                            address(given.scratch)
                            + n.thread_group_start
                            + (direction * n.thread_groups + thread_group) * n.thread_group_size
                        )
                        sums = floats_at(scratch) + (own.sums + (row - own.row) * own.pitch)
                        if thread_group == 0 and shape.is_tiled:
                            copy(target + own.direct, sums + own.direct, own.columns - own.direct)
                        else:
                            add(target, sums, own.columns)
        first, last = share(n.rows, part, parts)
        for r in range(first, last):
            dx, length = given.x + schedule[r] * n.dx_row, schedule[n.rows + r]
            second = floats_at(address(given.scratch) + n.second_dx) + totals_of(n, schedule)[r] * header.features
            for time in range(length if n.directions == 2 else 0):
                add(dx + time * n.dx_step, second + time * header.features, header.features)
            for time in range(length, n.steps):
                clear(dx + time * n.dx_step, header.features)

    return work
