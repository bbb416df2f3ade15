"""The built-in cells. Their kernels and gradients are derived from these functions."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from opforge import ops
from opforge.core.types import Tensor
from opforge.ops.recurrent.cell import States

Weights = Mapping[str, Tensor]


class BuiltIn(NamedTuple):
    """A cell whose operands are laid out as PyTorch's. `step(x, states, weights, **options)` takes named weights."""

    name: str
    gates: int
    states: tuple[str, ...]
    step: Callable[..., tuple[Tensor, States]]
    # For a cell with a state that `y` does not show: the sign of an input to each gate that keeps that state as it is.
    freezing: tuple[int, ...] | None = None


def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = ops.matmul(x, ops.matrix_transpose(weight))
    return product if bias is None else product + bias


def from_input(x: Tensor, w: Weights) -> Tensor:
    return affine(x, w["w_ih"], w.get("b_ih"))


def from_state(h: Tensor, w: Weights, first: int | None = None, last: int | None = None) -> Tensor:
    """The hidden product, for a range of its columns."""
    return affine(h, w["w_hh"][first:last], w["b_hh"][first:last] if "b_hh" in w else None)


def _rnn(x: Tensor, states: States, w: Weights, *, activation: str) -> tuple[Tensor, States]:
    h = getattr(ops, activation)(from_input(x, w) + from_state(states[0], w))
    return h, (h,)


def _gru(x: Tensor, states: States, w: Weights, *, reset_after: bool) -> tuple[Tensor, States]:
    (h,), gated = states, 2 * states[0].shape[1]
    inputs, hidden = from_input(x, w), from_state(h, w, last=None if reset_after else gated)
    reset, update = ops.split(ops.sigmoid(inputs[:, :gated] + hidden[:, :gated]), 2, -1)
    new = ops.tanh(inputs[:, gated:] + (reset * hidden[:, gated:] if reset_after else from_state(reset * h, w, gated)))
    h = (1 - update) * new + update * h
    return h, (h,)


def _lstm(x: Tensor, states: States, w: Weights) -> tuple[Tensor, States]:
    h, c = states
    enter, forget, new, output = ops.split(from_input(x, w) + from_state(h, w), 4, -1)
    c = ops.sigmoid(forget) * c + ops.sigmoid(enter) * ops.tanh(new)
    h = ops.sigmoid(output) * ops.tanh(c)
    h = affine(h, w["w_hr"], None) if "w_hr" in w else h
    return h, (h, c)


RNN_CELL = BuiltIn("rnn", 1, ("h0",), _rnn)
GRU_CELL = BuiltIn("gru", 3, ("h0",), _gru)
LSTM_CELL = BuiltIn("lstm", 4, ("h0", "c0"), _lstm, freezing=(-1, 1, 0, 0))
