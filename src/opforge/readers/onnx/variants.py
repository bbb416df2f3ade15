"""The cells that ONNX has beside the usual ones: peepholes, clipping, coupled gates and other activations.

Gates are in our order, as for the built-in layers.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opforge import ops
from opforge.core.types import Tensor
from opforge.ops.recurrent.cell import Recipe, States
from opforge.ops.recurrent.cells import Weights, from_input, from_state
from opforge.ops.recurrent.custom import run_step
from opforge.ops.recurrent.signature import MARKS, Named
from opforge.readers.onnx.elementwise import ACTIVATIONS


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

    @property
    def recipe(self) -> Recipe:
        attributes = {
            "activations": [name for name, _ in self.activations],
            "activation_alpha": [alpha for _, parameters in self.activations for alpha in parameters[:1]],
            "activation_beta": [beta for _, parameters in self.activations for beta in parameters[1:]],
            "clip": self.clip,
            "linear_before_reset": int(self.reset_after),
            "input_forget": int(self.coupled),
        }
        return self.kind, {name: setting for name, setting in attributes.items() if setting}

    def activate(self, position: int, x: Tensor) -> Tensor:
        name, parameters = self.activations[position]
        return ACTIVATIONS[name](x, *parameters)

    def gate(self, position: int, x: Tensor) -> Tensor:
        return self.activate(position, x if self.clip is None else ops.clip(x, -self.clip, self.clip))

    def rnn(self, x: Tensor, states: States, w: Weights) -> tuple[Tensor, States]:
        h = self.gate(0, from_input(x, w) + from_state(states[0], w))
        return h, (h,)

    def gru(self, x: Tensor, states: States, w: Weights) -> tuple[Tensor, States]:
        (h,), gated = states, 2 * states[0].shape[1]
        inputs, hidden = from_input(x, w), from_state(h, w, last=None if self.reset_after else gated)
        reset, update = ops.split(self.gate(0, inputs[:, :gated] + hidden[:, :gated]), 2, -1)
        carried = reset * hidden[:, gated:] if self.reset_after else from_state(reset * h, w, gated)
        h = (1 - update) * self.gate(1, inputs[:, gated:] + carried) + update * h
        return h, (h,)

    def lstm(self, x: Tensor, states: States, w: Weights) -> tuple[Tensor, States]:
        h, c = states
        enter, forget, new, output = ops.split(from_input(x, w) + from_state(h, w), 4, -1)
        to_enter, to_output, to_forget = ops.split(w["P"], 3, -1) if "P" in w else (None,) * 3

        def gate(total: Tensor, peephole: Tensor, state: Tensor) -> Tensor:
            return self.gate(0, total if peephole is None else total + peephole * state)

        enter = gate(enter, to_enter, c)
        c = (1 - enter if self.coupled else gate(forget, to_forget, c)) * c + enter * self.gate(1, new)
        # As in ONNX Runtime, `clip` does not bound the cell state.
        h = gate(output, to_output, c) * self.activate(2, c)
        return h, (h, c)


def run_variants(
    variants: Sequence[Variant], operands: Named, states: Sequence[str], *, seq_axis: int, reverse: bool
) -> Sequence[Tensor]:
    """`y` and the final states, from a variant for each direction. Directions with one cell share one node."""

    def run(variant: Variant, operands: Named, reverse: bool) -> Sequence[Tensor]:
        step = getattr(variant, variant.kind.lower())
        return run_step(step, operands, states, seq_axis=seq_axis, reverse=reverse, recipe=variant.recipe)

    if len(set(variants)) == 1:
        return run(variants[0], operands, reverse)
    results = []
    for d, variant in enumerate(variants):
        own = {name: x if name in ("x", *MARKS) else ops.slice(x, d, d + 1) for name, x in operands.items()}
        results.append(run(variant, own, d == 1))
    return [ops.concat(parts, 0 if position else -1) for position, parts in enumerate(zip(*results, strict=True))]
