"""`GRU` and `LSTM` as NNX modules."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx

from opforge import ops
from opforge.core.errors import ArgumentError, DTypeError, ShapeError
from opforge.core.types import as_int, format_shape
from opforge.flax.cells import CellWeights, weights_of


class Weights(nnx.Module):
    """One layer's parameters. Each has a leading axis of directions."""

    def __init__(self, directions: Sequence[CellWeights]) -> None:
        self.w_ih, self.w_hh, self.bias = (nnx.Param(jnp.stack(parts)) for parts in zip(*directions, strict=True))


class _Recurrent(nnx.Module):
    _function: ClassVar[Callable[..., Sequence[jax.Array]]]
    # Flax's cells with this arithmetic. The first gives a new layer its initial values.
    _cells: ClassVar[tuple[type, ...]]
    _states: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        in_features: int,
        hidden_size: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        dtype: Any = None,
        param_dtype: Any = "float32",
        rngs: nnx.Rngs,
    ) -> None:
        name, directions = type(self).__name__, 2 if bidirectional else 1
        sizes = {"in_features": in_features, "hidden_size": hidden_size, "num_layers": num_layers}
        for argument, size in sizes.items():
            sizes[argument] = as_int(name, argument, size)
            if sizes[argument] < 1:
                raise ArgumentError(f"{name}: {argument} must be positive, got {size}")
        for argument, given in (("dtype", "float32" if dtype is None else dtype), ("param_dtype", param_dtype)):
            if not jnp.issubdtype(given, jnp.floating):
                raise DTypeError(f"{name}: {argument} must be a floating-point type, got {jnp.dtype(given)}")
        self.in_features, self.hidden_size, self.num_layers = sizes.values()
        self.bidirectional, self.dtype = bool(bidirectional), dtype

        def new_weights(features: int) -> CellWeights:
            # Flax draws orthogonal weights through a QR factorisation, which has no half-precision form.
            cell = self._cells[0](features, self.hidden_size, param_dtype=jnp.result_type(param_dtype, "f4"), rngs=rngs)
            return CellWeights(*[part.astype(param_dtype) for part in weights_of(name, cell, self._cells)])

        widths = [self.in_features, *[directions * self.hidden_size] * (self.num_layers - 1)]
        self.layers = nnx.List([Weights([new_weights(width) for _ in range(directions)]) for width in widths])

    @classmethod
    def from_cells(cls, cell: Any, reverse_cell: Any = None) -> Self:
        """A layer with a copy of the weights of Flax's cells. With `reverse_cell` it is bidirectional."""
        name, cells = f"{cls.__name__}.from_cells", [cell] if reverse_cell is None else [cell, reverse_cell]
        directions = [weights_of(name, one, cls._cells) for one in cells]
        kinds = [
            f"{w.w_ih.shape[1]} features, {w.w_hh.shape[1]} units, {w.w_ih.dtype} weights and dtype="
            f"{None if one.dtype is None else jnp.dtype(one.dtype)}"
            for one, w in zip(cells, directions, strict=True)
        ]
        if kinds[0] != kinds[-1]:
            raise ShapeError(f"{name}: both cells must be alike, got one with {kinds[0]}, and one with {kinds[1]}")
        w_ih, w_hh, _ = directions[0]
        options = {"bidirectional": len(cells) == 2, "dtype": cell.dtype, "param_dtype": w_ih.dtype}
        layer: Self = nnx.eval_shape(lambda: cls(w_ih.shape[1], w_hh.shape[1], **options, rngs=nnx.Rngs(0)))
        layer.layers[0] = Weights(directions)
        return layer

    def __call__(self, x: Any, state: Any = None, lengths: Any = None, resets: Any = None) -> tuple[jax.Array, Any]:
        """`y` of [B, T, D*H] and the last state, for `x` of [B, T, I]. Without its axis B, `x` is one sequence."""
        x, directions = jnp.asarray(x), 2 if self.bidirectional else 1
        if x.ndim not in (2, 3) or x.shape[-1] != self.in_features:
            raise ShapeError(
                f"{type(self).__name__}: x must be [B, T, {self.in_features}], or [T, {self.in_features}] for one "
                f"sequence, got {format_shape(x.shape)}"
            )
        states = self._checked(state, (self.num_layers * directions, *x.shape[:-2], self.hidden_size))
        is_single = x.ndim == 2
        if is_single:
            x, states = x[None], [part[:, None] for part in states]
            lengths, resets = (None if marks is None else ops.expand_dims(marks, 0) for marks in (lengths, resets))
        dtype = jnp.result_type(x, self.layers[0].w_ih[...], *states) if self.dtype is None else self.dtype
        y, finals = x.astype(dtype), []
        for number, layer in enumerate(self.layers):
            weights = [part[...].astype(dtype) for part in (layer.w_ih, layer.w_hh, layer.bias)]
            first = [part[number * directions : (number + 1) * directions].astype(dtype) for part in states]
            y, *last = type(self)._function(y, lengths, *weights, None, *first, resets=resets)
            finals.append(last)
        states = [jnp.concatenate(parts) for parts in zip(*finals, strict=True)]
        if is_single:
            y, states = y[0], [part[:, 0] for part in states]
        return y, states[0] if len(states) == 1 else tuple(states)

    def _checked(self, state: Any, shape: tuple[int, ...]) -> list[jax.Array]:
        if state is None:
            return []
        name, is_pair = type(self).__name__, len(self._states) == 2
        if is_pair != isinstance(state, tuple | list) or (is_pair and len(state) != 2):
            raise DTypeError(f"{name}: state must be {'the pair (h, c)' if is_pair else 'one array'}")
        states = [jnp.asarray(part) for part in (state if is_pair else [state])]
        for letter, part in zip(self._states, states, strict=True):
            if part.shape != shape:
                raise ShapeError(
                    f"{name}: the state {letter} must be {format_shape(shape)}, with a leading axis of layers and "
                    f"directions, got {format_shape(part.shape)}"
                )
        return states


class GRU(_Recurrent):
    """What `nnx.RNN` or `nnx.Bidirectional` computes with `nnx.GRUCell`, in fused kernels.

    `y, h = layer(x, state=None, lengths=None, resets=None)` is batch-major, and follows the rules of `of.gru`. The
    state is [num_layers*D, B, H]. The parameters and their initial values are those of Flax's cell.

    >>> layer = GRU(3, 4, bidirectional=True, rngs=nnx.Rngs(0))
    >>> y, h = layer(jnp.ones((2, 5, 3)), lengths=[5, 2])
    >>> y.shape, h.shape
    ((2, 5, 8), (2, 2, 4))
    """

    _function, _cells, _states = ops.gru, (nnx.GRUCell,), ("h",)


class LSTM(_Recurrent):
    """`GRU` for `nnx.LSTMCell` and `nnx.OptimizedLSTMCell`. The state is `(h, c)`; Flax's own carry is `(c, h)`."""

    _function, _cells, _states = ops.lstm, (nnx.LSTMCell, nnx.OptimizedLSTMCell), ("h", "c")
