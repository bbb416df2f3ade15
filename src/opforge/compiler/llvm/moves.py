"""The one routine that copies between a caller's arrays, of any strides, and the buffers of a tile.

All kernels share it, so they hold no stride of the caller's and need no code for a tile that is not full. It is called
with a move, the buffer, and the kernel's cursor. Both records are int64 words, and strides are in bytes.
"""

import contextlib
import enum
import functools
from collections.abc import Iterator

from opforge.compiler.ir.tiles import MOST_TILED_AXES
from opforge.compiler.vectors.builder import Builder, Operand, Register, module_text
from opforge.compiler.vectors.shuffles import transposed

MOST_DIMS = 12


class Mode(enum.IntEnum):
    """What a move does."""

    # Lanes past the last row repeat the first, so that they compute nothing that a real row does not.
    LOAD = 0
    # Lanes past the last row get zeros. So do all tiles but the first along an axis that the array lacks.
    LOAD_COTANGENT = 1
    # Along an axis that the array lacks, only the first tile stores.
    STORE = 2
    # Along such an axis the first tile stores, and the others add.
    STORE_OR_ADD = 3
    ADD = 4


class Move(enum.IntEnum):
    """`DIMS` holds a count, the array's stride and the buffer's for each of `RANK` dims, which are at least two.

    `STEP_DIM` and `LANE_DIM` may be -1. The first has its count for each of the cursor's steps, and the second is cut
    to the cursor's real lanes. `LACKS` has a bit for each tiled axis that the array lacks.
    """

    ARRAY, OFFSET, ITEMSIZE, MODE, LACKS, RANK, STEP_DIM, LANE_DIM = range(8)
    # One stride for each word of the cursor from `PART` on.
    STRIDES = 8
    DIMS = STRIDES + 3 + MOST_TILED_AXES
    WORDS = DIMS + 3 * MOST_DIMS


class Cursor(enum.IntEnum):
    ARRAYS, STEPS, REAL_LANES, PART, FIRST_STEP, CHUNK, TILE = range(7)
    WORDS = TILE + MOST_TILED_AXES


# What a plane does: the dtype that it moves, and whether it adds. Its number is the item size, plus 16 if it adds.
_PLANES = {1: "int8", 2: "int16", 4: "float32", 8: "float64", 20: "float32", 24: "float64"}
_ADDS = 16
_ROWS_AHEAD, _BYTES_AHEAD = 8, 128


def word(builder: Builder, record: Register, position: Operand) -> Register:
    return builder.load(builder.at(record, position, "int64"), "int64")


def set_word(builder: Builder, record: Register, position: Operand, value: Operand) -> None:
    builder.store(builder.at(record, position, "int64"), value)


@functools.cache
def mover(vector_bytes: int) -> str:
    declarations: set[str] = set()
    planes = [_plane(number, vector_bytes, declarations) for number in _PLANES]
    return module_text([*planes, _walk(declarations), _work(declarations)], declarations)


def _work(declarations: set[str]) -> str:
    b = Builder("work", ["ptr", "int64", "int64"], declarations)
    move, buffer, cursor = b.parameters[0], *[x.converted("inttoptr", "ptr") for x in b.parameters[1:]]
    field = functools.partial(word, b, move)
    array = word(b, word(b, cursor, Cursor.ARRAYS).converted("inttoptr", "ptr"), field(Move.ARRAY))
    array += field(Move.OFFSET)
    for position in range(Cursor.WORDS - Cursor.PART):
        array += field(Move.STRIDES + position) * word(b, cursor, Cursor.PART + position)
    later = b.number(0, "int64")
    for axis in range(MOST_TILED_AXES):
        later |= (field(Move.LACKS) >> axis & 1) * word(b, cursor, Cursor.TILE + axis)
    mode, rank, itemsize, lane_dim = map(field, (Move.MODE, Move.RANK, Move.ITEMSIZE, Move.LANE_DIM))
    is_first, loads = later.equals(0), mode <= Mode.LOAD_COTANGENT
    real_lanes, steps, step_dim = (
        word(b, cursor, Cursor.REAL_LANES),
        word(b, cursor, Cursor.STEPS),
        field(Move.STEP_DIM),
    )
    dims, zero = b.local(f"[{3 * MOST_DIMS} x i64]"), b.local("i64")
    b.store(zero, 0)

    def walk(to: Register, source: Register, plane: Register, fills_from: Register | None = None) -> None:
        """The lanes from `fills_from` on get a copy of the first lane, or zeros for a cotangent."""
        with b.loop(0, rank) as dim:
            count, outside, inside = (field(dim * 3 + (Move.DIMS + k)) for k in range(3))
            count = b.select(dim.equals(step_dim), steps * count, count)
            if fills_from is not None:
                count = b.select(dim.equals(lane_dim), count - fills_from, count)
                outside = b.select(dim.equals(lane_dim) | mode.equals(Mode.LOAD_COTANGENT), 0, outside)
            else:
                count = b.select(dim.equals(lane_dim), real_lanes, count)
            for k, value in enumerate((count, b.select(loads, inside, outside), b.select(loads, outside, inside))):
                set_word(b, dims, dim * 3 + k, value)
        b.run("walk", to, source, dims, rank, plane)

    array = array.converted("inttoptr", "ptr")
    is_cotangent, is_full = mode.equals(Mode.LOAD_COTANGENT), b.variable(b.number(True, "bool"))
    with b.when(lane_dim >= 0):
        is_full.value = field(lane_dim * 3 + Move.DIMS).equals(real_lanes)
    with b.when(loads & (~is_full.value | (is_cotangent & ~is_first))):
        kept = b.select((is_cotangent & ~is_first) | (lane_dim < 0), 0, real_lanes)
        walk(b.at(buffer, kept * itemsize), b.select(is_cotangent, zero, array), itemsize, kept)
    with b.when(is_first | ~(is_cotangent | mode.equals(Mode.STORE))):
        adds = mode.equals(Mode.ADD) | (mode.equals(Mode.STORE_OR_ADD) & ~is_first)
        plane = b.select(adds, itemsize + _ADDS, itemsize)
        walk(b.select(loads, buffer, array), b.select(loads, array, buffer), plane)
    return b.finish()


def _walk(declarations: set[str]) -> str:
    b = Builder("walk", ["ptr", "ptr", "ptr", "int64", "int64"], declarations)
    to, source, dims, rank, plane = b.parameters
    with b.when(rank > 2), b.loop(0, word(b, dims, 0)) as i:
        inner = b.at(dims, 3, "int64")
        b.run("walk", b.at(to, i * word(b, dims, 1)), b.at(source, i * word(b, dims, 2)), inner, rank - 1, plane)
    for number in _PLANES:
        with b.when(rank.equals(2) & plane.equals(number)):
            b.run(f"plane{number}", to, source, dims)
    return b.finish()


def _plane(number: int, vector_bytes: int, declarations: set[str]) -> str:
    """Rows that are contiguous on both sides move as vectors, and a transposition in blocks of four vectors."""
    b = Builder(f"plane{number}", ["ptr", "ptr", "ptr"], declarations)
    (to, source, dims), dtype, size, adds = b.parameters, _PLANES[number], number % _ADDS, number > _ADDS
    rows, to_row, from_row, columns, to_column, from_column = (word(b, dims, k) for k in range(6))
    whole_rows, whole_columns = b.variable(b.number(0, "int64")), b.variable(b.number(0, "int64"))

    def get(i: Operand, j: Operand) -> Register:
        return b.load(b.at(source, from_row * i + from_column * j), dtype)

    def put(i: Operand, j: Operand, value: Register, below: int = 0) -> None:
        at = b.at(b.at(to, to_row * i + (size if value.lanes > 1 else to_column) * j), to_row * below)
        b.store(at, b.load(at, dtype, value.lanes) + value if adds else value)

    def covered(count: Register, width: int) -> Register:
        return count & -width if adds else count

    @contextlib.contextmanager
    def blocks(count: Register, width: int) -> Iterator[Register]:
        """Each block's start. A copy's last block overlaps the one before; an addition stops at the last whole one."""
        with b.loop(0, covered(count, width), width) as start:
            yield b.intrinsic("smin", start, count - width)

    outer, outer_row = b.select(from_row > to_row, source, to), b.select(from_row > to_row, from_row, to_row)

    def along_rows(lanes: int, is_repeated: bool) -> None:
        def move(i: Register, j: Register) -> None:
            # The processor does not foresee the caller's next rows, which may lie pages away.
            b.prefetch(b.at(outer, outer_row * (i + _ROWS_AHEAD) + size * j))
            line = b.at(source, from_row * i)
            put(i, j, b.load(line, dtype).spread(lanes) if is_repeated else b.load(b.at(line, size * j), dtype, lanes))

        # A loop of one or two iterations costs more than its body.
        with b.when(columns <= 2 * lanes), blocks(columns, lanes) as j, b.loop(0, rows) as i:
            move(i, j)
        with b.when(columns > 2 * lanes), b.loop(0, rows) as i, blocks(columns, lanes) as j:
            move(i, j)
        whole_rows.value, whole_columns.value = rows, covered(columns, lanes)

    def transpose_block(i: Register, j: Register, lanes: int, loads: bool) -> None:
        """The processor follows too few runs of memory at once, so this fetches ahead in each of the caller's."""
        first = b.at(source, size * i + from_column * j)
        runs = [b.at(first, from_column * k) for k in range(lanes)]
        for run in runs if loads else [b.at(b.at(to, to_row * i + size * j), to_row * k) for k in range(4)]:
            b.prefetch(b.at(run, _BYTES_AHEAD))
        for k, line in enumerate(transposed([b.load(run, dtype, 4) for run in runs])):
            put(i, j, line, k)

    widths = sorted({4, 8, min(max(vector_bytes // size, 8), 16)})
    for lanes, wider in zip(widths, [*widths[1:], 1 << 62], strict=True):
        with b.when(to_column.equals(size) & (columns >= lanes) & (columns < wider)):
            with b.when(from_column.equals(size)):
                along_rows(lanes, is_repeated=False)
            with b.when(from_column.equals(0)):
                along_rows(lanes, is_repeated=True)
            if size > 2:
                with b.when(from_row.equals(size) & ((from_column > size) | (from_column < 0)) & (rows >= 4)):
                    # The inner loop follows the lines of the side whose strides are long, which is the caller's.
                    with b.when(from_column > to_row), blocks(columns, lanes) as j, blocks(rows, 4) as i:
                        transpose_block(i, j, lanes, loads=True)
                    with b.when(from_column <= to_row), blocks(rows, 4) as i, blocks(columns, lanes) as j:
                        transpose_block(i, j, lanes, loads=False)
                    whole_rows.value, whole_columns.value = covered(rows, 4), covered(columns, lanes)
    # What is left of each row, then the other rows. The longer side is the inner loop.
    for first_row, last_row, first in ((0, whole_rows.value, whole_columns.value), (whole_rows.value, rows, 0)):
        is_wide = columns - first > last_row - first_row
        with b.when(is_wide), b.loop(first_row, last_row) as i, b.loop(first, columns) as j:
            put(i, j, get(i, j))
        with b.when(~is_wide), b.loop(first, columns) as j, b.loop(first_row, last_row) as i:
            put(i, j, get(i, j))
    return b.finish()
