"""Functions of one tensor. Those with kinks at which Paddle's gradient is not ours have no `_grad` operator here."""

from collections.abc import Callable
from typing import Literal

from opforge import ops
from opforge.core import dtypes
from opforge.core.errors import ModelError
from opforge.core.graph import Value
from opforge.core.types import Tensor, known_shape
from opforge.readers.paddle.arguments import Data, Operand, Unused, Writer
from opforge.readers.paddle.operators.layouts import along_axis
from opforge.readers.paddle.table import reads

_FROM_INPUT, _FROM_OUTPUT, _FROM_BOTH = "x Out@GRAD", "Out Out@GRAD", "x Out Out@GRAD"


def _unary(function: Callable[[Tensor], Tensor], accepts: tuple[str, ...]) -> Callable[..., Tensor]:
    def unary(x: Data) -> Tensor:
        # Our functions would compute integers in float64, where Paddle takes float32 or refuses.
        dtypes.require_dtype("x", x.dtype, accepts)
        return function(x)

    return unary


def _on_reals(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(ops.astype(x, "float32") if dtypes.is_integer(x.dtype) else x)


for _name, _function, _gradient in (
    ("cos", ops.cos, _FROM_INPUT),
    ("erf", ops.erf, _FROM_INPUT),
    ("logsigmoid", lambda x: -ops.softplus(-x), ""),
    ("reciprocal", lambda x: 1 / x, _FROM_OUTPUT),
    ("rsqrt", lambda x: 1 / ops.sqrt(x), _FROM_OUTPUT),
    ("sigmoid", ops.sigmoid, _FROM_OUTPUT),
    ("silu", ops.silu, _FROM_BOTH),
    ("sin", ops.sin, _FROM_INPUT),
    ("softsign", ops.softsign, ""),
    ("sqrt", ops.sqrt, _FROM_OUTPUT),
    ("tanh", ops.tanh, _FROM_OUTPUT),
    ("tanh_shrink", lambda x: x - ops.tanh(x), ""),
):
    reads(_name, gradient=_gradient)(_unary(_function, dtypes.FLOAT))

for _name, _function, _gradient in (
    ("abs", ops.abs, _FROM_INPUT),
    ("ceil", lambda x: x if dtypes.is_integer(x.dtype) else ops.ceil(x), ""),
    ("floor", lambda x: x if dtypes.is_integer(x.dtype) else ops.floor(x), ""),
    ("exp", _on_reals(ops.exp), _FROM_OUTPUT),
    ("log", _on_reals(ops.log), _FROM_INPUT),
    ("relu", ops.relu, _FROM_OUTPUT),
    ("sign", ops.sign, ""),
    ("square", ops.square, _FROM_INPUT),
):
    reads(_name, gradient=_gradient)(_unary(_function, dtypes.REAL))

for _name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "sinh", "tan"):
    reads(_name)(_unary(getattr(ops, _name), dtypes.FLOAT))

for _name in ("expm1", "log10", "log1p", "log2"):
    reads(_name)(_unary(_on_reals(getattr(ops, _name)), dtypes.REAL))

for _name in ("isfinite", "isinf", "isnan"):
    reads(legacy=f"{_name}_v2", pir=_name)(_unary(_on_reals(getattr(ops, _name)), dtypes.REAL))


@reads("round")
def round_(x: Data, *, decimals: Literal[0] = 0, release: Writer) -> Tensor:
    """Halves go to the even neighbour since 3.1, and away from 0 before."""
    if dtypes.is_integer(x.dtype):
        return x
    return ops.round(x) if release >= (3, 1) else rounded_away(x)


def rounded_away(x: Tensor) -> Tensor:
    size = abs(x)
    whole = ops.floor(size)
    return ops.sign(x) * ops.where(size - whole >= 0.5, whole + 1, whole)


@reads("relu6")
def relu6(x: Data, *, threshold: float = 6) -> Tensor:
    return ops.clip(x, 0, threshold)


@reads(legacy="brelu", pir="hardtanh")
def hardtanh(x: Data, *, t_min: float = 0, t_max: float = 24) -> Tensor:
    return ops.clip(x, t_min, t_max)


@reads("softshrink", threshold="lambda")
def soft_shrink(x: Data, *, threshold: float = 0.5) -> Tensor:
    return x - ops.clip(x, -threshold, threshold)


@reads("thresholded_relu")
def thresholded_relu(x: Data, *, threshold: float = 1, value: float = 0) -> Tensor:
    return ops.where(x > threshold, x, value)


@reads("leaky_relu", negative_slope="alpha", gradient=_FROM_INPUT)
def leaky_relu(x: Data, *, negative_slope: float = 0.02) -> Tensor:
    """At 0 Paddle's gradient is that of the positive side, and `ops.leaky_relu`'s that of the negative."""
    if isinstance(x, Value):
        # It is not being differentiated, and the runtimes have a node for this.
        return ops.leaky_relu(x, slope=negative_slope)
    return ops.where(x < 0, x * negative_slope, x)


@reads("prelu")
def prelu(
    x: Data,
    alpha: Operand,
    *,
    data_format: Literal["NC", "NCL", "NCHW", "NCDHW", "NLC", "NHWC", "NDHWC"] = "NCHW",
    mode: Literal["all", "channel", "element"] = "all",
) -> Tensor:
    shape = known_shape("prelu", x)
    trailing = len(shape) - 2 if data_format.startswith("NC") else 0
    layouts = {"all": (), "channel": (-1, *[1] * trailing), "element": shape[1:]}
    return ops.leaky_relu(x, slope=ops.reshape(alpha, layouts[mode], allowzero=True))


@reads("elu", gradient=_FROM_BOTH)
def elu(x: Data, *, alpha: float = 1) -> Tensor:
    return ops.elu(x, alpha=alpha)


@reads("celu")
def celu(x: Data, *, alpha: float = 1) -> Tensor:
    if alpha <= 0:
        raise ModelError(f"alpha={alpha} is not supported, only a positive one")
    return ops.elu(x / alpha) * alpha


@reads("selu")
def selu(x: Data, *, scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772) -> Tensor:
    return ops.elu(x, alpha=alpha, scale=scale)


@reads("gelu", gradient=_FROM_INPUT)
def gelu(x: Data, *, approximate: bool = False) -> Tensor:
    return ops.gelu(x, approximate=approximate)


@reads("swish", gradient=_FROM_INPUT)
def swish(x: Data, *, beta: float = 1) -> Tensor:
    return ops.silu(x) if beta == 1 else x * ops.sigmoid(x * beta)


@reads("softplus", gradient=_FROM_INPUT)
def softplus(x: Data, *, beta: float = 1, threshold: float = 20) -> Tensor:
    return ops.where(x * beta > threshold, x, ops.softplus(x * beta) / beta)


@reads("mish", lambda_="threshold")
def mish(x: Data, *, lambda_: float = 20) -> Tensor:
    # From 20 on, the tanh is 1 with or without the threshold.
    return ops.mish(x) if lambda_ >= 20 else x * ops.tanh(softplus(x, threshold=lambda_))


@reads(legacy="hard_sigmoid", pir="hardsigmoid")
def hard_sigmoid(x: Data, *, slope: float = 0.2, offset: float = 0.5) -> Tensor:
    return ops.hard_sigmoid(x, slope=slope, offset=offset)


@reads(legacy="hard_swish", pir="hardswish")
def hard_swish(x: Data, *, threshold: float = 6, scale: float = 6, offset: float = 3) -> Tensor:
    if (threshold, scale, offset) == (6, 6, 3):
        return ops.hard_swish(x)
    return x * ops.clip(x + offset, 0, threshold) / scale


@reads("softmax", gradient=_FROM_OUTPUT)
def softmax(x: Data, *, axis: int = -1, data_format: Unused) -> Tensor:
    return along_axis(ops.softmax, x, axis)


@reads("log_softmax", gradient=_FROM_OUTPUT)
def log_softmax(x: Data, *, axis: int = -1) -> Tensor:
    return along_axis(ops.log_softmax, x, axis)


@reads("dropout", results="Out Mask", seed_tensor="Seed", p="dropout_prob", mode="dropout_implementation")
def dropout(
    x: Data,
    seed_tensor: Unused,
    p: float = 0.5,
    *,
    is_test: bool = False,
    mode: Literal["downgrade_in_infer", "upscale_in_train"] = "downgrade_in_infer",
    seed: Unused,
    fix_seed: Unused,
) -> Tensor:
    if p and not is_test:
        raise ModelError("random dropout is not supported; export the model in eval mode")
    return x * (1 - p) if p and mode == "downgrade_in_infer" else x
