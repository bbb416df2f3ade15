"""Primitives that move elements, or reduce or accumulate them along axes."""

import itertools
from collections.abc import Callable

import numpy as np

from opforge import ops
from opforge.core.types import Tensor, replace_axis
from opforge.jax.rules.elementwise import as_number
from opforge.jax.rules.sites import Rule, Site, arranged, counting, cut, flipped, joined, shaped, unsupported, whole


def _ranked(site: Site, x: Tensor) -> Tensor:
    return shaped(x, (*[1] * (site.inputs[0].ndim - x.ndim), *x.shape))


def _broadcast(site: Site, x: Tensor) -> Tensor:
    if not x.shape:
        return x
    return arranged(_ranked(site, x), list(map(int, site.params["broadcast_dimensions"])), range(len(site.shape)))


def _transpose(site: Site, x: Tensor) -> Tensor:
    return arranged(_ranked(site, x), range(len(site.shape)), list(map(int, site.params["permutation"])))


def _squeeze(site: Site, x: Tensor) -> Tensor:
    axes = range(site.inputs[0].ndim)
    return arranged(_ranked(site, x), axes, [axis for axis in axes if axis not in site.params["dimensions"]])


def _iota(site: Site) -> Tensor:
    axis = site.params["dimension"]
    return counting(site.shape[axis], axis, len(site.shape), site.dtype)


def _reshape(site: Site, x: Tensor) -> Tensor:
    order = site.params["dimensions"]
    return shaped(x if order is None else ops.transpose(x, order), site.shape)


def _slice(site: Site, x: Tensor) -> Tensor:
    starts, stops, steps = (site.params[name] for name in ("start_indices", "limit_indices", "strides"))
    for axis in range(x.ndim):
        x = cut(x, axis, int(starts[axis]), int(stops[axis]), int(steps[axis]) if steps else 1)
    return x


def _split(site: Site, x: Tensor) -> list[Tensor]:
    edges = itertools.accumulate(map(int, site.params["sizes"]), initial=0)
    return [cut(x, site.params["axis"], start, stop) for start, stop in itertools.pairwise(edges)]


def _stack(site: Site, *parts: Tensor) -> Tensor:
    axis = site.params["axis"]
    return joined([shaped(part, replace_axis(site.shape, axis, 1)) for part in parts], axis)


def _unstack(site: Site, x: Tensor) -> list[Tensor]:
    return [shaped(cut(x, site.params["axis"], k, k + 1), site.shape) for k in range(len(site.outputs))]


def _tile(site: Site, x: Tensor) -> Tensor:
    for axis, count in enumerate(site.params["reps"]):
        size = x.shape[axis]
        copies = whole(shaped(x, replace_axis(x.shape, axis, 1, size)), replace_axis(x.shape, axis, count, size))
        x = x if count == 1 else shaped(copies, replace_axis(x.shape, axis, count * size))
    return x


def _reverse(site: Site, x: Tensor) -> Tensor:
    for axis in site.params["dimensions"]:
        x = flipped(x, int(axis))
    return x


def _pad(site: Site, x: Tensor, value: Tensor) -> Tensor:
    """Padding may also go between elements, and a negative amount cuts an end."""

    def padded(x: Tensor, axis: int, before: int, after: int) -> Tensor:
        ends = [whole(value, replace_axis(x.shape, axis, max(count, 0))) for count in (before, after)]
        x = joined([ends[0], x, ends[1]], axis)
        return cut(x, axis, max(-before, 0), x.shape[axis] - max(-after, 0))

    for axis, (before, after, between) in enumerate(site.params["padding_config"]):
        if between and (size := x.shape[axis]):
            spaced = padded(shaped(x, replace_axis(x.shape, axis, size, 1)), axis + 1, 0, between)
            x, after = shaped(spaced, replace_axis(x.shape, axis, size * (between + 1))), after - between
        x = padded(x, axis, int(before), int(after))
    return x


def _reduction(function: Callable[..., Tensor], keeps_dtype: bool = False) -> Rule:
    def rule(site: Site, x: Tensor) -> Tensor:
        axes, x = tuple(map(int, site.params["axes"])), as_number(x)
        return function(x, axes, **({"dtype": x.dtype} if keeps_dtype else {})) if axes else x

    return rule


def _logical(function: Callable[..., Tensor]) -> Rule:
    def rule(site: Site, x: Tensor) -> Tensor:
        if x.dtype.kind != "b":
            raise unsupported("a bitwise reduction of integers")
        return _reduction(function)(site, x)

    return rule


def _parity(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return ops.bitwise_and(ops.sum(x, axes, dtype=x.dtype), 1)


def _search(function: Callable[..., Tensor]) -> Rule:
    return lambda site, x: function(as_number(x), int(site.params["axes"][0]))


def _cumulative(accumulate: Callable[[Tensor, int], Tensor]) -> Rule:
    def rule(site: Site, x: Tensor) -> Tensor:
        axis = site.params["axis"]
        return flipped(accumulate(flipped(x, axis), axis), axis) if site.params["reverse"] else accumulate(x, axis)

    return rule


def _by_doubling(combine: Callable[[Tensor, Tensor], Tensor]) -> Rule:
    """Each round doubles the number of elements that a result covers."""

    def accumulate(x: Tensor, axis: int) -> Tensor:
        size, reach = x.shape[axis], 1
        while reach < size:
            later = combine(cut(x, axis, 0, size - reach), cut(x, axis, reach, size))
            x, reach = joined([cut(x, axis, 0, reach), later], axis), 2 * reach
        return x

    return _cumulative(accumulate)


def _log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    return ops.where(ops.isnan(a - b), a + b, ops.maximum(a, b) + ops.log1p(ops.exp(-ops.abs(a - b))))


# Their inputs need not be whole.
LAZY_RULES: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "transpose": _transpose,
    "squeeze": _squeeze,
    "iota": _iota,
    "empty": lambda site: np.zeros((), site.dtype),
}
RULES: dict[str, Rule] = {
    "reshape": _reshape,
    "slice": _slice,
    "split": _split,
    "concatenate": lambda site, *parts: joined(parts, site.params["dimension"]),
    "stack": _stack,
    "unstack": _unstack,
    "tile": _tile,
    "rev": _reverse,
    "pad": _pad,
    "reduce_sum": _reduction(ops.sum, keeps_dtype=True),
    "reduce_prod": _reduction(ops.prod, keeps_dtype=True),
    "reduce_max": _reduction(ops.max),
    "reduce_min": _reduction(ops.min),
    "reduce_or": _logical(ops.max),
    "reduce_and": _logical(ops.min),
    "reduce_xor": _logical(_parity),
    "argmax": _search(ops.argmax),
    "argmin": _search(ops.argmin),
    "cumsum": _cumulative(lambda x, axis: ops.cumulative_sum(x, axis, dtype=x.dtype)),
    "cumprod": _by_doubling(ops.multiply),
    "cummax": _by_doubling(ops.maximum),
    "cummin": _by_doubling(ops.minimum),
    "cumlogsumexp": _by_doubling(_log_add_exp),
}
