"""The recurrent variants that have no fused kernel: peepholes, clipping, coupled gates and other activations.

They are one node, which the native backend runs step by step. Other backends unroll it, so they need a fixed number
of steps. Gates are in our order, as for the fused layers.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opforge import ops
from opforge.core.conditions import require_equal
from opforge.core.operator import Operator
from opforge.core.types import Array, Tensor, TensorType, require_rank
from opforge.ops.recurrent.cells import Cell, States, affine
from opforge.ops.recurrent.composed import step_by_step
from opforge.ops.recurrent.layers import GRU
from opforge.ops.recurrent.signature import Operands, result_types
from opforge.readers.onnx.elementwise import ACTIVATIONS

_GATES = {"GRU": 3, "LSTM": 4, "RNN": 1}


class Activation(NamedTuple):
    name: str
    parameters: tuple[float, ...] = ()


class Variant(NamedTuple):
    """The cell of one direction. `coupled` makes an LSTM's forget gate one minus its input gate."""

    kind: str
    activations: tuple[Activation, ...]
    clip: float | None = None
    reset_after: bool = False
    coupled: bool = False

    def activate(self, position: int, x: Tensor) -> Tensor:
        name, parameters = self.activations[position]
        return ACTIVATIONS[name](x, *parameters)

    def gate(self, position: int, x: Tensor) -> Tensor:
        return self.activate(position, x if self.clip is None else ops.clip(x, -self.clip, self.clip))


def run_stepwise(
    variants: Sequence[Variant], operands: Operands, peepholes: Tensor, *, seq_axis: int, reverse: bool
) -> list[Tensor]:
    """`y` and the final states, as from `gru` or `lstm`."""
    results = []
    for d, variant in enumerate(variants):
        *own, extra = (None if x is None else ops.split(x, len(variants))[d] for x in (*operands[2:], peepholes))
        layer = Operands(operands.x, operands.lengths, *own)
        inputs = layer.present if extra is None else [*layer.present, extra]
        backwards = reverse or d == 1
        results.append(STEPWISE(*inputs, given=layer.given, variant=variant, seq_axis=seq_axis, reverse=backwards))
    return [ops.concat(parts, 0 if position else -1) for position, parts in enumerate(zip(*results, strict=True))]


def _rnn_step(cell: Variant, projected: Tensor, states: States, w_hh: Tensor, b_hh: Tensor) -> States:
    return (cell.gate(0, projected + affine(states[0], w_hh, b_hh)),)


def _gru_step(cell: Variant, projected: Tensor, states: States, w_hh: Tensor, b_hh: Tensor) -> States:
    (h,) = states
    from_x, from_h = ops.split(projected, 3, -1), ops.split(affine(h, w_hh, b_hh), 3, -1)
    reset, update = (cell.gate(0, from_x[gate] + from_h[gate]) for gate in range(2))
    carried = reset * from_h[2] if cell.reset_after else ops.split(affine(reset * h, w_hh, b_hh), 3, -1)[2]
    return ((1 - update) * cell.gate(1, from_x[2] + carried) + update * h,)


def _lstm_step(
    cell: Variant, projected: Tensor, states: States, w_hh: Tensor, b_hh: Tensor, peepholes: Tensor = None
) -> States:
    h, c = states
    enter, forget, new, output = ops.split(projected + affine(h, w_hh, b_hh), 4, -1)
    to_enter, to_output, to_forget = (None,) * 3 if peepholes is None else ops.split(peepholes, 3, -1)

    def gate(total: Tensor, peephole: Tensor, state: Tensor) -> Tensor:
        return cell.gate(0, total if peephole is None else total + peephole * state)

    enter = gate(enter, to_enter, c)
    c = (1 - enter if cell.coupled else gate(forget, to_forget, c)) * c + enter * cell.gate(1, new)
    # As in ONNX Runtime, `clip` does not bound the cell state.
    return gate(output, to_output, c) * cell.activate(2, c), c


def _cell(variant: Variant) -> Cell:
    step: Any = {"GRU": _gru_step, "LSTM": _lstm_step, "RNN": _rnn_step}[variant.kind]
    states = ("h0", "c0") if variant.kind == "LSTM" else ("h0",)
    return Cell(variant.kind.lower(), _GATES[variant.kind], states, functools.partial(step, variant), saved=0)


def _infer(*types: TensorType, given: tuple[str, ...], variant: Variant, seq_axis: int, reverse: bool) -> Any:
    results = result_types(_cell(variant), Operands.of(types, given), seq_axis, reverse)
    hidden = require_rank("h", results[1], 3)[2]
    for peepholes in types[len(given) :]:
        require_equal(require_rank("P", peepholes, 2)[1], 3 * hidden, lambda: "P must be [D, 3*H]")
    return results


def _by_steps(*inputs: Tensor, given: tuple[str, ...], variant: Variant, **attrs: Any) -> tuple[Tensor, ...]:
    if len(inputs) > len(given):
        attrs["peepholes"] = inputs[-1]
    return step_by_step(_cell(variant), Operands.of(inputs, given), **attrs)


def _reference(*arrays: Array, **attrs: Any) -> tuple[Array, ...]:
    return tuple([np.array(result, order="C") for result in _by_steps(*arrays, **attrs)])


STEPWISE = Operator(
    "stepwise_recurrent",
    _infer,
    _reference,
    inputs=lambda attrs: (*attrs["given"], "peepholes"),
    decompose=_by_steps,
    multiple=True,
    lengths=GRU.forward.lengths,
)
