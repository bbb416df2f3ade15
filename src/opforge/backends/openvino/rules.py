"""The table from our operators to those of OpenVINO's opset 16."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.backends.common import rules
from opforge.backends.common.conditional import conditional
from opforge.backends.common.extremes import may_lose_nan
from opforge.backends.common.loops import Dialect, loop_rules
from opforge.backends.common.lowering import Refusal, Rule, Target, Translation, shape_of
from opforge.backends.common.rules import Axes, direct, vector
from opforge.backends.openvino import elementwise, images, integers, quantized, random, ranking, shapes
from opforge.backends.openvino.recurrent import lower_layer
from opforge.backends.openvino.remainder import fmod
from opforge.core import dims, dtypes
from opforge.core.dims import Size
from opforge.core.graph import Node, Value
from opforge.core.types import Array, Shape, Tensor, replace_axis
from opforge.ops.gathering import flatten_coordinates
from opforge.ops.lengths import bounded_lengths
from opforge.ops.recurrent.built_in import LAYERS

OPSET = "opset16"
# The note on a node that keeps OpenVINO from multiplying by a reciprocal.
EXACT_DIVISION = "nonconvertable_divide_0"


def _is_exact(data: Array) -> bool:
    """Whether these integers pass through float32 unchanged."""
    return bool(np.array_equal(data.astype(np.float32).astype(np.float64), data))


def _screen(t: Translation, node: Node) -> Any:
    half = next((x.dtype for x in node.inputs if dtypes.is_half(x.dtype)), None)
    if half is not None and node.op != "astype" and not rules.holds_graphs(node):
        return rules.in_dtype(node, half, "float32")
    return integers.screen(t, node)


def _astype(t: Translation, x: Value, *, dtype: dtypes.DType) -> Tensor:
    if dtype == np.float32 and (floats := quantized.as_computed(t, x)) is not None:
        return floats
    # Convert makes NaN false.
    return x != 0 if dtype.kind == "b" else t.call("Convert", x, destination_type=dtype)


def _where(t: Translation, condition: Value, a: Value, b: Value) -> Tensor:
    if a.dtype == bool:
        # In OpenVINO 2026.5, a Select of bools can fail when it runs.
        return (condition & a) | (~condition & b)
    source = condition.producer
    if a.dtype.kind in "iu" and source is not None and source.inputs and source.inputs[0].dtype.kind not in "iu":
        # Fused with a comparison of floats, Select would round its integers. A cast keeps the two apart.
        condition = ops.astype(condition, "int32") != 0
    return t.call("Select", condition, a, b)


def _extreme(op_type: str, t: Translation, a: Value, b: Value) -> Tensor:
    if a.dtype.kind in "iu" and not all(x.constant is None or _is_exact(x.constant) for x in (a, b)):
        # OpenVINO would merge a maximum and a minimum into a Clamp, whose bounds are float32.
        return ops.where(a < b, *((b, a) if op_type == "Maximum" else (a, b)))
    result = t.call(op_type, a, b)
    for x in (a, b):
        if may_lose_nan(x):
            result = ops.where(ops.isnan(x), x, result)
    return result


def _minimum(t: Translation, a: Value, b: Value) -> Tensor:
    clip = rules.clip_bounds(a, b)
    if clip is None or may_lose_nan(clip[0]):
        return _extreme("Minimum", t, a, b)
    return t.call("Clamp", clip[0], min=float(clip[1]), max=float(clip[2]))


def _softmax(op_type: str, t: Translation, x: Value, *, axis: int) -> Tensor:
    """A NaN or an infinity spoils its whole row, where OpenVINO spoils only its own place."""
    y = t.call(op_type, x, axis=axis % len(shape_of(x)))
    return ops.where(ops.isnan(ops.sum(y, axis, keepdims=True)), math.nan, y) if may_lose_nan(x) else y


def _exact_divide(t: Translation, a: Tensor, b: Tensor) -> Tensor:
    quotient = a / b
    if t.reports:
        return t.emit("Divide", [a, b], {EXACT_DIVISION: True}, [(quotient.dtype, quotient.shape)])[0]
    # IR has no place for that mark, so a file looks nearby for a round quotient that leaves nothing over.
    for nearby in (ops.round(quotient * 256) / 256, ops.round(quotient)):
        quotient = ops.where((nearby * b == a) & (nearby != 0), nearby, quotient)
    return quotient


def _split(t: Translation, x: Value, *, sizes: Shape, axis: int) -> Any:
    if len(sizes) == 1:
        # OpenVINO 2026.5 may fail to compile a split into one part.
        return (x,)
    if dims.symbols_of(sizes):
        return NotImplemented
    types = [(part.dtype, part.shape) for part in t.node.outputs]
    return t.emit("VariadicSplit", [x, np.int64(axis % len(shape_of(x))), vector(sizes)], {}, types)


def _pad(t: Translation, x: Value, value: Value, *, widths: Sequence[Sequence[Size]]) -> Tensor:
    # Pad reads its value as a float32.
    if widths and value.constant is not None and (x.dtype.kind == "f" or _is_exact(value.constant)):
        return t.call("Pad", x, *map(vector, zip(*widths, strict=True)), value, pad_mode="constant")
    y: Tensor = x
    for axis, pair in enumerate(widths):
        before, after = ([ops.full(replace_axis(y.shape, axis, size), value)] if size != 0 else [] for size in pair)
        y = ops.concat([*before, y, *after], axis)
    return y


def _pad_from_inside(t: Translation, x: Value, *, widths: Sequence[Sequence[Size]], mode: str) -> Any:
    # OpenVINO 2026.5 refuses to reflect a tensor with an empty axis, even one that it does not pad.
    has_node = rules.has_pad_node(t, x, widths, mode) and not (mode == "reflect" and t.may_be_empty(*shape_of(x)))
    if not has_node:
        return rules.decomposed_without_checks(t, x, widths=widths, mode=mode)
    return t.call("Pad", x, *map(vector, zip(*widths, strict=True)), pad_mode=mode)


def _positions(t: Translation, indices: Tensor, size: Size) -> Tensor:
    """Indices as int64. OpenVINO reads zeros outside an axis, so they are checked."""
    indices = t.lift(ops.astype(indices, "int64"))
    if t.reports or t.trusted:
        t.require_inside(indices, size)
        return indices
    if indices.constant is not None:
        last = int(np.maximum(indices.constant, -1 - indices.constant).max(initial=-1))
        if not t.may_be_empty(size - last):
            return indices
    with t.trusting():
        inside = ops.less(indices, size) & ops.greater_equal(indices, -size)
        strays = ops.reshape(ops.sum(ops.where(inside, np.int64(0), np.int64(1))), (1,))
        # A file has no node that only fails. This one refuses any index but 0, in words about indices.
        (zero,) = t.emit("GatherElements", [np.zeros(1, np.int64), strays], {"axis": 0}, [(np.int64, (1,))])
        return indices + ops.reshape(zero, ())


def _take(t: Translation, x: Value, indices: Value, *, axis: int) -> Tensor:
    return t.call("Gather", x, _positions(t, indices, shape_of(x)[axis]), np.int64(axis), batch_dims=0)


def _writable(t: Translation, indices: Tensor, size: Size) -> Tensor:
    """Indices that are safe to write through, even in a call that the check is about to fail."""
    indices = _positions(t, indices, size)
    with t.trusting():
        return ops.clip(ops.where(indices < 0, indices + size, indices), 0, size - 1)


def _scatter_add(t: Translation, x: Value, indices: Value, updates: Value, *, axis: int) -> Tensor:
    elements = rules.as_elements(x, _writable(t, indices, shape_of(x)[axis]), updates, axis)
    return t.call("ScatterElementsUpdate", x, *elements, np.int64(axis), reduction="sum", use_init_val=True)


def _scatter_nd(t: Translation, x: Value, indices: Value, updates: Value) -> Tensor:
    if dims.symbols_of(shape_of(indices)[-1]):
        raise Refusal(f"the last size of indices must be known, got {indices.type}")
    merged, positions = flatten_coordinates(x, indices)
    positions = ops.expand_dims(_writable(t, positions, merged.shape[0]), -1)
    (result,) = t.emit("ScatterNDUpdate", [merged, positions, updates], {}, [(x.dtype, merged.shape)])
    return ops.reshape(result, shape_of(x), allowzero=True)


def _layer_norm(t: Translation, x: Value, *, axis: int, epsilon: float) -> Tensor:
    rank = len(shape_of(x))
    axes = vector(range(axis % rank, rank))
    return t.call("MVN", x, axes, eps=epsilon, normalize_variance=True, eps_mode="inside_sqrt")


def _reverse_sequence(t: Translation, x: Value, lengths: Value, *, seq_axis: int, batch_axis: int) -> Tensor:
    if x.dtype != np.float32:
        # ReverseSequence passes its data through float32; the decomposition's gather does not.
        return rules.decomposed_without_checks(t, x, lengths, seq_axis=seq_axis, batch_axis=batch_axis)
    lengths = bounded_lengths("reverse_sequence", lengths, shape_of(x)[seq_axis], x)
    return t.call("ReverseSequence", x, lengths, seq_axis=seq_axis, batch_axis=batch_axis)


def _reduction(op_type: str) -> Rule:
    return rules.reduction(lambda t, x, axes, keepdims: t.call(op_type, x, vector(axes), keep_dims=keepdims))


def _transpose(t: Translation, x: Value, *, axes: Axes) -> Tensor:
    return t.call("Transpose", x, vector([axis % len(axes) for axis in axes])) if len(axes) > 1 else x


RULES: dict[str, Rule] = {
    **rules.SHARED,
    **elementwise.RULES,
    **images.RULES,
    **quantized.RULES,
    **ranking.RULES,
    **rules.division(integers.quotient, fmod),
    **rules.slicing(lambda *inputs: inputs),
    "subtract": direct("Subtract"),
    "divide": direct("Divide"),
    "pow": direct("Power"),
    "maximum": functools.partial(_extreme, "Maximum"),
    "minimum": _minimum,
    "negative": direct("Negative"),
    "ceil": direct("Ceiling"),
    "round": direct("Round", mode="half_to_even"),
    "softmax": functools.partial(_softmax, "Softmax"),
    "log_softmax": functools.partial(_softmax, "LogSoftmax"),
    "not_equal": direct("NotEqual"),
    "less_equal": direct("LessEqual"),
    # In OpenVINO 2026.5, Greater and GreaterEqual are true of NaN.
    "greater": lambda t, a, b: t.call("Less", b, a),
    "greater_equal": lambda t, a, b: t.call("LessEqual", b, a),
    "logical_and": direct("LogicalAnd"),
    "logical_or": direct("LogicalOr"),
    "logical_xor": direct("LogicalXor"),
    "logical_not": direct("LogicalNot"),
    "where": _where,
    "astype": _astype,
    "matmul": direct("MatMul", transpose_a=False, transpose_b=False),
    "sum": _reduction("ReduceSum"),
    "prod": _reduction("ReduceProd"),
    "mean": _reduction("ReduceMean"),
    "max": _reduction("ReduceMax"),
    "min": _reduction("ReduceMin"),
    "random_uniform": random.uniform,
    "random_normal": random.normal,
    "nonzero": lambda t, x: t.call("NonZero", ops.astype(x, "bool"), output_type=np.dtype(np.int64)),
    "cumulative_sum": lambda t, x, axis: t.call("CumSum", x, np.int64(axis), exclusive=False, reverse=False),
    "cond": conditional(lambda *inputs: inputs, {"special_zero": False}),
    **loop_rules(Dialect(lambda *inputs: inputs, unlimited=np.array(-1, np.int64), joins=True)),
    "reshape": rules.reshaping(lambda copies: {"special_zero": copies}),
    "reshape_dynamic": shapes.reshape_dynamic,
    "transpose": _transpose,
    "broadcast_to": shapes.broadcast_to,
    "arange": lambda t, count: t.call(
        "Range", np.int64(0), ops.from_dims(count), np.int64(1), output_type=np.dtype(np.int64)
    ),
    "split": _split,
    "pad": _pad,
    "pad_from_inside": _pad_from_inside,
    "take": _take,
    "scatter_nd": _scatter_nd,
    "scatter_add": _scatter_add,
    "layer_norm": _layer_norm,
    "bound_lengths": rules.bounding("seq_axis"),
    "reverse_sequence": _reverse_sequence,
    **{layer.name: functools.partial(lower_layer, layer) for layer in LAYERS},
}

OPENVINO = Target(
    "OpenVINO",
    RULES,
    _screen,
    ("float64", *dtypes.COMPLEX),
    ("ShapeOf", {"output_type": np.dtype(np.int64)}),
    _exact_divide,
    integers.divide_size,
)
