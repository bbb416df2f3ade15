"""Sorting, selecting by a mask, repeating, and storing into part of a tensor."""

from collections.abc import Sequence
from typing import Any, Literal

from opforge import ops
from opforge.core.conditions import require_at_least, require_equal
from opforge.core.errors import ModelError
from opforge.core.types import Tensor, check_axes, check_axis, known_shape, replace_axis, require_rank
from opforge.readers.formulas import element_indices
from opforge.readers.limits import check_shape
from opforge.readers.paddle.arguments import Data, DataList, Dims, Ints, Numbers, Operand, Sizes, Unused, Writer
from opforge.readers.paddle.operators.arithmetic import as_element, divide
from opforge.readers.paddle.operators.creation import assign_value
from opforge.readers.paddle.operators.indexing import BOUNDS, strided_slice
from opforge.readers.paddle.table import reads
from opforge.readers.scattering import scatter_combined

_STEPS = "StepsTensorList steps"
_REDUCTIONS = {"mul": ops.multiply, "multiply": ops.multiply, "amax": ops.maximum, "amin": ops.minimum}


@reads(legacy="top_k top_k_v2", pir="topk", results="Out Indices")
def top_k(x: Data, k: Dims = (1,), *, axis: int = -1, largest: bool = True, sorted: Unused) -> tuple[Tensor, Tensor]:
    """Where `sorted` is false any order will do."""
    if x.ndim == 0:
        return x, ops.zeros_like(x, dtype="int64")
    (count,) = k
    return ops.top_k(x, count, axis, largest=largest)


@reads("argsort", results="Out Indices")
def argsort(x: Data, *, axis: int = -1, descending: bool = False, stable: Unused) -> tuple[Tensor, Tensor]:
    return top_k(x, (x.shape[axis] if x.ndim else 1,), axis=axis, largest=descending, sorted=None)


@reads(legacy="where_index", pir="nonzero")
def nonzero(condition: Operand) -> Tensor:
    return ops.argwhere(condition)


def _broadcast(tensors: Sequence[Tensor]) -> list[Tensor]:
    common = ops.zeros_like(tensors[0], dtype="bool")
    for tensor in tensors[1:]:
        common = common | ops.zeros_like(tensor, dtype="bool")
    return [x if x.shape == common.shape else ops.broadcast_to(x, common.shape) for x in tensors]


@reads("masked_select", results="Y")
def masked_select(x: Data, mask: Operand) -> Tensor:
    x, mask = (ops.reshape(tensor, (tensor.size,), allowzero=True) for tensor in _broadcast([x, mask]))
    return ops.gather_nd(x, ops.argwhere(mask))


@reads(pir="masked_fill masked_fill_")
def masked_fill(x: Data, mask: Operand, value: Data) -> Tensor:
    value = ops.reshape(value, ()) if value.size == 1 else value
    return ops.where(ops.astype(mask, "bool"), ops.astype(value, x.dtype), x)


@reads(legacy="repeat_interleave", counts="RepeatsTensor", axis="dim")
@reads(pir="repeat_interleave repeat_interleave_with_tensor_index")
def repeat_interleave(
    x: Data, counts: Operand = None, *, repeats: int = 1, axis: int = 0, output_size: int = -1
) -> Tensor:
    shape = known_shape("repeat_interleave", x)
    axis = check_axis("axis", axis, len(shape))
    size = shape[axis]
    if counts is None:
        check_shape("the result", (repeats, *shape))
        spread = ops.broadcast_to(ops.expand_dims(x, axis + 1), replace_axis(shape, axis, size, repeats))
        result = ops.reshape(spread, replace_axis(shape, axis, size * repeats), allowzero=True)
    else:
        counts = ops.broadcast_to(ops.astype(counts, "int64"), (size,))
        total = ops.to_dim(ops.where(ops.any(counts < 0), -1, ops.sum(counts)))
        # The source moves on by one wherever an element's run ends.
        ends = ops.zeros((total + 1,), dtype="int64", like=x)
        ends = ops.scatter_add(ends, ops.cumulative_sum(counts, 0), ops.ones_like(counts))
        result = ops.gather(x, ops.cumulative_sum(ends, 0)[:total], axis)
    if output_size > 0:
        require_equal(result.shape[axis], output_size, lambda: f"the result must have output_size={output_size}")
    return result


@reads(pir="set_value_with_tensor set_value_with_tensor_")
def set_tensor(
    x: Data,
    value: Data,
    starts: Sizes,
    ends: Sizes,
    steps: Ints,
    *,
    axes: Ints,
    decrease_axes: Ints = (),
    none_axes: Ints = (),
    release: Writer,
) -> Tensor:
    """`x[...] = value`. The value broadcasts to the slice without its `decrease_axes` and with its `none_axes`."""
    shape = list(known_shape("set_value", x))
    axes, dropped = check_axes("axes", axes, len(shape)), check_axes("decrease_axes", decrease_axes, len(shape))
    places = []
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        positions = ops.arange(shape[axis], like=x)
        single = (0,) * (axis in dropped)
        positions = strided_slice(positions, [start], [end], (step,), axes=(0,), decrease_axis=single, release=release)
        places.append((axis, ops.reshape(positions, (1,)) if single else positions))
        shape[axis] = places[-1][1].shape[0]
    seen: list[Any] = []
    for axis in range(len(shape) + 1):
        seen += [1] * none_axes.count(axis) + ([] if axis in dropped else shape[axis : axis + 1])
    value = ops.squeeze(value, range(value.ndim - len(seen))) if value.ndim > len(seen) else value
    value = ops.broadcast_to(ops.astype(value, x.dtype), seen)
    return _stored(x, places, ops.reshape(value, shape, allowzero=True))


def _stored(x: Tensor, places: Sequence[tuple[int, Tensor]], value: Tensor) -> Tensor:
    if not places:
        return value
    (axis, positions), rest = places[0], places[1:]
    part = _stored(ops.gather(x, positions, axis), rest, value) if rest else value
    changed = ops.scatter_nd(ops.moveaxis(x, axis, 0), ops.expand_dims(positions, 1), ops.moveaxis(part, axis, 0))
    return ops.moveaxis(changed, 0, axis)


@reads(
    "set_value",
    pir="set_value_",
    x="Input",
    steps=_STEPS,
    tensor="ValueTensor",
    **{name: sources for name, sources in BOUNDS.items() if name != "strides"},
)
def set_value(
    x: Data,
    starts: Sizes,
    ends: Sizes,
    steps: Ints,
    *,
    tensor: Operand = None,
    axes: Ints,
    decrease_axes: Ints = (),
    none_axes: Ints = (),
    shape: Ints = (),
    dtype: Unused,
    values: Numbers = (),
    bool_values: Numbers = (),
    fp16_values: Numbers = (),
    fp32_values: Numbers = (),
    fp64_values: Numbers = (),
    int32_values: Numbers = (),
    int64_values: Numbers = (),
    release: Writer,
) -> Tensor:
    if tensor is None:
        given = values or bool_values or fp16_values or fp32_values or fp64_values or int32_values or int64_values
        tensor = assign_value(None, shape=shape, dtype=x.dtype, values=tuple([as_element(n, x.dtype) for n in given]))
    slicing = {"axes": axes, "decrease_axes": decrease_axes, "none_axes": none_axes}
    return set_tensor(x, tensor, starts, ends, steps, **slicing, release=release)


@reads(legacy="index_put", results="out")
@reads(pir="index_put index_put_")
def index_put(x: Data, indices: DataList, value: Data, *, accumulate: bool = False) -> Tensor:
    """`x[indices] = value`, which is how an assignment through a mask or through tensors is exported."""
    shape, coordinates = known_shape("index_put", x), list[Tensor]()
    for index in indices:
        if index.dtype.kind != "b":
            coordinates.append(ops.astype(index, "int64"))
            continue
        for have, want in zip(index.shape, shape[len(coordinates) :][: index.ndim], strict=True):
            require_equal(have, want, lambda: "a mask must have the sizes of the axes that it indexes")
        if len(indices) == 1 and value.size == 1 and not accumulate:
            return masked_fill(x, ops.expand_dims(index, range(index.ndim, x.ndim)), value)
        coordinates += ops.unstack(ops.argwhere(index), 1)
    if not coordinates:
        raise ModelError("a mask must have rank 1 or more")
    places = ops.stack(_broadcast(coordinates), -1)
    updates = ops.broadcast_to(value, (*places.shape[:-1], *shape[len(coordinates) :]))
    return (ops.scatter_add_nd if accumulate else ops.scatter_nd)(x, places, updates)


@reads("put_along_axis", pir="put_along_axis_", results="Result", x="Input")
def put_along_axis(
    x: Data,
    index: Operand,
    value: Data,
    *,
    axis: int,
    reduce: Literal["assign", "add", "mean", "mul", "multiply", "amax", "amin"] = "assign",
    include_self: bool = True,
    release: Writer,
) -> Tensor:
    """`value` may be larger than `index`. Of several values that are assigned to one place, the last stays."""
    places = element_indices(x, index, axis)
    for position, (have, want) in enumerate(zip(require_rank("value", value.type, x.ndim), index.shape, strict=True)):
        if have != want:
            require_at_least(have, want, f"value cannot be smaller than index along axis {position}")
            value = ops.split(value, (want, have - want), position)[0]
    if reduce == "assign" and index.shape[axis] == 1:
        return ops.scatter_nd(x, places, value)
    if reduce not in ("add", "mean"):
        return scatter_combined(x, places, value, _REDUCTIONS.get(reduce), include_self)

    def added(start: Tensor, terms: Tensor) -> Tensor:
        start = start if include_self else ops.scatter_nd(start, places, ops.zeros_like(terms))
        return ops.scatter_add_nd(start, places, terms)

    if reduce == "add":
        return added(x, value)
    counts = added(ops.ones_like(x, dtype="int64"), ops.ones_like(value, dtype="int64"))
    floors = x.dtype.kind == "i" and release >= (3, 3)
    return (ops.floor_divide if floors else divide)(added(x, value), ops.astype(counts, x.dtype))
