"""Decoding: the best tags under a CRF, and the sequences of a beam search."""

from opforge import ops
from opforge.core.errors import ModelError
from opforge.core.types import Tensor, require_rank
from opforge.ops.viterbi import viterbi
from opforge.readers.paddle.arguments import DenseOrRagged, Operand
from opforge.readers.paddle.operators.indexing import non_negative
from opforge.readers.paddle.operators.sequences import longest, rows_of
from opforge.readers.paddle.ragged import Ragged
from opforge.readers.paddle.table import reads


@reads("viterbi_decode", results="Scores Path", potentials="Input", lengths="Length", transitions="Transition")
def viterbi_decode(
    potentials: Operand, transitions: Operand, lengths: Operand, *, include_bos_eos_tag: bool = True
) -> tuple[Tensor, Tensor]:
    """The last row of `transitions` scores a first tag, and the one before a last tag. Paths end with the longest."""
    require_rank("the potentials", potentials.type, 3)
    rows = rows_of("viterbi_decode", potentials, lengths)
    first = last = ops.zeros_like(transitions[0])
    if include_bos_eos_tag:
        first, last = transitions[-1], transitions[-2]
    path = viterbi(potentials, lengths, transitions, first, last)
    step = ops.arange(rows.steps, like=path)
    previous = ops.gather(path, ops.maximum(step - 1, 0), 1)
    entering = ops.where(step == 0, ops.gather(first, path), ops.gather_nd(transitions, ops.stack([previous, path], 2)))
    leaving = ops.where(step + 1 == ops.expand_dims(rows.lengths, 1), ops.gather(last, path), 0)
    emitted = ops.squeeze(ops.take_along_axis(potentials, ops.expand_dims(path, 2), 2), 2)
    scores = ops.sum(ops.where(rows.is_real, entering + emitted + leaving, 0), 1)
    return scores, ops.gather(path, ops.arange(longest(rows.lengths), like=path), 1)


@reads(legacy="crf_decoding", results="ViterbiPath")
def crf_decoding(
    emission: DenseOrRagged, transition: Operand, label: DenseOrRagged = None, length: Operand = None
) -> Tensor:
    """`transition` scores first tags, then last tags, then [from, to]. With labels, 1 marks a match."""
    scores = transition[2:], transition[0], transition[1]
    if isinstance(emission, Ragged) != (length is None) or type(label) not in (type(emission), type(None)):
        raise ModelError("Emission and Label must be ragged, or else padded and come with Length")
    if length is None:
        path = emission.rows.of_padded(ops.expand_dims(viterbi(emission.padded(), emission.rows.lengths, *scores), 2))
        return path if label is None else Ragged(_matches(path.flat, label.dealt_into(path.rows).flat), path.rows)
    rows = rows_of("crf_decoding", emission, length)
    tags = viterbi(emission, rows.lengths, *scores)
    return tags if label is None else ops.where(rows.is_real, _matches(tags, label), 0)


def _matches(tags: Tensor, labels: Tensor) -> Tensor:
    return ops.astype(tags == ops.reshape(labels, tags.shape, allowzero=True), "int64")


@reads("gather_tree")
def gather_tree(ids: Operand, parents: Operand) -> Tensor:
    """The whole sequences that a beam search ends with, from each step's choices. Both are [T, B, beams]."""
    _, rows, beams = require_rank("ids", ids.type, 3)

    def step(beam: Tensor, choices: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        chosen, parent = (ops.take_along_axis(x, non_negative(beam, beams), 1) for x in choices)
        return ops.reshape(parent, (rows, beams), allowzero=True), chosen

    last = ops.broadcast_to(ops.arange(beams, dtype=parents.dtype, like=ids), (rows, beams))
    return ops.scan(step, last, (ids, parents), reverse=True)[1]
