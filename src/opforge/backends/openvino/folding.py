"""Folding the scale after a convolution into its filters: `(conv(x, w) - m) * s` becomes `conv(x, w * s) - m * s`.

OpenVINO would do so while it compiles, but its new node would lack the mark that keeps it in float32.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from opforge.backends.common.calls import Lowered, TargetCall
from opforge.backends.common.lowering import shape_of
from opforge.core.graph import Value
from opforge.core.types import Array, TensorType, pad_rank

# The axes of each convolution's filters that count its output channels.
_CHANNEL_AXES = {
    "Convolution": (0,),
    "GroupConvolution": (0, 1),
    "ConvolutionBackpropData": (1,),
    "GroupConvolutionBackpropData": (0, 2),
}
_AFFINE = {"Add": np.add, "Subtract": np.subtract, "Multiply": np.multiply, "Divide": np.divide}
_SCALING = ("Multiply", "Divide")

# A call of `_AFFINE`, and its second operand as a number for each channel.
Link = tuple[TargetCall, Array]


def with_scaled_filters(lowered: Lowered) -> Lowered:
    readers: dict[Value | None, list[TargetCall | None]] = defaultdict(list, {y: [None] for y in lowered.outputs})
    for call in lowered.calls:
        for x in call.inputs:
            readers[x].append(call)
    calls: list[TargetCall] = []
    absorbed: set[Value] = set()
    for call in lowered.calls:
        chain = _chain_after(call, readers) if call.op_type in _CHANNEL_AXES else []
        if any(link.op_type in _SCALING for link, _ in chain) and (folded := _folded(call, chain)):
            calls += folded
            absorbed.update(link.outputs[0] for link, _ in chain)
        elif absorbed.isdisjoint(call.outputs):
            nested = {key: with_scaled_filters(x) for key, x in call.attributes.items() if isinstance(x, Lowered)}
            calls.append(call._replace(attributes=call.attributes | nested))
    return lowered._replace(calls=calls)


def _chain_after(convolution: TargetCall, readers: Mapping[Value | None, Sequence[TargetCall | None]]) -> list[Link]:
    """The calls that in turn shift and scale each channel of the result, which nothing else reads on the way."""
    chain: list[Link] = []
    (y,) = convolution.outputs
    rank, channels = len(shape_of(y)), int(shape_of(y)[1])
    while len(readers[y]) == 1 and (call := readers[y][0]) is not None and call.op_type in _AFFINE:
        first, other = call.inputs
        first, other = (other, first) if other is y and call.op_type in ("Add", "Multiply") else (first, other)
        if first is not y or other is None or other.constant is None or call.outputs[0].shape != y.shape:
            break
        if pad_rank(other.constant.shape, rank)[1] != other.constant.size:
            break
        chain.append((call, np.broadcast_to(other.constant.ravel(), (channels,))))
        (y,) = call.outputs
    return chain


def _folded(convolution: TargetCall, chain: Sequence[Link]) -> list[TargetCall]:
    """The calls that replace them all. There are none if the filters vary, or would not be finite."""
    (x, w), (y,), axes = convolution.inputs, convolution.outputs, _CHANNEL_AXES[convolution.op_type]
    if w is None or w.constant is None:
        return []
    shape = [size if axis in axes else 1 for axis, size in enumerate(w.constant.shape)]
    scaled, shift = w.constant, np.zeros(len(chain[0][1]), w.dtype)
    # Link by link in the filters' own type, as OpenVINO folds, so that asking for float32 does not move the results.
    with np.errstate(all="ignore"):
        for call, operand in chain:
            scaled = _AFFINE[call.op_type](scaled, operand.reshape(shape)) if call.op_type in _SCALING else scaled
            shift = _AFFINE[call.op_type](shift, operand)
    arrays = [scaled, shift.reshape(1, -1, *[1] * (len(shape_of(y)) - 2))]
    if not all(np.isfinite(array).all() for array in arrays):
        return []
    filters, bias = (Value(w.trace, w.name, TensorType(w.dtype, array.shape), array) for array in arrays)
    return [convolution._replace(inputs=(x, filters)), TargetCall("Add", (y, bias), {}, chain[-1][0].outputs)]
