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


# The reserve starts with this many elements: the panel width and the number of groups that it was written with.
RESERVE_HEADER = 32


class Recurrence(NamedTuple):
    """The sizes of a recurrent call. Strides and pitches are in elements; a padded size is a whole number of panels.

    Rows are dealt into `groups` that run independently, shared among `workers` per direction. Each real step of a row
    has a record: its input, then slots of `hidden_padded` for each gate, one more value and the previous state.
    """

    directions: int
    rows: int
    steps: int
    features: int
    hidden: int
    gates: int
    features_padded: int
    hidden_padded: int
    reverse: int
    has_b_ih: int
    has_b_hh: int
    has_h0: int
    has_c0: int
    # The GRU's candidate gate keeps its two biases apart when the reset gate multiplies one of them.
    split_bias: int
    saving: int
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
    record_pitch: int
    state_pitch: int
    slope_pitch: int
    # Per direction, and per worker.
    packed_size: int
    scratch_size: int


class PackArrays(NamedTuple):
    packed: Any
    w_ih: Any
    w_hh: Any
    b_ih: Any
    b_hh: Any


class ForwardArrays(NamedTuple):
    packed: Any
    scratch: Any
    x: Any
    h0: Any
    c0: Any
    y: Any
    h: Any
    c: Any
    reserve: Any


class BackwardArrays(NamedTuple):
    packed: Any
    scratch: Any
    reserve: Any
    dy: Any
    dh: Any
    dc: Any
    dx: Any
    # The second direction's share of dx, over real steps only.
    dx_second: Any
    dh0: Any
    dc0: Any
    dw_ih: Any
    dw_hh: Any
    db_ih: Any
    db_hh: Any
