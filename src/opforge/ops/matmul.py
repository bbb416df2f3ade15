"""The matrix product, left to the array library's BLAS."""

from collections.abc import Iterator

import numpy as np

from opforge import ops
from opforge.core import dims, dtypes
from opforge.core.conditions import require_equal
from opforge.core.dispatch import apply
from opforge.core.errors import ShapeError
from opforge.core.operator import Backward, Gradient, Operator, Sample, Trait, register
from opforge.core.types import Array, Tensor, TensorType, broadcast_shapes, known_shape
from opforge.ops.broadcasting import sum_like
from opforge.ops.operands import promote, widened
from opforge.ops.sampling import strided, values


def matmul(x1: Tensor, x2: Tensor) -> Tensor:
    """`x1 @ x2`, with NumPy's rules for vectors and for broadcasting leading axes."""
    return apply(MATMUL, promote("matmul", x1, x2), {})


def _infer(x1: TensorType, x2: TensorType) -> TensorType:
    dtypes.require_dtype("x1", dtypes.require_same_dtype(x1=x1.dtype, x2=x2.dtype), dtypes.NUMERIC)
    a, b = x1.shape, x2.shape
    if a == () or b == ():
        raise ShapeError("inputs must have rank 1 or more")
    if a is None or b is None:
        return TensorType(x1.dtype, None)
    columns, rows = a[-1], b[-2 if len(b) > 1 else 0]
    require_equal(columns, rows, lambda: f"x1 has {columns} columns, but x2 has {rows} rows")
    batch = broadcast_shapes(a[:-2], b[:-2]) or ()
    return TensorType(x1.dtype, (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ())))


def _reference(x1: Array, x2: Array) -> Array:
    a, b = widened(x1), widened(x2)
    if a.ndim > 2 and b.ndim == 2 and a.size:
        # NumPy would make one small BLAS call per leading index.
        result = (a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    else:
        result = a @ b
    return np.asarray(result, x1.dtype)


def _vjp(back: Backward) -> list[Tensor]:
    (x1, x2), g = back.inputs, back.cotangent
    a, b = x1, x2
    if len(known_shape("matmul", x2)) == 1:
        b, g = ops.expand_dims(b, -1), ops.expand_dims(g, -1)
    if len(known_shape("matmul", x1)) == 1:
        a, g = ops.expand_dims(a, 0), ops.expand_dims(g, -2)
    da = db = None
    if back.wanted[0]:
        da = sum_like(matmul(g, ops.matrix_transpose(b)), a)
        da = ops.squeeze(da, 0) if a is not x1 else da
    if back.wanted[1]:
        if b.ndim == 2 and a.ndim > 2:
            # One product over all rows, in place of a matrix per leading index and their sum.
            rows = dims.product(a.shape[:-1])
            a, g = (ops.reshape(t, (rows, t.shape[-1]), allowzero=True) for t in (a, g))
        db = sum_like(matmul(ops.matrix_transpose(a), g), b)
        db = ops.squeeze(db, -1) if b is not x2 else db
    return [da, db]


def _samples() -> Iterator[Sample]:
    for a, b in (
        ((3, 4), (4, 5)),
        ((4,), (4,)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4,)),
        ((2, 3, 4), (4, 5)),
        ((2, 1, 3, 4), (5, 4, 2)),
        ((0, 4), (4, 2)),
        ((3, 0), (0, 2)),
    ):
        yield Sample(values(*a), values(*b, seed=1))
    for dtype in ("int32", "float16", "complex64"):
        yield Sample(strided(values(3, 4, dtype=dtype)), values(4, 2, dtype=dtype))
    yield Sample(values(3, 4), values(5, 2), error=ShapeError, match="4 columns, but x2 has 5 rows")
    yield Sample(values(), values(2), error=ShapeError, match="rank 1 or more")


MATMUL = register(
    Operator(
        "matmul",
        _infer,
        _reference,
        inputs=("x1", "x2"),
        gradient=Gradient(_vjp, outputs=()),
        samples=_samples,
        function=matmul,
        traits=Trait.LAYER | Trait.ACCUMULATES,
    )
)
