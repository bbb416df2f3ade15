"""The records that planners hand to kernels. Each travels as an int64 array and is read back by field name."""

from typing import Any, NamedTuple

import numpy as np

from opforge.core.types import Array


def as_array(*records: tuple[int, ...]) -> Array:
    return np.array([field for record in records for field in record], np.int64)


class Axis(NamedTuple):
    """One loop over three arrays, with the stride of each."""

    size: int
    first: int
    second: int
    third: int


def merge_axes(axes: list[Axis]) -> list[Axis]:
    """The same walk in as few loops as possible."""
    merged: list[Axis] = []
    for axis in axes:
        if axis.size != 1:
            size, first, second, third = axis
            if merged and merged[-1][1:] == (first * size, second * size, third * size):
                axis = Axis(size * merged.pop().size, first, second, third)
            merged.append(axis)
    return merged


# How a reversal walks a plane of rows by line.
PLAIN = 0  # no lengths: the strides say it all
ALONG_LINES = 1  # each line is a sequence
ACROSS_LINES = 2  # each column is a sequence
STAGED = 3  # the same, through a compact copy of a few columns at a time
SHUFFLED = 4  # lines fit in 16 bytes, and one byte shuffle does each, or several
BLENDED = 5  # short lines, without a branch on their lengths
SWAPPED = 6  # each line is a sequence, reversed in place
SHUFFLE_BYTES = 16


class Movement(NamedTuple):
    """A reversal as planes of `rows` by `line` blocks. Strides are in bytes, or in entries for lengths.

    `outer` `Axis` records follow, with the strides of the source, the target and the lengths.
    """

    outer: int
    planes: int
    source_start: int
    rows: int
    row_source: int
    row_target: int
    row_lengths: int
    line: int
    line_source: int
    line_target: int
    # A block is `width` contiguous bytes, or for the "strided" kind `width` elements at these strides.
    width: int
    block_source: int
    block_target: int
    # Columns per stage, or lines per shuffle.
    batch: int
    stage_pitch: int


class Crossing(NamedTuple):
    """A cross product as lines of vectors, with strides in elements. `outer` `Axis` records follow."""

    outer: int
    lines: int
    line: int
    line_a: int
    line_b: int
    line_out: int
    component_a: int
    component_b: int
    component_out: int


class Recurrence(NamedTuple):
    """The sizes of a recurrent call. Strides and pitches are in elements.

    Rows are dealt into `groups` that run independently, shared among `workers` per direction. Each real step of a row
    has a record, and `chunk` records are the least that the chunked stages take at a time.
    """

    directions: int
    rows: int
    steps: int
    reverse: int
    saving: int
    has_resets: int
    # Whether steps are worth fetching ahead.
    outgrows_cache: int
    # A bit for each state that starts at zero and has no array.
    absent_states: int
    # The address of the kernel that packs, where each worker packs its own direction, and where its arrays start.
    packer: int
    packer_arrays: int
    groups: int
    workers: int
    group_rows: int
    chunk: int
    x_row: int
    x_step: int
    y_row: int
    y_step: int
    dx_row: int
    dx_step: int
    reset_row: int
    reset_step: int
    # Per worker.
    scratch_size: int


class Script(NamedTuple):
    """The start of a table that describes one pass of a cell. Lists are given by their position in the table.

    In the backward pass `x` and `y` locate their cotangents.
    """

    # The address of the cell's compiled loops.
    loops: int
    # The elements of a reserve before its first record.
    header: int
    features: int
    outputs: int
    x: int
    y: int
    y_place: int
    record_pitch: int
    slope_pitch: int
    temporary_pitch: int
    state_pitch: int
    sums_size: int
    # Per direction: the vectors, then the panels of each product.
    packed_size: int
    # The bytes of a record if a step's weights stay in the cache, which leaves its products free to fetch; else 0.
    fetched_bytes: int
    # The widest right operand of an outer sum.
    widest: int
    # `first_count` instructions are of the pass's first phase.
    instructions: int
    first_count: int
    instruction_count: int
    # An offset and a width for each.
    states: int
    state_count: int
    packings: int
    packing_count: int
    panels: int
    weights: int
    weight_count: int


# `kernels.cells.memory.Place`, repeated because compiled kernels are keyed by this file.
RECORD, SLOPES, TEMPORARY, STATE, NEXT, VECTORS, SUMS = range(7)
# A frame holds the loop to run and its table; whether to save; a `Fetch`; then each place's address and pitch.
FRAME_LOOP, FRAME_TABLE, FRAME_TRAINING, FRAME_FETCH, FRAME_PLACES = 0, 1, 2, 3, 7
# The room for a frame, and after it for each row's pieces to fetch.
FRAME_ELEMENTS, FETCH_ELEMENTS = 64, 16


class Fetch(NamedTuple):
    """What a product fetches meanwhile: a run of bytes, and a list of the (address, bytes) of short pieces."""

    run: int
    run_bytes: int
    pieces: int
    piece_count: int


LOOP = 0  # the cell's loop number `a`, with its `table`; `b` marks one that only saves
PRODUCT = 1  # c = b + a @ the panels at `table`, whose `depth` comes in `repeats` blocks; b is a packed vector
OUTER_SUM = 2  # c += a.T @ b, where c has `depth` rows that lie `block` apart
LINE_SUM = 3  # c += each line of b


class Instruction(NamedTuple):
    kind: int
    a_place: int = 0
    a: int = 0
    b_place: int = 0
    b: int = 0
    c_place: int = 0
    c: int = 0
    depth: int = 0
    columns: int = 0
    repeats: int = 0
    block: int = 0
    table: int = 0


BY_ROWS = 0  # panels of a matrix that is [depth, columns] in memory
BY_COLUMNS = 1  # of one that is [columns, depth]
AS_IT_IS = 2  # a copy of `columns` elements, then `depth` zeros


class Packing(NamedTuple):
    """Threads share the work by `panels`. `stride` leads from one direction's source to the next."""

    kind: int
    first_panel: int
    panels: int
    array: int = 0
    stride: int = 0
    source: int = 0
    pitch: int = 0
    target: int = 0
    depth: int = 0
    columns: int = 0


class WeightShape(NamedTuple):
    rows: int
    columns: int
    shares: int
    share_count: int
    # Whether the first share is the whole weight, as it usually is, and so needs no zeros to be added to.
    is_covered: int


class GradientShare(NamedTuple):
    """A rectangle of a weight, and where a worker sums its gradient."""

    row: int
    column: int
    rows: int
    columns: int
    sums: int
    pitch: int


# Both passes take the sizes, the script, the schedule and the resets, then their own arrays.
RESETS_ARRAY, FIRST_OWN_ARRAY = 3, 4


class ForwardArrays(NamedTuple):
    packed: Any
    scratch: Any
    reserve: Any
    y: Any
    x: Any


class BackwardArrays(NamedTuple):
    packed: Any
    scratch: Any
    reserve: Any
    dy: Any
    dx: Any
    # The second direction's share of dx, over real steps only.
    dx_second: Any
