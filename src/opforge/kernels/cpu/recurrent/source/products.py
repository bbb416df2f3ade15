"""The kernels that multiply by weights. Each is `work(frame, instruction, rows)`, and does the frame's share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opforge.kernels.cpu.layouts import (
    FRAME_FETCH,
    FRAME_FLIP,
    FRAME_FRESH,
    FRAME_GRADIENTS,
    FRAME_MEMBERS,
    FRAME_SHARE,
    FRAME_SPARE,
    FRAME_WEIGHTS,
    INT8_EXTRA,
    PRODUCT,
    STATE,
    VECTORS,
    Fetch,
    Instruction,
)
from opforge.kernels.cpu.products import bfloat16, dots, int8, outliers
from opforge.kernels.cpu.products.matrices import matrices, multiplier
from opforge.kernels.cpu.recurrent.source.schedule import forget_fetches, line_reader, pitch_of
from opforge.kernels.cpu.runtime.processor import ByteProducts, VectorUnit
from opforge.kernels.cpu.runtime.source.loops import share
from opforge.kernels.cpu.runtime.source.vectors import (
    Pointer,
    as_integers,
    at_address,
    fields,
    inline,
    integers_at,
    load,
    store,
    view,
)

_read_instruction, _read_fetch = fields(Instruction), fields(Fetch)


@inline
def _own(frame: Any, stage: Any, count: int) -> tuple[int, int]:
    if frame[FRAME_MEMBERS] == 1:
        return np.int64(0), count  # type: ignore[return-value]
    return share(count, frame[FRAME_SHARE], min(frame[FRAME_MEMBERS], stage.most_shares))


@functools.cache
def _operand_reader(element: str, lanes: int) -> Callable[..., Any]:
    line_of = line_reader(element, lanes)

    @inline
    def operands(frame: Any, stage: Any) -> Any:
        """The share's first panel and its number of columns, then its part of c, and of b, and the whole of a."""
        first, last = _own(frame, stage, (stage.columns + lanes - 1) // lanes)
        result = line_of(frame, stage.c_place, 0) + (stage.c + first * lanes), pitch_of(frame, stage.c_place)
        start = line_of(frame, VECTORS, 0) + (stage.b + first * lanes), np.int64(0)
        operand = line_of(frame, stage.a_place, 0) + stage.a, pitch_of(frame, stage.a_place)
        return first, min(last * lanes, stage.columns) - first * lanes, result, start, operand

    return operands


@inline
def _blocks(stage: Any) -> int:
    return (stage.depth - 1) // stage.block + 1  # type: ignore[no-any-return]


@inline
def _block(frame: Any, stage: Any, index: int) -> tuple[int, int]:
    """Where a block of the depth starts, and its size."""
    k = (_blocks(stage) - 1 - index if frame[FRAME_FLIP] else index) * stage.block
    return k, min(stage.block, stage.depth - k)


class _Operands(NamedTuple):
    """How the tiles get at the operands of `packed`, of which `steps` of the depth share an element.

    `lines` gives a product's left operand. `left` readies some columns of an outer sum's, and `at` finds one of them.
    """

    steps: int
    multiply: Callable[..., None]
    pack_rows: Callable[..., None]
    lines: Callable[..., Any]
    left: Callable[..., Any]
    at: Callable[..., Any]


def _as_they_are(element: str, unit: VectorUnit) -> _Operands:
    return _Operands(
        1,
        multiplier(element, unit),
        matrices(element, unit).pack,
        inline(lambda spare, stage, a, pitch, rows, depth: (a, pitch, 1)),
        inline(lambda spare, left, pitch, rows, first, last: left),
        inline(lambda left, pitch, rows, column: (left + column, 1, pitch)),
    )


def _in_bfloat16(unit: VectorUnit) -> _Operands:
    lanes, (round_line, round_panels) = matrices("float32", unit).lanes, bfloat16.rounders(unit)

    @inline
    def lines(spare: Any, stage: Any, a: Any, pitch: int, rows: int, depth: int) -> Any:
        for row in range(rows):
            round_line(spare + row * stage.pitch, a + row * pitch, depth)
        return spare, stage.pitch, 1

    @inline
    def left(spare: Any, left: Any, pitch: int, rows: int, first: int, last: int) -> Any:
        start = first - first % lanes
        round_panels(spare + start * ((rows + 1) // 2), left + start, pitch, rows, last - start)
        return spare

    @inline
    def at(left: Any, pitch: int, rows: int, column: int) -> Any:
        return left + (column // lanes * lanes * ((rows + 1) // 2) + column % lanes), 1, np.int64(lanes)

    return _Operands(2, multiplier("float32", unit, bfloat16.ARITHMETIC), round_panels, lines, left, at)


def packed(element: str, unit: VectorUnit) -> Callable[..., None]:
    """Products with packed panels, and outer sums, which use the same tiles. "bfloat16" rounds float32 operands."""
    way, element = (_in_bfloat16(unit), "float32") if element == "bfloat16" else (_as_they_are(element, unit), element)
    (lanes, _, clear, *_), (steps, multiply, pack_rows, lines_of, ready_left, left_at) = matrices(element, unit), way
    line_of, operands, floats_at = (
        line_reader(element, lanes),
        _operand_reader(element, lanes),
        at_address(element, lanes),
    )
    tile_rows = unit.tile_rows

    @inline
    def product(frame: Any, stage: Any, rows: int) -> None:
        """The depth is taken in blocks, so that a panel stays in cache for all its tiles."""
        first, columns, result, start, (a, pitch) = operands(frame, stage)
        width = (stage.columns + lanes - 1) // lanes * lanes
        for index in range(_blocks(stage)):
            k, depth = _block(frame, stage, index)
            lines, words = (
                lines_of(floats_at(frame[FRAME_SPARE]), stage, a + k, pitch, rows, depth),
                (depth + steps - 1) // steps,
            )
            weights = (
                line_of(frame, VECTORS, 0) + (stage.table + k // steps * width + first * words * lanes),
                words * lanes,
            )
            fetch = _read_fetch(frame + FRAME_FETCH)
            multiply(result, start, lines, weights, rows, columns, words, frame[FRAME_FLIP] != 0, fetch)
            forget_fetches(frame)
            start = result

    @inline
    def outer_sum(frame: Any, stage: Any, rows: int) -> None:
        """A tile of rows of the sums at a time, so that its strided operand stays in the nearest cache."""
        left, pitch = line_of(frame, stage.a_place, 0) + stage.a, pitch_of(frame, stage.a_place)
        count, panels = (stage.columns + lanes - 1) // lanes, floats_at(frame[FRAME_SPARE])
        right = line_of(frame, stage.b_place, 0) + stage.b
        pack_rows(panels, right, pitch_of(frame, stage.b_place), rows, count * lanes)
        # Whole panels go straight into the gradient. A last, partial one would run over into its next row.
        direct = stage.columns // lanes if stage.array >= 0 and frame[FRAME_GRADIENTS] else 0
        zeros, fetch = (line_of(frame, VECTORS, 0) + stage.table, np.int64(0)), _read_fetch(frame + FRAME_FETCH)
        begin, end = _own(frame, stage, (stage.depth + tile_rows - 1) // tile_rows)
        words, last = (rows + steps - 1) // steps, min(end * tile_rows, stage.depth)
        left = ready_left(panels + count * lanes * words, left, pitch, rows, begin * tile_rows, last)
        for first in range(begin * tile_rows, last, tile_rows):
            height = min(tile_rows, stage.depth - first)
            sums = line_of(frame, stage.c_place, 0) + (stage.c + first * stage.block + direct * lanes), stage.block
            for done, span in ((direct, stage.columns - direct * lanes), (np.int64(0), direct * lanes)):
                if span and done < direct:
                    gradient = floats_at(integers_at(frame[FRAME_GRADIENTS])[stage.array])
                    sums = gradient + (stage.source + first * stage.pitch), stage.pitch
                if span and rows:
                    start, weights = (
                        zeros if frame[FRAME_FRESH] else sums,
                        (panels + done * words * lanes, words * lanes),
                    )
                    multiply(sums, start, left_at(left, pitch, rows, first), weights, height, span, words, False, fetch)
                for row in range(0 if rows else height):
                    clear(sums[0] + row * sums[1], span)

    def work(data: Any, instruction: int, rows: int) -> None:
        stage = _read_instruction(integers_at(instruction))
        if stage.kind == PRODUCT:
            product(as_integers(data), stage, rows)
        else:
            outer_sum(as_integers(data), stage, rows)

    return work


def by_rows(element: str, unit: VectorUnit) -> Callable[..., None]:
    """For a matrix that lies as [depth, columns]. Short blocks of the depth make the reads a few long runs."""
    (lanes, _, _, _, pack_rows, _), multiply = matrices(element, unit), multiplier(element, unit, strided=True)
    operands, floats_at = _operand_reader(element, lanes), at_address(element, lanes)

    def work(data: Any, instruction: int, rows: int) -> None:
        frame, stage = as_integers(data), _read_instruction(integers_at(instruction))
        first, columns, result, start, (a, pitch) = operands(frame, stage)
        matrix = floats_at(integers_at(frame[FRAME_WEIGHTS])[stage.array]) + (stage.source + first * lanes)
        excess, spare = -columns % lanes, floats_at(frame[FRAME_SPARE])
        forget_fetches(frame)
        fetch = _read_fetch(frame + FRAME_FETCH)
        for index in range(_blocks(stage)):
            k, depth = _block(frame, stage, index)
            # A partial panel reads on into the following rows, which only fills padding. The last rows have none.
            safe = columns - columns % lanes if excess > (stage.depth - k - depth) * stage.pitch else columns
            weights, left = matrix + k * stage.pitch, (a + k, pitch, 1)
            if safe:
                multiply(result, start, left, (weights, stage.pitch), rows, safe, depth, False, fetch)
            if safe < columns:
                pack_rows(spare, weights + safe, stage.pitch, depth, columns - safe)
                into, onto = (result[0] + safe, result[1]), (start[0] + safe, start[1])
                multiply(into, onto, left, (spare, np.int64(lanes)), rows, columns - safe, depth, False, fetch)
            start = result

    return work


def by_columns(element: str, stored: str, unit: VectorUnit) -> Callable[..., None]:
    """For a matrix that lies as [columns, depth], with elements of the type `stored`."""
    lanes, tile, tile_rows = matrices(element, unit).lanes, dots.dot_multiplier(unit), dots.rows_per_tile(unit)
    line_of, operands, weights_at = line_reader(element, lanes), _operand_reader(element, lanes), at_address(stored)
    width, itemsize, as_bytes = dots.COLUMNS, Pointer(stored).itemsize, view("uint8")

    def work(data: Any, instruction: int, rows: int) -> None:
        frame, stage = as_integers(data), _read_instruction(integers_at(instruction))
        first, columns, (c, c_pitch), (start, _), (a, pitch) = operands(frame, stage)
        matrix = weights_at(integers_at(frame[FRAME_WEIGHTS])[stage.array]) + (
            stage.source + first * lanes * stage.pitch
        )
        scales = line_of(frame, VECTORS, 0) + (stage.scales + first * lanes)
        tiles = (rows + tile_rows - 1) // tile_rows
        short, taller = rows // tiles, rows % tiles
        # The tiles of some columns fetch later ones between them, which for short rows are several further on.
        lead = (1 + 512 // stage.depth) * width * stage.pitch * (-1 if frame[FRAME_FLIP] else 1)
        pace = (width * itemsize + tiles - 1) // tiles
        for index in range(0, columns, width):
            column = (columns - 1) // width * width - index if frame[FRAME_FLIP] else index
            b, row, real, depth = matrix + column * stage.pitch, 0, columns - column, stage.depth
            onto, own = start + column, scales + column
            for number in range(tiles):
                height, into, left = short + (number < taller), c + (row * c_pitch + column), a + row * pitch
                ahead = as_bytes(b + lead) + number * depth * pace
                tile(height, into, c_pitch, onto, left, pitch, b, stage.pitch, real, depth, ahead, pace, own)
                row += height

    return work


def packed_int8(unit: VectorUnit, way: ByteProducts) -> Callable[..., None]:
    """Each row of each block of `a` is quantised on its own scale. `scales` are those of the matrix's depth, if any."""
    lanes, quantize = matrices("float32", unit).lanes, int8.quantizer(unit, way)
    # Pairs need two more registers.
    tiles = unit._replace(tile_rows=5) if way == "pairs" and unit.register_bytes < 64 else unit
    multiply, floats_at = multiplier("float32", tiles, int8.arithmetic(way)), at_address("float32", lanes)
    line_of, operands, add_outliers = (
        line_reader("float32", lanes),
        _operand_reader("float32", lanes),
        outliers.adder(unit),
    )

    @inline
    def scaled_line(frame: Any, stage: Any, line: Any, k: int, depth: int) -> Any:
        if stage.scales < 0:
            return line
        scaled, scales = floats_at(frame[FRAME_SPARE]), line_of(frame, VECTORS, 0) + (stage.scales + k)
        for j in range(0, depth, lanes):
            store(scaled + j, load(line + j) * load(scales + j))
        return scaled

    def work(data: Any, instruction: int, rows: int) -> None:
        frame, stage = as_integers(data), _read_instruction(integers_at(instruction))
        first, columns, result, start, (a, a_pitch) = operands(frame, stage)
        spare, vectors = floats_at(frame[FRAME_SPARE]), line_of(frame, VECTORS, 0)
        panels, lines = (stage.columns + lanes - 1) // lanes, spare + (stage.block + lanes - 1) // lanes * lanes
        # A gated state often has a few units at 1 among many near 0. Rounding those is the usual cost of int8.
        usual = np.float32(stage.a_place == STATE and stage.scales < 0)
        for index in range(_blocks(stage)):
            k, depth = _block(frame, stage, index)
            words = (depth + 3) // 4
            for row in range(rows):
                line = scaled_line(frame, stage, a + (row * a_pitch + k), k, depth)
                quantize(lines + row * stage.pitch, line, depth, spare, usual)
            before = k // stage.block * panels * (stage.block // 4 + INT8_EXTRA) + first * (words + INT8_EXTRA)
            weights = vectors + (stage.table + before * lanes), (words + INT8_EXTRA) * lanes
            fetch = _read_fetch(frame + FRAME_FETCH)
            multiply(
                result, start, (lines, stage.pitch, 1), weights, rows, columns, words, frame[FRAME_FLIP] != 0, fetch
            )
            for row in range(rows):
                cut = lines[row * stage.pitch + words + INT8_EXTRA]
                if cut > 0:
                    line = scaled_line(frame, stage, a + (row * a_pitch + k), k, depth)
                    add_outliers(result[0] + row * result[1], line, depth, cut, weights[0], weights[1], columns)
            forget_fetches(frame)
            start = result

    return work
