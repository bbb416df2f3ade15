"""Losses."""

from opforge import ops
from opforge.core.types import Tensor, known_shape
from opforge.readers.paddle.arguments import Data, Operand, Unused
from opforge.readers.paddle.operators.indexing import non_negative
from opforge.readers.paddle.table import reads


@reads(
    legacy="softmax_with_cross_entropy",
    pir="cross_entropy_with_softmax",
    results="Softmax Loss",
    gradient="label Softmax Loss@GRAD",
)
def cross_entropy(
    logits: Data,
    label: Operand,
    *,
    soft_label: bool = False,
    use_softmax: bool = True,
    numeric_stable_mode: Unused,
    ignore_index: int = -100,
    axis: int = -1,
) -> tuple[Tensor, Tensor]:
    """`label` holds a class, with size 1 along `axis`, or else weights. Without softmax, `logits` are probabilities."""
    probabilities = ops.softmax(logits, axis) if use_softmax else logits
    scores = ops.log_softmax(logits, axis) if use_softmax else logits

    def logarithm(picked: Tensor, counts: Tensor) -> Tensor:
        return picked if use_softmax else ops.log(ops.where(counts, picked, 1))

    if soft_label:
        counts = label != 0
        return probabilities, -ops.sum(ops.where(counts, label * logarithm(scores, counts), 0), axis, keepdims=True)
    counts = label != ignore_index
    classes = non_negative(ops.where(counts, label, 0), known_shape("logits", logits)[axis])
    return probabilities, ops.where(counts, -logarithm(ops.take_along_axis(scores, classes, axis), counts), 0)
