"""Slicing, gathering and scattering."""

from typing import Any

import numpy as np

from opforge import ops
from opforge.core import dims
from opforge.core.conditions import require_at_least, require_equal
from opforge.core.dims import Dim, Size
from opforge.core.errors import ModelError, ShapeError
from opforge.core.graph import Value
from opforge.core.types import Tensor, check_axes, known_shape
from opforge.readers.formulas import coordinates, element_indices
from opforge.readers.onnx.site import Converter, Site, axes_of, entries, fixed_ints
from opforge.readers.scattering import scatter_combined

# tf2onnx's ways to say "to the end". Taken as numbers, they would turn each size `n` into `min(n, 10**9)`.
_TO_THE_END = (10**9, 2**31 - 1)


def _slice(
    site: Site,
    x: Value,
    starts: Value | None = None,
    ends: Value | None = None,
    axes_input: Value | None = None,
    steps_input: Value | None = None,
) -> Tensor:
    given = [tensor for tensor in (starts, ends, axes_input, steps_input) if tensor is not None]
    length = next((tensor.shape for tensor in given if tensor.ndim == 1 and not dims.symbols_of(tensor.shape)), None)

    def bounds(name: str, tensor: Value | None) -> Any:
        if tensor is None:
            return site.attrs[name]
        # The length of bounds that are cut out of other data shows only in the other inputs.
        is_unsized = length is not None and dims.symbols_of(tensor.shape)
        return entries(name, ops.reshape(tensor, length, allowzero=True) if is_unsized else tensor)

    firsts, lasts = bounds("starts", starts), bounds("ends", ends)
    axes = axes_of(site, axes_input)
    axes = list(range(len(firsts))) if axes is None else axes
    steps = [1] * len(firsts) if steps_input is None else fixed_ints("steps", steps_input)
    if not len(firsts) == len(lasts) == len(axes) == len(steps):
        raise ModelError("starts, ends, axes and steps must have the same length")
    for axis, start, stop, step in zip(check_axes("axes", axes, x.ndim), firsts, lasts, steps, strict=True):
        x = _slice_axis(x, axis, start, stop, step)
    return x


def _slice_axis(x: Value, axis: int, start: Any, stop: Any, step: int) -> Any:
    at_run_time = isinstance(start, Value) or isinstance(stop, Value)
    if step < 0:
        stop = _backward_stop(stop)
    if not isinstance(stop, Value) and stop in _TO_THE_END and x.shape is not None:
        require_at_least(stop, x.shape[axis], lambda: f"a slice that ends at {stop} is taken to reach the end")
        stop = np.iinfo(np.int64).max
    if not at_run_time and (start, stop, step) == (0, np.iinfo(np.int64).max, 1):
        return x
    if not at_run_time and (step > 0 or (not isinstance(start, Dim) and start >= -1)):
        return ops.slice(x, start, stop, step, axis=axis)
    size = known_shape("slice", x)[axis]
    if not at_run_time:
        # Stepping backwards from before the axis, ONNX takes its first element where Python takes none.
        return ops.slice(x, dims.maximum(start, -size), stop, step, axis=axis)
    start, stop = (
        bound if isinstance(bound, Value) else ops.from_dims(_within(bound, size)) for bound in (start, stop)
    )
    start, stop = (ops.add(bound, ops.where(ops.less(bound, 0), size, 0)) for bound in (start, stop))
    if step > 0:
        start, stop = ops.clip(start, 0, size), ops.clip(stop, 0, size)
    else:
        x = ops.reverse(x, axis)
        start, stop = (ops.subtract(size - 1, ops.clip(b, low, size - 1)) for b, low in ((start, 0), (stop, -1)))
    if abs(step) == 1:
        return ops.slice(x, ops.to_dim(start), ops.to_dim(stop), axis=axis)
    # tf2onnx takes one element with a step of 10**9, which OpenVINO's integers can neither multiply nor divide by.
    stride = ops.minimum(ops.from_dims(size + 1), min(abs(step), _TO_THE_END[-1]))
    count = ops.to_dim(ops.maximum((stop - start - 1) // stride + 1, 0))
    return ops.gather(x, ops.arange(count, like=x) * stride + start, axis)


def _backward_stop(stop: Any) -> Any:
    """ONNX Runtime reads the largest integer as the end in either direction. ONNX's reference would take nothing."""
    largest, lowest = (2**31 - 1, 2**63 - 1), -(2**31)
    if not isinstance(stop, Value):
        return np.iinfo(np.int64).min if stop in largest else stop
    return ops.where(ops.greater_equal(stop, largest[0]), lowest, stop)


def _within(bound: Size, size: Size) -> Size:
    """A bound that means one end of the axis, as a number that OpenVINO can hold."""
    if isinstance(bound, Dim) or abs(bound) < 2**62:
        return bound
    return size if bound > 0 else -size - 1


def _gather_nd(site: Site, x: Value, indices: Value) -> Tensor:
    batch = site.attrs.get("batch_dims", 0)
    if batch:
        shape = (*known_shape("indices", indices)[:-1], 1)
        if not 0 < batch < len(shape):
            raise ShapeError(f"batch_dims={batch} is out of range for indices {indices.type}")
        for ours, theirs in zip(shape[:batch], known_shape("data", x), strict=False):
            require_equal(ours, theirs, lambda: "data and indices must agree in their batch axes")
        indices = ops.concat([*[coordinates(shape, axis) for axis in range(batch)], ops.astype(indices, "int64")], -1)
    return ops.gather_nd(x, indices)


_REDUCTIONS = {"mul": ops.multiply, "max": ops.maximum, "min": ops.minimum}


def _scatter_nd(site: Site, x: Value, indices: Tensor, updates: Value) -> Tensor:
    reduction = site.attrs.get("reduction")
    if reduction in _REDUCTIONS:
        return scatter_combined(x, indices, updates, _REDUCTIONS[reduction])
    return (ops.scatter_add_nd if reduction == "add" else ops.scatter_nd)(x, indices, updates)


def _scatter_elements(site: Site, x: Value, indices: Value, updates: Value) -> Tensor:
    return _scatter_nd(site, x, element_indices(x, indices, site.attrs["axis"]), updates)


CONVERTERS: dict[str, Converter] = {
    "Gather": lambda site, x, indices: ops.gather(x, indices, site.attrs["axis"]),
    "GatherElements": lambda site, x, indices: ops.gather_nd(x, element_indices(x, indices, site.attrs["axis"])),
    "GatherND": _gather_nd,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
}
