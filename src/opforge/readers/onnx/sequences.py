"""The operators that make, read and change sequences and optionals. `loops` has SequenceMap."""

from typing import Any

import numpy as np

from opforge import ops
from opforge.core import dims
from opforge.core.conditions import require_at_least
from opforge.core.dims import Size
from opforge.core.errors import ModelError
from opforge.core.folding import MAX_ENTRIES, entries_of
from opforge.core.graph import Value
from opforge.core.tracing import Trace
from opforge.core.types import Tensor, check_axis, known_shape, replace_axis
from opforge.readers.nodes import traced
from opforge.readers.onnx.sequence import Item, Part, Run, TensorSequence
from opforge.readers.onnx.site import Converter, Site, as_scalar, fixed_ints, plain, sizes
from opforge.readers.onnx.tensors import element_type


def _fixed(position: Value) -> int | None:
    known = entries_of(as_scalar(position))
    return known.item() if known is not None and isinstance(known.item(), int) else None


def _listed_place(sequence: TensorSequence, position: int | None, room: int = 0) -> int | None:
    """Which of the parts a position means, if only single tensors lie between it and the end that it counts from."""
    if position is None:
        return None
    parts = sequence.parts
    passed = parts[: position + 1 - room] if position >= 0 else parts[position:]
    if any(isinstance(part, Run) for part in passed):
        return None
    if not -len(parts) <= position < len(parts) + room:
        raise ModelError(f"position {position} is outside a sequence of {len(parts)}")
    return position if position >= 0 else position + len(parts)


def _places(count: Size) -> Tensor:
    return ops.arange(count, like=traced())


def element_at(sequence: TensorSequence, position: Value) -> Tensor:
    place = _listed_place(sequence, _fixed(position))
    return sequence.as_run().at(as_scalar(position)) if place is None else sequence.parts[place]


def _insert(sequence: TensorSequence, tensor: Value, position: Value | None) -> TensorSequence:
    if tensor.dtype != sequence.dtype:
        raise ModelError(f"a sequence of {sequence.dtype} cannot take {tensor.type}")
    parts = sequence.parts
    place = len(parts) if position is None else _listed_place(sequence, _fixed(position), room=1)
    if place is not None:
        return TensorSequence(sequence.dtype, (*parts[:place], tensor, *parts[place:]))
    places, wanted = _places(sequence.length + 1), ops.astype(as_scalar(position), "int64")
    # Looking the position up checks its range.
    chosen = ops.gather(places, ops.where(wanted < 0, wanted - 1, wanted))
    order = ops.where(places == chosen, sequence.length, ops.where(places > chosen, places - 1, places))
    return TensorSequence(sequence.dtype, (TensorSequence(sequence.dtype, (*parts, tensor)).as_run().select(order),))


def _erase(sequence: TensorSequence, position: Value | None) -> TensorSequence:
    parts, place = sequence.parts, _listed_place(sequence, -1 if position is None else _fixed(position))
    if place is not None:
        return TensorSequence(sequence.dtype, (*parts[:place], *parts[place + 1 :]))
    chosen = ops.gather(_places(sequence.length), np.array(-1) if position is None else as_scalar(position))
    places = _places(sequence.length - 1)
    return TensorSequence(sequence.dtype, (sequence.as_run().select(ops.where(places < chosen, places, places + 1)),))


def _concat(site: Site, sequence: TensorSequence) -> Tensor:
    axis, stacks = site.attrs["axis"], site.attrs.choice("new_axis", 0, 1)
    if not sequence.parts:
        raise ModelError("the sequence is empty")

    def joined(part: Part) -> Tensor:
        if not isinstance(part, Run):
            return ops.expand_dims(part, axis) if stacks else part
        if stacks:
            return ops.moveaxis(_even(part, None).data, 0, axis)
        return _concatenated(part, check_axis("axis", axis, part.data.ndim - 1))

    blocks = [joined(part) for part in sequence.parts]
    return blocks[0] if len(blocks) == 1 else ops.concat(blocks, axis)


def _concatenated(run: Run, axis: int) -> Tensor:
    data, own = _even(run, axis)
    count, *shape = data.shape
    merged = ops.reshape(
        ops.moveaxis(data, 0, axis), replace_axis(tuple(shape), axis, count * shape[axis]), allowzero=True
    )
    if axis not in own:
        return merged
    real = _places(shape[axis]) < ops.expand_dims(own[axis], 1)
    return ops.gather(merged, ops.nonzero(ops.reshape(real, (count * shape[axis],), allowzero=True))[0], axis)


def _even(run: Run, but: int | None) -> Run:
    """The run without padding on the other axes, along which its elements must turn out to have one size."""
    data = run.data
    for axis, own in run.sizes.items():
        if axis != but:
            data = ops.slice(data, 0, _largest(own), axis=axis + 1)
            # The mean is the largest only if all are equal, so this fails otherwise.
            mean = ops.to_dim(ops.sum(own) // dims.maximum(run.length, 1))
            data = ops.reshape(data, replace_axis(data.shape, axis + 1, mean), allowzero=True)
    return Run(data, {axis: own for axis, own in run.sizes.items() if axis == but})


def _largest(counts: Tensor) -> Size:
    return ops.to_dim(ops.max(ops.pad(counts, [(1, 0)])))


def _split(site: Site, x: Value, split: Value | None) -> TensorSequence:
    shape, keepdims = known_shape("split", x), site.attrs["keepdims"]
    axis = check_axis("axis", site.attrs["axis"], len(shape))
    parts: Any
    # By the specification `split` overrides `keepdims`, but PyTorch's `unbind` and ONNX Runtime have it otherwise.
    if split is None or (not keepdims and split.shape == () and fixed_ints("split", split) == [1]):
        slices = ops.moveaxis(x, axis, 0)
        parts = [Run(ops.expand_dims(slices, axis + 1) if keepdims else slices, {})]
    elif split.shape == ():
        parts = _chunks(x, axis, sizes("split", split)[0])
    elif split.constant is not None or (isinstance(count := split.size, int) and count <= MAX_ENTRIES):
        parts = ops.split(x, sizes("split", split), axis) if split.size else ()
    elif (node := split.producer) is not None and node.op == "full" and node.inputs[0].constant is not None:
        parts = [Run(_even_chunks(x, axis, split.size, int(node.inputs[0].constant)), {})]
    else:
        parts = [_uneven_chunks(x, axis, ops.astype(split, "int64"))]
    return TensorSequence(x.dtype, tuple(parts))


def _chunks(x: Tensor, axis: int, size: Size) -> Any:
    """Only the last may be smaller."""
    require_at_least(size, 1, lambda: f"split must be positive, got {size}")
    total = x.shape[axis]
    count = (total + size - 1) // size
    missing = count * size - total
    if isinstance(count, int) and 0 < count <= MAX_ENTRIES:
        return ops.split(x, [size] * (count - 1) + [size - missing], axis)
    own = {}
    if missing != 0:
        x = ops.pad(x, [(0, missing if other == axis else 0) for other in range(x.ndim)])
        own[axis] = ops.minimum(total - _places(count) * size, size)
    return [Run(_even_chunks(x, axis, count, size), own)]


def _even_chunks(x: Tensor, axis: int, count: Size, size: Size) -> Tensor:
    require_at_least(size, 0, lambda: f"split cannot be negative, got {size}")
    return ops.moveaxis(ops.reshape(x, replace_axis(x.shape, axis, count, size), allowzero=True), axis, 0)


def _uneven_chunks(x: Tensor, axis: int, own: Tensor) -> Run:
    total = ops.to_dim(ops.sum(own))
    x = ops.reshape(x, replace_axis(x.shape, axis, total), allowzero=True)
    positions = ops.expand_dims(ops.cumulative_sum(own, axis=0) - own, 1) + _places(_largest(own))
    return Run(ops.moveaxis(ops.gather(x, ops.minimum(positions, total - 1), axis), axis, 0), {axis: own})


def _optional(site: Site, item: Item | None) -> Item:
    declared = site.attrs.get("type")
    if isinstance(item, Value):
        return TensorSequence(item.dtype, (item,), is_optional=True)
    if item is not None or declared is None or not declared.HasField("tensor_type"):
        raise ModelError("only an optional tensor is supported")
    return TensorSequence(element_type("the optional", declared.tensor_type.elem_type), is_optional=True)


def _has_element(item: Item | None) -> Tensor:
    if isinstance(item, TensorSequence) and item.is_optional:
        return ops.greater(ops.from_dims(item.length), 0)
    return np.array(item is not None)


def without_optional(item: Item) -> Item:
    if isinstance(item, TensorSequence) and item.is_optional:
        element: Value = element_at(item, Trace.active().constant(0))
        return element
    return item


CONVERTERS: dict[str, Converter] = {
    "ConcatFromSequence": _concat,
    "Optional": _optional,
    "OptionalGetElement": plain(without_optional),
    "OptionalHasElement": plain(_has_element),
    "SequenceAt": plain(element_at),
    "SequenceConstruct": lambda site, *tensors: TensorSequence(tensors[0].dtype, tensors),
    "SequenceEmpty": lambda site: TensorSequence(element_type("the sequence", site.attrs.get("dtype", 1))),
    "SequenceErase": plain(_erase),
    "SequenceInsert": plain(_insert),
    "SequenceLength": lambda site, sequence: ops.from_dims(sequence.length),
    "SplitToSequence": _split,
}
