"""What differs between recurrent layers: the gate arithmetic of one step."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opforge import ops
from opforge.core.types import Tensor

States = tuple[Tensor, ...]


class Cell(NamedTuple):
    """`step(projected, states, w_hh, b_hh, **options)` gives the next states, `h` first.

    `projected` is the input times `w_ih` plus `b_ih`, [B, gates * H]. `w_hh` is [gates * H, H] and `b_hh` may be None.
    """

    name: str
    gates: int
    states: tuple[str, ...]
    step: Callable[..., States]
    # The values of a step that training keeps, in units of H.
    saved: int


def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = ops.matmul(x, ops.matrix_transpose(weight))
    return product if bias is None else product + bias


def _gru_step(projected: Tensor, states: Sequence[Tensor], w_hh: Tensor, b_hh: Any, *, reset_after: bool) -> States:
    (h,) = states
    x_reset, x_update, x_new = ops.split(projected, 3, -1)
    w_reset, w_update, w_new = ops.split(w_hh, 3)
    b_reset, b_update, b_new = (None,) * 3 if b_hh is None else ops.split(b_hh, 3)
    reset = ops.sigmoid(x_reset + affine(h, w_reset, b_reset))
    update = ops.sigmoid(x_update + affine(h, w_update, b_update))
    new = ops.tanh(x_new + (reset * affine(h, w_new, b_new) if reset_after else affine(reset * h, w_new, b_new)))
    return ((1 - update) * new + update * h,)


def _lstm_step(projected: Tensor, states: Sequence[Tensor], w_hh: Tensor, b_hh: Any) -> States:
    h, c = states
    enter, forget, new, output = ops.split(projected + affine(h, w_hh, b_hh), 4, -1)
    c = ops.sigmoid(forget) * c + ops.sigmoid(enter) * ops.tanh(new)
    return ops.sigmoid(output) * ops.tanh(c), c


GRU_CELL = Cell("gru", 3, ("h0",), _gru_step, saved=5)
LSTM_CELL = Cell("lstm", 4, ("h0", "c0"), _lstm_step, saved=6)
