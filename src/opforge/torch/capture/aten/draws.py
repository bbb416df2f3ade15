"""Random operators, as functions of a key that is new for each step and each site in the step."""

import math
from typing import Any, NamedTuple

import numpy as np

from opforge import ops
from opforge.compiler.formulas import draws
from opforge.compiler.formulas.problems import BAD_PROBABILITY, BAD_WEIGHTS
from opforge.core.types import Tensor, TensorType
from opforge.ops.annotating import checked
from opforge.torch.capture.aten.common import Rule, positions, required
from opforge.transforms.refusals import unknown_operator

# The most integers among which a float64 chooses evenly, to one part in a million.
_WIDEST_RANGE = 2**33


class Draw(NamedTuple):
    """Numbers in the shape of the `result`."""

    key: Tensor
    result: TensorType

    @property
    def dtype(self) -> Any:
        return self.result.dtype if self.result.dtype.kind == "f" else np.dtype(np.float32)

    def uniform(self, dtype: Any = None) -> Tensor:
        return draws.uniform(self.key, self.result.shape or (), self.dtype if dtype is None else dtype)

    def inner(self) -> Tensor:
        """Uniform, but never 0, whose logarithm or tangent would be out of all proportion."""
        return ops.maximum(self.uniform(), float(np.finfo(self.dtype).epsneg) / 2)

    def given(self, parameter: Any) -> Any:
        """No gradient flows through a draw."""
        return parameter if isinstance(parameter, int | float) else ops.astype(ops.stop_gradient(parameter), self.dtype)


def _uniform(draw: Draw, low: Any = 0, high: Any = 1) -> Tensor:
    return draw.uniform() * (draw.given(high) - draw.given(low)) + draw.given(low)


def _normal(draw: Draw, mean: Any = 0, std: Any = 1, *size: Any, **options: Any) -> Tensor:
    mean, std = draw.given(mean), draw.given(std)
    result = draws.normal(draw.key, draw.result.shape or (), draw.dtype) * std + mean
    return (
        result if isinstance(std, int | float) and std >= 0 else checked(result, ops.greater_equal(std, 0), "std < 0")
    )


def _bernoulli(draw: Draw, x: Tensor, p: Any = None) -> Tensor:
    p = draw.given(x if p is None else p)
    hits = ops.astype(draw.uniform() < p, draw.dtype)
    if isinstance(p, int | float) and 0 <= p <= 1:
        return hits
    return checked(hits, ops.logical_and(ops.greater_equal(p, 0), ops.less_equal(p, 1)), BAD_PROBABILITY)


def _dropout(draw: Draw, x: Tensor, p: Any, train: bool | None) -> Any:
    if train is False:
        return x, None
    keeps = draw.uniform() >= draw.given(p)
    return x * ops.astype(keeps, x.dtype) * (0 if p == 1 else 1 / (1 - p)), keeps


def _integers(draw: Draw, low: Any, high: Any) -> Tensor:
    if not isinstance(low, int) or not isinstance(high, int) or high - low > _WIDEST_RANGE:
        raise unknown_operator("a draw among so many integers")
    return ops.astype(draw.uniform(np.float64) * (high - low), "int64") + low


def _multinomial(draw: Draw, weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    """The first class at which the running total passes a uniform share of the whole."""
    if count != 1 and not replacement:
        raise unknown_operator("multinomial for several samples without replacement")
    weights = ops.expand_dims(ops.stop_gradient(weights), -2)
    totals = ops.cumulative_sum(weights, -1)
    whole = ops.max(totals, -1)
    passes = totals > ops.expand_dims(draw.uniform(weights.dtype) * whole, -1)
    # Rounding may make the share the whole, which the last class of any weight then takes.
    last = ops.max(ops.where(weights > 0, positions(weights.shape, -1), 0), -1)
    chosen = ops.min(ops.where(passes, positions(passes.shape, -1), ops.expand_dims(last, -1)), -1)
    is_valid = ops.logical_and(ops.logical_and(whole > 0, whole < math.inf), ops.min(weights, -1) >= 0)
    return required(chosen, is_valid, BAD_WEIGHTS)


def _exponential(draw: Draw, x: Tensor, rate: Any = 1) -> Tensor:
    return -ops.log1p(-draw.inner()) / draw.given(rate)


def _cauchy(draw: Draw, x: Tensor, median: Any = 0, sigma: Any = 1) -> Tensor:
    return ops.tan((draw.inner() - 0.5) * math.pi) * draw.given(sigma) + draw.given(median)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("rand", "rand_like"), lambda draw, like, **options: draw.uniform()),
    **dict.fromkeys(("randn", "randn_like"), lambda draw, like, **options: _normal(draw)),
    "bernoulli": _bernoulli,
    "bernoulli.float": lambda draw, x, p=0.5: _bernoulli(draw, x, p),
    "cauchy": _cauchy,
    "exponential": _exponential,
    "log_normal": lambda draw, x, mean=1, std=2: ops.exp(_normal(draw, mean, std)),
    "multinomial": _multinomial,
    "native_dropout": _dropout,
    "normal": _normal,
    "normal.default": lambda draw, x, *moments: _normal(draw, *moments),
    "randint.default": lambda draw, high, size, **options: _integers(draw, 0, high),
    "randint.low": lambda draw, low, high, size, **options: _integers(draw, low, high),
    "randint_like.default": lambda draw, x, high, **options: _integers(draw, 0, high),
    "randint_like.low_dtype": lambda draw, x, low, high, **options: _integers(draw, low, high),
    "uniform": lambda draw, x, *bounds: _uniform(draw, *bounds),
}
