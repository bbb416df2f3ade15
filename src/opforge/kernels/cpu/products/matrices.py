"""Rows and matrices of floats. The right operand of a product is packed into panels: [panel, depth, lanes]."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from opforge.kernels.cpu.layouts import Fetch
from opforge.kernels.cpu.products.tiles import (
    CACHE_LINE,
    FLOATS,
    Arithmetic,
    panels_per_tile,
    tallest_tile,
    tile_multiplier,
    transposer,
)
from opforge.kernels.cpu.runtime.processor import VectorUnit
from opforge.kernels.cpu.runtime.source.blocks import byte_copier
from opforge.kernels.cpu.runtime.source.vectors import (
    Pointer,
    at_address,
    inline,
    integers_at,
    load,
    prefetch,
    routine,
    store,
    view,
)


class Matrices(NamedTuple):
    lanes: int
    copy: Callable[..., None]
    clear: Callable[..., None]
    add: Callable[..., None]
    pack: Callable[..., None]
    pack_transposed: Callable[..., None]


@functools.cache
def matrices(element: str, unit: VectorUnit) -> Matrices:
    itemsize = np.dtype(element).itemsize
    lanes, side = unit.panel_bytes // itemsize, min(unit.register_bytes, 32) // itemsize
    as_bytes, copy_bytes = view("uint8"), byte_copier(unit.register_bytes)
    transpose = transposer(side)

    @routine
    def copy(target: Any, source: Any, count: int) -> None:
        copy_bytes(as_bytes(target), as_bytes(source), count * itemsize)

    @routine
    def clear(target: Any, count: int) -> None:
        for index in range(count):
            target[index] = 0

    @routine
    def add(target: Any, source: Any, count: int) -> None:
        for index in range(count):
            target[index] = target[index] + source[index]

    @routine
    def pack(target: Any, source: Any, pitch: int, depth: int, columns: int) -> None:
        """Panels from a [depth, columns] matrix, with zeros past the last column."""
        whole = columns - columns % lanes
        # A few rows at a time, so that both the reads and the writes come in runs.
        for first in range(0, depth, 8):
            for column in range(0, whole, lanes):
                for k in range(first, min(first + 8, depth)):
                    store(target + (column * depth + k * lanes), load(source + (k * pitch + column)))
        if whole < columns:
            for k in range(depth):
                store(target + (whole * depth + k * lanes), 0.0)
                copy(target + (whole * depth + k * lanes), source + (k * pitch + whole), columns - whole)

    @routine
    def pack_transposed(panel: Any, source: Any, pitch: int, depth: int, real: int) -> None:
        """One panel from `real` rows of `depth` elements, with zeros for the other lanes."""
        for k in range(depth if real < lanes else 0):
            store(panel + k * lanes, 0.0)
        if real < side or depth < side:
            for k in range(depth):
                for lane in range(real):
                    panel[k * lanes + lane] = source[lane * pitch + k]
            return
        # The last squares overlap those before them.
        for first_lane in range(0, real, side):
            for first in range(0, depth, side):
                lane, k = min(first_lane, real - side), min(first, depth - side)
                ahead = source + ((lane + side) * pitch + k * side)
                transpose(panel + (k * lanes + lane), lanes, source + (lane * pitch + k), pitch, ahead)

    return Matrices(lanes, copy, clear, add, pack, pack_transposed)


@functools.cache
def multiplier(
    element: str, unit: VectorUnit, way: Arithmetic = FLOATS, *, strided: bool = False
) -> Callable[..., None]:
    lanes = unit.panel_bytes // np.dtype(element).itemsize
    tile_rows, tile, span_of = unit.tile_rows, tile_multiplier(unit, way, strided), inline(panels_per_tile)
    as_bytes, bytes_at, panel_bytes, tallest = view("uint8"), at_address("uint8"), unit.panel_bytes, tallest_tile(unit)

    def multiply(
        c: Any, start: Any, a: Any, b: Any, rows: int, columns: int, depth: int, backwards: bool, fetch: Any
    ) -> None:
        """c = start + a @ b. Each matrix is a (pointer, pitch) pair, and `a` also has its step along the depth.

        Columns are computed in whole halves of a panel. Going through the panels `backwards` on every other call
        starts with those that are still in cache. The run of `fetch` is fetched in place of the next panel, and
        its pieces between tiles.
        """
        tiles, panels = 1 if rows <= tallest else (rows + tile_rows - 1) // tile_rows, (columns + lanes - 1) // lanes
        short, taller = rows // tiles, rows % tiles
        span = span_of(rows) if tiles == 1 else 1
        done, pace = 0, (panel_bytes + tiles - 1) // tiles
        if fetch.run_bytes:
            pace = min(fetch.run_bytes // (panels * tiles * depth) + 1, CACHE_LINE)
        piece, pieces_per_tile = 0, fetch.piece_count * span // (panels * tiles) + 1 if fetch.piece_count else 0
        while done < panels:
            count = span if done + span <= panels else 1
            panel = panels - done - count if backwards else done
            row, column, weights = 0, panel * lanes, b[0] + panel * (lanes if strided else b[1])
            halves = 1 if 2 * (columns - column) <= lanes else 2 * count
            # The tiles of one panel fetch the next between them, which hides weights that do not fit in cache.
            following = as_bytes(weights + (-b[1] if backwards else b[1]))
            if strided:
                following, pace = as_bytes(weights + 2 * lanes), b[1] * (panel_bytes // lanes)
            elif fetch.run_bytes:
                following = bytes_at(fetch.run + done * tiles * depth * pace)
            for index in range(tiles):
                for _ in range(min(pieces_per_tile, fetch.piece_count - piece)):
                    entry, piece = integers_at(fetch.pieces) + 2 * piece, piece + 1
                    for line in range(entry[0] & -CACHE_LINE, entry[0] + entry[1], CACHE_LINE):
                        prefetch(bytes_at(line))
                height = short + (index < taller)
                into, onto = c[0] + (row * c[1] + column), start[0] + (row * start[1] + column)
                left, ahead = a[0] + row * a[1], following + index * (CACHE_LINE if strided else depth * pace)
                tile(height, halves, into, c[1], onto, start[1], left, a[1], a[2], weights, b[1], depth, ahead, pace)
                row += height
            done += count

    # Without a signature, Numba would compile the tiles again for each constant that a caller passes.
    pointer, n = Pointer(element, lanes), types.int64
    matrix = types.Tuple((pointer, n))
    return routine(
        multiply,
        types.none(
            matrix,
            matrix,
            types.Tuple((pointer, n, n)),
            matrix,
            n,
            n,
            n,
            types.boolean,
            types.NamedUniTuple(n, len(Fetch._fields), Fetch),
        ),
    )
