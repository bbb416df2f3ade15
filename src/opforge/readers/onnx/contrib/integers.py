"""The operators on integers that ONNX Runtime's quantiser and optimiser write.

Products stay products of integers. Any other operator is its float form between a `dequantize` and a `quantize`.
"""

from collections.abc import Callable
from typing import Any

from opforge import ops
from opforge.core.conditions import require_at_least
from opforge.core.dtypes import DType
from opforge.core.errors import ModelError
from opforge.core.graph import Value
from opforge.core.types import Tensor, require_rank
from opforge.ops.quantized.linear import dequantize, dynamic_quantize, quantize
from opforge.ops.quantized.products import matmul_integer
from opforge.ops.reshape import with_shape
from opforge.readers.nodes import traced
from opforge.readers.onnx import elementwise, layers, quantized, reductions
from opforge.readers.onnx.contrib.fused import WINDOW, with_bias
from opforge.readers.onnx.declarations import declared
from opforge.readers.onnx.site import Converter, Site, as_scalar

_UNARY = "X:Q X_scale:F X_zero_point?:Q Y_scale:F Y_zero_point?:Q -> Y:Q"
_BINARY = "A:Q A_scale:F A_zero_point?:Q B:Q B_scale:F B_zero_point?:Q C_scale:F C_zero_point?:Q -> C:Q"


@declared("MatMulIntegerToFloat", "A:Q1 B:Q2 a_scale b_scale a_zero_point?:Q1 b_zero_point?:Q2 bias? -> Y")
def real_product(
    site: Site,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None,
    b_zero_point: Value | None,
    bias: Value | None,
) -> Tensor:
    """The product of the numbers that two tensors of integers stand for."""
    totals = quantized.CONVERTERS["MatMulInteger"](site, a, b, a_zero_point, b_zero_point)
    scale = ops.astype(a_scale, "float32") * ops.astype(b_scale, "float32")
    return with_bias(ops.astype(ops.astype(totals, "float32") * scale, a_scale.dtype), bias)


@declared("DynamicQuantizeMatMul", "A:F B:Q b_scale:F b_zero_point?:Q bias?:F -> Y:F")
def _dynamic_product(
    site: Site, a: Value, b: Value, b_scale: Value, b_zero_point: Value | None, bias: Value | None
) -> Tensor:
    levels, scale, zero_point = dynamic_quantize(a)
    return real_product(site, levels, b, scale, b_scale, zero_point, b_zero_point, bias)


@declared(
    "QGemm",
    "A:Q1 a_scale:F a_zero_point:Q1 B:Q2 b_scale:F b_zero_point:Q2 C?:I y_scale?:F y_zero_point?:Q3 -> Y:A",
    transA=0,
    transB=0,
    alpha=1.0,
)
def _gemm(site: Site, *inputs: Any) -> Tensor:
    a, a_scale, a_zero_point, b, b_scale, b_zero_point, c, y_scale, y_zero_point = inputs
    if (y_scale is None) != (y_zero_point is None):
        raise ModelError("y_scale and y_zero_point must be given together")
    a, b = (_matrix(site, name, x) for name, x in (("A", a), ("B", b)))
    totals = matmul_integer(a, b, as_scalar(a_zero_point), b_zero_point)
    totals = totals if c is None else totals + ops.broadcast_to(c, totals.shape)
    a_scale = as_scalar(a_scale) * site.attrs["alpha"]
    if y_scale is None:
        return ops.astype(totals, "float32") * (a_scale * b_scale)
    return quantized.requantized(totals, (a_scale, b_scale, as_scalar(y_scale)), y_zero_point)


def _matrix(site: Site, name: str, x: Value) -> Tensor:
    require_rank(name, x.type, 2)
    return ops.transpose(x, (1, 0)) if site.attrs[f"trans{name}"] else x


@declared(
    "MatMulNBits",
    "A B:Q scales zero_points?:A g_idx?:I bias? -> Y",
    K=int,
    N=int,
    bits=4,
    block_size=int,
    accuracy_level=0,
    weight_prepacked=0,
)
def _packed_product(
    site: Site, a: Value, b: Value, scales: Value, zero_points: Value | None, groups: Value | None, bias: Value | None
) -> Tensor:
    """Each column of the weights is stored as blocks of `bits`-wide integers, with a scale for each block."""
    # It allows rounding A, and does not ask for it.
    site.attrs.ignore("accuracy_level")
    site.attrs.choice("weight_prepacked", 0)
    if groups is not None:
        raise ModelError("the input g_idx, which ONNX Runtime has deprecated, is not supported")
    depth, columns, size = site.attrs["K"], site.attrs["N"], site.attrs["block_size"]
    bits = site.attrs.choice("bits", 4, 2, 8)
    require_at_least(min(depth, columns, size), 1, "K, N and block_size must be positive")
    blocks = -(-depth // size)

    def unpacked(packed: Value, count: int) -> Tensor:
        """[columns, count]. The lowest bits of a byte come first."""
        if packed.dtype != "uint8":
            raise ModelError(f"packed integers must be uint8, got {packed.dtype}")
        packed = with_shape(packed, (columns, -(-count * bits // 8), 1))
        fields = [ops.bitwise_and(ops.bitwise_right_shift(packed, shift), 2**bits - 1) for shift in range(0, 8, bits)]
        return ops.slice(ops.reshape(ops.concat(fields, 2), (columns, -1)), 0, count, axis=1)

    levels = ops.transpose(ops.slice(unpacked(b, blocks * size), 0, depth, axis=1), (1, 0))
    if zero_points is None:
        offsets = ops.full((columns, blocks), 2 ** (bits - 1), dtype="uint8", like=traced())
    else:
        offsets = zero_points if zero_points.dtype == a.dtype else unpacked(zero_points, blocks)
    scales, offsets = (ops.transpose(with_shape(x, (columns, blocks)), (1, 0)) for x in (scales, offsets))
    if offsets.dtype == levels.dtype:
        weights = dequantize(levels, scales, offsets, axis=0, block_size=size)
    else:
        chosen = ops.arange(depth, like=traced()) // size
        steps = ops.astype(levels, a.dtype) - ops.gather(ops.astype(offsets, a.dtype), chosen)
        weights = steps * ops.gather(scales, chosen)
    return with_bias(ops.matmul(a, weights), bias)


def _parameters(scale: Value, zero_point: Value | None, dtype: DType) -> tuple[Tensor, Tensor]:
    return as_scalar(scale), ops.zeros((), dtype=dtype, like=traced()) if zero_point is None else as_scalar(zero_point)


def _real(x: Value, scale: Value, zero_point: Value | None) -> Tensor:
    return dequantize(x, *_parameters(scale, zero_point, x.dtype))


def _on_real_numbers(convert: Converter) -> Converter:
    """For inputs that are a tensor, a scale and a zero point for each operand, then those two for the result."""

    def converter(site: Site, *inputs: Any) -> Tensor:
        *operands, scale, zero_point = inputs
        reals = [_real(*operands[start : start + 3]) for start in range(0, len(operands), 3)]
        return quantize(convert(site, *reals), *_parameters(scale, zero_point, operands[0].dtype))

    return converter


def _in_either_layout(convert: Converter, default: int = 0) -> Converter:
    """`convert` takes an image with its channels on axis 1."""

    def converter(site: Site, x: Value, *others: Value | None) -> Tensor:
        if not site.attrs.get("channels_last", default):
            return convert(site, x, *others)
        return ops.moveaxis(convert(site, ops.moveaxis(x, -1, 1), *others), 1, -1)

    return converter


def _softmax(site: Site, x: Value) -> Tensor:
    return reductions.CONVERTERS["Softmax"](site._replace(opset=site.attrs["opset"]), x)


@declared("QLinearConcat", "Y_scale:F Y_zero_point:Q inputs*:A -> Y:Q", axis=int)
def _concat(site: Site, scale: Value, zero_point: Value, *inputs: Value) -> Tensor:
    if len(inputs) % 3:
        raise ModelError("each tensor must be followed by its scale and its zero point")
    join = _on_real_numbers(lambda site, *parts: ops.concat(parts, site.attrs["axis"]))
    return join(site, *inputs, scale, zero_point)


@declared(
    "QLinearWhere",
    "condition:B X:Q x_scale:F x_zero_point:Q Y:Q y_scale:F y_zero_point:Q z_scale:F z_zero_point:Q -> Z:Q",
)
def _where(site: Site, condition: Value, *inputs: Value) -> Tensor:
    return _on_real_numbers(lambda site, x, y: ops.where(condition, x, y))(site, *inputs)


def _pool(name: str) -> Callable[..., Tensor]:
    return _in_either_layout(_on_real_numbers(layers.CONVERTERS[name]))


declared("QLinearAdd", _BINARY)(_on_real_numbers(elementwise.CONVERTERS["Add"]))
declared("QLinearMul", _BINARY)(_on_real_numbers(elementwise.CONVERTERS["Mul"]))
declared("QLinearLeakyRelu", _UNARY, alpha=0.01)(_on_real_numbers(elementwise.CONVERTERS["LeakyRelu"]))
declared("QLinearSigmoid", _UNARY)(_on_real_numbers(elementwise.CONVERTERS["Sigmoid"]))
declared("QLinearSoftmax", _UNARY, axis=-1, opset=int)(_on_real_numbers(_softmax))
declared("QLinearGlobalAveragePool", _UNARY, channels_last=0)(_pool("GlobalAveragePool"))
declared("QLinearAveragePool", _UNARY, **WINDOW, ceil_mode=0, count_include_pad=0, channels_last=0)(
    _pool("AveragePool")
)
declared("NhwcMaxPool", "x:Q -> y:Q", **WINDOW, dilations=list[int], ceil_mode=0)(
    _in_either_layout(layers.CONVERTERS["MaxPool"], default=1)
)
declared(
    "QLinearConv",
    "x:Q1 x_scale:F x_zero_point:Q1 w:Q2 w_scale:F w_zero_point:Q2 y_scale:F y_zero_point:Q3 B?:I -> y:Q3",
    **WINDOW,
    dilations=list[int],
    group=1,
    channels_last=0,
)(_in_either_layout(quantized.CONVERTERS["QLinearConv"]))
declared("QuantizeLinear", "x y_scale y_zero_point?:W -> y:W", axis=int)(quantized.CONVERTERS["QuantizeLinear"])
declared("DequantizeLinear", "x:W x_scale x_zero_point?:W -> y", axis=int)(quantized.CONVERTERS["DequantizeLinear"])
