"""The records that planners hand to kernels. Each travels as an int64 array and is read back by field name."""

from typing import Any, NamedTuple

import numpy as np

from opforge.core.types import Array


def as_array(*records: tuple[int, ...]) -> Array:
    return np.array([field for record in records for field in record], np.int64)


# The words of a launch's job. Those of a launch share a cache line, and the count of finished parts has its own.
JOB_LEADER, JOB_HELPER, JOB_ACQUIRE, JOB_RELEASE, JOB_YIELD, JOB_CLOSE, JOB_WAITED, JOB_TICKS = range(8)
JOB_ENTRY, JOB_ARRAYS, JOB_PARTS, JOB_THREADS, JOB_LEFT = range(8, 13)
JOB_FINISHED, JOB_SEATS = 16, 24
SEAT_JOB, SEAT_NUMBER, SEAT_LOCK, SEAT_ASLEEP, SEAT_WORDS = 0, 1, 2, 3, 8
# Before a kernel's arrays lies a word for the ticks that its first part spent waiting for descheduled threads.
STALLS_ARRAY = -1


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
PAIRED = 7  # lines fit in two registers, and the processor can permute the bytes of both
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

    Rows are dealt into `groups` that run independently, shared among `thread_groups` per direction. The `members` of a
    thread group share each stage. Each real step of a row has a record, and `chunk` records are the least that the
    chunked stages take at a time.
    """

    directions: int
    rows: int
    steps: int
    reverse: int
    saving: int
    has_resets: int
    # Whether steps are worth fetching ahead.
    outgrows_cache: int
    # A bit for each state that starts at zero and has no array, and whether all states do.
    absent_states: int
    starts_from_zeros: int
    # The address of the kernel that packs, where each thread group packs its own direction; else 0.
    packer: int
    # The address of the function that lets another thread have the core.
    yield_core: int
    groups: int
    thread_groups: int
    members: int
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
    # The scratch starts with the members' tickets. Then come these, in bytes: each part's own area, each thread
    # group's, and the second direction's share of dx, over real steps only.
    own_start: int
    own_size: int
    thread_group_start: int
    thread_group_size: int
    second_dx: int


class Header(NamedTuple):
    """The start of a table that describes one pass of a cell. Lists are given by their position in the table."""

    # The elements of the saved values before the first record.
    header: int
    features: int
    outputs: int
    record_pitch: int
    gradient_pitch: int
    temporary_pitch: int
    state_pitch: int
    sums_size: int
    # Per direction: the vectors, then the panels of each product.
    packed_size: int
    # The bytes of a record if a step's weights stay in the cache, which leaves its products free to fetch; else 0.
    fetched_bytes: int
    # The room that a product needs for itself: this many elements, and this many more for each line.
    spare_size: int
    spare_pitch: int
    # `first_count` instructions are of the pass's first phase.
    instructions: int
    first_count: int
    instruction_count: int
    # An offset and a width for each state, and for each of the sums that start from zero.
    states: int
    state_count: int
    cleared: int
    cleared_count: int
    packings: int
    packing_count: int
    weights: int
    weight_count: int
    # The position of the first weight among the arrays, and how many arrays a direction has from there on.
    first_source: int
    source_count: int


# `compiler.staged.memory` has the places and a frame's first words. They are repeated because this file keys the cache.
RECORD, GRADIENTS, TEMPORARY, STATE, NEXT, VECTORS, SUMS = range(7)
# A frame is what one part knows, in words: the loop to run, its table, whether to save, each place's address and pitch.
FRAME_LOOP, FRAME_TABLE, FRAME_TRAINING, FRAME_PLACES = range(4)
# Then a `Fetch`.
FRAME_FETCH = 17
# Its place in its thread group.
FRAME_MEMBER, FRAME_MEMBERS, FRAME_SHARE, FRAME_HOLDING, FRAME_PHASE = range(21, 26)
FRAME_TICKETS, FRAME_STALLS, FRAME_YIELD = range(26, 29)
# Whether to go through the weights from their end, where the previous step left off, and whether the sums are unset.
FRAME_FLIP, FRAME_FRESH = 29, 30
# The addresses of its spare room, and of lists: its direction's weights; their gradients, or 0 if it sums apart; for
# each line, where to read it, where to write it, and whether to reset it.
FRAME_SPARE, FRAME_WEIGHTS, FRAME_GRADIENTS, FRAME_INPUTS, FRAME_OUTPUTS, FRAME_MARKS = range(31, 37)
# Whether all rows have the same states, as they do in a first step that starts from zeros.
FRAME_ALIKE = 37
# The room for a frame, and after it for each line's entries in these lists and its pieces to fetch.
FRAME_WORDS, LINE_WORDS = 40, 8
# Two cache lines, because processors fetch them in pairs.
TICKET_WORDS = 16


class Fetch(NamedTuple):
    """What a product fetches meanwhile: a run of bytes, and a list of the (address, bytes) of short pieces."""

    run: int
    run_bytes: int
    pieces: int
    piece_count: int


# A thread group shares these by rows.
LOOP = 0  # the cell's loop number `a`, with its `table`; `b` marks one that only saves
GATHER = 1  # c = the lines that the frame lists as inputs, converted by the kernel at `entry` if there is one
SCATTER = 2  # the lines that it lists as outputs = c, likewise
RESET = 3  # c = 0 in the lines that it marks
# It shares these by the columns or rows of the result.
PRODUCT = 4  # c = b + a @ a matrix, whose `depth` is taken a `block` at a time; b is a packed vector
OUTER_SUM = 5  # c += a.T @ b, where c has `depth` rows that lie `block` apart; `table` is a packed line of zeros
LINE_SUM = 6  # c += each line of b


class Instruction(NamedTuple):
    """A matrix is packed at `table`, or else starts at `source` in the weight `array`, with rows `pitch` apart.

    There an outer sum finds its gradient, if it may write into that. `scales` are those of an int8 matrix, packed.
    """

    kind: int
    # The kernel that runs it.
    entry: int = 0
    # How many instructions from this one on make one phase, and the most shares that the phase can have.
    run: int = 1
    most_shares: int = 0
    a_place: int = 0
    a: int = 0
    b_place: int = 0
    b: int = 0
    c_place: int = 0
    c: int = 0
    depth: int = 0
    columns: int = 0
    block: int = 0
    table: int = 0
    array: int = -1
    source: int = 0
    pitch: int = 0
    scales: int = -1


BY_ROWS = 0  # panels of a matrix that is [depth, columns] in memory
BY_COLUMNS = 1  # of one that is [columns, depth]
AS_IT_IS = 2  # a copy of `columns` elements, then `depth` zeros
# An int8 panel has four steps of the depth in each word, then a line of its columns' sums and one of their scales.
INT8_EXTRA = 2


class Packing(NamedTuple):
    """Threads share the work by `panels`. `array` is a weight, or -1 for the cell's numbers.

    A matrix in int8 or bfloat16 is packed by the kernel at `entry`. The scales of an int8 one's columns start at
    `first_scale` in the array `scales`.
    """

    kind: int
    panels: int
    array: int = -1
    source: int = 0
    pitch: int = 0
    target: int = 0
    depth: int = 0
    columns: int = 0
    entry: int = 0
    scales: int = 0
    first_scale: int = 0


class WeightShape(NamedTuple):
    rows: int
    columns: int
    shares: int
    share_count: int
    # Whether its shares cover it exactly once, as they usually do, so that none needs zeros to be added to.
    is_tiled: int


class GradientShare(NamedTuple):
    """A rectangle of a weight, and where a thread group sums its gradient. The first sums `direct` columns in place."""

    row: int
    column: int
    rows: int
    columns: int
    sums: int
    pitch: int
    direct: int


# Both passes take the sizes, the instruction table, the schedule and the resets, then these arrays.
RESETS_ARRAY, FIRST_FLOAT_ARRAY = 3, 4


class Arrays(NamedTuple):
    """In the backward pass, `x` and `y` are their cotangents.

    Two lists of states follow: those that the pass starts with, and those that it ends with. Then come each direction's
    weights and scales, and in the backward pass each direction's gradients.
    """

    packed: Any
    scratch: Any
    numbers: Any
    saved: Any
    x: Any
    y: Any


FIRST_STATE_ARRAY = FIRST_FLOAT_ARRAY + len(Arrays._fields)
