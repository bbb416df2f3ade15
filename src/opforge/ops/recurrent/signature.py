"""The operands of a recurrent layer, and their type rules.

A node's inputs are only the operands that were given, in the order of `Operands`; its `given` attribute names them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from opforge.core import dtypes
from opforge.core.conditions import require, require_at_least, require_equal
from opforge.core.dims import Dim, Size
from opforge.core.errors import ArgumentError, DTypeError, ShapeError
from opforge.core.types import Shape, Tensor, TensorType, format_shape, require_rank
from opforge.ops.lengths import infer_rows
from opforge.ops.recurrent.cells import Cell

# Kernels round each section of a saved step up to their panel width, which is at most this many elements.
RESERVE_ALIGNMENT = 32


class Operands(NamedTuple):
    """Tensors, or their types. Absent ones are None."""

    x: Any
    lengths: Any = None
    w_ih: Any = None
    w_hh: Any = None
    b_ih: Any = None
    b_hh: Any = None
    h0: Any = None
    c0: Any = None

    @classmethod
    def of(cls, inputs: Sequence[Any], given: Sequence[str]) -> Self:
        """From a node's inputs. Those past the operands, a backward node's, are ignored."""
        return cls(**dict(zip(given, inputs, strict=False)))

    @property
    def given(self) -> tuple[str, ...]:
        return tuple([name for name, operand in zip(self._fields, self, strict=True) if operand is not None])

    @property
    def present(self) -> list[Any]:
        return [operand for operand in self if operand is not None]


class Sizes(NamedTuple):
    rows: Size
    steps: Size
    features: Size
    hidden: Size
    directions: Size


def infer_sizes(cell: Cell, operands: Operands, seq_axis: int, reverse: bool) -> Sizes:
    x, lengths = operands.x, operands.lengths
    for name in ("w_ih", "w_hh"):
        if getattr(operands, name) is None:
            raise DTypeError(f"{name} must be an array, got None")
    dtypes.require_dtype("x", x.dtype, dtypes.FLOAT)
    dtypes.require_same_dtype(**{name: getattr(operands, name).dtype for name in operands.given if name != "lengths"})
    if seq_axis not in (0, 1, -3, -2):
        raise ShapeError(f"seq_axis must be 1, for x of [B, T, I], or 0, for [T, B, I], got {seq_axis}")
    seq_axis %= 3
    shape = require_rank("x", x, 3)
    rows, steps, features = shape[1 - seq_axis], shape[seq_axis], shape[2]
    if lengths is not None:
        rows = infer_rows(lengths, rows, f"its batch axis {1 - seq_axis}")
    directions, _, hidden = require_rank("w_hh", operands.w_hh, 3)
    require((directions - 1) * (directions - 2), True, lambda: f"w_hh must hold 1 or 2 directions, got {directions}")
    require_at_least(hidden, 1, lambda: f"the hidden size must be positive, got {hidden}")
    if reverse:
        if directions == 2:
            raise ArgumentError("reverse=True runs a single direction backwards, but the weights hold 2 directions")
        require_equal(directions, 1, lambda: "reverse=True needs weights for a single direction")
    width = cell.gates * hidden
    layouts: dict[str, tuple[str, Shape]] = {
        "w_hh": (f"[D, {cell.gates}*H, H]", (directions, width, hidden)),
        "w_ih": (f"[D, {cell.gates}*H, I]", (directions, width, features)),
        **dict.fromkeys(("b_ih", "b_hh"), (f"[D, {cell.gates}*H]", (directions, width))),
        **dict.fromkeys(("h0", "c0"), ("[D, B, H]", (directions, rows, hidden))),
    }
    for name, (layout, expected) in layouts.items():
        operand = getattr(operands, name)
        if operand is not None and operand.shape != expected:
            message = f"{name} must be {layout} = {format_shape(expected)}, got {format_shape(operand.shape)}"
            for have, want in zip(require_rank(name, operand, len(expected)), expected, strict=True):
                require_equal(have, want, message.__str__)
    return Sizes(rows, steps, features, hidden, directions)


def result_types(cell: Cell, operands: Operands, seq_axis: int, reverse: bool) -> tuple[TensorType, ...]:
    rows, steps, _, hidden, directions = infer_sizes(cell, operands, seq_axis, reverse)
    y = (*((rows, steps) if seq_axis % 3 else (steps, rows)), directions * hidden)
    state = TensorType(operands.x.dtype, (directions, rows, hidden))
    return TensorType(operands.x.dtype, y), *[state] * len(cell.states)


def reserve_bound(cell: Cell, sizes: Sizes) -> Size:
    """The most elements that a reserve needs, whatever the lengths and the processor."""
    slack = RESERVE_ALIGNMENT
    per_step = sizes.features + cell.saved * sizes.hidden + (cell.saved + 2) * slack
    return sizes.directions * sizes.rows * sizes.steps * per_step + 2 * slack


def direction_count(op: str, w_hh: Tensor) -> int:
    """The number of directions, for a rule that loops over them."""
    if w_hh.shape is None or isinstance(w_hh.shape[0], Dim):
        raise ShapeError(f"{op}: this needs weights with a known number of directions")
    return int(w_hh.shape[0])
