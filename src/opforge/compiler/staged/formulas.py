"""Operators that no cell's kernel spells, in terms of those that it does.

Unlike a decomposition, each formula is short and is differentiated as it stands. So the branch of a `where` that is not
taken must stay finite.
"""

import math
from collections.abc import Callable

from opforge import ops
from opforge.core.types import Tensor


def _expm1(x: Tensor) -> Tensor:
    is_small = ops.abs(x) < 1
    half = ops.tanh(ops.where(is_small, x, 0) * 0.5)
    return ops.where(is_small, 2 * half / (1 - half), ops.exp(x) - 1)


def _log1p(x: Tensor) -> Tensor:
    """The last term restores what adding 1 rounded away."""
    total = x + 1
    return ops.log(total) + ops.where(ops.abs(x) < 1, x - (total - 1), 0) / ops.where(ops.abs(x) < 1, total, 1)


def _layer_norm(x: Tensor, *, axis: int, epsilon: float) -> Tensor:
    """The decomposition, with one division per row in place of one per element."""
    axes = tuple(range(axis % x.ndim, x.ndim))
    centred = x - ops.mean(x, axes, keepdims=True)
    return centred * (1 / ops.sqrt(ops.mean(centred * centred, axes, keepdims=True) + epsilon))


FORMULAS: dict[str, Callable[..., Tensor]] = {
    "atanh": lambda x: (_log1p(x) - _log1p(-x)) * 0.5,
    "cosh": lambda x: (ops.exp(x) + ops.exp(-x)) * 0.5,
    "expm1": _expm1,
    "layer_norm": _layer_norm,
    "log10": lambda x: ops.log(x) * (1 / math.log(10)),
    "log1p": _log1p,
    "log2": lambda x: ops.log(x) * (1 / math.log(2)),
    "min": lambda x, axes, keepdims: -ops.max(-x, axes, keepdims=keepdims),
    "sinh": lambda x: (_expm1(x) - _expm1(-x)) * 0.5,
    "tan": lambda x: ops.sin(x) / ops.cos(x),
}
