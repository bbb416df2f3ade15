"""Fluid's operators on the rows of ragged tensors."""

import math
from typing import Literal

from opforge import ops
from opforge.core import dims
from opforge.core.conditions import require_at_least, require_equal
from opforge.core.errors import ModelError
from opforge.core.types import Tensor, known_shape, require_rank
from opforge.ops.lengths import bounded_lengths
from opforge.readers.formulas import extreme
from opforge.readers.nodes import traced
from opforge.readers.paddle.arguments import DenseOrRagged, Ints, Operand, Sequences, SequencesList, Unused
from opforge.readers.paddle.operators.pixels import unfold
from opforge.readers.paddle.ragged import Ragged, Rows
from opforge.readers.paddle.table import reads


def rows_of(owner: str, x: Tensor, lengths: Tensor) -> Rows:
    """The rows of a tensor that the program itself pads, as [B, T, ...]. Old files give lengths as a column."""
    count, steps = known_shape(owner, x)[:2]
    lengths = ops.squeeze(lengths, 1) if lengths.ndim == 2 else lengths
    lengths = bounded_lengths(owner, lengths, steps, x)
    require_equal(lengths.shape[0], count, lambda: f"{owner}: there must be a length for each row")
    return Rows(ops.reshape(lengths, (count,), allowzero=True), count, steps)


def longest(lengths: Tensor) -> dims.Size:
    return ops.to_dim(ops.max(ops.pad(lengths, [(0, 1)])))


@reads(legacy="sequence_reverse", results="Y")
def sequence_reverse(x: Sequences) -> Ragged:
    return x.rows.of_padded(ops.reverse_sequence(x.padded(), x.rows.lengths))


@reads(legacy="sequence_pool", results="Out MaxIndex")
def sequence_pool(
    x: Sequences,
    *,
    pooltype: Literal["AVERAGE", "SUM", "SQRT", "MAX", "FIRST", "LAST"] = "AVERAGE",
    pad_value: float = 0,
) -> Tensor:
    """An empty row gives `pad_value`."""
    lengths = ops.expand_dims(x.rows.lengths, range(1, x.flat.ndim))
    if pooltype == "MAX":
        pooled = extreme(x.padded(-math.inf), [1], False, largest=True)
    elif pooltype in ("FIRST", "LAST"):
        # An empty row reads one more step, which exists even in a batch of no steps.
        steps = ops.pad(x.flat, [(0, 1), *[(0, 0)] * (x.flat.ndim - 1)])
        starts = ops.arange(x.rows.count, like=steps) * x.rows.steps
        pooled = ops.gather(steps, starts if pooltype == "FIRST" else starts + ops.maximum(x.rows.lengths - 1, 0))
    else:
        pooled = ops.sum(x.padded(0), 1)
        if pooltype != "SUM":
            count = ops.astype(ops.maximum(lengths, 1), pooled.dtype)
            pooled = pooled / (count if pooltype == "AVERAGE" else ops.sqrt(count))
    return ops.where(lengths == 0, pad_value, pooled)


@reads(legacy="sequence_softmax")
def sequence_softmax(x: Sequences, *, data_format: Unused) -> Ragged:
    require_equal(dims.product(x.flat.shape[1:]), 1, lambda: "each step must be one number")
    return x.rows.of_padded(ops.softmax(x.padded(-math.inf), 1))


@reads(
    legacy="sequence_conv",
    length="contextLength",
    start="contextStart",
    stride="contextStride",
    trainable="paddingTrainable",
    padding="PaddingData",
)
def sequence_conv(
    x: Sequences,
    filter: Operand,
    padding: Operand = None,
    *,
    length: int,
    start: int = 0,
    stride: Literal[1] = 1,
    trainable: bool = False,
) -> Ragged:
    """Step t sees `length` steps from t + `start`. Beyond a row's ends are zeros, or the rows of `padding`."""
    (_, width), (taps, _), rows = require_rank("X", x.flat.type, 2), require_rank("Filter", filter.type, 2), x.rows
    if length < 1:
        raise ModelError(f"contextLength must be positive, got {length}")
    require_equal(taps, length * width, lambda: "Filter must have a row for each feature of each step that it sees")
    before, after = max(-start, 0), max(start + length - 1, 0)
    if not trainable:
        padding = ops.zeros((1, width), dtype=x.flat.dtype, like=x.flat)
    # [count, steps, length]: where each tap reads, among the padded steps and then the rows of `padding`.
    seen = ops.expand_dims(ops.arange(rows.steps, like=filter), 1) + ops.arange(start, start + length, like=filter)
    lengths, firsts = (ops.expand_dims(n, (1, 2)) for n in (rows.lengths, ops.arange(rows.count, like=filter)))
    beyond = ops.where(seen < 0, seen, ops.minimum(seen - lengths, after - 1)) + before if trainable else 0
    places = ops.where((seen >= 0) & (seen < lengths), firsts * rows.steps + seen, ops.add(beyond, x.flat.shape[0]))
    windows = ops.gather(ops.concat([x.flat, padding]), places)
    return Ragged(ops.reshape(windows, (x.flat.shape[0], taps), allowzero=True) @ filter, rows)


@reads(legacy="sequence_pad", results="Out Length", value="PadValue")
def sequence_pad(x: Sequences, value: Operand, *, padded_length: int = -1) -> tuple[Tensor, Tensor]:
    steps = longest(x.rows.lengths)
    if padded_length != -1:
        require_at_least(padded_length, steps, lambda: f"a row is longer than padded_length={padded_length}")
    size = steps if padded_length == -1 else padded_length
    spare = dims.maximum(size - x.rows.steps, 0)
    padded = ops.pad(x.padded(), [(0, 0), (0, spare), *[(0, 0)] * (x.flat.ndim - 1)])
    padded = ops.gather(padded, ops.arange(size, like=value), 1)
    is_real = ops.arange(size, like=value) < ops.expand_dims(x.rows.lengths, 1)
    return ops.where(ops.expand_dims(is_real, range(2, padded.ndim)), padded, value), x.rows.lengths


@reads(legacy="sequence_unpad")
def sequence_unpad(x: Operand, length: Operand) -> Ragged:
    return rows_of("sequence_unpad", x, length).of_padded(ops.expand_dims(x, 2) if x.ndim == 2 else x)


@reads(legacy="sequence_expand_as")
def sequence_expand_as(x: Operand, y: Sequences) -> Ragged:
    count, *rest = known_shape("X", x)
    require_equal(count, y.rows.count, lambda: "X must have an entry for each row of Y")
    return y.rows.of_padded(ops.broadcast_to(ops.expand_dims(x, 1), (y.rows.count, y.rows.steps, *rest)))


@reads(legacy="sequence_expand")
def sequence_expand(x: DenseOrRagged, y: Sequences, *, ref_level: Literal[-1, 0] = -1) -> Tensor:
    """Each entry of `x`, once for each step in its row of `y`. Paddle gives the result no rows."""
    if isinstance(x, Ragged):
        raise ModelError("repeating the rows of a ragged X is not supported")
    return sequence_expand_as(x, y).packed()


@reads(legacy="sequence_concat", parts="X")
def sequence_concat(parts: SequencesList) -> Ragged:
    """Each row of the result is that row of each part in turn."""
    first = parts[0].rows
    for part in parts:
        require_equal(part.rows.count, first.count, lambda: "all parts must have the same number of rows")
    lengths = sum((part.rows.lengths for part in parts[1:]), first.lengths)
    rows = Rows(ops.reshape(lengths, (first.count,), allowzero=True), first.count, longest(lengths))
    padded = ops.concat([part.padded() for part in parts], 1)
    return rows.of_packed(ops.gather_nd(padded, ops.argwhere(ops.concat([part.rows.is_real for part in parts], 1))))


@reads(legacy="im2sequence")
def im2sequence(
    x: Operand, *, kernels: Ints, strides: Ints = (1, 1), paddings: Ints = (0,) * 4, out_stride: Unused
) -> Ragged:
    """Each image becomes a row, with a step for each window. `out_stride` matters only with sizes for each image."""
    windows = ops.matrix_transpose(
        unfold(x, kernel_sizes=kernels, strides=strides, paddings=paddings, dilations=(1, 1))
    )
    count, steps, _ = windows.shape
    return Rows(ops.broadcast_to(ops.from_dims(steps, like=x), (count,)), count, steps).of_padded(windows)


@reads(legacy="lod_reset")
def lod_reset(
    x: DenseOrRagged, y: DenseOrRagged = None, *, target_lod: Ints = (), append: Literal[False] = False
) -> Ragged:
    """The steps of `x` in the rows of `y`. A dense `y`, or else `target_lod`, lists where the rows start and end."""
    if isinstance(y, Ragged):
        rows = y.rows
    else:
        offsets = ops.from_dims(target_lod, like=traced()) if y is None else ops.astype(ops.reshape(y, (-1,)), "int64")
        lengths = offsets[1:] - offsets[:-1]
        steps = longest(lengths)
        rows = Rows(bounded_lengths("lod_reset", lengths, steps, lengths), lengths.shape[0], steps)
    return x.dealt_into(rows) if isinstance(x, Ragged) else rows.of_packed(x)
