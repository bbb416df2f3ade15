"""The parameters of Flax's cells, in the layout of `of.gru` and `of.lstm`. Both order their gates as we do."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from opforge.core.errors import ArgumentError, DTypeError

# For each class, the names of its dense layers on the input and on the state, gate by gate.
_DENSE_LAYERS: dict[type, tuple[Sequence[str], Sequence[str]]] = {
    nnx.GRUCell: (["dense_i"], ["dense_h"]),
    nnx.OptimizedLSTMCell: (["dense_i"], ["dense_h"]),
    nnx.LSTMCell: (["ii", "if_", "ig", "io"], ["hi", "hf", "hg", "ho"]),
}
_FUNCTIONS = {"gate_fn": (jax.nn.sigmoid, jax.lax.logistic), "activation_fn": (jnp.tanh, jax.lax.tanh)}


class CellWeights(NamedTuple):
    """One direction: [gates*H, I], [gates*H, H] and [gates*H]. The bias is added to the input's product."""

    w_ih: jax.Array
    w_hh: jax.Array
    bias: jax.Array


def weights_of(owner: str, cell: Any, classes: Sequence[type]) -> CellWeights:
    """A copy of the parameters of `cell`, which must compute what our layer does."""
    # A subclass may change how the cell is made, but not its step.
    base = next((cls for cls in classes if isinstance(cell, cls) and type(cell).__call__ is cls.__call__), None)
    if base is None:
        names = " or ".join(f"nnx.{cls.__name__}" for cls in classes)
        raise DTypeError(f"{owner}: a cell must be {names}, got {type(cell).__name__}; of.recurrent runs any other")
    for name, usual in _FUNCTIONS.items():
        if getattr(cell, name) not in usual:
            raise ArgumentError(f"{owner}: the cell's {name} must be {usual[0].__name__}; of.recurrent runs any other")
    if cell.carry_init not in (None, nnx.initializers.zeros):
        raise ArgumentError(f"{owner}: the cell has a carry_init, but this layer starts from zeros or from `state`")
    on_input, on_state = ([getattr(cell, name) for name in names] for names in _DENSE_LAYERS[base])
    biased, plain = (on_input, on_state) if base is nnx.GRUCell else (on_state, on_input)
    is_as_made = all(type(dense) is nnx.Linear for dense in (*biased, *plain))
    if not (is_as_made and all(d.use_bias for d in biased) and not any(d.use_bias for d in plain)):
        raise ArgumentError(f"{owner}: the cell's dense layers have been replaced by others")
    w_ih, w_hh = (jnp.concatenate([dense.kernel[...] for dense in part], 1).T for part in (on_input, on_state))
    return CellWeights(w_ih, w_hh, jnp.concatenate([dense.bias[...] for dense in biased]))
