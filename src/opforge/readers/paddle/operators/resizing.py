"""Resizing images. Positions are computed in float32, as Paddle does, so that they round the same way."""

from collections.abc import Callable, Sequence
from typing import Literal

from opforge import ops
from opforge.core import dims, dtypes
from opforge.core.dims import Size
from opforge.core.errors import ModelError
from opforge.core.types import Tensor, require_rank
from opforge.readers.paddle.arguments import Data, Dims, Numbers, Unused
from opforge.readers.paddle.operators.layouts import Layout
from opforge.readers.paddle.table import reads


def _real(size: Size, like: Tensor) -> Tensor:
    return ops.astype(ops.from_dims(size, like=like), "float32")


def _scaled(size: Size, factor: float, like: Tensor) -> Size:
    return size * int(factor) if factor == int(factor) else ops.to_dim(ops.astype(_real(size, like) * factor, "int64"))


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


def _interpolation(along: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def interpolate(
        x: Data,
        out_size: Dims = (),
        size_tensor: Dims = (),
        scale_tensor: Numbers = (),
        *,
        data_format: Layout = "NCHW",
        out_d: Unused,
        out_h: int = 0,
        out_w: int = 0,
        scale: Numbers = (),
        interp_method: Unused,
        align_corners: bool = True,
        align_mode: Literal[0, 1] = 1,
    ) -> Tensor:
        shape, axes = require_rank("x", x.type, 4), (1, 2) if data_format.endswith("C") else (2, 3)
        factors = () if size_tensor else scale_tensor or scale
        factors = factors * 2 if len(factors) == 1 else factors
        if any(factor <= 0 for factor in factors):
            raise ModelError(f"scale must be positive, got {list(factors)}")
        sizes: Sequence[Size] = size_tensor or out_size
        if not sizes:
            sizes = [_scaled(shape[axis], factor, x) for axis, factor in zip(axes, factors, strict=bool(factors))]
        for axis, size, factor in zip(axes, sizes or (out_h, out_w), factors or (0, 0), strict=True):
            if align_corners:
                ratio = _real(shape[axis] - 1, x) / _real(dims.maximum(size - 1, 1), x)
            else:
                ratio = 1 / factor if factor else _real(shape[axis], x) / _real(size, x)
            # A single output is read from the start of the axis.
            ratio = _real(dims.minimum(dims.maximum(size - 1, 0), 1), x) * ratio
            positions = ops.arange(size, dtype="float32", like=x)
            x = along(x, axis, positions, ratio, align_corners, align_mode == 0 and not align_corners)
        return x

    return interpolate


for _name, _along in (("nearest_interp", _nearest), ("bilinear_interp", _linear)):
    reads(
        legacy=f"{_name}_v2",
        pir=_name,
        out_size="OutSize",
        size_tensor="SizeTensor",
        scale_tensor="Scale",
        scale="scale",
        data_format="data_layout",
    )(_interpolation(_along))
