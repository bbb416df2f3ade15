"""The rule for sequence lengths, shared by operators and compiled programs."""

import itertools
from collections.abc import Sequence

import numpy as np

from opforge.core.errors import LengthError
from opforge.core.graph import Value
from opforge.core.types import Array

# Below this many rows, Python's min and max beat the fixed cost of NumPy's.
_FEW_ROWS = 48


def check_lengths(op: str, lengths: Array, steps: int, argument: str = "lengths") -> None:
    """Raise `LengthError` for the first row whose length is outside [0, steps]. `lengths` has rank 1."""
    if len(lengths) < _FEW_ROWS:
        for length in lengths.tolist():
            if not 0 <= length <= steps:
                break
        else:
            return
    elif lengths.dtype == np.int64:
        # Read as unsigned, a negative length is huge, so one pass finds both faults.
        if int(np.maximum.reduce(lengths.view(np.uint64))) <= steps:
            return
    elif int(np.minimum.reduce(lengths)) >= 0 and int(np.maximum.reduce(lengths)) <= steps:
        return
    for row, length in enumerate(lengths.tolist()):
        if not 0 <= length <= steps:
            raise LengthError(
                f"{op}: {argument}[{row}] is {length}, but the length of row {row} must be in [0, {steps}], "
                "the size of the sequence axis"
            )


def spans_of(counts: Sequence[int], backwards: bool, has_resets: bool) -> list[list[int]]:
    """The steps in their order, in runs that have the same live rows. Only a run's first step may have resets.

    `counts` has the number of live rows at each step.
    """
    steps = range(len(counts))[:: -1 if backwards else 1]
    return [list(run) for _, run in itertools.groupby(steps, None if has_resets else counts.__getitem__)]


def source_of_lengths(lengths: Value) -> Value:
    """The earliest value that reaches `lengths` unchanged but for an integer cast or a reshape."""
    while lengths.producer is not None and lengths.producer.op in ("astype", "reshape", "squeeze", "identity"):
        if lengths.producer.inputs[0].dtype.kind not in "iu":
            break
        lengths = lengths.producer.inputs[0]
    return lengths
