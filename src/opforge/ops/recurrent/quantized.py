"""Any recurrent layer with some of its weights in int8, for inference.

Such a weight is [D, rows, columns], and stands for itself times its scales, [D, rows], and times any column scales,
[D, columns]. The CPU kernel also rounds what it multiplies by such a weight to bytes, each row of each step on a scale
of its own.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from opforge import ops
from opforge.core import dtypes
from opforge.core.dispatch import apply
from opforge.core.errors import ArgumentError, GradientError
from opforge.core.graph import Value
from opforge.core.kinds import dtype_of
from opforge.core.operator import Attrs, Backward, Gradient, Operator, Sample, register, registry
from opforge.core.types import Array, Tensor, TensorType, require_rank
from opforge.ops.recurrent.cell import Cell
from opforge.ops.recurrent.signature import MARKS, Named, named, require_shape
from opforge.ops.sampling import ints, values

_SUFFIX = " scales"
# Shares of a row's largest element. A column that stays below the first would get at most 16 of the 127 levels. One
# below the second has decayed to nothing, and its scale would only make denormal products, which are slow.
_TINY, _DEAD = 1 / 8, 2.0**-64


class Int8(NamedTuple):
    """A weight that `Layer.run` takes in place of a tensor."""

    values: Tensor
    scales: Tensor
    column_scales: Tensor | None = None

    def widened(self) -> Tensor:
        weight = ops.astype(self.values, dtype_of(self.scales)) * ops.expand_dims(self.scales, -1)
        return weight if self.column_scales is None else weight * ops.expand_dims(self.column_scales, -2)


def tiny_column_scales(weight: Array) -> Array | None:
    """Scales that lift a finite weight's tiny columns to the size of the others, or None if it has no such column.

    Training gives such a column to a large feature, which would multiply the rounding of its weights.
    """
    sizes = np.abs(weight)
    peaks = sizes.max(-1, keepdims=True, initial=0)
    if not peaks.any():
        return None
    # In a row that is tiny throughout, as that of a dead unit is, no column would look tiny.
    shares = (sizes / np.maximum(peaks, np.median(peaks[peaks > 0]))).max(-2)
    is_tiny = (shares > _DEAD) & (shares < _TINY)
    return np.where(is_tiny, shares, 1).astype(weight.dtype) if is_tiny.any() else None


def rounded(weight: Tensor, column_scales: Tensor | None = None) -> Int8:
    """Each row of a finite, float32 weight on the scale of its largest element, after any scales of the columns."""
    if column_scales is not None:
        weight = weight / ops.expand_dims(column_scales, -2)
    scales = ops.max(ops.abs(ops.pad(weight, [(0, 0)] * (weight.ndim - 1) + [(0, 1)])), -1) / 127
    levels = ops.round(weight / ops.expand_dims(ops.where(ops.greater(scales, 0), scales, 1), -1))
    return Int8(ops.astype(ops.minimum(ops.maximum(levels, -127), 127), "int8"), scales, column_scales)


def scales_name(weight: str) -> str:
    return weight + _SUFFIX


def column_scales_name(weight: str) -> str:
    return f"{weight} column{_SUFFIX}"


def multiplied_weights(cell: Cell) -> list[str]:
    """The weights that the cell reads only as right operands of products, through slices and transposes."""
    sources: dict[Value, str] = {v: v.name for v in cell.graph.inputs[1 + cell.carries :] if v.ndim == 2}
    multiplied, otherwise = set[str | None](), {sources.get(value) for value in cell.graph.outputs}
    for node in cell.graph.nodes:
        for position, value in enumerate(node.inputs):
            if value not in sources:
                continue
            if node.op == "transpose" or (node.op == "slice" and node.attrs["step"] == 1):
                sources[node.outputs[0]] = sources[value]
            else:
                (multiplied if node.op == "matmul" and position == 1 else otherwise).add(sources[value])
    return [name for name in cell.weights if name in multiplied and name not in otherwise]


def run_int8(layer: str, inputs: Sequence[Tensor | Int8], attrs: Attrs) -> Sequence[Tensor]:
    """What the operator named `layer` would give for these inputs and attributes."""
    int8 = {name: x for name, x in zip(attrs["given"], inputs, strict=True) if isinstance(x, Int8)}
    scales = {scales_name(name): x.scales for name, x in int8.items()}
    scales |= {column_scales_name(name): x.column_scales for name, x in int8.items() if x.column_scales is not None}
    tensors = [*[x.values if isinstance(x, Int8) else x for x in inputs], *scales.values()]
    results: Sequence[Tensor] = apply(
        INT8_LAYER, tensors, {**attrs, "given": (*attrs["given"], *scales), "layer": layer}
    )
    return results


def plain_layer(layer: str, given: Sequence[str], **attrs: Any) -> tuple[Any, dict[str, Any]]:
    """The layer's own operator, and its attributes."""
    return registry[layer], {"given": tuple([name for name in given if not name.endswith(_SUFFIX)]), **attrs}


def as_floats(types: Named) -> dict[str, TensorType]:
    """The types of the layer's own operands."""
    return {
        name: TensorType(types["x"].dtype, type.shape) if scales_name(name) in types else type
        for name, type in types.items()
        if not name.endswith(_SUFFIX)
    }


def _infer(*inputs: TensorType, **attrs: Any) -> tuple[TensorType, ...]:
    types, (op, own) = named(inputs, attrs["given"]), plain_layer(**attrs)
    floats = as_floats(types)
    results: tuple[TensorType, ...] = op.infer(*floats.values(), **own)
    allowed = multiplied_weights(op.layer.cell(floats, own))
    for name in floats:
        if scales_name(name) in types:
            if name not in allowed:
                raise ArgumentError(f"only a matrix that the cell multiplies by can be int8, which {name} is not")
            dtypes.require_dtype(name, types[name].dtype, ("int8",))
            directions, rows, columns = require_rank(name, types[name], 3)
            for scales, size in ((scales_name(name), rows), (column_scales_name(name), columns)):
                if scales in types:
                    dtypes.require_same_dtype(x=types["x"].dtype, scales=types[scales].dtype)
                    require_shape(scales, types[scales], (directions, size))
    return results


def _decompose(*inputs: Tensor, **attrs: Any) -> Any:
    operands, (op, own) = named(inputs, attrs["given"]), plain_layer(**attrs)
    weights = {
        name: Int8(x, operands[scales_name(name)], operands.get(column_scales_name(name))).widened()
        for name, x in operands.items()
        if scales_name(name) in operands
    }
    return apply(op, [weights.get(name, operands[name]) for name in own["given"]], own)


def _check_values(*arrays: Array, **attrs: Any) -> None:
    op, own = plain_layer(**attrs)
    op.check_values(*arrays, **own)


def _lengths(inputs: Sequence[Tensor], attrs: Attrs) -> Any:
    return registry[attrs["layer"]].lengths(inputs, attrs)  # type: ignore[misc]


def refuse_gradient(*_: Backward, **attrs: Any) -> NoReturn:
    raise GradientError("a layer with int8 weights is for inference, and has no gradient; train before quantising")


def _call_sample(x: Tensor, lengths: Tensor, *weights: Tensor, given: Sequence[str]) -> Sequence[Tensor]:
    attrs = {"given": tuple(given[:4]), "seq_axis": 1, "reverse": False}
    return run_int8("lstm", [x, lengths, Int8(*weights[::2]), Int8(*weights[1::2])], attrs)


def _samples() -> Iterator[Sample]:
    """Calls in which no kernel rounds the other operand: one in float64, and single steps."""
    given = ("x", "lengths", "w_ih", "w_hh", scales_name("w_ih"), scales_name("w_hh"))
    for dtype, lengths in (("float64", [4, 0, 2]), ("float32", [1])):
        w_ih, w_hh = (rounded(values(2, 8, width, dtype=dtype, seed=width)) for width in (3, 2))
        x = values(len(lengths), lengths[0], 3, dtype=dtype)
        inputs = x, ints(lengths), w_ih.values, w_hh.values, w_ih.scales, w_hh.scales
        yield Sample(*inputs, given=given, smooth=False)
    yield Sample(*inputs, values(2, 3, seed=5), given=(*given, column_scales_name("w_ih")), smooth=False)


INT8_LAYER = register(
    Operator(
        "int8_layer",
        _infer,
        _decompose,
        inputs=lambda attrs: attrs["given"],
        check_values=_check_values,
        gradient=Gradient(refuse_gradient, inputs=(), outputs=()),
        decompose=_decompose,
        kernel="opforge.kernels.cpu.recurrent.planning:plan_int8",
        samples=_samples,
        function=_call_sample,
        multiple=True,
        costly=True,
        host_inputs=MARKS,
        lengths=_lengths,
    )
)
