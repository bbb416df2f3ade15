"""Rewrites that save NumPy calls and passes over memory. The other runtimes make their own."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.backends.native.preparation import prepared
from opforge.compiler.fusion import fuse_loops
from opforge.core import dims, dtypes
from opforge.core.dispatch import apply
from opforge.core.graph import Graph, Node, Value
from opforge.core.operator import Attrs, Operator
from opforge.core.replay import rebuild, with_nested
from opforge.core.types import Array, Tensor, pad_rank, replace_axis
from opforge.ops.windows import spans_of
from opforge.transforms.simplify import keeps_order, simplify

# `(inputs, attrs, sole)` to a cheaper result or None. `sole` says that nothing else reads the first input.
_Rewrite = Callable[[Sequence[Value], Attrs, bool], Tensor | None]


def for_numpy(graph: Graph) -> Graph:
    return simplify(_rewritten(fuse_loops(prepared(graph))))


def _rewritten(graph: Graph) -> Graph:
    if not any(map(_is_candidate, graph.walk())):
        return graph
    readers = Counter([*graph.outputs, *[value for node in graph.nodes for value in node.inputs]])
    # Replay meets the nodes of each operator in this same order.
    sole = {name: iter([readers[node.inputs[0]] == 1 for node in graph.nodes if node.op == name]) for name in _REWRITES}

    def rewrite(op: Operator, inputs: Sequence[Value], attrs: Attrs) -> Any:
        result = _REWRITES[op.key](inputs, attrs, next(sole[op.key])) if op.key in _REWRITES else None
        return apply(op, inputs, with_nested(attrs, _rewritten)) if result is None else result

    return rebuild(graph, rewrite)


def _is_candidate(node: Node) -> bool:
    # An addition is only ever rewritten after a convolution.
    return node.op == "conv" or (node.op in _REWRITES and node.op != "add")


def _transpose_as_reshape(inputs: Sequence[Value], attrs: Attrs, sole: bool) -> Tensor | None:
    """Moving axes of size 1 is a reshape, which merges with those around it."""
    (x,), shape = inputs, inputs[0].shape
    if shape is None or not keeps_order("transpose", inputs, attrs):
        return None
    return ops.reshape(x, [shape[axis] for axis in attrs["axes"]], allowzero=True)


def _take_as_slice(inputs: Sequence[Value], attrs: Attrs, sole: bool) -> Tensor | None:
    """Consecutive indices are a view."""
    (x, indices), axis = inputs, attrs["axis"]
    known = indices.constant
    if known is None or not known.size or x.shape is None:
        return None
    first = int(known.flat[0])
    if first < 0 or dims.bounds(x.shape[axis])[0] < first + known.size:
        return None
    if not np.array_equal(known.reshape(-1), np.arange(first, first + known.size)):
        return None
    part = ops.slice(x, first, first + known.size, axis=axis)
    return ops.reshape(part, replace_axis(x.shape, axis, *known.shape), allowzero=True)


def _transposed_conv_as_conv(inputs: Sequence[Value], attrs: Attrs, sole: bool) -> Tensor | None:
    """At stride 1 it is a convolution with flipped filters, which needs no scattering."""
    (x, w, *bias), groups = inputs, attrs["groups"]
    if w.constant is None or x.shape is None or max(attrs["strides"]) > 1:
        return None
    channels, filters, *kernel = w.constant.shape
    spans = spans_of(kernel, attrs["dilations"])
    pads = [
        (span - 1 - before, span - 1 - after + more)
        for span, (before, after), more in zip(spans, attrs["pads"], attrs["output_padding"], strict=True)
    ]
    if min(map(min, pads)) < 0:
        return None
    swapped = w.constant.reshape(groups, channels // groups, filters, -1).swapaxes(1, 2)[..., ::-1]
    flipped = swapped.reshape(groups * filters, channels // groups, *kernel)
    return ops.conv(x, flipped, *bias, pads=pads, dilations=attrs["dilations"], groups=groups)


def _into_filters(x: Value, scale: Array | None, shift: Array) -> Tensor | None:
    """`x * scale + shift` per channel, as part of the convolution that made `x`."""
    node = x.producer
    if node is None or node.op not in ("conv", "conv_transpose") or dtypes.is_half(x.dtype):
        return None
    image, *parameters = node.inputs
    w, *bias = (parameter.constant for parameter in parameters)
    if w is None or any(part is None for part in bias) or not np.isfinite(shift).all():
        return None
    total = np.sum(bias, 0, np.float64) if bias else 0  # type: ignore[arg-type]
    if scale is None:
        return apply(node.operator, (image, parameters[0], (total + shift).astype(x.dtype)), node.attrs)
    if node.op == "conv":
        scaled = w.reshape(len(w), -1) * scale[:, None]
    else:
        groups = node.attrs["groups"]
        scaled = w.reshape(groups, len(w) // groups, w.shape[1], -1) * scale.reshape(groups, 1, -1, 1)
    folded = [part.astype(x.dtype) for part in (scaled.reshape(w.shape), total * scale + shift)]
    return apply(node.operator, (image, *folded), node.attrs) if np.isfinite(folded[0]).all() else None


def _fold_batch_norm(inputs: Sequence[Value], attrs: Attrs, sole: bool) -> Tensor | None:
    x, *statistics = inputs
    known = [value.constant.astype(np.float64) for value in statistics if value.constant is not None]
    if not sole or len(known) < len(statistics):
        return None
    mean, variance, gain, bias = known
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + attrs["epsilon"])
        return _into_filters(x, scale, bias - mean * scale)


def _fold_bias(inputs: Sequence[Value], attrs: Attrs, sole: bool) -> Tensor | None:
    """Paddle writes a convolution's bias as a separate addition."""
    x, shift = inputs[0], inputs[1].constant
    if not sole or shift is None or x.shape is None or len(x.shape) < max(shift.ndim, 3):
        return None
    per_channel = (1, x.shape[1], *[1] * (len(x.shape) - 2))
    if pad_rank(shift.shape, len(x.shape)) != per_channel:
        return None
    with np.errstate(all="ignore"):
        return _into_filters(x, None, shift.reshape(-1))


_REWRITES: dict[str, _Rewrite] = {
    "add": _fold_bias,
    "batch_norm": _fold_batch_norm,
    "conv_transpose": _transposed_conv_as_conv,
    "take": _take_as_slice,
    "transpose": _transpose_as_reshape,
}
