"""Which of a module's tensors are which operands of its layer, for the calls that go straight to the kernels."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.core.dispatch import apply
from opforge.core.operator import Attrs
from opforge.ops.recurrent import built_in
from opforge.ops.recurrent.cell import Cell
from opforge.ops.recurrent.custom import RECURRENT
from opforge.ops.recurrent.layer import Layer
from opforge.ops.recurrent.signature import MARKS

_LAYERS: dict[str, tuple[built_in.BuiltInLayer, dict[str, Any]]] = {
    "GRU": (built_in.GRU, {"reset_after": True}),
    "LSTM": (built_in.LSTM, {}),
    "RNN_RELU": (built_in.RNN, {"activation": "relu"}),
    "RNN_TANH": (built_in.RNN, {"activation": "tanh"}),
}
# A module's names for the operands, and what follows them for a weight in int8.
_NAMES = {"w_ih": "weight_ih", "w_hh": "weight_hh", "b_ih": "bias_ih", "b_hh": "bias_hh", "w_hr": "weight_hr"}
VALUES, SCALES, COLUMN_SCALES = "_int8", "_scales", "_column_scales"


class Form:
    """A layer and its operands.

    Each direction has the `weights`, column scales for those at the positions `scaled`, and scales for those at `int8`.
    """

    layer: Layer
    options: dict[str, Any]
    directions: int
    states: tuple[str, ...]
    weights: tuple[str, ...]
    int8: tuple[int, ...] = ()
    scaled: tuple[int, ...] = ()

    def attrs(self, states: Sequence[str], has_lengths: bool, has_resets: bool, seq_axis: int) -> dict[str, Any]:
        """Those of the layer's operator, for a call that is given these `states`."""
        given = ["x", *["lengths"] * has_lengths, *["resets"] * has_resets, *states, *self.weights]
        if self.layer is not RECURRENT:
            given.sort(key=built_in.OPERANDS.index)
        return {"given": tuple(given), "seq_axis": seq_axis, "reverse": False, **self.options}

    def backward_by_operator(
        self, attrs: Attrs, marks: Sequence[Any], kept: Sequence[Tensor], cotangents: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """The gradients of `x`, the states and the weights, in calls that can be differentiated and transformed.

        `kept` are those tensors, after the saved values. `marks` are the lengths and the resets.
        """
        (saved, x, *tensors), given, count = kept, attrs["given"], len(self.weights)
        states = [name for name in self.states if name in given]
        operands = {"x": x, **dict(zip(MARKS, marks, strict=True)), **dict(zip(states, tensors, strict=False))}
        operands |= {name: torch.stack(tensors[len(states) + k :: count]) for k, name in enumerate(self.weights)}
        results = apply(self.layer.backward, (*[operands[name] for name in given], saved, *cotangents), attrs)
        found = dict(zip([name for name in given if name not in MARKS], results, strict=True))
        of_weights = [found[name][d] for d in range(self.directions) for name in self.weights]
        return found["x"], *[found[name] for name in states], *of_weights


@functools.lru_cache(maxsize=256)
def form_of_cell(cell: Cell, directions: int, int8: tuple[int, ...] = (), scaled: tuple[int, ...] = ()) -> Form:
    form = Form()
    form.int8, form.scaled = int8, scaled
    form.layer, form.options, form.directions = RECURRENT, {"cell": cell}, directions
    form.states, form.weights = cell.states, cell.weights
    return form


class _BuiltInForm(Form):
    """One layer of a module, without its sizes. `names` are the attributes for each direction's weights and scales."""

    def __init__(
        self, mode: str, bias: bool, bidirectional: bool, projected: bool, int8: bool, index: int, *scaled: int
    ) -> None:
        self._arguments, self.scaled = (mode, bias, bidirectional, projected, int8, index), scaled
        (self.layer, self.options), self.directions = _LAYERS[mode], 1 + bool(bidirectional)
        self.states = _LAYERS[mode][0].built_in.states
        self.weights = ("w_ih", "w_hh", *["b_ih", "b_hh"] * bool(bias), *["w_hr"] * projected)
        self.int8 = tuple([k for k, weight in enumerate(self.weights) if int8 and weight.startswith("w")])
        self.names: list[str] = []
        self._columns: list[tuple[int, str]] = []
        for direction in ("", "_reverse")[: self.directions]:
            own = [f"{_NAMES[weight]}_l{index}{direction}" for weight in self.weights]
            self.names += [name + VALUES * (k in self.int8) for k, name in enumerate(own)]
            self.names += [own[k] + COLUMN_SCALES for k in scaled] + [own[k] + SCALES for k in self.int8]
            self._columns += [(k, own[k] + COLUMN_SCALES) for k in self.int8]
        self._held, self._attributes = operator.itemgetter(*self.names), operator.attrgetter(*self.names)

    def with_column_scales_of(self, module: Any) -> Any:
        """None unless the directions have them for the same weights."""
        found = [k for k, name in self._columns if name in module._buffers]
        scaled = sorted(set(found))
        return form_of_layer(*self._arguments, *scaled) if found == scaled * self.directions else None

    def weights_of(self, module: Any) -> Any:
        """A module finds an attribute slowly, and has to only if a weight is computed or was replaced."""
        return self.held_in(vars(module)) or self._attributes(module)

    def held_in(self, attributes: dict[str, Any]) -> Any:
        """The weights from the module's `_parameters`, and for int8 its `_buffers`. None if any lies elsewhere."""
        if attributes.keys().isdisjoint(self.names):
            try:
                held = attributes["_parameters"]
                return self._held({**held, **attributes["_buffers"]} if self.int8 else held)
            except KeyError:
                pass
        return None


form_of_layer = functools.cache(_BuiltInForm)
