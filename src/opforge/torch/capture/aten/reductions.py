"""Reductions, running totals, norms and attention."""

import math
from collections.abc import Sequence
from typing import Any

from opforge import ops
from opforge.core import dims
from opforge.core.types import Tensor
from opforge.ops.reshape import with_shape
from opforge.torch.capture.aten.arithmetic import add_exponentials
from opforge.torch.capture.aten.common import Rule, positions
from opforge.transforms.refusals import unknown_operator

Dims = Sequence[int] | None


def _axes(dim: Dims) -> tuple[int, ...] | None:
    return tuple(dim) if dim else None


def _reduction(function: Rule) -> Rule:
    return lambda x, dim=None, keepdim=False, dtype=None: function(x, _axes(dim) if x.ndim else None, keepdims=keepdim)


def _extreme(function: Rule, search: Rule | None) -> Rule:
    """Along an axis, the first of several ties gets the whole gradient. A cell has no `search`, and so no indices."""

    def rule(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return function(x)
        if search is None:
            places = ops.astype(positions(x.shape, dim), x.dtype)
            is_extreme = ops.logical_or(x == function(x, dim, keepdims=True), ops.isnan(x))
            first = ops.min(ops.where(is_extreme, places, x.shape[dim]), dim, keepdims=True)
            return ops.sum(ops.where(first == places, x, 0), dim, keepdims=keepdim), None
        first = search(x, dim, keepdims=True)
        values = ops.sum(ops.where(first == positions(x.shape, dim), x, 0), dim, keepdims=keepdim)
        return values, with_shape(first, values.shape)

    return rule


def _running(combine: Rule) -> Rule:
    """Each element joined with all before it, in rounds that double the reach."""

    def rule(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
        if not isinstance(count := x.shape[dim], int):
            raise unknown_operator("a running product along an axis whose size changes")
        reach = 1
        while reach < count:
            joined = combine(ops.slice(x, 0, count - reach, axis=dim), ops.slice(x, reach, None, axis=dim))
            x, reach = ops.concat([ops.slice(x, 0, reach, axis=dim), joined], dim), reach * 2
        return x

    return rule


def _test(function: Rule) -> Rule:
    return lambda x, dim=None, keepdim=False: function(
        x, dim if dim is None or type(dim) is int else tuple(dim), keepdims=keepdim
    )


def _variance(x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    mean = ops.mean(x, _axes(dim), keepdims=True)
    squares = ops.sum(ops.square(x - mean), _axes(dim), keepdims=keepdim)
    count = dims.product([x.shape[axis] for axis in _axes(dim) or range(x.ndim)])
    lost, mean = 1 if correction is None else correction, ops.reshape(mean, squares.shape, allowzero=True)
    if not isinstance(count, int):
        return squares / ops.maximum(ops.astype(ops.from_dims(count), x.dtype) - lost, 0), mean
    return squares * (1 / (count - lost) if count > lost else math.nan), mean


def _root(x: Tensor) -> Tensor:
    """A square root whose gradient at 0 is 0, as in PyTorch's norms."""
    return ops.where(x == 0, 0, ops.sqrt(ops.where(x == 0, 1, x)))


def _deviation(variance: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    return _root(variance), mean


def _norm(x: Tensor, order: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    if not isinstance(order, int | float) or order < 1:
        raise unknown_operator("a norm of an order below 1")
    if order == 2:
        return _root(ops.sum(x * x, _axes(dim), keepdims=keepdim))
    if order in (1, math.inf):
        return (ops.sum if order == 1 else ops.max)(ops.abs(x), _axes(dim), keepdims=keepdim)
    total = ops.sum(ops.pow(ops.abs(x), order), _axes(dim), keepdims=keepdim)
    return ops.where(total == 0, 0, ops.pow(ops.where(total == 0, 1, total), 1 / order))


def _logsumexp(x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    top = ops.max(x, tuple(dim), keepdims=True)
    top = ops.where(ops.abs(top) == math.inf, 0, top)
    total = ops.log(ops.sum(ops.exp(x - top), tuple(dim), keepdims=True)) + top
    return total if keepdim else ops.squeeze(total, tuple(dim))


def _affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor, bias: Tensor, epsilon: float) -> Any:
    return ops.layer_norm(x, weight, bias, axis=-len(shape), epsilon=epsilon), None, None


def _by_channel(x: Tensor, *vectors: Tensor) -> list[Tensor]:
    return [v if v is None else with_shape(v, (*v.shape, *[1] * (x.ndim - 2))) for v in vectors]


def _group_norm(x: Tensor, weight: Tensor, bias: Tensor, *sizes: Any) -> Any:
    rows, channels, places, groups, epsilon = sizes
    grouped = ops.layer_norm(with_shape(x, (rows, groups, channels // groups * places)), epsilon=epsilon)
    return _affine(with_shape(grouped, x.shape), *_by_channel(x, weight, bias)), None, None


def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *settings: Any) -> Any:
    weight, bias, mean, variance = _by_channel(x, weight, bias, mean, variance)
    return _affine((x - mean) * (1 / ops.sqrt(variance + settings[-1])), weight, bias), None, None


def _safe_softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """Zeros where everything is masked."""
    is_masked = ops.max(x, dim, keepdims=True) == -math.inf
    return ops.where(is_masked, 0, ops.softmax(ops.where(is_masked, 0, x), dim))


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Any = None,
    scale: Any = None,
) -> Any:
    if k.shape[1] != q.shape[1]:
        raise unknown_operator("attention with fewer heads of keys than of queries")
    scores = (q @ ops.matrix_transpose(k)) * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if is_causal:
        scores = ops.where(positions(scores.shape, -1) > positions(scores.shape, -2), -math.inf, scores)
    return (ops.softmax(scores, -1) if attn_mask is None else _safe_softmax(scores + attn_mask, -1)) @ v, None


RULES: dict[str, Rule] = {
    "_log_softmax": lambda x, dim, half_to_float: ops.log_softmax(x, dim),
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_safe_softmax": _safe_softmax,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_softmax": lambda x, dim, half_to_float: ops.softmax(x, dim),
    "amax": _reduction(ops.max),
    "amin": _reduction(ops.min),
    "cumprod": _running(ops.multiply),
    "cumsum": lambda x, dim, dtype=None: ops.cumulative_sum(x, dim),
    "linalg_vector_norm": _norm,
    "logcumsumexp": _running(add_exponentials),
    "logsumexp": _logsumexp,
    "max": _extreme(ops.max, ops.argmax),
    "mean": _reduction(ops.mean),
    "min": _extreme(ops.min, ops.argmin),
    "native_group_norm": _group_norm,
    "native_layer_norm": _layer_norm,
    "nansum": _reduction(lambda x, *axes, **options: ops.sum(ops.where(x != x, 0, x), *axes, **options)),
    "norm": lambda x, order=2, *others, **options: _norm(x, 2 if order is None else order, *others, **options),
    "prod": lambda x, dim=None, keepdim=False, dtype=None: ops.prod(x, dim, keepdims=keepdim),
    "std": lambda *arguments, **keywords: _root(_variance(*arguments, **keywords)[0]),
    "std_mean": lambda *arguments, **keywords: _deviation(*_variance(*arguments, **keywords)),
    "sum": _reduction(ops.sum),
    "var": lambda *arguments, **keywords: _variance(*arguments, **keywords)[0],
    "var_mean": _variance,
}

UNCAST: dict[str, Rule] = {
    "all": _test(ops.all),
    "any": _test(ops.any),
    "argmax": _test(ops.argmax),
    "argmin": _test(ops.argmin),
    "count_nonzero": _test(lambda x, *axes, **options: ops.sum(ops.astype(x, "bool"), *axes, **options)),
}

FOR_CELLS: dict[str, Rule] = {"max": _extreme(ops.max, None), "min": _extreme(ops.min, None)}
