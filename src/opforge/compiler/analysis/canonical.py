"""A step in the few operators that the later stages know.

    y = softmax(x, 1)      ->      e = exp(x - stop_gradient(max(x, 1)));  y = e / sum(e, 1)

Equal calls are merged, axes are counted from the front, and a product's operands are matrices. Elementwise operators
stay whole, so that each keeps its own gradient rule.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.compiler.formulas.normalization import layer_norm
from opforge.compiler.vectors.functions import ELEMENTWISE
from opforge.core import dims, dtypes
from opforge.core.dispatch import apply
from opforge.core.graph import Graph, Value, before_identity
from opforge.core.operator import Attrs, Gradient, Operator, Trait, exact_key
from opforge.core.replay import rebuild, replay
from opforge.core.subgraphs import Subgraph, nodes_for
from opforge.core.tracing import Trace
from opforge.core.types import Shape, Tensor, TensorType, known_shape, printable
from opforge.ops.annotating import WITH_GRADIENT
from opforge.ops.reshape import with_shape
from opforge.ops.slicing import SLICE
from opforge.transforms.refusals import Unfusable, unknown_operator

Axes = tuple[int, ...]


def _never_runs(*arrays: Any, **attrs: Any) -> Any:
    raise AssertionError("only the compiler reads this operator")


# The number of elements along some axes. Unlike a number in the graph, it follows a size that is left open.
COUNT = Operator(
    "count",
    lambda x, axes: TensorType(x.dtype, ()),
    _never_runs,
    gradient=Gradient(lambda back, axes: [None], (), ()),
    costly=True,
)
# Zeros in the lanes that only fill a tile. Our gradient rules are linear and keep zeros there; a user's may not.
FILLED_AS_ZERO = Operator("filled_as_zero", lambda x: x, _never_runs, costly=True)

POINTWISE = frozenset({*ELEMENTWISE, "astype", "checked", "filled_as_zero", "identity", "stop_gradient"})
REDUCTIONS = frozenset({"max", "min", "prod", "sum"})
# Each works along its attribute `axis`, and leaves the other axes as they are.
ALONG_AXIS = frozenset({"concat", "cumulative_sum", "slice"})
# They read no tensor, so the host computes them.
FROM_SIZES = frozenset({"arange", "from_dims"})
_OTHERS = ("broadcast_to", "count", "matmul", "pad", "reshape", "reverse", "scatter_add", "take", "transpose")
CORE = frozenset({*POINTWISE, *REDUCTIONS, *ALONG_AXIS, *FROM_SIZES, *_OTHERS, "with_gradient"})
DTYPES = (*dtypes.BOOL, *dtypes.INTEGER, "float32", "float64")


def canonical(graph: Graph, types: Sequence[TensorType] | None = None) -> Graph:
    """The graph in core operators, or else it raises `Unfusable`. `types` replace those of the inputs."""
    rebuilt = rebuild(graph, Rewriter(), types)
    outputs = [before_identity(y) for y in rebuilt.outputs]
    result = Graph(rebuilt.inputs, outputs, nodes_for(rebuilt, outputs), (), rebuilt.sources)
    known = {name for name, (value, _) in result.sources.items() if value.producer is None}
    for value in (*result.inputs, *[y for node in result.nodes for y in node.outputs]):
        if value.shape is None or not dims.symbols_of(value.shape) <= known:
            raise Unfusable("one of its shapes depends on the data", "keep the shape fixed, and mask with where")
        if dtypes.name_of(value.dtype) not in DTYPES:
            raise Unfusable(f"it computes in {value.dtype}", "use float32, float64, integers and bools")
    return result


class Rewriter:
    def __init__(self) -> None:
        self.known: dict[Any, Any] = {}

    def __call__(self, op: Operator, inputs: Sequence[Value], attrs: Attrs) -> Any:
        key = op, tuple(map(id, inputs)), exact_key(tuple(attrs.items()))
        if key not in self.known:
            self.known[key] = inputs, self.rewritten(op, inputs, attrs)
        return self.known[key][1]

    def rewritten(self, op: Operator, inputs: Sequence[Value], attrs: Attrs) -> Any:
        name = op.key
        if any(x.shape is None for x in inputs):
            raise Unfusable("the rank of one of its values is not known", "give the model's inputs a shape")
        if Trait.RANDOM in op.traits:
            raise Unfusable(
                "it draws random numbers without a key", "draw before the loop, and pass them as a sequence"
            )
        if name == "with_gradient":
            return apply(WITH_GRADIENT, inputs, {**attrs, "backward": _guarded(attrs["backward"])})
        attrs = _from_the_front(name, inputs, attrs)
        if name == "reshape":
            return with_shape(inputs[0], op.output_types([inputs[0].type], attrs)[0].shape or ())
        if name == "take" and inputs[1].constant is not None and (run := _as_run(inputs[0], inputs[1], attrs["axis"])):
            taken = self(
                SLICE, inputs[:1], {"start": run.start, "stop": run.stop, "step": run.step, "axis": attrs["axis"]}
            )
            return with_shape(taken, op.output_types([x.type for x in inputs], attrs)[0].shape or ())
        if name in ("slice", "concat") and len(inputs) == 1 and attrs.get("step", 1) == 1:
            is_whole = op.output_types([inputs[0].type], attrs)[0] == inputs[0].type
            return inputs[0] if is_whole else apply(op, inputs, attrs)
        if name in _FORMULAS and not (name == "matmul" and 1 not in [x.ndim for x in inputs]):
            return self.expanded(op, _FORMULAS[name], inputs, attrs)
        if name in CORE:
            return Trace.active().record(op, inputs, attrs)
        # A user's operator may have a gradient that its decomposition lacks.
        if op.decompose is None or op.costly or (op.gradient is not None and not op.built_in):
            raise unknown_operator(printable(op.label))
        return self.expanded(op, op.decompose, inputs, attrs)

    def expanded(self, op: Operator, formula: Callable[..., Any], inputs: Sequence[Value], attrs: Attrs) -> Any:
        with Trace(parent=Trace.active()) as trace:
            result = formula(*map(trace.lift, inputs), **attrs)
            if result is NotImplemented:
                raise unknown_operator(printable(op.label))
            graph = trace.finish(op.unpack(result))
        return op.pack(replay(graph, list(trace.captured), self, traced=True))


def _from_the_front(name: str, inputs: Sequence[Value], attrs: Attrs) -> Attrs:
    rank = inputs[0].ndim or 0 if inputs else 0
    if name in (*REDUCTIONS, "mean", "argmax", "argmin", "reverse", "transpose"):
        axes = range(rank) if attrs["axes"] is None else [axis % rank for axis in attrs["axes"]]
        return {**attrs, "axes": tuple(axes)}
    return {**attrs, "axis": attrs["axis"] % rank} if name in (*ALONG_AXIS, "take", "scatter_add") else attrs


def _as_run(table: Value, indices: Value, axis: int) -> range | None:
    """Constant indices as a slice, if they are evenly spaced and inside the table."""
    size, data = (table.shape or ())[axis], indices.constant
    if not isinstance(size, int) or data is None or not data.size or not -size <= data.min() <= data.max() < size:
        return None
    found = [int(index) % size for index in data.flat]
    run = range(found[0], found[-1] + 1, max(found[1] - found[0], 1) if len(found) > 1 else 1)
    return run if list(run) == found else None


def _guarded(backward: Subgraph) -> Subgraph:
    def rewrite(op: Operator, inputs: Sequence[Value], attrs: Attrs) -> Any:
        sums = op.key in ("matmul", "sum") and not any(map(_is_guarded, inputs))
        return apply(op, list(map(FILLED_AS_ZERO, inputs)) if sums else inputs, attrs)

    graph = canonical(backward.graph)
    with Trace() as trace:
        results = replay(graph, [trace.input(x.name, x.type) for x in graph.inputs], rewrite, traced=True)
        return Subgraph(trace.finish([y if _is_guarded(y) else FILLED_AS_ZERO(y) for y in results]))


def _is_guarded(x: Value) -> bool:
    return x.producer is not None and x.producer.operator is FILLED_AS_ZERO


def _shifted(x: Tensor, axis: int) -> Tensor:
    return x - ops.max(ops.stop_gradient(x), axis, keepdims=True) if x.shape[axis] != 0 else x


def _softmax(x: Tensor, *, axis: int) -> Tensor:
    powers = ops.exp(_shifted(x, axis))
    return powers * (1 / ops.sum(powers, axis, keepdims=True))


def _log_softmax(x: Tensor, *, axis: int) -> Tensor:
    shifted = _shifted(x, axis)
    return shifted - ops.log(ops.sum(ops.exp(shifted), axis, keepdims=True))


def _first_extreme(extreme: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def formula(x: Tensor, *, axes: Axes, keepdims: bool) -> Tensor:
        (axis,), x = axes, ops.stop_gradient(x)
        found = x == extreme(x, axis, keepdims=True)
        found = found | ops.isnan(x) if x.dtype.kind == "f" else found
        shape: Shape = (x.shape[axis], *[1] * (x.ndim - 1 - axis))
        positions = with_shape(ops.astype(ops.arange(x.shape[axis], like=x), "int32"), shape)
        first = ops.min(ops.where(found, positions, np.iinfo(np.int32).max), axis, keepdims=keepdims)
        return ops.astype(first, "int64")

    return formula


def _product_with_vector(a: Tensor, b: Tensor) -> Tensor:
    y = ops.matmul(a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None])
    return ops.squeeze(y, [axis for axis, x in ((-2, a), (-1, b)) if len(known_shape("matmul", x)) == 1])


_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "argmax": _first_extreme(ops.max),
    "argmin": _first_extreme(ops.min),
    "layer_norm": layer_norm,
    "log_softmax": _log_softmax,
    "matmul": _product_with_vector,
    "mean": lambda x, axes, keepdims: ops.sum(x, axes, keepdims=keepdims) / COUNT(x, axes=axes),
    "softmax": _softmax,
}
