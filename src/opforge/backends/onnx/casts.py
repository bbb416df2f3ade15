"""Casting before a transpose, never between it and a matrix product.

ONNX Runtime 1.32 crashes while it loads a Transpose that moves a batch axis, then a Cast, then a MatMul, in its pass
MatmulTransposeFusion. Every half-precision recurrent layer with a linear head has them.
"""

from opforge.backends.common.calls import Lowered, TargetCall
from opforge.backends.common.lowering import shape_of
from opforge.core.graph import Value
from opforge.core.types import TensorType


def with_early_casts(lowered: Lowered) -> Lowered:
    """Nested models are left to the caller."""
    producers = {value: call for call in lowered.calls for value in call.outputs}
    ahead: set[Value | None] = set()
    for call in reversed(lowered.calls):
        if call.op_type == "MatMul" or (call.op_type == "Cast" and call.outputs[0] in ahead):
            ahead.update(call.inputs)
    calls: list[TargetCall] = []
    for call in lowered.calls:
        x, y = next(iter(call.inputs), None), call.outputs[0]
        before = producers.get(x) if x is not None and call.op_type == "Cast" and y in ahead else None
        if before is None or before.op_type != "Transpose" or (source := before.inputs[0]) is None:
            calls.append(call)
            continue
        cast = Value(y.trace, y.name, TensorType(y.dtype, shape_of(source)))
        producers[y] = before._replace(inputs=(cast,), outputs=(y,))
        calls += [call._replace(inputs=(source,), outputs=(cast,)), producers[y]]
    return lowered.with_calls(calls)
