"""A recurrent layer in plain NumPy, one row and one step at a time."""

from typing import Any

import numpy as np

from opforge.core.types import Array
from opforge.ops.recurrent.cells import Cell
from opforge.ops.recurrent.signature import Operands


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _gru(projected: Array, states: list[Array], w_hh: Array, b_hh: Array, *, reset_after: bool) -> list[Array]:
    (h,) = states
    size = len(h)
    reset, update = np.split(_sigmoid(projected[: 2 * size] + w_hh[: 2 * size] @ h + b_hh[: 2 * size]), 2)
    w_new, b_new = w_hh[2 * size :], b_hh[2 * size :]
    new = np.tanh(projected[2 * size :] + (reset * (w_new @ h + b_new) if reset_after else w_new @ (reset * h) + b_new))
    return [(1 - update) * new + update * h]


def _lstm(projected: Array, states: list[Array], w_hh: Array, b_hh: Array) -> list[Array]:
    h, c = states
    enter, forget, new, output = np.split(projected + w_hh @ h + b_hh, 4)
    c = _sigmoid(forget) * c + _sigmoid(enter) * np.tanh(new)
    return [_sigmoid(output) * np.tanh(c), c]


_STEPS: dict[str, Any] = {"gru": _gru, "lstm": _lstm}


def run_reference(
    cell: Cell, operands: Operands, *, seq_axis: int, reverse: bool, **options: bool
) -> tuple[Array, ...]:
    x, w_ih, w_hh = np.moveaxis(operands.x, seq_axis, 1), operands.w_ih, operands.w_hh
    (rows, steps, _), (directions, width, hidden) = x.shape, w_hh.shape

    def or_zeros(array: Array | None, *shape: int) -> Array:
        return np.zeros(shape, x.dtype) if array is None else np.array(array, order="C")

    b_ih, b_hh = (or_zeros(bias, directions, width) for bias in (operands.b_ih, operands.b_hh))
    finals = [or_zeros(getattr(operands, name), directions, rows, hidden) for name in cell.states]
    lengths = [steps] * rows if operands.lengths is None else operands.lengths.tolist()
    y = np.zeros((rows, steps, directions, hidden), x.dtype)
    with np.errstate(all="ignore"):
        for d in range(directions):
            for row, length in enumerate(lengths):
                states = [final[d, row] for final in finals]
                for t in reversed(range(length)) if reverse or d == 1 else range(length):
                    states = _STEPS[cell.name](w_ih[d] @ x[row, t] + b_ih[d], states, w_hh[d], b_hh[d], **options)
                    y[row, t, d] = states[0]
                for final, state in zip(finals, states, strict=True):
                    final[d, row] = state
    return np.ascontiguousarray(np.moveaxis(y.reshape(rows, steps, directions * hidden), 1, seq_axis)), *finals
