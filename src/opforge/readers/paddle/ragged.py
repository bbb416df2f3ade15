"""Ragged (LoD) tensors. Paddle joins the rows of a batch along axis 0; we keep them padded, with their lengths."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opforge import ops
from opforge.core import dtypes
from opforge.core.dims import Size
from opforge.core.types import Tensor, known_shape
from opforge.readers.paddle.program import Operation

# Operators whose result has the rows of their first operand. Those that do not pack their operands gain only speed.
_UNARY = frozenset(
    (
        *("cast", "clip", "dropout", "exp", "gelu", "hard_sigmoid", "hard_swish", "leaky_relu", "log", "relu"),
        *("relu6", "scale", "sigmoid", "softplus", "sqrt", "square", "swish", "tanh"),
    )
)
_BINARY = frozenset(f"elementwise_{name}" for name in ("add", "sub", "mul", "div", "max", "min"))
LOOK_UPS = frozenset(("lookup_table", "lookup_table_v2"))
_SHARING = _UNARY | _BINARY | LOOK_UPS | {"concat", "layer_norm", "matmul", "mul", "softmax", "sum"}


class Rows:
    """The `count` rows of a batch, padded to `steps`. `lengths` are int64, and lie within the steps."""

    def __init__(self, lengths: Tensor, count: Size, steps: Size) -> None:
        self.lengths, self.count, self.steps = lengths, count, steps
        self.is_real = ops.arange(steps, like=lengths) < ops.expand_dims(lengths, 1)
        self._places = ops.argwhere(self.is_real)

    @property
    def total(self) -> Size:
        """The number of real steps."""
        size: Size = self._places.shape[0]
        return size

    def of_padded(self, x: Tensor) -> "Ragged":
        return Ragged(ops.reshape(x, (self.count * self.steps, *x.shape[2:]), allowzero=True), self)

    def of_packed(self, x: Tensor) -> "Ragged":
        empty = ops.zeros((self.count, self.steps, *known_shape("a ragged tensor", x)[1:]), dtype=x.dtype, like=x)
        return self.of_padded(ops.scatter_nd(empty, self._places, x))

    def pack(self, padded: Tensor) -> Tensor:
        return ops.gather_nd(padded, self._places)


@dataclass(frozen=True, eq=False)
class Ragged:
    """`flat` is [count * steps, ...], so it has the rank that the program expects. Its padding may hold anything."""

    flat: Tensor
    rows: Rows

    def padded(self, fill: Any = None) -> Tensor:
        """As [count, steps, ...], with `fill` in the padding if one is given."""
        rest = known_shape("a ragged tensor", self.flat)[1:]
        x = ops.reshape(self.flat, (self.rows.count, self.rows.steps, *rest), allowzero=True)
        return x if fill is None else ops.where(ops.expand_dims(self.rows.is_real, range(2, x.ndim)), x, fill)

    def packed(self) -> Tensor:
        """The tensor that Paddle holds."""
        return self.rows.pack(self.padded())

    def dealt_into(self, rows: Rows) -> "Ragged":
        """The same steps in other rows."""
        return self if self.rows is rows else rows.of_packed(self.packed())


class Plan(NamedTuple):
    """How an operator that knows nothing of rows runs on ragged `operands`, the first of which has these `rows`."""

    operands: dict[str, list[Any]]
    rows: Rows
    is_padded: bool
    shares_rows: bool

    def result(self, tensor: Tensor, is_declared_ragged: bool) -> Any:
        if self.is_padded:
            return Ragged(tensor, self.rows) if tensor.shape[:1] == (self.rows.count * self.rows.steps,) else tensor
        fits = tensor.shape and (self.shares_rows or (is_declared_ragged and tensor.shape[0] == self.rows.total))
        return self.rows.of_packed(tensor) if fits else tensor


def plan(operation: Operation, operands: Mapping[str, Sequence[Any]]) -> Plan:
    """An operator that treats each step alone runs on the padding too. Any other gets exactly Paddle's tensors."""
    ragged = [x for items in operands.values() for x in items if isinstance(x, Ragged)]
    leading = next(iter(operands.get("Ids" if operation.type in LOOK_UPS else "X", ())), None)
    first = leading if isinstance(leading, Ragged) else ragged[0]
    shares_rows = first is leading and operation.type in _SHARING
    if shares_rows and operation.type == "concat":
        shares_rows = "AxisTensor" not in operands and operation.attrs.get("axis", 0) % first.flat.ndim != 0
    rows = first.rows
    is_padded = shares_rows and all(x.rows is rows for x in ragged) and _is_stepwise(operation, first.flat, operands)
    unwrap = functools.partial(_flat, is_index=operation.type in LOOK_UPS) if is_padded else Ragged.packed
    dense = {slot: [unwrap(x) if isinstance(x, Ragged) else x for x in items] for slot, items in operands.items()}
    return Plan(dense, rows, is_padded, shares_rows)


def _flat(x: Ragged, is_index: bool) -> Tensor:
    return x.rows.of_padded(x.padded(0)).flat if is_index else x.flat


def _is_stepwise(operation: Operation, x: Tensor, operands: Mapping[str, Sequence[Any]]) -> bool:
    type, attrs = operation.type, operation.attrs
    if type in ("concat", "sum"):
        return all(isinstance(item, Ragged) for item in operands["X"])
    if type in _BINARY:
        (y,), axis = operands["Y"], attrs.get("axis", -1)
        if type == "elementwise_div" and not dtypes.is_inexact(x.dtype):
            return False
        if isinstance(y, Ragged):
            return bool(y.flat.ndim == x.ndim or (axis == 0 and y.flat.ndim < x.ndim))
        return bool(y.ndim <= x.ndim and (y.shape[:1] == (1,) or (y.ndim < x.ndim and axis != 0)))
    if sum(isinstance(item, Ragged) for items in operands.values() for item in items) > 1:
        return False
    if type == "softmax":
        return bool(attrs.get("axis", -1) % x.ndim)
    if type == "matmul":
        return bool(x.ndim > 1 and operands["Y"][0].ndim == 2 and not attrs.get("transpose_X"))
    return bool(attrs.get("x_num_col_dims", 1) > 0 and attrs.get("begin_norm_axis", 1) > 0)
