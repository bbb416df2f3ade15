"""Fluid's `gru` and `lstm`: one direction over ragged rows, whose input an earlier operator has multiplied.

Where that product can be found it moves into the layer, which skips the padding. With the usual activations the layer
is then `ops.gru` or `ops.lstm`, and otherwise a cell of its own.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from opforge import ops
from opforge.core.conditions import require_equal
from opforge.core.graph import Node, Value
from opforge.core.types import Tensor, known_shape, require_rank
from opforge.ops.recurrent.cell import States, Step
from opforge.ops.recurrent.custom import run_step
from opforge.readers.paddle.arguments import Operand, Sequences
from opforge.readers.paddle.ragged import Ragged
from opforge.readers.paddle.table import reads

Activation: TypeAlias = Literal["sigmoid", "tanh", "relu", "identity"]
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": ops.sigmoid,
    "tanh": ops.tanh,
    "relu": ops.relu,
    "identity": lambda x: x,
}


class _Input(NamedTuple):
    """The gates receive `x @ weight + bias`, or `x + bias` where there is no weight."""

    x: Ragged
    weight: Tensor | None
    bias: Tensor

    @classmethod
    def of(cls, given: Ragged, width: int, bias: Tensor | None) -> "_Input":
        x = given.flat
        require_equal(require_rank("Input", x.type, 2)[1], width, lambda: f"Input must have {width} features")
        total = ops.zeros((width,), dtype=x.dtype, like=x) if bias is None else ops.reshape(bias, (width,))
        while (node := _source(x, "add")) and node.inputs[1].shape in ((width,), (1, width)):
            if node.inputs[0].shape != x.shape:
                break
            x, total = node.inputs[0], total + ops.reshape(node.inputs[1], (width,))
        node = _source(x, "matmul")
        if node is None or [operand.ndim for operand in node.inputs] != [2, 2]:
            return cls(Ragged(x, given.rows), None, total)
        return cls(Ragged(node.inputs[0], given.rows), node.inputs[1], total)

    def run(self, step: Step, states: Mapping[str, Tensor], weights: Mapping[str, Tensor], reverse: bool) -> Ragged:
        """`step` gets what the gates receive in place of `x`."""

        def whole_step(x: Tensor, states: States, w: Mapping[str, Tensor]) -> tuple[Tensor, States]:
            return step((x @ w["w_ih"] if "w_ih" in w else x) + w["bias"], states, w)

        rows, hidden = self.x.rows, weights["w_hh"].shape[0]
        zeros = ops.zeros((rows.count, hidden), dtype=self.bias.dtype, like=self.bias)
        given = {name: zeros if state is None else state for name, state in states.items()}
        given |= {**weights, "w_ih": self.weight, "bias": self.bias}
        operands = {name: ops.expand_dims(tensor, 0) for name, tensor in given.items() if tensor is not None}
        operands = {"x": self.x.padded(), "lengths": rows.lengths, **operands}
        return rows.of_padded(run_step(whole_step, operands, tuple(states), seq_axis=1, reverse=reverse)[0])

    def operands(self, w_hh: Tensor, reorder: Callable[[Tensor], Tensor], *states: Tensor) -> Sequence[Tensor]:
        """The operands of a built-in layer. `reorder` puts the gates, along the last axis, in its order."""
        w_ih, w_hh, bias = (ops.expand_dims(reorder(w).T, 0) for w in (self.weight, w_hh, self.bias))
        initial = [None if state is None else ops.expand_dims(state, 0) for state in states]
        return self.x.padded(), self.x.rows.lengths, w_ih, w_hh, bias, None, *initial


def _source(x: Tensor, op: str) -> Node | None:
    """The node of this operator that made `x`, but for reshapes that change nothing."""
    node: Node | None = x.producer
    while node is not None and node.op == "reshape" and node.inputs[0].shape == x.shape:
        node = node.inputs[0].producer
    return node if node is not None and node.op == op else None


def both_directions(forward: Tensor, backward: Tensor) -> Tensor | None:
    """Two ragged results joined by their features, as one layer, if they are its two directions."""
    first, second = (_layer_behind(x) for x in (forward, backward))
    if first is None or second is None or first.op != second.op or first.attrs["reverse"]:
        return None
    if {**first.attrs, "reverse": True} != dict(second.attrs) or first.attrs["given"][:2] != ("x", "lengths"):
        return None
    if _unshaped(first.inputs[0]) is not _unshaped(second.inputs[0]) or first.inputs[1] is not second.inputs[1]:
        return None
    pairs = list(zip(first.inputs, second.inputs, strict=True))
    if any(a.type != b.type for a, b in pairs):
        return None
    y = first.operator(*first.inputs[:2], *[ops.concat(pair) for pair in pairs[2:]], **first.attrs)[0]
    return ops.reshape(y, (forward.shape[0], y.shape[2]), allowzero=True)


def _layer_behind(flat: Tensor) -> Node | None:
    """The layer of one direction whose outputs, [B, T, H], these rows of [B * T, H] are."""
    y = _unshaped(flat)
    node: Node | None = y.producer if isinstance(y, Value) else None
    if node is None or node.op not in ("gru", "lstm") or y is not node.outputs[0]:
        return None
    (rows, steps, hidden), directions = known_shape("y", y), known_shape("h", node.outputs[1])[0]
    return node if directions == 1 and flat.shape == (rows * steps, hidden) else None


def _unshaped(x: Tensor) -> Tensor:
    while isinstance(x, Value) and x.producer is not None and x.producer.op == "reshape":
        x = x.producer.inputs[0]
    return x


def _hidden_size(weight: Tensor, gates: int) -> int:
    hidden, width = require_rank("Weight", weight.type, 2)
    require_equal(width, gates * hidden, lambda: f"Weight must be [H, {gates} * H], got {weight.type}")
    return hidden.__index__()


@reads(legacy="gru", results="Hidden BatchGate BatchResetHiddenPrev BatchHidden", x="Input")
def gru(
    x: Sequences,
    weight: Operand,
    bias: Operand = None,
    h0: Operand = None,
    *,
    activation: Activation = "tanh",
    gate_activation: Activation = "sigmoid",
    is_reverse: bool = False,
    origin_mode: bool = False,
) -> Ragged:
    """The gates are update, reset, candidate. `weight` is not the matrix it seems, but [H, 2H] followed by [H, H]."""
    hidden = _hidden_size(weight, 3)
    blocks = ops.split(ops.reshape(weight, (3 * hidden * hidden,)), (2 * hidden * hidden, hidden * hidden))
    w_gates, w_new = (ops.reshape(block, (hidden, -1)) for block in blocks)
    given = _Input.of(x, 3 * hidden, bias)

    def reorder(w: Tensor) -> Tensor:
        # Our update gate keeps the old state. Paddle's takes the new one, and 1 - sigmoid(a) is sigmoid(-a).
        update, reset, new = ops.split(w, 3, -1)
        return ops.concat([reset, update if origin_mode else -update, new], -1)

    def step(inputs: Tensor, states: States, w: Mapping[str, Tensor]) -> tuple[Tensor, States]:
        (h,) = states
        update, reset = ops.split(_ACTIVATIONS[gate_activation](inputs[:, : 2 * hidden] + h @ w["w_hh"]), 2, 1)
        new = _ACTIVATIONS[activation](inputs[:, 2 * hidden :] + (reset * h) @ w["w_new"])
        h = update * h + (1 - update) * new if origin_mode else (1 - update) * h + update * new
        return h, (h,)

    if given.weight is None or (activation, gate_activation) != ("tanh", "sigmoid"):
        return given.run(step, {"h": h0}, {"w_hh": w_gates, "w_new": w_new}, is_reverse)
    operands = given.operands(ops.concat([w_gates, w_new], 1), reorder, h0)
    return x.rows.of_padded(ops.gru(*operands, reverse=is_reverse, reset_after=False)[0])


@reads(legacy="lstm", results="Hidden Cell BatchGate BatchCellPreAct", x="Input")
def lstm(
    x: Sequences,
    weight: Operand,
    bias: Operand,
    h0: Operand = None,
    c0: Operand = None,
    *,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: Activation = "sigmoid",
    cell_activation: Activation = "tanh",
    candidate_activation: Activation = "tanh",
) -> tuple[Ragged, Ragged]:
    """The gates are candidate, input, forget, output. The peepholes of the last three follow the biases."""
    hidden = _hidden_size(weight, 4)
    bias, peepholes = ops.split(ops.reshape(bias, (-1,)), (4 * hidden, 3 * hidden * use_peepholes))
    given = _Input.of(x, 4 * hidden, bias)
    weights = {"w_hh": weight}
    if use_peepholes:
        weights |= dict(zip(("enter", "forget", "output"), ops.split(peepholes, 3), strict=True))

    def reorder(w: Tensor) -> Tensor:
        new, enter, forget, output = ops.split(w, 4, -1)
        return ops.concat([enter, forget, new, output], -1)

    def showing(state: int) -> Ragged:
        def step(inputs: Tensor, states: States, w: Mapping[str, Tensor]) -> tuple[Tensor, States]:
            def gate(name: str, received: Tensor, c: Tensor) -> Tensor:
                return _ACTIVATIONS[gate_activation](received + c * w[name] if use_peepholes else received)

            h, c = states
            new, enter, forget, output = ops.split(inputs + h @ w["w_hh"], 4, 1)
            c = gate("enter", enter, c) * _ACTIVATIONS[candidate_activation](new) + gate("forget", forget, c) * c
            h = gate("output", output, c) * _ACTIVATIONS[cell_activation](c)
            return (h, c)[state], (h, c)

        return given.run(step, {"h": h0, "c": c0}, weights, is_reverse)

    # A layer outputs one state for each step. The one for Cell leaves the graph unless something reads that.
    is_usual = (gate_activation, cell_activation, candidate_activation) == ("sigmoid", "tanh", "tanh")
    if given.weight is None or use_peepholes or not is_usual:
        return showing(0), showing(1)
    return x.rows.of_padded(ops.lstm(*given.operands(weight, reorder, h0, c0), reverse=is_reverse)[0]), showing(1)
