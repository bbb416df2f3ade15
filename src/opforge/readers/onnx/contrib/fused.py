"""Products, convolutions and activations that ONNX Runtime's optimiser has joined, taken apart again."""

import inspect
from collections.abc import Callable
from typing import Any

from opforge import ops
from opforge.core.errors import ModelError
from opforge.core.graph import Value
from opforge.core.types import Tensor, known_shape
from opforge.readers.onnx import elementwise, layers
from opforge.readers.onnx.declarations import declared
from opforge.readers.onnx.site import Site, require_shape

WINDOW: dict[str, Any] = {"auto_pad": "NOTSET", "kernel_shape": list[int], "pads": list[int], "strides": list[int]}
# Each takes x, then the parameters that a node gives it, under ONNX's names for them.
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    **elementwise.ACTIVATIONS,
    "": lambda x: x,
    "Clip": lambda x, min, max: ops.clip(x, min, max),
    "HardSwish": lambda x, alpha, beta: x * ops.hard_sigmoid(x, slope=alpha, offset=beta),
    "ParametricSoftplus": lambda x, alpha, beta: ops.softplus(x * beta) * alpha,
    "ScaledTanh": lambda x, alpha, beta: ops.tanh(x * beta) * alpha,
    "Selu": lambda x, alpha, gamma: ops.elu(x, alpha=alpha, scale=gamma),
}


def with_bias(x: Tensor, bias: Value | None) -> Tensor:
    """`x` plus a vector along its last axis."""
    if bias is None:
        return x
    if x.shape is not None:
        require_shape("the bias", bias, x.shape[-1:])
    return x + bias


def _activation(site: Site) -> tuple[Callable[..., Tensor], list[str]]:
    """The function, and the names of its parameters."""
    function = _ACTIVATIONS[site.attrs.choice("activation", *sorted(_ACTIVATIONS))]
    return function, list(inspect.signature(function).parameters)[1:]


@declared(
    "FusedConv", "X W B? Z? -> Y", **WINDOW, dilations=list[int], group=1, activation=str, activation_params=list[float]
)
def _conv(site: Site, x: Value, w: Value, bias: Value | None, z: Value | None) -> Tensor:
    y = ops.conv(x, w, bias, **layers.filter_arguments(site, w))
    if z is not None:
        require_shape("Z", z, y.shape)
        y = y + z
    (function, names), given = _activation(site), site.attrs.get("activation_params", ())
    if len(given) != len(names):
        raise ModelError(f"activation_params must have {len(names)} entries for this activation, got {len(given)}")
    return function(y, *given)


@declared(
    "FusedGemm",
    "A B C? -> Y",
    transA=0,
    transB=0,
    alpha=1.0,
    beta=1.0,
    activation=str,
    activation_alpha=float,
    activation_beta=float,
    activation_gamma=float,
)
def _gemm(site: Site, a: Value, b: Value, c: Value | None) -> Tensor:
    function, names = _activation(site)
    return function(layers.CONVERTERS["Gemm"](site, a, b, c), *[site.attrs[f"activation_{name}"] for name in names])


@declared("TransposeMatMul", "A B -> Y", alpha=1.0, transA=0, transB=0)
@declared("FusedMatMul", "A B -> Y", alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0)
def _matmul(site: Site, a: Tensor, b: Tensor) -> Tensor:
    def arranged(name: str, x: Tensor) -> Tensor:
        if site.attrs.get(f"transBatch{name}"):
            ranks = [len(known_shape(f"transBatch{name}", operand)) for operand in (a, b)]
            if min(ranks) < 3 or ranks[0] != ranks[1]:
                raise ModelError(f"transBatch{name} needs two inputs of one rank, 3 or more, got ranks {ranks}")
            x = ops.moveaxis(x, 0, -2)
        return ops.matrix_transpose(x) if site.attrs[f"trans{name}"] and x.ndim != 1 else x

    y, alpha = ops.matmul(arranged("A", a), arranged("B", b)), site.attrs["alpha"]
    return y if alpha == 1 else y * alpha


@declared("Gelu", "X -> Y")
@declared("BiasGelu", "A B -> C")
def _gelu(site: Site, x: Value, bias: Value | None = None) -> Tensor:
    return ops.gelu(with_bias(x, bias))


@declared("FastGelu", "X bias? -> Y")
def _fast_gelu(site: Site, x: Value, bias: Value | None) -> Tensor:
    return ops.gelu(with_bias(x, bias), approximate=True)


declared("QuickGelu", "X -> Y", alpha=1.702)(elementwise.CONVERTERS["Swish"])
