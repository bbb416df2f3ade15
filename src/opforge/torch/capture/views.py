"""ATen's views, each as a way to read it from its base and a way to write it back."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opforge import ops
from opforge.core import dims
from opforge.core.types import Tensor
from opforge.ops.reshape import with_shape
from opforge.torch.capture.aten.indexing import diagonal, put_checked, take_checked
from opforge.torch.capture.step import AtenCall, Ref
from opforge.transforms.refusals import Unfusable, unknown_operator

OUT_OF_PLACE = "use the form that returns a new tensor"
# The kernel of a cell reads a weight through these in place.
TRANSPOSING = ("expand", "permute", "t", "transpose")
_RESHAPES = ("_unsafe_view", "alias", "clone", "squeeze", "unsqueeze", "view")
_SPLITS = ("split", "split_with_sizes", "unbind", "unsafe_split", "unsafe_split_with_sizes")
# Those whose arguments mean the same as long as the shapes do, or that can take an argument as data.
TRANSLATED = (*TRANSPOSING, *_RESHAPES, *_SPLITS, "select", "slice")


class View(NamedTuple):
    """`put(whole, part)` is the base after a write through the view."""

    base: Ref
    get: Callable[[Tensor], Tensor]
    put: Callable[[Tensor, Tensor], Tensor]


def view_of(call: AtenCall, position: int, read: Callable[[Ref], Tensor]) -> View:
    """For one result of a call. `read` gives the value of a number that is data."""

    def refuse(*values: Tensor) -> Tensor:
        reason = unknown_operator(name) if len(values) == 1 else Unfusable(f"it writes through {name}", OUT_OF_PLACE)
        raise reason.at(call.place)

    base, name = call.arguments[0], call.name
    if call.results[position].dtype != base.dtype:
        name = f"{name} to read the bits of a tensor as another dtype"
    get, put = _accessors(call, name, position, read)
    return View(base, get or refuse, put or refuse)


def _accessors(call: AtenCall, name: str, position: int, read: Callable[[Ref], Tensor]) -> tuple[Any, Any]:
    (base, *arguments), shape = call.arguments, call.results[position].shape
    rank = len(base.shape)
    if name == "select" and isinstance(arguments[1], Ref):
        axis, index = arguments
        return (
            lambda whole: take_checked(whole, read(index), axis, wraps=True),
            lambda whole, part: put_checked(whole, axis, read(index), ops.expand_dims(part, axis), wraps=True),
        )
    if len(call.operands) > 1:
        return None, None
    if name in _RESHAPES:
        return functools.partial(with_shape, shape=shape), lambda whole, part: with_shape(part, whole.shape)
    if name == "detach":
        return ops.stop_gradient, None
    if name == "expand":
        return lambda whole: whole if whole.shape == shape else ops.broadcast_to(whole, shape), None
    if name in TRANSPOSING:
        order = [axis % rank for axis in (arguments[0] if name == "permute" else range(rank))]
        if name != "permute" and rank > 1:
            first, second = arguments or (0, 1)
            order[first], order[second] = order[second], order[first]
        undone = np.argsort(order).tolist()
        return lambda whole: ops.transpose(whole, order), lambda whole, part: ops.transpose(part, undone)
    if name == "diagonal":
        return lambda whole: diagonal(whole, *arguments), None
    if name == "unfold" and rank and isinstance(shape[arguments[0] % rank], int):
        axis, size, step = arguments[0] % rank, *arguments[1:]
        places = np.arange(shape[axis])[:, None] * step + np.arange(size)
        return lambda whole: ops.moveaxis(ops.take(whole, places, axis), axis + 1, -1), None
    return _part(call, position) if name in (*_SPLITS, "select", "slice") else (None, None)


def _part(call: AtenCall, position: int) -> tuple[Any, Any]:
    """Evenly spaced positions along one axis."""
    base, name, shape = call.arguments[0], call.name, call.results[position].shape
    axis = (call.argument("dim") or 0) % len(base.shape)
    size, step = base.shape[axis], 1
    count: Any = shape[axis] if len(shape) == len(base.shape) else 1
    if name in _SPLITS:
        start = position if name == "unbind" else dims.total([ref.shape[axis] for ref in call.results[:position]])
    else:
        start, step = (
            (call.arguments[2], 1) if name == "select" else (call.argument("start") or 0, call.argument("step"))
        )
        step, start = step or 1, start + size if dims.bounds(start)[0] < 0 else start
    start = max(start, 0) if isinstance(start, int) else start
    if count == size:
        return functools.partial(with_shape, shape=shape), lambda whole, part: with_shape(part, whole.shape)

    def get(whole: Tensor) -> Tensor:
        return with_shape(ops.slice(whole, start, start + count * step, step, axis=axis), shape)

    def put(whole: Tensor, part: Tensor) -> Tensor:
        part = part if part.ndim == whole.ndim else ops.expand_dims(part, axis)
        before, after = ops.slice(whole, 0, start, axis=axis), ops.slice(whole, start + count, axis=axis)
        joined = ops.concat([piece for piece in (before, part, after) if piece.shape[axis] != 0], axis)
        return with_shape(joined, whole.shape)

    def put_spaced(whole: Tensor, part: Tensor) -> Tensor:
        sources = np.arange(size)
        sources[start : start + count * step : step] = size + np.arange(count)
        return ops.take(ops.concat([whole, part], axis), sources, axis)

    return get, put if step == 1 else None if dims.is_symbolic((size, start, count)) else put_spaced
