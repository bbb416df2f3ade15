"""Normalisation in the form that both schedules compute."""

from opforge import ops
from opforge.core.types import Tensor


def layer_norm(x: Tensor, *, axis: int, epsilon: float) -> Tensor:
    """The operator's decomposition, with one division per row in place of one per element."""
    axes = tuple(range(axis % x.ndim, x.ndim))
    centred = x - ops.mean(x, axes, keepdims=True)
    return centred * (1 / ops.sqrt(ops.mean(centred * centred, axes, keepdims=True) + epsilon))
