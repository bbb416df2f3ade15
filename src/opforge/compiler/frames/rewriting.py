"""A graph of known shapes in the operators that a frame holds: a step's core ones, windows, branches and scans.

y, h = gru(x, w, ...)      ->      gates = x @ w;  h, y = scan(step, h, gates)
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.compiler.analysis.canonical import CORE, DTYPES, Rewriter
from opforge.compiler.frames.specializing import REQUIRED, nested
from opforge.core import dims, dtypes
from opforge.core.dispatch import apply
from opforge.core.graph import Graph, Node, Value
from opforge.core.operator import Attrs, Operator, Trait
from opforge.core.replay import rebuild
from opforge.core.tracing import Trace
from opforge.core.types import Tensor, known_shape, printable
from opforge.ops.control import COND
from opforge.ops.gathering import box_of, flatten_coordinates
from opforge.ops.loops import SCAN
from opforge.ops.loops.scanning import scan
from opforge.ops.loops.timed import TIME_LOOP
from opforge.ops.pooling import AVG_POOL
from opforge.ops.quantized.linear import WIDEN
from opforge.ops.recurrent.layer import LayerOperator, has_role
from opforge.ops.recurrent.quantized import Int8, column_scales_name, plain_layer, scales_name
from opforge.ops.recurrent.signature import named
from opforge.ops.reshape import with_shape
from opforge.transforms.prune import prune
from opforge.transforms.refusals import Unfusable

# `x` with `updates` at the `indices` of its first axis.
SCATTER = Operator("scatter", lambda x, indices, updates: x, lambda *arrays: NotImplemented, costly=True)

_KEPT = frozenset({"avg_pool", "conv", "conv_transpose", "max_pool", "required", "scatter", "scatter_nd", "widen"})
_TAKES_EMPTY = frozenset({"concat", "identity", "pad", "reshape", "slice", "transpose"})


def obstacle(node: Node) -> str | None:
    """Why no frame can hold a node of a graph from `with_shapes`."""
    op, values = node.operator, (*node.inputs, *node.outputs)
    if Trait.RANDOM in op.traits:
        return "it draws random numbers"
    if op.key in ("loop", "while_loop"):
        return "the data decides the number of its steps"
    is_known = op.key in (*CORE, *_KEPT, *_FORMULAS, "argmax", "argmin", "cond", "scan") or has_role(op, "forward")
    if not is_known and (op.decompose is None or op.costly or not op.built_in):
        return "it has no compiled form"
    if node.symbols or any(x.shape is None or dims.symbols_of(x.shape) for x in values):
        return "one of its shapes depends on the data"
    if others := [x.dtype for x in values if dtypes.name_of(x.dtype) not in DTYPES]:
        return f"it computes in {others[0]}"
    if op.key not in _TAKES_EMPTY and any(0 in known_shape(op.key, x) for x in node.inputs):
        return "one of its operands is empty"
    inner = [own for attr in node.attrs.values() if isinstance(attr, Graph) for own in attr.nodes]
    found = [f"{printable(own.operator.label)} within it: {cause}" for own in inner if (cause := obstacle(own))]
    return "; ".join(dict.fromkeys(found)) or None


def in_frame_operators(graph: Graph) -> Graph:
    """For a graph without an `obstacle`. It may still raise `Unfusable`, for what a decomposition holds."""
    return prune(rebuild(graph, _FrameRewriter()))


class _FrameRewriter(Rewriter):
    def __call__(self, op: Operator, inputs: Sequence[Value], attrs: Attrs) -> Any:
        # Equal calls are merged only within one trace.
        return (
            self.rewritten(op, inputs, attrs)
            if Trace.active().parent or not inputs
            else super().__call__(op, inputs, attrs)
        )

    def rewritten(self, op: Operator, inputs: Sequence[Value], attrs: Attrs) -> Any:
        name = op.key
        if op in (COND, SCAN):
            return nested(op, inputs, attrs, self)
        if isinstance(op, LayerOperator):
            return self.expanded(op, op.by_steps, inputs, attrs)
        if name == "with_gradient":
            return tuple(inputs[: attrs["outputs"]])
        if name in _FORMULAS and not _is_final(op, inputs, attrs):
            return self.expanded(op, _FORMULAS[name], inputs, attrs)
        if name == "pow" and inputs[1].dtype.kind == "i":
            power = super().rewritten(op, inputs, attrs)
            holds = ops.greater_equal(inputs[1], 0)
            is_sure = holds.constant is not None and holds.constant.all()
            return power if is_sure else REQUIRED(power, holds, problem="an integer is raised to a negative power")
        if name in _KEPT or (name == "take" and inputs[1].constant is not None):
            attrs = {"axis": attrs["axis"] % (inputs[0].ndim or 1)} if name == "take" else attrs
            return Trace.active().record(op, inputs, attrs)
        try:
            return super().rewritten(op, inputs, attrs)
        except Unfusable:
            raise Unfusable(f"{printable(op.label)}: it has no compiled form", "") from None


def _is_final(op: Operator, inputs: Sequence[Value], attrs: Attrs) -> bool:
    if op is AVG_POOL:
        return bool(attrs["count_pads"]) or not any(map(any, attrs["pads"]))
    indices = inputs[1].constant if op.key == "scatter_nd" else None
    return indices is not None and box_of(indices, known_shape(op.key, inputs[0])) is not None


def _mean_of_real_elements(x: Tensor, **attrs: Any) -> Tensor:
    mean = functools.partial(AVG_POOL, **attrs | {"count_pads": True})
    return mean(x) / mean(np.ones((1, 1, *x.shape[2:]), x.dtype))


def _bound_lengths(lengths: Tensor, *, steps: int, owner: str) -> Tensor:
    given = ops.astype(lengths, "int64")
    bounded = ops.minimum(ops.maximum(given, 0), steps)
    return REQUIRED(bounded, bounded == given, problem="a length is outside its sequence axis")


def _int8_layer(*inputs: Tensor, **attrs: Any) -> Any:
    """The weights stay bytes, and each is widened where it is multiplied."""
    operands, (op, own) = named(inputs, attrs["given"]), plain_layer(**attrs)
    for name in [name for name in own["given"] if scales_name(name) in operands]:
        scales = operands[scales_name(name)], operands.get(column_scales_name(name))
        operands[name] = Int8(apply(WIDEN, (operands[name],), {}), *scales).widened()
    return op.by_steps(*[operands[name] for name in own["given"]], **own)


def _top_k(x: Tensor, *, k: int | None, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    """Each step takes the first of the best that are left. NaN counts as the largest."""
    rows = ops.moveaxis(x, axis, -1)
    size, is_float = rows.shape[-1], x.dtype.kind == "f"
    low, high = (-np.inf, np.inf) if is_float else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    places = ops.astype(ops.arange(size, like=x), "int32")

    def step(left: Tensor, _: None) -> tuple[Tensor, Tensor]:
        wanted = left if largest or not is_float else left & ~ops.isnan(rows)
        best = (ops.max if largest else ops.min)(ops.where(wanted, rows, low if largest else high), -1, keepdims=True)
        found = rows == best
        if is_float:
            found |= ops.isnan(rows) if largest else ~ops.any(wanted, -1, keepdims=True)
        first = ops.min(ops.where(left & found, places, size), -1, keepdims=True)
        return left & (places != first), first[..., 0]

    if k == 0:
        indices = ops.zeros((0, *rows.shape[:-1]), dtype="int32", like=x)
        return ops.slice(x, 0, 0, axis=axis), ops.astype(ops.moveaxis(indices, 0, axis), "int64")
    order = scan(step, ops.ones(rows.shape, dtype="bool", like=x), None, length=k or size)[1]
    indices = ops.astype(ops.moveaxis(order, 0, axis), "int64")
    return ops.take_along_axis(x, indices, axis), indices


_FORMULAS: dict[str, Any] = {
    "avg_pool": _mean_of_real_elements,
    "bound_lengths": _bound_lengths,
    "elu": lambda x, alpha, scale: ops.where(x > 0, x, ops.expm1(x) * alpha) * scale,
    "int8_layer": _int8_layer,
    "scatter_nd": lambda x, indices, updates: with_shape(SCATTER(*flatten_coordinates(x, indices), updates), x.shape),
    "time_loop": TIME_LOOP.decompose,
    "top_k": _top_k,
}
