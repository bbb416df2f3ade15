"""Operators that pass values through: one with a gradient of the user's, and one that checks a condition."""

from collections.abc import Iterator, Sequence

import numpy as np

from opforge import ops
from opforge.core import dtypes
from opforge.core.dispatch import apply
from opforge.core.errors import ArgumentError, ShapeError
from opforge.core.kinds import dtype_of
from opforge.core.operator import Backward, Gradient, Operator, Sample, register
from opforge.core.replay import replay
from opforge.core.subgraphs import Subgraph
from opforge.core.tracing import trace
from opforge.core.types import Array, Tensor, TensorType, broadcast_shapes
from opforge.ops.broadcasting import sum_like
from opforge.ops.sampling import values


def with_gradient(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], residuals: Sequence[Tensor], backward: Subgraph
) -> Sequence[Tensor]:
    """`outputs`, whose gradients go to `inputs` alone. `backward` takes the residuals, then the cotangents."""
    attrs = {"backward": backward, "outputs": len(outputs)}
    results: Sequence[Tensor] = apply(WITH_GRADIENT, (*outputs, *inputs, *residuals), attrs)
    return results


def _custom_vjp(back: Backward, *, backward: Subgraph, outputs: int) -> list[Tensor | None]:
    residuals = back.inputs[outputs + len(backward.graph.outputs) :]
    return [*[None] * outputs, *replay(backward.graph, [*residuals, *back.cotangents]), *[None] * len(residuals)]


def _call_with_gradient(x: Tensor) -> Tensor:
    type = TensorType(dtype_of(x), ("?0",))
    backward = Subgraph(trace(lambda x, cotangent: cotangent * ops.cos(x), type, type))
    return with_gradient([ops.sin(x)], [x], [x], backward)[0]


WITH_GRADIENT = register(
    Operator(
        "with_gradient",
        lambda *types, backward, outputs: types[:outputs],
        lambda *arrays, backward, outputs: tuple([x.copy() for x in arrays[:outputs]]),
        gradient=Gradient(_custom_vjp, outputs=()),
        decompose=lambda *inputs, backward, outputs: tuple(map(ops.copy, inputs[:outputs])),
        samples=lambda: [Sample(values(3))],
        function=_call_with_gradient,
        multiple=True,
    )
)


def checked(x: Tensor, holds: Tensor, problem: str) -> Tensor:
    """`x`, a float, if `holds` is true everywhere. Else `problem` is raised, or where it cannot be, `x` is NaN."""
    return apply(CHECKED, (x, holds), {"problem": problem})


def _infer_checked(x: TensorType, holds: TensorType, *, problem: str) -> TensorType:
    dtypes.require_dtype("x", x.dtype, dtypes.FLOAT)
    dtypes.require_dtype("holds", holds.dtype, dtypes.BOOL)
    return TensorType(x.dtype, broadcast_shapes(x.shape, holds.shape))


def _check(x: Array, holds: Array, *, problem: str) -> None:
    if not holds.all():
        raise ArgumentError(problem)


def _checked_samples() -> Iterator[Sample]:
    yield Sample(values(2, 3), np.ones((2, 1), bool), problem="it is singular")
    yield Sample(values(2), np.array([True, False]), problem="it is singular", error=ArgumentError, match="singular")
    yield Sample(values(2), np.ones(3, bool), problem="", error=ShapeError, match="do not broadcast")


CHECKED = register(
    Operator(
        "checked",
        _infer_checked,
        lambda x, holds, problem: np.where(holds, x, x),
        inputs=("x", "holds"),
        check_values=_check,
        decompose=lambda x, holds, problem: ops.where(holds, x, np.nan),
        gradient=Gradient(lambda back, problem: [sum_like(back.cotangent, back.inputs[0]), None], (), ()),
        samples=_checked_samples,
        function=checked,
    )
)
