"""Keeping integers exact on OpenVINO, which holds every wide one as an int32 and does some work on it in float32."""

from typing import Any

import numpy as np

from opforge import ops
from opforge.backends.common import rules
from opforge.backends.common.lowering import Refusal, Translation, shape_of
from opforge.core import dims, dtypes
from opforge.core.dispatch import apply
from opforge.core.graph import Node, Value
from opforge.core.operator import Trait
from opforge.core.types import Array, Tensor

_INT32 = np.iinfo(np.int32)
# What is computed in float32. Elementwise arithmetic is exact in int32, but wider results are cut to it.
_ROUNDED = Trait.ACCUMULATES | Trait.RANKS
_FLOAT32_BITS = 24
# An estimate in float32 below this proves that the exact value fits an int32.
_SAFE = 2.0**31 - 2.0**12


def is_narrowed(dtype: dtypes.DType) -> bool:
    return dtype.kind in "iu" and dtype.itemsize >= 4 and dtype != np.int32


def misfit(array: Array) -> int | None:
    """A value that OpenVINO would cut, if there is one."""
    if not is_narrowed(array.dtype) or not array.size:
        return None
    low, high = int(array.min()), int(array.max())
    return low if low < _INT32.min else high if high > _INT32.max else None


def _pads_with_a_limit(node: Node) -> bool:
    """Whether this is how readers give an element to an empty axis before its maximum or minimum is taken."""
    if node.op != "pad" or node.inputs[0].shape is None or node.inputs[1].dtype != np.int64:
        return False
    (x, value), limits = node.inputs, np.iinfo(np.int64)
    pairs = zip(shape_of(x), node.attrs["widths"], strict=True)
    only_if_empty = all(before == 0 and after in (0, dims.maximum(1 - size, 0)) for size, (before, after) in pairs)
    return only_if_empty and value.constant is not None and int(value.constant) in (limits.min, limits.max)


def screen(t: Translation, node: Node) -> Any:
    if _pads_with_a_limit(node):
        (x, limit), widths = node.inputs, node.attrs["widths"]
        if t.checking:
            t.require(ops.from_dims(sum(map(sum, widths))) == 0, "it would cut the extreme of an empty axis to 32 bits")
        return ops.pad(x, widths, value=ops.clip(limit, _INT32.min, _INT32.max))
    for x in node.inputs:
        if x.constant is not None and (value := misfit(x.constant)) is not None:
            raise Refusal(f"it would cut the constant {value} to 32 bits")
    if node.outputs[0].dtype.kind not in "iu" or not node.inputs:
        return NotImplemented
    dtype, traits = node.inputs[0].dtype, node.operator.traits
    if node.op == "astype":
        if t.checking and not np.can_cast(dtype, node.outputs[0].dtype):
            _require_fits(t, node.inputs[0], node.outputs[0].dtype)
    elif dtype.kind in "iu" and dtype.itemsize < 4:
        if Trait.RANKS in traits:
            return rules.in_dtype(node, dtype, "float32")
        if traits & (Trait.WRAPS | Trait.ACCUMULATES | Trait.DIVIDES):
            raise Refusal(f"it saturates {dtype} arithmetic, where ours wraps")
    elif dtype.kind in "iu" and t.checking:
        _check_wide(t, node)
    return NotImplemented


def _check_wide(t: Translation, node: Node) -> None:
    dtype, traits = node.inputs[0].dtype, node.operator.traits
    if traits & _ROUNDED:
        rules.require_small(t, node, "float32", _FLOAT32_BITS)
    with t.trusting():
        if Trait.DIVIDES in traits:
            for x, bits in zip(node.inputs, (30, 22), strict=True):
                t.require(ops.abs(ops.astype(x, "float32")) < 2.0**bits, f"it would round integers from 2**{bits} up")
        elif Trait.WRAPS in traits and is_narrowed(dtype):
            estimate = apply(node.operator, [ops.astype(x, "float32") for x in node.inputs], {})
            t.require(ops.abs(estimate) < _SAFE, f"it would cut the {dtype} result to 32 bits")
            if dtype.kind == "u" and node.op in ("subtract", "negative"):
                larger, smaller = (0, *node.inputs)[-2:]
                t.require(ops.greater_equal(larger, smaller), f"it would not wrap {dtype} below 0")


def _require_fits(t: Translation, x: Value, dtype: dtypes.DType) -> None:
    limits = np.iinfo(dtype)
    if x.dtype.kind in "iu" and dtype.kind == "i" and dtype.itemsize >= 4:
        return
    with t.trusting():
        value = ops.astype(x, "float32")
        fits = (value > max(limits.min - 1, -_SAFE)) & (value < min(limits.max + 1, _SAFE))
        t.require(fits, f"it would saturate or cut values when it casts to {dtype}")


def divide_size(t: Translation, size: Tensor, divisor: int) -> Tensor:
    """A stride is usually a power of two, and then one exact node replaces the twelve of a floor division."""
    if divisor.bit_count() != 1:
        return size // divisor
    bits = np.int64(divisor.bit_length() - 1)
    return t.emit("BitwiseRightShift", [size, bits], {}, [(size.dtype, size.shape)])[0]


def quotient(t: Translation, a: Value, b: Value) -> Tensor:
    """OpenVINO divides in float32. Dividing what is left over once more gives back the bits that this loses."""
    rough = t.call("Divide", a, b, m_pythondiv=True)
    return rough + t.call("Divide", a - rough * b, b, m_pythondiv=True)
