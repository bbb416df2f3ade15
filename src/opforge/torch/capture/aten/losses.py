"""The loss functions that ATen does not write with other operators."""

from typing import Any

from opforge import ops
from opforge.compiler.formulas.problems import BAD_PROBABILITY
from opforge.core.subgraphs import Subgraph
from opforge.core.tracing import trace
from opforge.core.types import Tensor
from opforge.ops.annotating import checked, with_gradient
from opforge.torch.capture.aten import indexing
from opforge.torch.capture.aten.common import Rule
from opforge.transforms.refusals import unknown_operator

_NONE, _MEAN = 0, 1


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else ops.mean(losses) if reduction == _MEAN else ops.sum(losses)


def _huber(x: Tensor, target: Tensor, reduction: int = _MEAN, delta: Any = 1.0) -> Tensor:
    error = ops.abs(x - target)
    return _reduced(ops.where(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta)), reduction)


def _smooth_l1(x: Tensor, target: Tensor, reduction: int = _MEAN, beta: Any = 1.0) -> Tensor:
    error = ops.abs(x - target)
    return _reduced(ops.where(error < beta, 0.5 * error * error / beta, error - 0.5 * beta), reduction)


def _binary(x: Tensor, target: Tensor, weight: Tensor = None, reduction: int = _MEAN) -> Tensor:
    """PyTorch bounds each logarithm by -100, and the divisor of the gradient by 1e-12."""
    x = checked(x, ops.logical_and(x >= 0, x <= 1), BAD_PROBABILITY)
    p, given = ops.stop_gradient(x), ops.stop_gradient(target)
    losses = (given - 1) * ops.maximum(ops.log1p(-p), -100) - given * ops.maximum(ops.log(p), -100)
    types = [x.type] * 3
    losses = with_gradient([losses], [x, target], [x, target], Subgraph(trace(_binary_backward, *types)))[0]
    return _reduced(losses if weight is None else losses * weight, reduction)


def _binary_backward(x: Tensor, target: Tensor, cotangent: Tensor) -> tuple[Tensor, Tensor]:
    return cotangent * (x - target) / ops.maximum((1 - x) * x, 1e-12), cotangent * ops.log((1 - x) / x)


def _binary_with_logits(
    x: Tensor, target: Tensor, weight: Tensor = None, pos_weight: Tensor = None, reduction: int = _MEAN
) -> Tensor:
    of_ones = ops.softplus(-x) if pos_weight is None else ops.softplus(-x) * ((pos_weight - 1) * target + 1)
    losses = (1 - target) * x + of_ones
    return _reduced(losses if weight is None else losses * weight, reduction)


def _negative_log_likelihood(x: Tensor, target: Tensor, weight: Tensor, reduction: int, ignored: int) -> Any:
    if target.dtype.kind != "i":
        raise unknown_operator("nll_loss with targets that are not int64")
    counts = target != ignored
    target = ops.where(counts, target, 0)
    picked = ops.squeeze(indexing.RULES["gather"](x, -1, ops.expand_dims(target, -1)), -1)
    shares = ops.astype(counts, x.dtype) if weight is None else ops.where(counts, ops.take(weight, target, 0), 0)
    losses = ops.where(counts, -picked * shares, 0)
    return losses if reduction == _NONE else ops.sum(losses) / (ops.sum(shares) if reduction == _MEAN else 1), None


RULES: dict[str, Rule] = {
    "binary_cross_entropy": _binary,
    "binary_cross_entropy_with_logits": _binary_with_logits,
    "huber_loss": _huber,
    "mse_loss": lambda x, target, reduction=_MEAN: _reduced(ops.square(x - target), reduction),
    "smooth_l1_loss": _smooth_l1,
}

UNCAST: dict[str, Rule] = {"nll_loss_forward": _negative_log_likelihood}
