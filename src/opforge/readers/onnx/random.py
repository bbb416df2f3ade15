"""The operators that draw random numbers."""

from collections.abc import Callable
from typing import Any

from opforge import ops
from opforge.core import dtypes
from opforge.core.conditions import require_at_least
from opforge.core.errors import ModelError
from opforge.core.graph import Value
from opforge.core.types import Tensor, known_shape, require_rank
from opforge.readers.limits import check_shape
from opforge.readers.onnx.site import Converter, Site
from opforge.readers.onnx.tensors import element_type


def _seed(site: Site) -> int | None:
    return int(site.attrs["seed"]) if "seed" in site.attrs else None


def _dtype(site: Site, like: Value | None) -> dtypes.DType:
    return like.dtype if like is not None and "dtype" not in site.attrs else element_type("dtype", site.attrs["dtype"])


def _distribution(function: Callable[..., Tensor], **spellings: str) -> Converter:
    def convert(site: Site, like: Value | None = None) -> Tensor:
        shape: Any = site.attrs["shape"] if like is None else known_shape("the input", like)
        check_shape("the result", shape)
        parameters = {ours: site.attrs[theirs] for ours, theirs in spellings.items()}
        return function(shape, dtype=_dtype(site, like), seed=_seed(site), **parameters)

    return convert


def _in_full_precision(x: Value) -> Tensor:
    return ops.astype(x, "float32") if dtypes.is_half(x.dtype) else x


def _bernoulli(site: Site, x: Value) -> Tensor:
    chances = _in_full_precision(x)
    drawn = ops.random_uniform(known_shape("the input", x), dtype=chances.dtype, seed=_seed(site))
    return ops.astype(drawn < chances, _dtype(site, x))


def _multinomial(site: Site, x: Value) -> Tensor:
    """The input holds logarithms of weights."""
    (rows, classes), count, dtype = require_rank("the input", x.type, 2), site.attrs["sample_size"], _dtype(site, None)
    if dtype.name not in ("int32", "int64") or count < 1:
        raise ModelError(f"dtype must be int32 or int64 and sample_size positive, got {dtype} and {count}")
    require_at_least(classes, 1, lambda: "there must be a class to draw")
    totals = ops.expand_dims(ops.cumulative_sum(ops.softmax(_in_full_precision(x)), 1), 1)
    drawn = ops.random_uniform((rows, count, 1), dtype=totals.dtype, seed=_seed(site))
    # Measured from above 0, so that a class of weight 0 is never the first to reach its mark.
    return ops.sum(totals < (1 - drawn) * totals[:, :, -1:], 2, dtype=dtype)


_NORMAL = _distribution(ops.random_normal, mean="mean", stddev="scale")
_UNIFORM = _distribution(ops.random_uniform, low="low", high="high")

CONVERTERS: dict[str, Converter] = {
    "Bernoulli": _bernoulli,
    "Multinomial": _multinomial,
    "RandomNormal": _NORMAL,
    "RandomNormalLike": _NORMAL,
    "RandomUniform": _UNIFORM,
    "RandomUniformLike": _UNIFORM,
}
