"""The end of a file whose outputs vary in rank: If nodes that remove the axes which `ranks.ranked` put in front."""

from collections.abc import Sequence

import numpy as np

from opforge.backends.common.calls import Lowered, TargetCall
from opforge.backends.common.ranks import Ranked
from opforge.core.graph import Value
from opforge.core.types import TensorType


def with_own_ranks(lowered: Lowered, padded: Ranked) -> tuple[Lowered, list[Value]]:
    """The model, and its outputs as they are declared.

    ONNX's checker demands a rank of each. It gets the lowest, as from an exporter that traced a batch of one.
    """
    count, calls = len(lowered.outputs) - len(padded.patterns), list(lowered.calls)
    results, declared = lowered.outputs[:count], list(padded.graph.outputs[:count])
    for (position, patterns), rank in zip(padded.patterns.items(), lowered.outputs[count:], strict=True):
        y, ending = results[position], _squeezed(results[position], rank, [len(pattern) for pattern in patterns])
        calls += ending.calls
        results[position] = ending.outputs[0]
        declared[position] = Value(y.trace, declared[position].name, TensorType(y.dtype, patterns[0]))
    return lowered._replace(outputs=results, calls=calls), declared


def _squeezed(y: Value, rank: Value, ranks: Sequence[int]) -> Lowered:
    """`y` with the rank that `rank` holds, which is one of `ranks`."""
    trace, result = y.trace, Value(y.trace, "result", TensorType(y.dtype, None))

    def constant(numbers: object) -> Value:
        array = np.array(numbers, np.int64)
        return Value(trace, "constant", TensorType(array.dtype, array.shape), array)

    def branch(ranks: Sequence[int]) -> Lowered:
        return _squeezed(Value(trace, "y", y.type), Value(trace, "rank", rank.type), ranks)

    if len(ranks) == 1:
        axes = range(len(y.shape or ()) - ranks[0])
        call = (
            TargetCall("Squeeze", (y, constant(axes)), {}, (result,))
            if axes
            else TargetCall("Identity", (y,), {}, (result,))
        )
        return Lowered([y, rank], [result], [call])
    is_lowest = Value(trace, "is_lowest", TensorType(bool, ()))
    branches = {"then_branch": branch(ranks[:1]), "else_branch": branch(ranks[1:])}
    calls = [
        TargetCall("Equal", (rank, constant(ranks[0])), {}, (is_lowest,)),
        TargetCall("If", (is_lowest, y, rank, y, rank), branches, (result,)),
    ]
    return Lowered([y, rank], [result], calls)
