"""Reversal of the real steps of each row of a padded batch."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.core import dtypes
from opforge.core.dispatch import apply, apply_into
from opforge.core.errors import DTypeError, LengthError, ShapeError
from opforge.core.lengths import check_lengths
from opforge.core.operator import Attrs, Backward, Gradient, Operator, Sample, Trait, register
from opforge.core.types import Array, Tensor, TensorType, as_int, check_axis, known_shape, replace_axis
from opforge.ops.lengths import as_lengths, bounded_lengths, infer_rows, spoiled, unchecked_bad_rows
from opforge.ops.sampling import ints, strided, values


def reverse_sequence(x: Tensor, lengths: Any, *, seq_axis: int = 1, batch_axis: int = 0, out: Tensor = None) -> Tensor:
    """Reverse the first `lengths[b]` steps of each row `b`, and copy the padding after them.

    `seq_axis` and `batch_axis` are any two axes. `lengths` has one integer per row, from 0 to the size of `seq_axis`.
    The result goes into `out` if that is given; `out=x` reverses in place.

    >>> reverse_sequence([[1, 2, 3, 0], [4, 5, 0, 0]], [3, 2]).tolist()
    [[3, 2, 1, 0], [5, 4, 0, 0]]
    """
    if type(seq_axis) is not int or type(batch_axis) is not int:
        seq_axis = as_int("reverse_sequence", "seq_axis", seq_axis)
        batch_axis = as_int("reverse_sequence", "batch_axis", batch_axis)
    attrs = {"seq_axis": seq_axis, "batch_axis": batch_axis}
    inputs = x, lengths if type(lengths) is np.ndarray else as_lengths("reverse_sequence", lengths)
    return apply(REVERSE_SEQUENCE, inputs, attrs) if out is None else apply_into(REVERSE_SEQUENCE, inputs, attrs, out)


def _infer(x: TensorType, lengths: TensorType, *, seq_axis: int, batch_axis: int) -> TensorType:
    same = seq_axis == batch_axis
    if x.shape is not None:
        rank = len(x.shape)
        if rank < 2:
            raise ShapeError(f"x must have rank 2 or more, got rank {rank}")
        same = check_axis("seq_axis", seq_axis, rank) == check_axis("batch_axis", batch_axis, rank)
    if same:
        raise ShapeError(f"seq_axis={seq_axis} and batch_axis={batch_axis} must be different axes")
    rows = infer_rows(lengths, None if x.shape is None else x.shape[batch_axis], f"batch_axis={batch_axis}")
    return x if x.shape is None else TensorType(x.dtype, replace_axis(x.shape, batch_axis, rows))


def _check_values(x: Array, lengths: Array, seq_axis: int, batch_axis: int) -> None:
    check_lengths("reverse_sequence", lengths, x.shape[seq_axis])


def _lengths(inputs: Sequence[Tensor], attrs: Attrs) -> tuple[Tensor, Any]:
    x, lengths = inputs
    return lengths, None if x.shape is None else x.shape[attrs["seq_axis"]]


def _reference(x: Array, lengths: Array, *, seq_axis: int, batch_axis: int) -> Array:
    result = np.array(x, order="C")
    source, target = (np.moveaxis(array, (batch_axis, seq_axis), (0, 1)) for array in (x, result))
    for row, length in enumerate(lengths.tolist()):
        target[row, :length] = source[row, :length][::-1]
    return result


def _vjp(back: Backward, **axes: int) -> list[Tensor]:
    return [apply(REVERSE_SEQUENCE, (back.cotangent, back.inputs[1]), axes), None]


def _decompose(x: Tensor, lengths: Tensor, *, seq_axis: int, batch_axis: int) -> Tensor:
    shape = known_shape("reverse_sequence", x)
    seq_axis, batch_axis = seq_axis % len(shape), batch_axis % len(shape)
    rows, steps = shape[batch_axis], shape[seq_axis]
    step = ops.arange(steps, like=x)
    mirrored = ops.expand_dims(bounded_lengths("reverse_sequence", lengths, steps, x), 1) - 1 - step
    source = ops.where(mirrored < 0, step, mirrored)  # [rows, steps]
    row = ops.expand_dims(ops.arange(rows, like=x), 1)
    # With the two axes made neighbours and merged, one gather serves any rank, and the usual layouts need no transpose.
    first, second = sorted((seq_axis, batch_axis))
    positions = row * steps + source if first == batch_axis else ops.transpose(source * rows + row)
    x = ops.moveaxis(x, second, first + 1)
    merged = ops.reshape(x, (*x.shape[:first], rows * steps, *x.shape[first + 2 :]), allowzero=True)
    result = ops.moveaxis(ops.take(merged, positions, axis=first), first + 1, second)
    return spoiled(result, unchecked_bad_rows(lengths, steps), batch_axis)


def _samples() -> Iterator[Sample]:
    for dtype in dtypes.ALL:
        yield Sample(values(4, 37, dtype=dtype), ints([37, 0, 20, 1]))
    for dtype in dtypes.INTEGER:
        yield Sample(values(3, 5, 3), ints([5, 2, 0], dtype))
    shape = (2, 3, 4, 5)
    for seq_axis, batch_axis in itertools.permutations(range(4), 2):
        lengths = (shape[seq_axis] - np.arange(shape[batch_axis])) % (shape[seq_axis] + 1)
        yield Sample(values(*shape), lengths, seq_axis=seq_axis, batch_axis=batch_axis)
    yield Sample(values(6, 3, dtype="int32"), ints([6, 3, 0]), seq_axis=0, batch_axis=1)
    yield Sample(values(4, 2, 24), ints([4, 3]), seq_axis=-3, batch_axis=-2)
    yield Sample(values(1, 1), ints([1]))
    yield Sample(strided(values(3, 4, 2)), strided(ints([4, 2, 3])))
    yield Sample(values(0, 4, 2), ints([]))
    yield Sample(values(2, 0, 2), ints([0, 0]))
    yield Sample(values(2, 3, 0), ints([3, 1]))
    x = values(3, 4)
    yield Sample(x, ints([1, 5, 2]), error=LengthError, match="row 1")
    yield Sample(x, ints([1, 2, -1]), error=LengthError, match="row 2")
    yield Sample(x, ints([2**32 + 2, 1, 1]), error=LengthError, match="4294967298")
    yield Sample(x, ints([1, 2]), error=ShapeError, match="lengths has 2 entries, but x has 3")
    yield Sample(x, ints([[1, 2, 3]]), error=ShapeError, match="lengths must have rank 1")
    yield Sample(x, np.ones(3, np.float32), error=DTypeError, match="lengths must be an integer")
    yield Sample(x, ints([1, 1, 1]), seq_axis=-2, error=ShapeError, match="different axes")
    yield Sample(x, ints([1, 1, 1]), seq_axis=2, error=ShapeError, match="seq_axis=2 is out of range")
    yield Sample(values(3), ints([1, 1, 1]), error=ShapeError, match="rank 2 or more")


REVERSE_SEQUENCE = register(
    Operator(
        "reverse_sequence",
        _infer,
        _reference,
        inputs=("x", "lengths"),
        check_values=_check_values,
        gradient=Gradient(_vjp, inputs=(1,), outputs=()),
        decompose=_decompose,
        samples=_samples,
        function=reverse_sequence,
        kernel="opforge.kernels.cpu.movement.reverse:plan_reverse_sequence",
        host_inputs=("lengths",),
        lengths=_lengths,
        traits=Trait.MOVES,
    )
)
