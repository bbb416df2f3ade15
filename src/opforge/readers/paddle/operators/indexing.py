"""Slices, look-ups by index, padding and masks."""

from collections.abc import Sequence
from typing import Any, Literal

from opforge import ops
from opforge.core import dims
from opforge.core.errors import ModelError
from opforge.core.tracer import Tracer
from opforge.core.types import Tensor, check_axes, known_shape
from opforge.readers.paddle.arguments import Data, Dims, ElementType, Ints, Operand, Scalar, Sizes, Unused
from opforge.readers.paddle.table import reads

# Exporters write an open end as the largest int32, or more.
_OPEN_END = 2**31 - 1
_BOUNDS = {name.lower(): f"{name}Tensor {name}TensorList {name.lower()}" for name in ("Starts", "Ends", "Strides")}
_NO_PADDING = -1
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _bound(bound: Any, size: dims.Size, step: int) -> Any:
    if not isinstance(bound, Tracer):
        is_open = isinstance(bound, int) and abs(bound) >= _OPEN_END
        return bound * 2**32 if is_open else bound
    if step < 0:
        raise ModelError("a backward slice needs bounds that do not depend on data")
    return ops.to_dim(ops.clip(ops.where(bound < 0, bound + size, bound), 0, size))


def _sliced(x: Tensor, axes: Ints, starts: Sizes, ends: Sizes, steps: Sequence[int], dropped: Ints) -> Tensor:
    shape = known_shape("slice", x)
    axes, dropped = check_axes("axes", axes, len(shape)), check_axes("decrease_axis", dropped, len(shape))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if axis in dropped and (isinstance(start, Tracer) or start == -1):
            # `x[i]` is written as i:i+1, which for i = -1 is not an empty slice.
            x = ops.take(x, ops.reshape(start, (1,)) if isinstance(start, Tracer) else [start], axis=axis)
        else:
            x = ops.slice(x, _bound(start, shape[axis], step), _bound(end, shape[axis], step), step, axis=axis)
    return ops.squeeze(x, dropped) if dropped else x


@reads("slice", x="Input", gradient="x Out@GRAD starts ends", **_BOUNDS)
def slice_(x: Data, starts: Sizes, ends: Sizes, *, axes: Ints, decrease_axis: Ints = ()) -> Tensor:
    return _sliced(x, axes, starts, ends, [1] * len(axes), decrease_axis)


@reads(pir="strided_slice")
def strided_slice(x: Data, starts: Sizes, ends: Sizes, strides: Ints, *, axes: Ints) -> Tensor:
    return _sliced(x, axes, starts, ends, strides, ())


@reads(legacy="strided_slice", x="Input", **_BOUNDS)
def legacy_strided_slice(
    x: Data, starts: Sizes, ends: Sizes, strides: Ints, *, axes: Ints, decrease_axis: Ints = ()
) -> Tensor:
    """Going backwards, an end of -1 lies before the first element, not at the last."""
    pairs = zip(ends, strides, strict=True)
    ends = [-_OPEN_END if step < 0 and isinstance(end, int) and end == -1 else end for end, step in pairs]
    return _sliced(x, axes, starts, ends, strides, decrease_axis)


def non_negative(indices: Tensor, size: dims.Size) -> Tensor:
    """`indices` with those below 0, which Paddle refuses and we would count from the end, moved out of range."""
    return ops.where(indices < 0, indices - size, indices)


@reads("gather", gradient="x index Out@GRAD axis")
def gather(x: Data, index: Operand, axis: int = 0, *, overwrite: Unused) -> Tensor:
    """A column of indices is a list. `overwrite` let old versions assume that no index repeats."""
    return ops.take(x, ops.squeeze(index, 1) if index.ndim == 2 else index, axis=axis)


@reads("index_select", axis="dim", gradient="x index Out@GRAD")
def index_select(x: Data, index: Operand, *, axis: int = 0) -> Tensor:
    return gather(x, index, axis, overwrite=None)


@reads("gather_nd")
def gather_nd(x: Data, index: Operand) -> Tensor:
    return ops.gather_nd(x, index)


@reads("take_along_axis", results="Result", x="Input")
def take_along_axis(x: Data, index: Operand, *, axis: int) -> Tensor:
    return ops.take_along_axis(x, index, axis)


@reads(legacy="lookup_table_v2", pir="embedding", table="W", gradient="ids table Out@GRAD")
def embedding(ids: Operand, table: Data, *, padding_idx: int = _NO_PADDING) -> Tensor:
    rows = ops.take(table, non_negative(ids, known_shape("embedding", table)[0]), axis=0)
    return rows if padding_idx == _NO_PADDING else ops.where(ops.expand_dims(ids == padding_idx, -1), 0, rows)


@reads(legacy="lookup_table", table="W", gradient="ids table Out@GRAD")
def embedding_of_column(ids: Operand, table: Data, *, padding_idx: int = _NO_PADDING) -> Tensor:
    return embedding(ops.squeeze(ids, -1), table, padding_idx=padding_idx)


@reads(legacy="one_hot_v2", pir="one_hot", num_classes="depth_tensor depth")
def one_hot(
    x: Operand, num_classes: Dims, *, dtype: ElementType = "float32", allow_out_of_range: bool = False
) -> Tensor:
    (count,) = num_classes
    classes = ops.arange(count, like=x)
    # Looking the classes up is what refuses one that is out of range.
    x = x if allow_out_of_range else ops.take(classes, non_negative(x, count), axis=0)
    return ops.astype(ops.expand_dims(x, -1) == classes, dtype)


def _pairs(paddings: Sequence[dims.Size]) -> list[tuple[dims.Size, dims.Size]]:
    return list(zip(paddings[::2], paddings[1::2], strict=True))


@reads("pad")
def pad(x: Data, pad_value: Scalar = 0, *, paddings: Ints) -> Tensor:
    return ops.pad(x, _pairs(paddings), value=pad_value)


@reads("pad3d", pad_value="value")
def pad3d(
    x: Data,
    paddings: Dims,
    *,
    mode: Literal["constant", "reflect", "replicate", "circular"] = "constant",
    pad_value: float = 0,
    data_format: Literal["NCDHW", "NDHWC"] = "NCDHW",
) -> Tensor:
    """`paddings` start from the last spatial axis."""
    widths = [(0, 0), *_pairs(paddings)[::-1]]
    widths.insert(1 if data_format == "NCDHW" else len(widths), (0, 0))
    return ops.pad(x, widths, mode=_PAD_MODES[mode], value=pad_value)


@reads(legacy="tril_triu")
@reads(pir="triu")
def triangle(x: Data, *, diagonal: int = 0, lower: bool = False) -> Tensor:
    rows, columns = known_shape("triangle", x)[-2:]
    offset = ops.arange(columns, like=x) - ops.expand_dims(ops.arange(rows, like=x), 1)
    return ops.where(offset <= diagonal if lower else offset >= diagonal, x, False)


@reads(pir="tril")
def lower_triangle(x: Data, *, diagonal: int = 0) -> Tensor:
    return triangle(x, diagonal=diagonal, lower=True)
