"""The gate arithmetic of each cell, for one row and one step. The drivers do everything else.

`slots` is the step's record after its input: one slot of `size` elements per gate, then the extra slot, then the
previous `h`. Forward, the gates hold their pre-activations, and `saving` asks for what the backward pass needs.
Backward, `slopes` receives the gradients of the pre-activations, `dy` is added to `dh`, and `dh` is left holding the
part of the previous step's gradient that does not pass through the hidden weights.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from opforge.kernels.cpu.source.activations import activations
from opforge.kernels.cpu.source.vectors import inline, load, routine, store

# How the hidden product of the last gate differs from the others.
ORDINARY = 0
KEPT_APART = 1  # it goes to the extra slot, and so does its slope
OF_EXTRA = 2  # it multiplies the extra slot in place of h, after `forward_between` has filled that


@inline
def _nothing(*unused: Any) -> None:
    pass


class Cell(NamedTuple):
    gates: int
    last_gate: int
    has_cell_state: bool
    forward: Callable[..., None]
    backward: Callable[..., None]
    forward_between: Callable[..., None] = _nothing
    backward_between: Callable[..., None] = _nothing


def make_cell(name: str, element: str, lanes: int) -> Cell:
    sigmoid, tanh = activations(element)

    @routine
    def lstm_forward(slots: Any, h: Any, c: Any, size: int, saving: bool) -> None:
        for j in range(0, size, lanes):
            at = slots + j
            enter, forget, new = sigmoid(load(at)), sigmoid(load(at + size)), tanh(load(at + 2 * size))
            previous = load(c + j)
            store(c + j, forget * previous + enter * new)
            if saving:
                store(at, enter)
                store(at + size, forget)
                store(at + 2 * size, new)
                store(at + 4 * size, previous)
        # A loop of its own keeps each chain of dependent instructions short enough to overlap with the next.
        for j in range(0, size, lanes):
            output = sigmoid(load(slots + (3 * size + j)))
            if saving:
                store(slots + (3 * size + j), output)
                store(slots + (5 * size + j), load(h + j))
            store(h + j, output * tanh(load(c + j)))

    @routine
    def lstm_backward(slots: Any, slopes: Any, dy: Any, dh: Any, dc: Any, size: int) -> None:
        for j in range(0, size, lanes):
            at, slope = slots + j, slopes + j
            enter, forget, new, previous = load(at), load(at + size), load(at + 2 * size), load(at + 4 * size)
            squashed, output = tanh(forget * previous + enter * new), load(at + 3 * size)
            d_output = load(dh + j) + load(dy + j)
            d_cell = load(dc + j) + d_output * output * (1.0 - squashed * squashed)
            store(slope, d_cell * new * (enter * (1.0 - enter)))
            store(slope + size, d_cell * previous * (forget * (1.0 - forget)))
            store(slope + 2 * size, d_cell * enter * (1.0 - new * new))
            store(slope + 3 * size, d_output * squashed * (output * (1.0 - output)))
            store(dc + j, d_cell * forget)
            store(dh + j, 0.0)

    reset_after = name == "gru"

    @routine
    def gru_reset(slots: Any, h: Any, size: int) -> None:
        for j in range(0, size, lanes):
            reset = sigmoid(load(slots + j))
            store(slots + j, reset)
            if not reset_after:
                store(slots + (3 * size + j), reset * load(h + j))

    @routine
    def gru_forward(slots: Any, h: Any, c: Any, size: int, saving: bool) -> None:
        if reset_after:
            gru_reset(slots, h, size)
        for j in range(0, size, lanes):
            at = slots + j
            new = load(at + 2 * size)
            new = tanh(new + load(at) * load(at + 3 * size) if reset_after else new)
            update, previous = sigmoid(load(at + size)), load(h + j)
            store(h + j, (1.0 - update) * new + update * previous)
            if saving:
                store(at + size, update)
                store(at + 2 * size, new)
                store(at + 4 * size, previous)

    @routine
    def gru_backward(slots: Any, slopes: Any, dy: Any, dh: Any, dc: Any, size: int) -> None:
        for j in range(0, size, lanes):
            at, slope = slots + j, slopes + j
            update, new, d_output = load(at + size), load(at + 2 * size), load(dh + j) + load(dy + j)
            d_new = d_output * (1.0 - update) * (1.0 - new * new)
            store(slope + size, d_output * (load(at + 4 * size) - new) * (update * (1.0 - update)))
            store(slope + 2 * size, d_new)
            store(dh + j, d_output * update)
            if reset_after:
                reset = load(at)
                store(slope, d_new * load(at + 3 * size) * (reset * (1.0 - reset)))
                store(slope + 3 * size, d_new * reset)

    @routine
    def gru_reset_backward(slots: Any, slopes: Any, dh: Any, size: int) -> None:
        for j in range(0, size, lanes):
            reset, d_product = load(slots + j), load(slopes + (3 * size + j))
            store(slopes + j, d_product * load(slots + (4 * size + j)) * (reset * (1.0 - reset)))
            store(dh + j, load(dh + j) + d_product * reset)

    return {
        "lstm": Cell(4, ORDINARY, True, lstm_forward, lstm_backward),
        "gru": Cell(3, KEPT_APART, False, gru_forward, gru_backward),
        "gru_reset_before": Cell(3, OF_EXTRA, False, gru_forward, gru_backward, gru_reset, gru_reset_backward),
    }[name]
