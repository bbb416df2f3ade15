"""Resizing images. Positions are computed in float32, as Paddle does, so that they round the same way."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Literal

import numpy as np

from opforge import ops
from opforge.core import dims, dtypes
from opforge.core.conditions import require_at_least
from opforge.core.dims import Dim, Size
from opforge.core.errors import ModelError
from opforge.core.types import Tensor, known_shape
from opforge.readers.paddle.arguments import Data, Dims, Numbers, Unused, Writer
from opforge.readers.paddle.operators.layouts import Layout
from opforge.readers.paddle.program import Release
from opforge.readers.paddle.table import reads

_POWERS_OF_TWO = [2**exponent for exponent in range(31)]
# The slope of the cubic kernel at a distance of 1.
_CUBIC = -0.75


def _real(size: Size, like: Tensor) -> Tensor:
    return ops.astype(ops.from_dims(size, like=like), "float32")


def _scaled(size: Size, factor: float, release: Release, like: Tensor) -> Size:
    """The product is rounded to float32 before 3.3 and to float64 since, so 10 times a float32 0.7 is 7 or 6."""
    fraction = Fraction(factor).limit_denominator(100)
    if fraction == factor:
        return size * fraction.numerator // fraction.denominator
    if release >= (3, 3) and isinstance(size, Dim) and math.isclose(fraction, factor, rel_tol=2**-23):
        return _scaled_without_float64(size, factor, fraction, like)
    real = ops.astype(ops.from_dims(size, like=like), "float64" if release >= (3, 3) else "float32")
    return ops.to_dim(ops.astype(real * factor, "int64"))


def _scaled_without_float64(size: Size, factor: float, fraction: Fraction, like: Tensor) -> Size:
    """`int(size * factor)` in integers, so that OpenVINO can run it, for a factor that is a rounded `fraction`."""
    error = fraction - Fraction(factor)
    largest = int(1 / (2 * abs(error) * fraction.denominator))
    if largest < 2**31:
        require_at_least(largest, size, lambda: f"a scale of {factor} is supported for sizes up to {largest}")
    whole, rest = size * fraction.numerator // fraction.denominator, size * fraction.numerator % fraction.denominator
    if error < 0:
        return whole
    # A product that should be whole falls short if it errs by more than half of float64's spacing, which is 2**-53 of
    # the next power of two.
    lows = np.array([min(int(top * fraction / error / 2**54), top) for top in _POWERS_OF_TWO])
    count = ops.from_dims(whole, like=like)
    is_short = ops.any((count > lows) & (count <= np.array(_POWERS_OF_TWO))) & (ops.from_dims(rest, like=like) == 0)
    return ops.to_dim(count - ops.astype(is_short, "int64"))


def _is_resized(old: Sequence[Size], new: Sequence[Size]) -> Size:
    """1 if any size changes, and else 0."""
    return dims.minimum(sum(dims.maximum(a - b, b - a) for a, b in zip(old, new, strict=True)), 1)


def _nearest(x: Tensor, axis: int, positions: Tensor, ratio: Tensor, align_corners: bool, half_pixel: bool) -> Tensor:
    source = ops.astype(positions * ratio + (0.5 if align_corners else 0), "int64")
    return ops.take(x, ops.minimum(source, x.shape[axis] - 1), axis=axis)


def _linear(x: Tensor, axis: int, positions: Tensor, ratio: Tensor, align_corners: bool, half_pixel: bool) -> Tensor:
    dtypes.require_dtype("x", x.dtype, dtypes.FLOAT)
    source = ops.maximum((positions + 0.5) * ratio - 0.5, 0) if half_pixel else positions * ratio
    below = ops.floor(source)
    weight = ops.expand_dims(ops.astype(source - below, x.dtype), range(1, x.ndim - axis))
    near, far = (ops.take(x, ops.minimum(ops.astype(below, "int64") + i, x.shape[axis] - 1), axis=axis) for i in (0, 1))
    return near * (1 - weight) + far * weight


def _cubic(x: Tensor, axis: int, positions: Tensor, ratio: Tensor, align_corners: bool, half_pixel: bool) -> Tensor:
    dtypes.require_dtype("x", x.dtype, dtypes.FLOAT)
    source = positions * ratio if align_corners else (positions + 0.5) * ratio - 0.5
    below, terms = ops.floor(source), []
    for tap in (-1, 0, 1, 2):
        d = abs(source - below - tap)
        weight = (
            ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1 if tap in (0, 1) else _CUBIC * (((d - 5) * d + 8) * d - 4)
        )
        pixels = ops.take(x, ops.clip(ops.astype(below, "int64") + tap, 0, x.shape[axis] - 1), axis=axis)
        terms.append(pixels * ops.expand_dims(ops.astype(weight, x.dtype), range(1, x.ndim - axis)))
    return sum(terms[1:], terms[0])


def _interpolation(along: Callable[..., Tensor], ranks: tuple[int, ...], *, is_old: bool) -> Callable[..., Tensor]:
    """The operators from before Paddle 2 use a scale only to find the size."""

    def interpolate(
        x: Data,
        out_size: Dims = (),
        size_tensor: Dims = (),
        scale_tensor: Numbers = (),
        *,
        data_format: Layout = "NCHW",
        out_d: int = 0,
        out_h: int = 0,
        out_w: int = 0,
        scale: Numbers = (),
        interp_method: Unused,
        align_corners: bool = True,
        align_mode: Literal[0, 1] = 1,
        release: Writer,
    ) -> Tensor:
        shape = known_shape("x", x)
        if len(shape) not in ranks:
            raise ModelError(f"x must have rank {' or '.join(map(str, ranks))}, got {x.type}")
        axes = range(1, len(shape) - 1) if data_format.endswith("C") else range(2, len(shape))
        factors = () if size_tensor else scale_tensor or (() if is_old and max(scale, default=0) <= 0 else scale)
        factors = factors * len(axes) if len(factors) == 1 else factors
        if any(factor <= 0 for factor in factors):
            raise ModelError(f"scale must be positive, got {list(factors)}")
        sizes: Sequence[Size] = size_tensor or out_size
        is_scaled = not sizes
        if is_scaled:
            sizes = [
                _scaled(shape[axis], factor, release, x) for axis, factor in zip(axes, factors, strict=bool(factors))
            ]
        sizes, factors = sizes or (out_d, out_h, out_w)[-len(axes) :], () if is_old else factors
        if along is _nearest and is_scaled and factors and not align_corners and set(factors) <= {*_POWERS_OF_TWO}:
            # No position is rounded, so this is the runtimes' own node.
            new, scales = dict(zip(axes, sizes, strict=True)), dict(zip(axes, factors, strict=True))
            return ops.resize(
                x,
                [new.get(axis, size) for axis, size in enumerate(shape)],
                mode="nearest",
                coordinates="asymmetric",
                nearest="floor",
                scales=[float(scales.get(axis, 1)) for axis in range(len(shape))],
            )
        # Whatever the scale, Paddle copies an image that keeps both its sizes.
        resized = _is_resized([shape[axis] for axis in axes], sizes) if factors else 1
        if resized == 0:
            return x
        for axis, size, factor in zip(axes, sizes, factors or [0] * len(axes), strict=True):
            if align_corners:
                ratio = _real(shape[axis] - 1, x) / _real(dims.maximum(size - 1, 1), x)
            else:
                ratio = np.array(1 / factor, np.float32) if factor else _real(shape[axis], x) / _real(size, x)
            # A single output is read from the start of the axis, except in a line or a volume since 3.3.
            if release < (3, 3) or len(axes) == 2:
                ratio = _real(dims.minimum(dims.maximum(size - 1, 0), 1), x) * ratio
            ratio = ratio if resized == 1 else ops.where(ops.from_dims(resized, like=x) == 0, 1, ratio)
            positions = ops.arange(size, dtype="float32", like=x)
            x = along(x, axis, positions, ratio, align_corners, align_mode == 0 and not align_corners)
        return x

    return interpolate


_SLOTS = {"out_size": "OutSize", "size_tensor": "SizeTensor", "scale_tensor": "Scale", "scale": "scale"}
for _name, _along, _ranks in (
    ("nearest_interp", _nearest, (4, 5)),
    ("linear_interp", _linear, (3,)),
    ("bilinear_interp", _linear, (4,)),
    ("trilinear_interp", _linear, (5,)),
    ("bicubic_interp", _cubic, (4,)),
):
    _function = _interpolation(_along, _ranks, is_old=False)
    reads(legacy=f"{_name}_v2", pir=_name, data_format="data_layout", **_SLOTS)(_function)
    reads(legacy=_name, data_format="data_layout", **_SLOTS)(_interpolation(_along, _ranks, is_old=True))
