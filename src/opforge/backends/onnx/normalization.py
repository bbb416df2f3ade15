"""Normalisations, with the scale and bias that follow `layer_norm` taken back into its node."""

from typing import Any

import numpy as np

from opforge import ops
from opforge.backends.common.lowering import Rule, Translation, shape_of
from opforge.core.graph import Node, Value
from opforge.core.types import Shape, Tensor, pad_rank


def _batch_norm(t: Translation, x: Value, mean: Value, variance: Value, *affine: Value, epsilon: float) -> Tensor:
    return t.call("BatchNormalization", x, *affine, mean, variance, epsilon=epsilon)


def _normalized(t: Translation, norm: Node, *affine: Value) -> Any:
    """One node for a `layer_norm` times a scale plus a bias, where they are given; else NotImplemented."""
    (x,), epsilon = norm.inputs, norm.attrs["epsilon"]
    shape = shape_of(x)
    axis = norm.attrs["axis"] % len(shape)
    # The node's epsilon is a float32, and ONNX Runtime refuses an empty row.
    if x.dtype != np.float32 or t.may_be_empty(*shape[axis:]):
        return NotImplemented

    def fitted(pattern: Shape, sizes: Shape) -> list[Tensor] | None:
        if any(pad_rank(shape_of(part), len(shape)) != pad_rank(pattern, len(shape)) for part in affine):
            return None
        return [ops.reshape(part, sizes, allowzero=True) for part in affine]

    if (parts := fitted(shape[axis:], shape[axis:])) is not None:
        parts = parts or [ops.ones(shape[axis:], dtype=x.dtype, like=x)]
        return t.call("LayerNormalization", x, *parts, axis=axis, epsilon=epsilon)
    if axis == 2 and len(affine) == 2 and (parts := fitted((shape[1], *[1] * (len(shape) - 2)), shape[1:2])):
        return t.call("InstanceNormalization", x, *parts, epsilon=epsilon)
    return NotImplemented


def _made_by(x: Value, op: str) -> Node | None:
    return x.producer if x.producer is not None and x.producer.op == op else None


def _multiply(t: Translation, a: Value, b: Value) -> Tensor:
    if a is b and a.dtype == np.float32:
        # Runtimes recognise a normalisation that is spelled out only by this form of its square.
        return t.call("Pow", a, np.float32(2))
    norm = _made_by(a, "layer_norm")
    whole = NotImplemented if norm is None else _normalized(t, norm, b)
    return t.call("Mul", a, b) if whole is NotImplemented else whole


def _add(t: Translation, a: Value, b: Value) -> Tensor:
    scaled = _made_by(a, "multiply")
    norm = None if scaled is None else _made_by(scaled.inputs[0], "layer_norm")
    whole = NotImplemented if scaled is None or norm is None else _normalized(t, norm, scaled.inputs[1], b)
    return t.call("Add", a, b) if whole is NotImplemented else whole


RULES: dict[str, Rule] = {
    "batch_norm": _batch_norm,
    "layer_norm": lambda t, x, **attrs: _normalized(t, t.node),
    "multiply": _multiply,
    "add": _add,
}
