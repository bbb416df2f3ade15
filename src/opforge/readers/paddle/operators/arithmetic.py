"""Elementwise arithmetic, comparison and logic, and products."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from opforge import ops
from opforge.core import dtypes
from opforge.core.errors import ModelError
from opforge.core.tracer import Tracer
from opforge.core.types import Tensor, known_shape
from opforge.readers.formulas import as_matrix, integer_power, wrapped
from opforge.readers.paddle.arguments import Data, DataList, ElementType, Operand, Scalar, Writer
from opforge.readers.paddle.table import reads

_BINARY_GRADIENT = "x y Out@GRAD"
# The `axis` of `cross` that stands for "the first of size 3".
_DEFAULT_AXIS = 9


def as_element(value: Any, dtype: dtypes.DType) -> Any:
    """A number or tensor converted to `dtype` as Paddle does on x86-64.

    A float is truncated to 32 or 64 bits, and is their lowest integer if it does not fit. Narrower types then wrap.
    """
    if isinstance(value, Tracer):
        return ops.astype(value, dtype)
    if not dtypes.is_integer(dtype):
        return bool(value) if dtype.kind == "b" else value
    limit = 2**63 if dtype.itemsize == 8 else 2**31
    return wrapped(int(value) if isinstance(value, int) or -limit <= value < limit else -limit, dtype)


def _on_bools_too(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """Paddle computes with bools as 0 and 1, and makes a bool of the result."""

    def binary(x: Tensor, y: Tensor) -> Tensor:
        if x.dtype.kind != "b":
            return function(x, y)
        return ops.astype(function(ops.astype(x, "int32"), ops.astype(y, "int32")), "bool")

    return binary


def _aligned(x: Tensor, y: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Operands that broadcast as in NumPy, from those whose lower rank lines up with the other from `axis` on."""
    dtypes.require_same_dtype(x=x.dtype, y=y.dtype)
    if axis == -1:
        return x, y
    ranks = [len(known_shape("axis", operand)) for operand in (x, y)]
    missing = max(ranks) - min(ranks) - axis
    if axis < 0 or missing < 0:
        raise ModelError(f"axis={axis} cannot align operands of ranks {ranks[0]} and {ranks[1]}")
    if not missing:
        return x, y
    trailing = range(-missing, 0)
    return (x, ops.expand_dims(y, trailing)) if ranks[0] > ranks[1] else (ops.expand_dims(x, trailing), y)


def _broadcasting(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def binary(x: Data, y: Data, *, axis: int = -1, release: Writer) -> Tensor:
        if release >= (3, 0) and x.dtype != y.dtype and all(dtypes.name_of(t.dtype) in dtypes.FLOAT for t in (x, y)):
            # A legacy program leaves this promotion to the executor.
            wide = "float64" if np.float64 in (x.dtype, y.dtype) else "float32"
            x, y = ops.astype(x, wide), ops.astype(y, wide)
        return function(*_aligned(x, y, axis))

    return binary


def divide(x: Tensor, y: Tensor) -> Tensor:
    """Integers are rounded towards 0. For sizes, whose signs are known, that folds to one floor division."""
    return ops.where((x < 0) != (y < 0), -(-x // y), x // y) if dtypes.is_integer(x.dtype) else x / y


def _power(x: Tensor, y: Any) -> Tensor:
    may_be_negative = isinstance(y, Tracer) or y < 0
    return integer_power(x, y) if dtypes.is_integer(x.dtype) and may_be_negative else ops.pow(x, y)


def _on_truth(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, y: function(ops.astype(x, "bool"), ops.astype(y, "bool"))


for _legacy, _pir, _function, _gradient in (
    ("elementwise_add", "add", ops.add, _BINARY_GRADIENT),
    ("elementwise_sub", "subtract", ops.subtract, _BINARY_GRADIENT),
    ("elementwise_mul", "multiply", ops.multiply, _BINARY_GRADIENT),
    ("elementwise_div", "divide", divide, "x y Out Out@GRAD"),
    ("elementwise_pow", "elementwise_pow", _power, _BINARY_GRADIENT),
    # Paddle's gradient at a tie is not ours, and differs between its versions.
    ("elementwise_max", "maximum", ops.maximum, ""),
    ("elementwise_min", "minimum", ops.minimum, ""),
    ("elementwise_mod", "remainder", ops.remainder, ""),
    ("elementwise_floordiv", "floor_divide", ops.floor_divide, ""),
):
    reads(legacy=_legacy, pir=_pir, gradient=_gradient)(_broadcasting(_on_bools_too(_function)))

for _name, _function in {
    "less_than": _on_bools_too(ops.less),
    "less_equal": _on_bools_too(ops.less_equal),
    "greater_than": _on_bools_too(ops.greater),
    "greater_equal": _on_bools_too(ops.greater_equal),
    "logical_and": _on_truth(ops.logical_and),
    "logical_or": _on_truth(ops.logical_or),
    "logical_xor": _on_truth(ops.logical_xor),
    # These are how `&`, `|` and `^` are exported, and are read for bools only.
    "bitwise_and": ops.logical_and,
    "bitwise_or": ops.logical_or,
    "bitwise_xor": ops.logical_xor,
}.items():
    reads(_name)(_broadcasting(_function))


@reads("equal")
def equal(x: Data, y: Data, *, axis: int = -1, release: Writer) -> Tensor:
    def compare(x: Tensor, y: Tensor) -> Tensor:
        if release >= (3, 1) or x.dtype not in (np.float32, np.float64):
            return ops.equal(x, y)
        # Paddle holds the difference against the float64 1e-8, which is a little more than the float32 one.
        is_within = ops.less_equal if x.dtype == np.float32 else ops.less
        return ops.logical_or(ops.equal(x, y), is_within(ops.abs(x - y), 1e-8))

    return _broadcasting(compare)(x, y, axis=axis, release=release)


@reads("not_equal")
def not_equal(x: Data, y: Data, *, axis: int = -1, release: Writer) -> Tensor:
    if not dtypes.is_inexact(x.dtype):
        return _broadcasting(ops.not_equal)(x, y, axis=axis, release=release)
    return ops.logical_not(equal(x, y, axis=axis, release=release))


@reads("logical_not")
def logical_not(x: Operand) -> Tensor:
    return ops.logical_not(ops.astype(x, "bool"))


@reads("bitwise_not")
def bitwise_not(x: Operand) -> Tensor:
    return ops.logical_not(x)


@reads("where", gradient="condition x y Out@GRAD")
def where(condition: Operand, x: Data, y: Data) -> Tensor:
    return ops.where(condition, *_aligned(x, y, -1))


@reads(legacy="sum", pir="add_n", inputs="X")
def add_n(inputs: DataList) -> Tensor:
    return sum(inputs[1:], inputs[0])


@reads("scale", scale="ScaleTensor scale")
def scale(x: Data, scale: Scalar = 1, *, bias: Scalar = 0, bias_after_scale: bool = True) -> Tensor:
    scale, bias = as_element(scale, x.dtype), as_element(bias, x.dtype)
    if x.dtype.kind == "b":
        return (x & scale) | bias if bias_after_scale else (x | bias) & scale

    def scaled(y: Tensor) -> Tensor:
        return y * scale if isinstance(scale, Tracer) or scale != 1 else y

    def shifted(y: Tensor) -> Tensor:
        return y + bias if isinstance(bias, Tracer) or bias != 0 else y

    return shifted(scaled(x)) if bias_after_scale else scaled(shifted(x))


@reads("increment", pir="increment_", value="step")
def increment(x: Data, *, value: float = 1) -> Tensor:
    return x + as_element(value, x.dtype)


@reads("pow", y="FactorTensor factor", gradient="x Out@GRAD")
def power(x: Data, *, y: Scalar = 1) -> Tensor:
    return _power(x, as_element(y, x.dtype))


@reads("clip")
def clip(x: Data, min: Scalar, max: Scalar) -> Tensor:
    def bound(value: Any, sign: int) -> Any:
        # An open side is written as a limit of the type or a float beyond it, which some backends could not hold.
        if dtypes.is_integer(x.dtype) and not isinstance(value, Tracer):
            limits = np.iinfo(x.dtype)
            if value >= limits.max if sign > 0 else value <= limits.min:
                return None
        return as_element(value, x.dtype)

    return ops.clip(x, bound(min, -1), bound(max, 1))


@reads("cast", dtype="out_dtype")
def cast(x: Data, *, dtype: ElementType) -> Tensor:
    return ops.astype(x, dtype)


@reads(legacy="matmul", transpose_x="transpose_X", transpose_y="transpose_Y", gradient=_BINARY_GRADIENT)
@reads("bmm", legacy="matmul_v2", pir="matmul", transpose_x="trans_x", transpose_y="trans_y", gradient=_BINARY_GRADIENT)
def matmul(x: Data, y: Data, *, transpose_x: bool = False, transpose_y: bool = False, alpha: float = 1) -> Tensor:
    x, y = (ops.matrix_transpose(m) if swap and m.ndim != 1 else m for m, swap in ((x, transpose_x), (y, transpose_y)))
    return scale(ops.matmul(*_aligned(x, y, -1)), alpha)


@reads(legacy="mul", gradient=_BINARY_GRADIENT)
def flattening_matmul(x: Data, y: Data, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Tensor:
    rows, columns = known_shape("mul", x)[:x_num_col_dims], known_shape("mul", y)[y_num_col_dims:]
    product = ops.matmul(as_matrix(x, x_num_col_dims), as_matrix(y, y_num_col_dims))
    return ops.reshape(product, (*rows, *columns), allowzero=True)


@reads(pir="linear_v2", gradient="x weight bias Out@GRAD")
def linear(x: Data, weight: Data, bias: Data, *, transpose_weight: Literal[False] = False) -> Tensor:
    return ops.matmul(x, weight) + bias


@reads("addmm")
def addmm(input: Data, x: Data, y: Data, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return scale(input, beta) + matmul(x, y, alpha=alpha)


@reads("dot")
def dot(x: Data, y: Data) -> Tensor:
    """Matrices give one product for each row."""
    return ops.sum(x * y, -1, dtype=x.dtype)


@reads(legacy="bilinear_tensor_product", pir="bilinear")
def bilinear(x: Data, y: Data, weight: Data, bias: Data = None) -> Tensor:
    product = ops.einsum("bi,oij,bj->bo", x, weight, y)
    return product if bias is None else product + bias


@reads("einsum", results="Out InnerCache XShape", x="Operands")
def einsum(x: DataList, *, equation: str) -> Tensor:
    return ops.einsum(equation, *x)


@reads("cross", axis="dim", gradient=_BINARY_GRADIENT)
def cross(x: Data, y: Data, *, axis: int = _DEFAULT_AXIS) -> Tensor:
    return ops.cross(x, y, axis=None if axis == _DEFAULT_AXIS else axis)
