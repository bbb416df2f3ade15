"""The best sequence of tags under a linear-chain CRF, which readers decode taggers with."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opforge import ops
from opforge.core import dtypes
from opforge.core.conditions import require_at_least, require_equal
from opforge.core.dispatch import apply
from opforge.core.errors import LengthError, ShapeError
from opforge.core.lengths import check_lengths
from opforge.core.operator import Operator, Sample, register
from opforge.core.types import Array, Tensor, TensorType, known_shape, require_rank
from opforge.ops.lengths import as_lengths, bounded_lengths, infer_rows, spoiled, unchecked_bad_rows
from opforge.ops.sampling import ints, strided, values


def viterbi(emissions: Tensor, lengths: Any, transitions: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """The int64 tags [B, T] with the highest total score, padded with 0. Of equal scores the lower tag wins.

    `emissions` is [B, T, K] and `transitions` is [from, to]. `first` and `last`, both [K], score a row's end tags.

    >>> viterbi(np.array([[[0.0, 1], [2, 0], [9, 0]]]), [2], 3 * np.eye(2), np.zeros(2), np.array([0.0, 2]))
    array([[1, 1, 0]])
    """
    return apply(VITERBI, (emissions, as_lengths("viterbi", lengths), transitions, first, last), {})


def _infer(
    emissions: TensorType, lengths: TensorType, transitions: TensorType, first: TensorType, last: TensorType
) -> TensorType:
    scores = {"transitions": transitions, "first": first, "last": last}
    dtype = dtypes.require_same_dtype(emissions=emissions.dtype, **{name: t.dtype for name, t in scores.items()})
    dtypes.require_dtype("emissions", dtype, dtypes.FLOAT)
    rows, steps, tags = require_rank("emissions", emissions, 3)
    require_at_least(tags, 1, "there must be at least one tag")
    for name, type in scores.items():
        for size in require_rank(name, type, 2 if name == "transitions" else 1):
            require_equal(size, tags, f"{name} must have {tags} entries along each axis, one for each tag")
    return TensorType(np.int64, (infer_rows(lengths, rows, "axis 0"), steps))


@np.errstate(all="ignore")
def _reference(emissions: Array, lengths: Array, transitions: Array, first: Array, last: Array) -> Array:
    path = np.zeros(emissions.shape[:2], np.int64)
    for row, length in enumerate(lengths.tolist()):
        totals, entering, leaving = [], first, last
        for scores in emissions[row, :length]:
            totals.append(entering + scores)
            entering = (totals[-1][:, None] + transitions).max(0)
        for step in reversed(range(length)):
            path[row, step] = (totals[step] + leaving).argmax()
            leaving = transitions[:, path[row, step]]
    return path


def _decompose(emissions: Tensor, lengths: Tensor, transitions: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """One scan finds the best total that ends in each tag, and one picks the tags from the last step back."""
    rows, steps, tags = known_shape("viterbi", emissions)
    is_real = ops.less(
        ops.expand_dims(ops.arange(steps, like=emissions), 1), bounded_lengths("viterbi", lengths, steps, emissions)
    )
    rows = is_real.shape[1]
    into = ops.matrix_transpose(transitions)

    def advance(entering: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        total = ops.add(entering, scores)
        return ops.max(ops.add(ops.expand_dims(total, 1), into), 2), total

    def pick(leaving: Tensor, step: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        total, real = step
        tag = ops.where(real, ops.argmax(ops.add(total, leaving), 1), 0)
        return ops.where(ops.expand_dims(real, 1), ops.gather(into, tag), last), tag

    by_step = ops.reshape(ops.moveaxis(emissions, 1, 0), (steps, rows, tags), allowzero=True)
    _, totals = ops.scan(advance, ops.broadcast_to(first, (rows, tags)), by_step)
    _, path = ops.scan(pick, ops.broadcast_to(last, (rows, tags)), (totals, is_real), reverse=True)
    return spoiled(ops.matrix_transpose(path), unchecked_bad_rows(lengths, steps), 0)


def _samples() -> Iterator[Sample]:
    def scores(tags: int) -> tuple[Array, ...]:
        return values(tags, tags, seed=1), values(tags, seed=2), values(tags, seed=3)

    yield Sample(values(4, 5, 3), ints([5, 0, 1, 3]), *scores(3))
    yield Sample(strided(values(2, 3, 19)), ints([2, 3], "int32"), *map(strided, scores(19)))
    yield Sample(values(0, 2, 3), ints([]), *scores(3))
    yield Sample(values(2, 0, 1), ints([0, 0]), *scores(1))
    yield Sample(values(2, 4, 3), ints([4, 5]), *scores(3), error=LengthError, match="row 1")
    yield Sample(values(2, 4, 3), ints([4, 4]), *scores(2), error=ShapeError, match="one for each tag")


VITERBI = register(
    Operator(
        "viterbi",
        _infer,
        _reference,
        inputs=("emissions", "lengths", "transitions", "first", "last"),
        check_values=lambda emissions, lengths, *scores: check_lengths("viterbi", lengths, emissions.shape[1]),
        decompose=_decompose,
        samples=_samples,
        function=viterbi,
        kernel="opforge.kernels.cpu.recurrent.viterbi:plan_viterbi",
        costly=True,
        host_inputs=("lengths",),
        lengths=lambda inputs, attrs: None if inputs[0].shape is None else (inputs[1], inputs[0].shape[1]),
    )
)
