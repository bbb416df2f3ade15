"""Resampling onto another grid, one axis at a time, in the terms of ONNX's Resize."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opforge import ops
from opforge.core import dims, dtypes
from opforge.core.conditions import require_at_least
from opforge.core.dims import Size
from opforge.core.dispatch import apply
from opforge.core.errors import ArgumentError, DTypeError, ShapeError
from opforge.core.kinds import dtype_of
from opforge.core.operator import Operator, Sample, register
from opforge.core.types import Shape, Tensor, TensorType, as_float, as_sizes, replace_axis, require_rank
from opforge.ops.broadcasting import require_sizes
from opforge.ops.operands import scalar
from opforge.ops.sampling import strided, values

MODES = ("nearest", "linear", "cubic")
_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
COORDINATES = (*_CENTRED, "align_corners", "asymmetric", "tf_half_pixel_for_nn")
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
# As in ONNX Runtime, a position this near the middle of two elements is a tie that rounding has moved.
_TIE = 1e-6


def resize(
    x: Tensor,
    sizes: Any,
    *,
    mode: str = "nearest",
    coordinates: str = "half_pixel",
    nearest: str = "round_prefer_floor",
    scales: Sequence[float] | None = None,
    cubic_a: float = -0.75,
    exclude_outside: bool = False,
    antialias: bool = False,
) -> Tensor:
    """`x` resampled to the shape `sizes`, by the "nearest" element or by "linear" or "cubic" interpolation.

    The keywords are those of ONNX's Resize. `coordinates` maps a position of the result to one of `x`, by the ratio of
    the sizes or by one of `scales` for each axis. Positions are computed in float32, as runtimes do, unless `x` is
    float64. Interpolated integers are rounded and saturated.

    >>> resize(np.array([0.0, 3.0]), (4,), mode="linear", coordinates="align_corners")
    array([0., 1., 2., 3.])
    """
    for name, choice, allowed in (
        ("mode", mode, MODES),
        ("coordinates", coordinates, COORDINATES),
        ("nearest", nearest, ROUNDINGS),
    ):
        if not isinstance(choice, str) or choice not in allowed:
            raise ArgumentError(f"resize: {name} must be one of {allowed}, got {choice!r}")
    if scales is not None and not np.iterable(scales):
        raise DTypeError(f"resize: scales must hold a number for each axis, got {scales!r}")
    attrs = {
        "sizes": as_sizes("resize", "sizes", sizes),
        "mode": mode,
        "coordinates": coordinates,
        "nearest": nearest,
        "scales": None if scales is None else tuple([as_float("resize", "each scale", scale) for scale in scales]),
        "cubic_a": as_float("resize", "cubic_a", cubic_a),
        "exclude_outside": bool(exclude_outside),
        "antialias": bool(antialias),
    }
    return apply(RESIZE, (x,), attrs)


class Sampler(NamedTuple):
    """How a tensor is read between its elements."""

    mode: str
    nearest: str
    cubic_a: float
    exclude_outside: bool
    antialias: bool

    def widened(self, x: Tensor) -> Tensor:
        """`x` in the dtype in which it is sampled."""
        dtype = dtype_of(x)
        if self.mode == "nearest" or dtype == np.float64:
            return x
        return ops.astype(x, "float64" if dtypes.is_integer(dtype) and dtype.itemsize > 2 else "float32")

    def narrowed(self, y: Tensor, dtype: dtypes.DType) -> Tensor:
        if dtypes.is_integer(dtype) and dtype_of(y) != dtype:
            # The largest 64-bit integers round up to a float that is out of range.
            limits = np.iinfo(dtype)
            y = ops.clip(ops.round(y), float(limits.min), float(limits.max - (limits.max >> 53)))
        return ops.astype(y, dtype)

    def read(self, x: Tensor, axis: int, positions: Tensor, scale: Any) -> Tensor:
        """`x` at these real positions along `axis`. Past its ends, it repeats them."""
        last = x.shape[axis] - 1
        if self.mode == "nearest":
            return ops.gather(x, ops.clip(ops.astype(self._rounded(positions), "int64"), 0, last), axis)
        reach: Size = 1 if self.mode == "linear" else 2
        stretch: Any = 1.0
        if self.antialias and isinstance(scale, float):
            stretch = min(scale, 1.0)
            reach = math.ceil(int(reach) / stretch)
        elif self.antialias:
            stretch = ops.minimum(scale, 1.0)
            reach = ops.to_dim(ops.astype(ops.ceil(ops.divide(reach, stretch)), "int64"))
        below, offsets = ops.floor(positions), ops.expand_dims(ops.arange(1 - reach, 1 + reach, like=positions), 1)
        distances = ops.subtract(ops.astype(offsets, dtype_of(positions)), ops.subtract(positions, below))
        weights = self.weights(ops.abs(ops.multiply(distances, stretch)))  # [neighbours, positions]
        wanted = ops.add(offsets, ops.astype(below, "int64"))
        indices = ops.clip(wanted, 0, last)
        if self.exclude_outside:
            weights = ops.where(ops.equal(wanted, indices), weights, 0)
        if self.exclude_outside or self.antialias:
            totals = ops.sum(weights, 0)
            weights = ops.divide(weights, ops.where(ops.equal(totals, 0), 1, totals))
        weights = ops.expand_dims(ops.astype(weights, dtype_of(x)), range(2, x.ndim - axis + 1))
        return ops.sum(ops.multiply(ops.gather(x, indices, axis), weights), axis)

    def _rounded(self, positions: Tensor) -> Tensor:
        if self.nearest == "ceil":
            return ops.ceil(positions)
        below = ops.floor(positions)
        if self.nearest == "floor":
            return below
        middle = 0.5 + _TIE if self.nearest == "round_prefer_floor" else 0.5 - _TIE
        return ops.where(positions - below > middle, below + 1, below)

    def weights(self, d: Tensor) -> Tensor:
        """The weight of a neighbour at distance `d`: a triangle, or Keys' cubic."""
        if self.mode == "linear":
            return ops.maximum(1 - d, 0)
        a = self.cubic_a
        return ops.where(
            d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, ops.where(d < 2, a * (d - 1) * (d - 2) * (d - 2), 0)
        )


def real_size(size: Any, x: Tensor) -> Tensor:
    """A size, a number or a scalar tensor in the dtype of positions within `x`."""
    return scalar("resize", size, np.dtype(np.float64 if dtype_of(x) == np.float64 else np.float32), x)


def source_positions(x: Tensor, axis: int, count: Size, scale: Any, coordinates: str) -> Tensor:
    """Where along `axis` each of `count` results lies in `x`."""
    size, scale = x.shape[axis], real_size(scale, x)
    steps = ops.astype(ops.arange(count, like=x), dtype_of(scale))
    if coordinates == "align_corners":
        return ops.divide(ops.multiply(steps, real_size(size - 1, x)), real_size(dims.maximum(count - 1, 1), x))
    if coordinates == "asymmetric":
        return ops.divide(steps, scale)
    centres = ops.divide(ops.add(steps, 0.5), scale)
    if coordinates == "tf_half_pixel_for_nn":
        return centres
    if coordinates == "half_pixel_symmetric":
        width = real_size(size, x)
        centres = ops.add(width / 2 * (1 - real_size(count, x) / (scale * width)), centres)
    centres = ops.subtract(centres, 0.5)
    return ops.where(real_size(count, x) > 1, centres, 0) if coordinates == "pytorch_half_pixel" else centres


def size_ratio(x: Tensor, axis: int, count: Size) -> Any:
    """The scale that gives `axis` this size: a float where both are known."""
    size = x.shape[axis]
    if isinstance(size, int) and isinstance(count, int):
        return count / size if count and size else 1.0
    return ops.divide(real_size(dims.maximum(count, 1), x), real_size(dims.maximum(size, 1), x))


def whole_factor(size: Size, count: Size) -> int | None:
    factor = count // size if size != 0 else 1
    return factor if isinstance(factor, int) and factor * size == count else None


def _infer(x: TensorType, *, sizes: Shape, scales: tuple[float, ...] | None, **how: Any) -> TensorType:
    if how["mode"] != "nearest":
        dtypes.require_dtype(f"x, for mode={how['mode']!r},", x.dtype, dtypes.REAL)
    if scales is not None and (len(scales) != len(sizes) or not all(0 < scale < math.inf for scale in scales)):
        raise ArgumentError(f"scales must hold a positive number for each of the {len(sizes)} axes, got {scales}")
    require_sizes("sizes", sizes)
    for size, count in zip(require_rank("x", x, len(sizes)), sizes, strict=True):
        if whole_factor(size, count) is None:
            require_at_least(size, dims.minimum(count, 1), "an empty axis has nothing to resample")
    return TensorType(x.dtype, sizes)


def _decompose(x: Tensor, *, sizes: Shape, scales: tuple[float, ...] | None, coordinates: str, **how: Any) -> Tensor:
    if x.shape is None:
        return NotImplemented
    sampler = Sampler(**how)
    repeats = sampler.mode == "nearest" and (
        sampler.nearest.startswith("round")
        if coordinates in _CENTRED
        else sampler.nearest == "floor" and coordinates != "align_corners"
    )
    y = sampler.widened(x)
    for axis, (size, count) in enumerate(zip(x.shape, sizes, strict=True)):
        given = None if scales is None else scales[axis]
        if count == size and given in (None, 1):
            continue
        factor = whole_factor(size, count)
        if repeats and factor is not None and given in (None, factor):
            spread = ops.broadcast_to(ops.expand_dims(y, axis + 1), replace_axis(tuple(y.shape), axis, size, factor))
            y = ops.reshape(spread, replace_axis(tuple(y.shape), axis, count), allowzero=True)
        else:
            scale = size_ratio(x, axis, count) if given is None else given
            y = sampler.read(y, axis, source_positions(x, axis, count, scale, coordinates), scale)
    return ops.copy(x) if y is x else sampler.narrowed(y, dtype_of(x))


def _samples() -> Iterator[Sample]:
    yield Sample(values(2, 3, dtype="int32"), sizes=(4, 9), coordinates="asymmetric", nearest="floor")
    yield Sample(strided(values(1, 2, 4, 6)), sizes=(1, 2, 8, 3), nearest="round_prefer_ceil")
    yield Sample(values(1, 2, 4, 5), sizes=(1, 2, 7, 3), mode="linear")
    yield Sample(values(2, 5), sizes=(2, 8), mode="linear", coordinates="align_corners")
    yield Sample(values(2, 5), sizes=(2, 7), scales=(1, 1.5), mode="cubic", exclude_outside=True)
    yield Sample(values(9, 2), sizes=(3, 2), mode="cubic", antialias=True)
    yield Sample(values(0, 3), sizes=(0, 5), mode="linear")
    yield Sample(values(0, 3), sizes=(2, 3), error=ShapeError, match="empty axis")
    yield Sample(values(2, 3), sizes=(4,), error=ShapeError, match="rank 1")
    yield Sample(values(2, dtype="bool"), sizes=(4,), mode="linear", error=DTypeError, match="bool")
    yield Sample(values(2), sizes=(4,), mode="area", error=ArgumentError, match="mode must be")


RESIZE = register(
    Operator("resize", _infer, _decompose, inputs=("x",), decompose=_decompose, samples=_samples, function=resize)
)
