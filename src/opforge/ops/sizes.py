"""Moving between sizes and tensors."""

from typing import Any

import numpy as np

from opforge.core import dims, dtypes
from opforge.core.dims import Size
from opforge.core.dispatch import apply, create, innermost
from opforge.core.errors import ShapeError
from opforge.core.folding import entries_of
from opforge.core.graph import Value
from opforge.core.kinds import as_host_array, as_tensor, type_of
from opforge.core.operator import Operator, Sample, register
from opforge.core.types import Array, Tensor, TensorType, as_sizes, require_rank
from opforge.ops.sampling import ints, values


def from_dims(sizes: Any, *, like: Tensor = None) -> Tensor:
    """A size as an int64 scalar, or a sequence of sizes as an int64 vector."""
    flat = as_sizes("from_dims", "sizes", sizes)
    shape = (len(flat),) if isinstance(sizes, tuple | list | np.ndarray) else ()
    like = next(filter(dims.is_foreign, flat), None) if like is None else like
    return create(FROM_DIMS, {"sizes": flat, "shape": shape, "dtype": np.dtype(np.int64)}, like)


def shape_of(x: Tensor) -> Tensor:
    """The shape of `x` as an int64 vector. While tracing, arithmetic on it folds back into symbolic dims."""
    x = innermost(as_tensor(x))
    return apply(SHAPE_OF, (x,), {}) if x.shape is None else from_dims(tuple(x.shape), like=x)


def to_dim(size: Tensor) -> Size:
    """A non-negative integer scalar as a size. Where it is not known while tracing, it becomes a new symbol."""
    size = as_tensor(size)
    if not isinstance(size, Value):
        size = as_host_array(size)
    known = entries_of(size)
    if known is not None and isinstance(known.flat[0] if known.size else 0, dims.Dim):
        SIZE_CARRIER.output_types([type_of(size)], {})
        result: Size = known.item()
    else:
        result = apply(SIZE_CARRIER, (size if known is None else known.astype(size.dtype),), {}).shape[0]
    return result


def _from_dims_reference(*, sizes: tuple[Any, ...], shape: tuple[int, ...], dtype: Any) -> Array:
    return np.array(sizes, np.int64).astype(dtype, copy=False).reshape(shape)


FROM_DIMS = register(
    Operator(
        "from_dims",
        lambda sizes, shape, dtype: TensorType(dtype, shape),
        _from_dims_reference,
        samples=lambda: [Sample(sizes=3), Sample(sizes=(2, 0, 5))],
        function=from_dims,
        fold=lambda sizes, shape, dtype: np.array(sizes, object).reshape(shape),
    )
)

# Only for an input of unknown rank: otherwise the shape is `from_dims`, which does not keep the data alive.
SHAPE_OF = register(
    Operator(
        "shape_of",
        lambda x: TensorType(np.int64, (x.ndim,)),
        lambda x: np.array(x.shape, np.int64),
        inputs=("x",),
        decompose=lambda x: NotImplemented if x.shape is None else shape_of(x),
        samples=lambda: [Sample(values(2, 0, 3)), Sample(values())],
    )
)


def _carrier_infer(size: TensorType) -> TensorType:
    dtypes.require_dtype("size", size.dtype, dtypes.INTEGER)
    require_rank("size", size, 0)
    return TensorType(np.float32, (None, 0))


def _carrier_check(size: Array) -> None:
    if not 0 <= int(size) < 2**59:
        raise ShapeError(f"to_dim: a size must be in [0, 2**59), got {size}")


# An empty [size, 0] tensor: a symbol is always the size of some axis, and this gives one to a computed size.
SIZE_CARRIER = register(
    Operator(
        "size_carrier",
        _carrier_infer,
        lambda size: np.empty((int(size), 0), np.float32),
        inputs=("size",),
        check_values=_carrier_check,
        samples=lambda: [Sample(ints(3)), Sample(ints(-1), error=ShapeError, match="got -1")],
        title="to_dim",
    )
)
