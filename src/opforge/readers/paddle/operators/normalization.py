"""Normalisation layers."""

from opforge import ops
from opforge.core import dims
from opforge.core.dims import Size
from opforge.core.errors import ModelError
from opforge.core.types import Tensor, check_axis, known_shape
from opforge.readers.paddle.arguments import Data, Operand
from opforge.readers.paddle.operators.layouts import Layout, channels_first
from opforge.readers.paddle.table import reads


@reads(
    "batch_norm",
    pir="batch_norm_",
    results="Y MeanOut VarianceOut SavedMean SavedVariance ReserveSpace",
    momentum="MomentumTensor momentum",
    data_format="data_layout",
)
def batch_norm(
    x: Data,
    mean: Operand,
    variance: Operand,
    scale: Data = None,
    bias: Data = None,
    *,
    is_test: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: Layout = "NCHW",
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
) -> tuple[Tensor, ...]:
    statistics = running = [mean, variance]
    count: Size | None = None
    if not use_global_stats and (trainable_statistics or not is_test):
        rank = len(known_shape("batch_norm", x))
        others = [axis for axis in range(rank) if axis != (rank - 1 if data_format.endswith("C") else 1)]
        count = dims.product([x.shape[axis] for axis in others])
        statistics = [ops.mean(x, others), ops.mean(ops.square(x - ops.mean(x, others, keepdims=True)), others)]
        running = [old * momentum + new * (1 - momentum) for old, new in zip(running, statistics, strict=True)]
    weights = ops.ones_like(mean) if scale is None else scale, ops.zeros_like(mean) if bias is None else bias
    # A half-precision model keeps these four in float32.
    per_channel = [ops.astype(vector, mean.dtype) for vector in (*statistics, *weights)]
    y = channels_first(
        lambda x: ops.batch_norm(x, *per_channel, epsilon=epsilon), ops.astype(x, mean.dtype), data_format
    )
    y = ops.astype(y, x.dtype)
    if count is not None and dims.bounds(count)[0] <= 1:
        # A batch with one value for each channel passes through, and leaves the running statistics as they are.
        is_single = ops.from_dims(count, like=x) == 1
        y, *running = (ops.where(is_single, *pair) for pair in zip((x, mean, variance), (y, *running), strict=True))
    return y, *running


@reads("layer_norm", results="Y Mean Variance", gradient="x scale bias Mean Variance Y@GRAD")
def layer_norm(
    x: Data, scale: Data = None, bias: Data = None, *, epsilon: float = 1e-5, begin_norm_axis: int = 1
) -> Tensor:
    """`scale` and `bias` are flat, however many axes they span."""
    shape = known_shape("layer_norm", x)
    spanned = shape[check_axis("begin_norm_axis", begin_norm_axis, len(shape)) :]
    scale, bias = (None if v is None else ops.reshape(v, spanned, allowzero=True) for v in (scale, bias))
    return ops.astype(ops.layer_norm(x, scale, bias, axis=begin_norm_axis, epsilon=epsilon), x.dtype)


def _by_channel(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    trailing = range(1, x.ndim - 1)
    y = x if scale is None else x * ops.expand_dims(scale, trailing)
    return ops.astype(y if bias is None else y + ops.expand_dims(bias, trailing), x.dtype)


@reads("instance_norm", results="Y SavedMean SavedVariance")
def instance_norm(x: Data, scale: Data = None, bias: Data = None, *, epsilon: float = 1e-5) -> Tensor:
    y = ops.layer_norm(ops.expand_dims(x, 2) if x.ndim == 2 else x, axis=2, epsilon=epsilon)
    return _by_channel(ops.squeeze(y, 2) if x.ndim == 2 else y, scale, bias)


@reads("group_norm", results="Y Mean Variance", data_format="data_layout")
def group_norm(
    x: Data, scale: Data = None, bias: Data = None, *, epsilon: float = 1e-5, groups: int, data_format: Layout = "NCHW"
) -> Tensor:
    if groups < 1:
        raise ModelError(f"groups must be positive, got {groups}")

    def normalized(x: Tensor) -> Tensor:
        rows, channels, *spatial = known_shape("group_norm", x)
        grouped = ops.reshape(x, (rows, groups, channels // groups, *spatial), allowzero=True)
        y = ops.reshape(ops.layer_norm(grouped, axis=2, epsilon=epsilon), x.shape, allowzero=True)
        return _by_channel(y, scale, bias)

    return channels_first(normalized, x, data_format)
