"""Quantised operators in float32, on weights that stay 8-bit in the file."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opforge.backends.accuracy import exact_quotient
from opforge.backends.lowering import Rule, Translation
from opforge.core.graph import Value
from opforge.core.types import Tensor
from opforge.ops.quantized.linear import dynamic_quantize_by, quantize_by


def _widen(t: Translation, x: Value) -> Tensor:
    # Given weights in one Convert, the CPU plugin would round the other operand of a product to 8 bits too.
    if x.constant is not None:
        (x,) = t.emit("Convert", [x], {"destination_type": np.dtype(np.int32)}, [(np.int32, x.shape)])
    return t.call("Convert", x, destination_type=np.dtype(np.float32))


def _rounding(decompose: Callable[..., Any]) -> Rule:
    def rule(t: Translation, *inputs: Value, **attrs: Any) -> Any:
        def divide(a: Tensor, b: Tensor) -> Tensor:
            return exact_quotient(lambda a, b: t.target.divide(t, a, b), a, b)

        with t.trusting():
            return decompose(divide, *inputs, **attrs)

    return rule


def _product(t: Translation, *inputs: Value, **attrs: Any) -> Any:
    """The decomposition keeps its own integers in range."""
    assert t.node.operator.decompose is not None
    with t.trusting():
        return t.node.operator.decompose(*inputs, **attrs)


RULES: dict[str, Rule] = {
    "widen": _widen,
    "quantize": _rounding(quantize_by),
    "dynamic_quantize": _rounding(dynamic_quantize_by),
    "matmul_integer": _product,
    "conv_integer": _product,
}
