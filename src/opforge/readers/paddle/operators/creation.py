"""Operators that make a tensor from constants and sizes."""

import math
from typing import Any

import numpy as np

from opforge import ops
from opforge.core import dims, dtypes
from opforge.core.errors import ModelError
from opforge.core.folding import entries_of
from opforge.core.tracer import Tracer
from opforge.core.types import Tensor, known_shape
from opforge.readers.limits import check_shape
from opforge.readers.nodes import traced
from opforge.readers.paddle.arguments import (
    Data,
    DataList,
    Dims,
    ElementType,
    Ints,
    Numbers,
    Operand,
    Scalar,
    Unused,
    Writer,
)
from opforge.readers.paddle.operators.arithmetic import as_element
from opforge.readers.paddle.table import reads

_FLOAT32, _INT64 = np.dtype(np.float32), np.dtype(np.int64)


@reads("assign", legacy="share_data rnn_memory_helper", pir="share_data_")
def assign(x: Data, *, dtype: Unused) -> Tensor:
    return x


@reads(legacy="fill_constant", value="ValueTensor value", shape="ShapeTensor ShapeTensorList shape")
@reads(pir="full full_with_tensor")
def full(
    value: Scalar = 0, shape: Dims = (), *, dtype: ElementType = _FLOAT32, str_value: str = "", release: Writer
) -> Tensor:
    """A legacy `value` is a float32, so a better one is also there as text, which 2.6 reads as a float64."""
    if str_value and not isinstance(value, Tracer):
        value = int(str_value) if release < (2, 6) and str_value.lstrip("-").isdigit() else float(str_value)
    check_shape("shape", shape)
    return ops.full(shape, as_element(value, dtype), dtype=dtype, like=traced())


@reads(legacy="fill_any_like fill_zeros_like", pir="full_like")
def full_like(x: Operand, value: Scalar = 0, *, dtype: ElementType = None) -> Tensor:
    dtype = x.dtype if dtype is None else dtype
    return ops.full_like(x, as_element(value, dtype), dtype=dtype)


@reads(legacy="fill_constant_batch_size_like", pir="full_batch_size_like", x="Input")
def full_batch_size_like(
    x: Operand,
    *,
    shape: Ints,
    dtype: ElementType = _FLOAT32,
    value: float = 0,
    str_value: str = "",
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    release: Writer,
) -> Tensor:
    sizes: list[dims.Size] = list(shape)
    sizes[output_dim_idx] = known_shape("Input", x)[input_dim_idx]
    return full(value, sizes, dtype=dtype, str_value=str_value, release=release)


@reads(pir="full_int_array")
def full_int_array(*, value: Ints, dtype: ElementType = _INT64) -> Tensor:
    return np.array(value, dtype)


@reads("assign_value", pir="assign_value_", output="Output")
def assign_value(
    output: Unused,
    *,
    shape: Ints,
    dtype: ElementType,
    values: Numbers = (),
    bool_values: Numbers = (),
    fp32_values: Numbers = (),
    fp64_values: Numbers = (),
    int32_values: Numbers = (),
    int64_values: Numbers = (),
) -> Tensor:
    check_shape("shape", shape)
    given = values or bool_values or fp32_values or fp64_values or int32_values or int64_values
    if len(given) != math.prod(shape):
        raise ModelError(f"{len(given)} values do not fill the shape {list(shape)}")
    return np.array(given, dtype).reshape(shape)


@reads("shape", x="Input")
def shape32(x: Operand) -> Tensor:
    return ops.astype(ops.shape_of(x), "int32")


@reads(pir="shape64")
def shape64(x: Operand) -> Tensor:
    return ops.shape_of(x)


@reads(legacy="size", pir="numel", x="Input")
def numel(x: Operand) -> Tensor:
    return ops.prod(ops.shape_of(x))


@reads(legacy="range", pir="arange")
def arange(start: Operand, end: Operand, step: Operand, *, dtype: ElementType = None) -> Tensor:
    dtype = start.dtype if dtype is None else dtype
    start, end, step = (ops.reshape(ops.astype(bound, dtype), ()) for bound in (start, end, step))
    if dtypes.is_integer(dtype):
        count: Any = -((start - end) // step)
    else:
        count = ops.astype(ops.ceil((end - start) / step), "int64")
    positions = ops.astype(ops.arange(ops.to_dim(ops.maximum(count, 0)), like=start), dtype)
    known = entries_of(start), entries_of(step)
    return positions if [None if k is None else k.item() for k in known] == [0, 1] else positions * step + start


@reads("linspace", number="Num")
def linspace(start: Operand, stop: Operand, number: Dims, *, dtype: ElementType = _FLOAT32) -> Tensor:
    """Each half counts from its own end, so both ends are exact."""
    (count,) = number
    check_shape("number", number)
    # Paddle computes in float64, which OpenVINO lacks. Constants are folded before it sees them.
    is_known = isinstance(count, int) and start.constant is not None and stop.constant is not None
    wide = "float32" if dtype == _FLOAT32 and not is_known else "float64"
    start, stop = (ops.astype(ops.astype(ops.reshape(end, ()), dtype), wide) for end in (start, stop))
    gaps = ops.astype(ops.from_dims(dims.maximum(count - 1, 1), like=start), wide)
    step, positions = (stop - start) / gaps, ops.arange(count, like=start)
    real = ops.astype(positions, wide)
    is_early = positions < dims.maximum(count // 2, 1)
    return ops.astype(ops.where(is_early, start + step * real, stop - step * (gaps - real)), dtype)


@reads("meshgrid", inputs="X")
def meshgrid(inputs: DataList) -> list[Tensor]:
    if any(len(known_shape("meshgrid", x)) > 1 for x in inputs):
        raise ModelError("each input must be a vector or a scalar")
    shape = [x.size for x in inputs]
    check_shape("the grid", shape)
    lines = [ops.reshape(x, (x.size, *[1] * (len(shape) - 1 - axis)), allowzero=True) for axis, x in enumerate(inputs)]
    return [ops.broadcast_to(line, shape) for line in lines]


@reads("sequence_mask", results="Y", max_len="MaxLenTensor maxlen")
def sequence_mask(x: Operand, max_len: Dims = (-1,), *, out_dtype: ElementType) -> Tensor:
    """A negative `max_len` stands for the longest length."""
    (steps,) = max_len
    if isinstance(steps, int) and steps < 0:
        steps = ops.to_dim(ops.max(ops.pad(ops.reshape(x, (x.size,), allowzero=True), [(0, 1)])))
    return ops.astype(ops.arange(steps, like=x) < ops.expand_dims(x, -1), out_dtype)
