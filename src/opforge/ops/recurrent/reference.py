"""The built-in layers in plain NumPy, one row and one step at a time. They share no arithmetic with the cells."""

from typing import Any

import numpy as np

from opforge.core.types import Array
from opforge.ops.recurrent.cells import BuiltIn
from opforge.ops.recurrent.signature import Named


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _rnn(projected: Array, states: list[Array], w_hh: Array, b_hh: Array, *, activation: str) -> list[Array]:
    total = projected + w_hh @ states[0] + b_hh
    return [np.tanh(total) if activation == "tanh" else np.maximum(total, 0)]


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


_STEPS: dict[str, Any] = {"rnn": _rnn, "gru": _gru, "lstm": _lstm}


def run_reference(cell: BuiltIn, operands: Named, *, seq_axis: int, reverse: bool, **options: Any) -> tuple[Array, ...]:
    x, w_ih, w_hh = np.moveaxis(operands["x"], seq_axis, 1), operands["w_ih"], operands["w_hh"]
    (rows, steps, _), (directions, width, shown) = x.shape, w_hh.shape

    def or_zeros(name: str, *shape: int) -> Array:
        return np.array(operands[name], order="C") if name in operands else np.zeros(shape, x.dtype)

    b_ih, b_hh = (or_zeros(bias, directions, width) for bias in ("b_ih", "b_hh"))
    finals = [or_zeros(name, directions, rows, shown if name == "h0" else width // cell.gates) for name in cell.states]
    lengths = operands["lengths"].tolist() if "lengths" in operands else [steps] * rows
    resets = np.moveaxis(operands["resets"], seq_axis, 1) if "resets" in operands else np.zeros((rows, steps), bool)
    y = np.zeros((rows, steps, directions, shown), x.dtype)
    with np.errstate(all="ignore"):
        for d in range(directions):
            backwards = reverse or d == 1
            for row, length in enumerate(lengths):
                states = [final[d, row] for final in finals]
                for t in reversed(range(length)) if backwards else range(length):
                    if t + backwards < length and resets[row, t + backwards]:
                        states = [np.zeros_like(state) for state in states]
                    states = _STEPS[cell.name](w_ih[d] @ x[row, t] + b_ih[d], states, w_hh[d], b_hh[d], **options)
                    if "w_hr" in operands:
                        states[0] = operands["w_hr"][d] @ states[0]
                    y[row, t, d] = states[0]
                for final, state in zip(finals, states, strict=True):
                    final[d, row] = state
    return np.ascontiguousarray(np.moveaxis(y.reshape(rows, steps, directions * shown), 1, seq_axis)), *finals
