"""Giving each fused recurrent node steps that nothing else reads.

OpenVINO 2026.5 runs such a node time-major by replacing the Transpose before it with a Reshape, for every reader of
that Transpose. It merges equal nodes first, and does all this to ONNX files too, so two layers on one input go wrong.
"""

from collections import Counter

import numpy as np

from opforge.backends.common.calls import Lowered, TargetCall
from opforge.core.graph import Value
from opforge.core.types import TensorType

_RECURRENT = ("GRU", "LSTM", "RNN", "GRUSequence", "LSTMSequence", "RNNSequence")


def with_private_steps(lowered: Lowered, select: str) -> Lowered:
    """`select` is the target's name for `where`. Nested models are left to the caller."""
    producers = {value: call for call in lowered.calls for value in call.outputs}
    readers = Counter(x for call in lowered.calls if call.op_type not in ("Shape", "ShapeOf") for x in call.inputs)
    readers.update(lowered.outputs)
    calls: list[TargetCall] = []

    def add(op_type: str, inputs: tuple[Value | None, ...], like: Value, type: TensorType) -> Value:
        attributes = producers[like].attributes if op_type == "Transpose" else {}
        calls.append(TargetCall(op_type, inputs, attributes, (Value(like.trace, like.name, type),)))
        return calls[-1].outputs[0]

    def is_shared(x: Value) -> bool:
        call = producers.get(x)
        if call is None or readers[x] > 1:
            return readers[x] > 1
        # OpenVINO also merges gathers whose indices are equal constants.
        source, indices = (*call.inputs, None)[:2]
        merges = call.op_type == "Gather" and indices is not None and indices.constant is not None
        return source is not None and (
            is_shared(source) if call.op_type == "Transpose" else merges and readers[source] > 1
        )

    def private(x: Value) -> Value:
        call = producers.get(x)
        if call is not None and call.op_type == "Transpose" and call.inputs[0] is not None:
            return add("Transpose", (private(call.inputs[0]), *call.inputs[1:]), x, x.type)
        # A copy that no transpose is moved across, and that its number keeps from being merged with another.
        number = Value(x.trace, x.name, TensorType(x.dtype, ()), np.array(len(calls) + 1, x.dtype))
        return add(select, (add("Equal", (x, number), x, TensorType(bool, x.shape)), number, x), x, x.type)

    for call in lowered.calls:
        steps = call.inputs[0] if call.op_type in _RECURRENT else None
        if steps is not None and is_shared(steps):
            call = call._replace(inputs=(private(steps), *call.inputs[1:]))
        calls.append(call)
    return lowered.with_calls(calls)
