"""Running a `time_loop` on the resident schedule."""

from collections.abc import Sequence

from opforge.core.operator import Attrs, Operator
from opforge.core.plans import Call, Runner
from opforge.core.types import Array


def plan(call: Call) -> Runner | str:
    return "the resident schedule has no kernel yet"


def run_into(op: Operator, inputs: Sequence[Array], attrs: Attrs, outputs: Sequence[Array]) -> None:
    """Store the results in contiguous arrays that the caller owns."""
    for out, result in zip(outputs, op.reference(*inputs, **attrs), strict=True):
        out[...] = result
