"""Rules, and parts of rules, that ONNX and OpenVINO share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.backends.common.extremes import extreme, may_lose_nan
from opforge.backends.common.lowering import Rule, Translation, shape_of
from opforge.backends.common.sizes import from_dims, size_carrier
from opforge.core import dims, dtypes
from opforge.core.dims import Dim, Size
from opforge.core.dispatch import apply
from opforge.core.dtypes import DType
from opforge.core.graph import Graph, Node, Value
from opforge.core.lengths import source_of_lengths
from opforge.core.operator import Trait
from opforge.core.types import Shape, Tensor, pad_rank, replace_axis
from opforge.transforms.length_check import checked_in_file, clamped, is_bounded

Axes = tuple[int, ...]
# From x, starts, stops, steps and axes to the inputs of the target's Slice.
SliceInputs = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Sequence[Tensor]]

_INT64 = np.iinfo(np.int64)
# Both targets have these, under the same names.
TRIGONOMETRY = ("asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")


def direct(op_type: str, **attributes: Any) -> Rule:
    """The rule of an operator that the target has as it is."""
    return lambda t, *inputs: t.call(op_type, *inputs, **attributes)


def vector(sizes: Sequence[Size]) -> Tensor:
    return ops.from_dims(tuple(sizes))


def decomposed_without_checks(t: Translation, *inputs: Value, **attrs: Any) -> Any:
    """The rule of an operator whose decomposition keeps its own integers in range."""
    assert t.node.operator.decompose is not None
    with t.trusting():
        return t.node.operator.decompose(*inputs, **attrs)


def holds_graphs(node: Node) -> bool:
    """Whether this is control flow, whose nested nodes are translated in their turn."""
    return any(isinstance(attr, Graph) for attr in node.attrs.values())


def in_dtype(node: Node, old: DType, new: Any) -> Any:
    """A node's results, computed with its operands of one dtype cast to another, and cast back."""
    op = node.operator
    kept = [0] if op.name == "where" else op.host_positions(node.attrs, len(node.inputs))
    inputs = [ops.astype(x, new) if x.dtype == old and i not in kept else x for i, x in enumerate(node.inputs)]
    results = op.unpack(apply(op, inputs, node.attrs))
    return op.pack([ops.astype(y, own.dtype) for y, own in zip(results, node.outputs, strict=True)])


def require_small(t: Translation, node: Node, dtype: str, bits: int) -> None:
    """Check integer arithmetic that the target does in floating point, by repeating it on the operands' magnitudes."""
    with t.trusting():
        on_host = node.operator.host_positions(node.attrs, len(node.inputs))
        sizes = [x if i in on_host else ops.abs(ops.astype(x, dtype)) for i, x in enumerate(node.inputs)]
        bound = apply(node.operator, sizes, node.attrs) if Trait.ACCUMULATES in node.operator.traits else None
        for size in [x for i, x in enumerate(sizes) if i not in on_host] if bound is None else [bound]:
            t.require(size < 2.0**bits, f"it would round integers from 2**{bits} up")
        if node.op == "pow" and node.inputs[1].dtype.kind == "i":
            t.require(node.inputs[1] >= 0, "an integer cannot be raised to a negative power")


def clip_bounds(x: Value, high: Value) -> tuple[Value, Any, Any] | None:
    """For `minimum(x, high)`, the operand and constant bounds of the clip that it ends, if it does."""
    if x.producer is None or x.producer.op != "maximum" or x.dtype != np.float32:
        return None
    source, low = x.producer.inputs
    if any(bound.constant is None or bound.shape != () for bound in (low, high)):
        return None
    bounds: Any = low.constant, high.constant
    return (source, bounds[0], bounds[1]) if bounds[0] <= bounds[1] else None


def prelu(op_type: str) -> Rule:
    def rule(t: Translation, x: Value, slope: Value) -> Any:
        shape = shape_of(t.node.outputs[0])
        if x.dtype != np.float32 or x.shape != shape or not shape:
            return NotImplemented
        # OpenVINO would lay a vector of slopes along axis 1.
        return t.call(op_type, x, ops.reshape(slope, pad_rank(shape_of(slope), len(shape)), allowzero=True))

    return rule


def reduction(node: Callable[[Translation, Tensor, Axes, bool], Tensor]) -> Rule:
    """`node(t, x, axes, keepdims)` is the target's own, for axes that are counted from the front."""

    def rule(t: Translation, x: Value, *, axes: Axes | None, keepdims: bool) -> Tensor:
        shape, name = shape_of(x), t.node.op
        axes = tuple(range(len(shape))) if axes is None else tuple(sorted(axis % len(shape) for axis in axes))
        if not axes:
            return x

        def reduced(operand: Tensor) -> Tensor:
            return node(t, operand, axes, keepdims)

        if name == "mean" and t.may_be_empty(*(shape[axis] for axis in axes)):
            return NotImplemented  # Both runtimes give 0 for the mean of nothing.
        if name in ("max", "min"):
            return extreme(x, reduced, 1 if name == "max" else -1, lambda y: ops.sum(y, axes, keepdims=keepdims))
        return reduced(x)

    return rule


def search(find: Callable[[Translation, Tensor, int, bool, bool], Tensor]) -> Rule:
    """`argmax` and `argmin` from `find(t, x, axis, keepdims, largest)`. As in NumPy, the first NaN wins."""

    def rule(t: Translation, x: Value, *, axes: Axes, keepdims: bool) -> Tensor:
        axis = axes[0] % len(shape_of(x))
        index = find(t, x, axis, keepdims, t.node.op == "argmax")
        if not may_lose_nan(x):
            return index
        flags = ops.where(ops.isnan(x), np.float32(1), np.float32(0))
        return ops.where(ops.sum(flags, axis, keepdims=keepdims) > 0, find(t, flags, axis, keepdims, True), index)

    return rule


def division(quotient: Callable[..., Tensor], fmod: Callable[..., Tensor]) -> dict[str, Rule]:
    """NumPy's `//` and `%` from an integer quotient that is rounded either way, and from C's `fmod`."""

    def overshoots(rest: Tensor, b: Value) -> Tensor:
        return ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))

    def divide_integers(t: Translation, a: Value, b: Value) -> tuple[Tensor, Tensor]:
        # Dividing by 0 is an error in a runtime, and the lowest integer by -1 kills the process. NumPy gives a * b.
        special = t.lift((b == 0) | (b == -1) if b.dtype.kind == "i" else b == 0)
        divisor = ops.where(special, 1, b)
        whole = quotient(t, a, divisor)
        rest = a - whole * divisor
        step = ops.astype(overshoots(rest, divisor), a.dtype)
        whole, rest = whole - step, rest + step * divisor
        if special.constant is None or special.constant.any():
            whole = ops.where(special, a * b, whole)
        return whole, rest

    def divide_floats(t: Translation, a: Value, b: Value) -> tuple[Tensor, Tensor]:
        rest = fmod(t, a, b)
        whole, over = ops.round((a - rest) / b), overshoots(rest, b)
        return ops.where(b == 0, a / b, ops.where(over, whole - 1, whole)), ops.where(over, rest + b, rest)

    def rule(part: int, t: Translation, a: Value, b: Value) -> Tensor:
        with t.trusting():
            return (divide_integers if dtypes.is_integer(a.dtype) else divide_floats)(t, a, b)[part]

    return {"floor_divide": functools.partial(rule, 0), "remainder": functools.partial(rule, 1)}


def slicing(slice_inputs: SliceInputs) -> dict[str, Rule]:
    """`slice` and `reverse`."""

    def slice(t: Translation, x: Value, *, start: Size | None, stop: Size | None, step: int, axis: int) -> Tensor:
        if step < 0:
            # A runtime moves a start before the axis onto its first element, where Python takes nothing.
            start, stop = (None if bound is None else -1 - bound for bound in (start, stop))
            return ops.slice(ops.reverse(x, axis), start, stop, -step, axis=axis)
        bounds = [0 if start is None else start, _INT64.max if stop is None else stop, step, axis % len(shape_of(x))]
        clipped = [size if isinstance(size, Dim) else max(min(size, _INT64.max), _INT64.min) for size in bounds]
        return t.call("Slice", *slice_inputs(x, *(vector([size]) for size in clipped)))

    def reverse(t: Translation, x: Value, *, axes: Axes) -> Tensor:
        if not axes:
            return x
        last, before_first = (vector([size] * len(axes)) for size in (-1, _INT64.min))
        return t.call(
            "Slice", *slice_inputs(x, last, before_first, last, vector([axis % len(shape_of(x)) for axis in axes]))
        )

    return {"slice": slice, "reverse": reverse}


def reshaping(flag: Callable[[bool], dict[str, Any]]) -> Rule:
    """`flag` gives the target's attribute for whether 0 copies a size."""

    def rule(t: Translation, x: Value, *, shape: Shape) -> Tensor:
        if x.shape == shape:
            return x
        # These need no sizes at run time, and runtimes cancel transposes across them.
        for op_type, longer, shorter in (("Squeeze", shape_of(x), shape), ("Unsqueeze", shape, shape_of(x))):
            if dims.symbols_of(shape) and (axes := _extra_ones(longer, shorter)):
                return t.call(op_type, x, vector(axes))
        pattern = _constant_pattern(t, x, shape)
        return t.call("Reshape", x, vector(shape if pattern is None else pattern), **flag(pattern is not None))

    return rule


def _extra_ones(longer: Shape, shorter: Shape) -> list[int]:
    """The axes of size 1 without which `longer` is `shorter`, if there are such."""
    extra: list[int] = []
    for axis, size in enumerate(longer):
        if shorter[axis - len(extra) :][:1] != (size,):
            extra.append(axis)
    return extra if len(longer) - len(extra) == len(shorter) and all(longer[axis] == 1 for axis in extra) else []


def _constant_pattern(t: Translation, x: Value, shape: Shape) -> list[Size] | None:
    """`shape` with 0 for a size kept in place and -1 for one other, so that nothing computes sizes at run time."""
    source = shape_of(x)
    kept = [isinstance(size, Dim) and axis < len(source) and source[axis] == size for axis, size in enumerate(shape)]
    pattern: list[Size] = [0 if same else -1 if isinstance(n, Dim) else n for n, same in zip(shape, kept, strict=True)]
    if 0 in shape or pattern.count(-1) > 1:
        return None
    copied = [size for size, same in zip(shape, kept, strict=True) if same]
    return None if -1 in pattern and t.may_be_empty(*copied) else pattern


def has_pad_node(t: Translation, x: Value, widths: Sequence[Sequence[Size]], mode: str) -> bool:
    """Whether a runtime's Pad can do `pad_from_inside`. It reflects only once, and OpenVINO's does not wrap."""
    spare = [size - width for size, pair in zip(shape_of(x), widths, strict=True) for width in pair if width != 0]
    is_short = mode == "edge" or all(n > 0 if isinstance(n, int) else not t.may_be_empty(n) for n in spare)
    return mode != "wrap" and x.dtype == np.float32 and bool(spare) and is_short


def wide_indices(indices: Value) -> Tensor:
    """As int64. An unsigned index too large for that stays out of range, and does not turn negative."""
    if indices.dtype == np.uint64:
        indices = ops.minimum(indices, np.uint64(_INT64.max))
    return ops.astype(indices, "int64")


def as_elements(x: Value, indices: Tensor, updates: Value, axis: int) -> tuple[Tensor, Tensor]:
    """`scatter_add`'s indices and updates in the form of ScatterElements, which alone adds repeats without a race."""
    count, rank = dims.product(indices.shape), len(shape_of(x))
    shape = replace_axis(shape_of(x), axis, count)
    indices = ops.reshape(indices, replace_axis((1,) * rank, axis, count), allowzero=True)
    return ops.broadcast_to(indices, shape), ops.reshape(updates, shape, allowzero=True)


def bounding(time_axis: str) -> Rule:
    """The rule of `bound_lengths`. `time_axis` is that attribute's name in the target's ReverseSequence."""

    def rule(t: Translation, lengths: Value, *, steps: Size, owner: str) -> Tensor:
        source = source_of_lengths(lengths)
        with t.trusting():
            if is_bounded(lengths, steps):
                return ops.astype(lengths, "int64")
            if t.reports:
                return clamped(lengths, steps)
            is_input = source.producer is None and source.constant is None
            return checked_in_file(t.emit, lengths, steps, source if is_input else None, time_axis=time_axis)

    return rule


def _concat(t: Translation, *parts: Value, axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else t.call("Concat", *parts, axis=axis % len(shape_of(parts[0])))


SHARED: dict[str, Rule] = {
    "identity": lambda t, x: x,
    "stop_gradient": lambda t, x: x,
    "from_dims": from_dims,
    "size_carrier": size_carrier,
    "concat": _concat,
    **{name: direct(name.capitalize()) for name in ("add", "abs", "sign", "floor", "log", "sqrt", "sin", "cos")},
    **{name: direct(name.capitalize()) for name in ("tanh", "erf", "sigmoid", "equal", "less", "greater")},
    # In OpenVINO 2026.5, IsNaN overwrites its operand when it is fused with a cast from a narrower dtype.
    "isnan": lambda t, x: x != x,
}
