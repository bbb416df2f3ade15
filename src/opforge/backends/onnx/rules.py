"""The table from our operators to those of ONNX, from opset 17 on."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.backends.common import rules
from opforge.backends.common.conditional import conditional
from opforge.backends.common.loops import Dialect, loop_rules
from opforge.backends.common.lowering import Rule, Target, Translation, shape_of
from opforge.backends.common.rules import Axes, direct, vector
from opforge.backends.common.sizes import fitted_shape
from opforge.backends.onnx import elementwise, images, normalization, quantized
from opforge.backends.onnx.kernels import COMMON, FLOAT32, ORDERED, Limited, screen
from opforge.core import dtypes
from opforge.core.dims import Size
from opforge.core.graph import Value
from opforge.core.types import Shape, Tensor
from opforge.ops.recurrent.built_in import LAYERS, BuiltInLayer
from opforge.transforms.onnx_nodes import lower_layer, lower_reverse_sequence, lower_variant


def _minimum(t: Translation, a: Value, b: Value) -> Tensor:
    clip = rules.clip_bounds(a, b)
    return t.call("Min", a, b) if clip is None else t.call("Clip", *clip)


def _matmul(t: Translation, a: Value, b: Value) -> Tensor:
    # ONNX Runtime leaves the product of empty vectors unwritten, and clears that of empty matrices.
    if 1 in (a.ndim, b.ndim) and t.may_be_empty(shape_of(a)[-1]):
        product = ops.matmul(ops.expand_dims(a, 0) if a.ndim == 1 else a, ops.expand_dims(b, 1) if b.ndim == 1 else b)
        return ops.reshape(product, shape_of(t.node.outputs[0]), allowzero=True)
    return t.call("MatMul", a, b)


def _find(t: Translation, x: Tensor, axis: int, keepdims: bool, largest: bool) -> Tensor:
    return t.call("ArgMax" if largest else "ArgMin", x, axis=axis, keepdims=int(keepdims))


def _top_k(t: Translation, x: Value, *, k: Size | None, axis: int, largest: bool) -> Sequence[Tensor]:
    if x.dtype == np.uint64:
        # Flipping the top bit puts the same order on int64.
        top = np.iinfo(np.int64).min
        found, indices = t.node.operator(ops.astype(x, "int64") + top, k=k, axis=axis, largest=largest)
        return ops.astype(found + top, x.dtype), indices
    axis %= len(shape_of(x))
    types = [(y.dtype, y.shape) for y in t.node.outputs]
    count = vector([shape_of(t.node.outputs[0])[axis]])
    return t.emit("TopK", [x, count], {"axis": axis, "largest": int(largest), "sorted": 1}, types)


def _random(op_type: str) -> Rule:
    def rule(t: Translation, like: Value, *, shape: Shape, dtype: dtypes.DType, seed: int | None) -> Tensor:
        (zeros,) = t.emit("ConstantOfShape", [vector(shape)], {}, [(np.float32, shape)])
        if seed is None:
            return t.call(op_type, zeros, dtype=dtype)
        # ONNX holds a seed as a float32, which ONNX Runtime casts to 32 bits.
        fits = abs(seed) < 2**32 and int(np.float32(seed)) == seed
        return t.call(op_type, zeros, dtype=dtype, seed=float(seed if fits else seed % 2**24))

    return rule


def _slice_inputs(x: Tensor, starts: Tensor, stops: Tensor, steps: Tensor, axes: Tensor) -> Sequence[Tensor]:
    return x, starts, stops, axes, steps


def _transpose(t: Translation, x: Value, *, axes: Axes) -> Tensor:
    return t.call("Transpose", x, perm=[axis % len(axes) for axis in axes]) if len(axes) > 1 else x


def _broadcast_to(t: Translation, x: Value, *, shape: Shape) -> Tensor:
    if t.reports or not t.may_be_empty(*shape):
        return t.call("Expand", x, vector(shape))
    # OpenVINO 2026.5, reading the file, would move arithmetic ahead of Expand and take 1 for a size of 0. A Reshape
    # stops that, but it drops one between vectors.
    wider = (1, *shape) if len(shape) == 1 else shape
    (y,) = t.emit("Expand", [x, vector(wider)], {}, [(x.dtype, wider)])
    return t.call("Reshape", y, vector(shape), allowzero=1)


def _reshape_dynamic(t: Translation, x: Value, shape: Value, *, allowzero: bool, sizes: Any) -> Tensor:
    if t.checking and t.node.outputs[0].shape and t.may_be_empty(*shape_of(x)):
        # ONNX Runtime guesses at a -1 that a size of 0 leaves open.
        with t.trusting():
            t.require(fitted_shape(x, shape, allowzero, 2.0**62)[1], "the shape does not fit the elements of x")
    return t.call("Reshape", x, rules.wide_indices(shape), allowzero=int(allowzero))


def _split(t: Translation, x: Value, *, sizes: Shape, axis: int) -> Sequence[Tensor]:
    types = [(part.dtype, part.shape) for part in t.node.outputs]
    return t.emit("Split", [x, vector(sizes)], {"axis": axis % len(shape_of(x))}, types)


def _pad(t: Translation, x: Value, value: Value, *, widths: Sequence[Sequence[Size]]) -> Tensor:
    return t.call("Pad", x, vector(images.flat_pads(widths)), value) if widths else x


def _pad_from_inside(t: Translation, x: Value, *, widths: Sequence[Sequence[Size]], mode: str) -> Any:
    has_node = rules.has_pad_node(t, x, widths, mode)
    return t.call("Pad", x, vector(images.flat_pads(widths)), mode=mode) if has_node else NotImplemented


def _scatter_add(t: Translation, x: Value, indices: Value, updates: Value, *, axis: int) -> Tensor:
    elements = rules.as_elements(x, rules.wide_indices(indices), updates, axis)
    return t.call("ScatterElements", x, *elements, axis=axis % len(shape_of(x)), reduction="add")


def _layer(layer: BuiltInLayer, t: Translation, *inputs: Value, **attrs: Any) -> Any:
    with t.trusting():
        return lower_layer(t.emit, layer, inputs, may_be_empty=t.known.may_arrive_empty, **attrs)


def _variant(t: Translation, *inputs: Value, **attrs: Any) -> Any:
    with t.trusting():
        return lower_variant(t.emit, inputs, may_be_empty=t.known.may_arrive_empty, **attrs)


def _along_axis(op_type: str) -> Rule:
    return lambda t, x, axis: t.call(op_type, x, axis=axis)


def _reduction(op_type: str) -> Rule:
    def node(t: Translation, x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
        is_image = x.dtype == np.float32 and x.ndim in (4, 5) and not t.may_be_empty(*x.shape[1:])
        if op_type == "ReduceMean" and is_image and keepdims and axes == tuple(range(2, x.ndim)):
            # ONNX Runtime keeps its blocked layout across this node only.
            return t.call("GlobalAveragePool", x)
        if op_type != "ReduceSum" and t.target.opset < 18:
            return t.call(op_type, x, axes=axes, keepdims=int(keepdims))
        return t.call(op_type, x, vector(axes), keepdims=int(keepdims))

    return rules.reduction(node)


_DIVISIONS = rules.division(lambda t, a, b: t.call("Div", a, b), lambda t, a, b: t.call("Mod", a, b, fmod=1))

RULES: dict[str, Rule] = {
    **rules.SHARED,
    **elementwise.RULES,
    **images.RULES,
    **normalization.RULES,
    **quantized.RULES,
    **{name: Limited(ORDERED, rule) for name, rule in _DIVISIONS.items()},
    **rules.slicing(_slice_inputs),
    "subtract": direct("Sub"),
    "divide": direct("Div"),
    "pow": Limited(COMMON, direct("Pow"), rounds=True),
    "maximum": Limited(ORDERED, direct("Max")),
    "minimum": Limited(ORDERED, _minimum),
    "negative": Limited(COMMON, direct("Neg")),
    "ceil": direct("Ceil"),
    "round": direct("Round"),
    "exp": direct("Exp"),
    "softmax": _along_axis("Softmax"),
    "log_softmax": _along_axis("LogSoftmax"),
    "less_equal": direct("LessOrEqual"),
    "greater_equal": direct("GreaterOrEqual"),
    "logical_and": direct("And"),
    "logical_or": direct("Or"),
    "logical_xor": direct("Xor"),
    "logical_not": direct("Not"),
    "where": Limited(COMMON, direct("Where")),
    "astype": lambda t, x, dtype: t.call("Cast", x, to=dtype),
    "matmul": Limited(ORDERED, _matmul),
    "sum": Limited(COMMON, _reduction("ReduceSum"), rounds=True),
    "prod": Limited(COMMON, _reduction("ReduceProd"), rounds=True),
    "mean": _reduction("ReduceMean"),
    "max": Limited(COMMON, _reduction("ReduceMax")),
    "min": Limited(COMMON, _reduction("ReduceMin")),
    **dict.fromkeys(("argmax", "argmin"), Limited(COMMON, rules.search(_find))),
    "random_uniform": _random("RandomUniformLike"),
    "random_normal": _random("RandomNormalLike"),
    "top_k": Limited(ORDERED, _top_k),
    "nonzero": lambda t, x: t.call("NonZero", ops.astype(x, "bool")),
    "cumulative_sum": Limited(COMMON, lambda t, x, axis: t.call("CumSum", x, np.int64(axis))),
    "cond": conditional(_slice_inputs, {"allowzero": 1}),
    **loop_rules(Dialect(_slice_inputs, unlimited=None, joins=False)),
    "reshape": rules.reshaping(lambda copies: {"allowzero": int(not copies)}),
    "reshape_dynamic": _reshape_dynamic,
    "transpose": _transpose,
    "broadcast_to": Limited(tuple(name for name in dtypes.ALL if name != "bfloat16"), _broadcast_to),
    "arange": lambda t, count: t.call("Range", np.int64(0), ops.from_dims(count), np.int64(1)),
    "split": _split,
    "pad": Limited((*ORDERED, "bool", "uint8"), _pad),
    "pad_from_inside": _pad_from_inside,
    "take": lambda t, x, indices, axis: t.call("Gather", x, rules.wide_indices(indices), axis=axis),
    "gather_nd": lambda t, x, indices: t.call("GatherND", x, rules.wide_indices(indices)),
    "scatter_nd": lambda t, x, indices, updates: t.call("ScatterND", x, rules.wide_indices(indices), updates),
    "scatter_add": Limited(COMMON, _scatter_add),
    "bound_lengths": rules.bounding("time_axis"),
    "reverse_sequence": lambda t, x, lengths, **axes: lower_reverse_sequence(t.emit, x, lengths, **axes),
    "recurrent": _variant,
    **{layer.name: Limited(FLOAT32, functools.partial(_layer, layer)) for layer in LAYERS},
}

ONNX = Target("ONNX", RULES, screen, dtypes.COMPLEX, ("Shape", {}), lambda t, a, b: a / b)
