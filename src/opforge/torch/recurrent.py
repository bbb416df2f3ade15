"""`torch.nn.RNN`, `GRU` and `LSTM` on opforge's operators."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from opforge import ops
from opforge.arrays.torch import modes, routes
from opforge.arrays.torch.torchscript.scripting import Scriptable, WithOneState, WithTwoStates
from opforge.core.errors import ArgumentError, DTypeError, ShapeError
from opforge.torch import direct
from opforge.torch.export import fx
from opforge.torch.export.compiling import let_dynamo_trace

# One entry per state of the cell, each [layers * D, B, H]. A missing initial state is None.
States = list[Any]


class _Recurrent(Scriptable):
    """What the three layers share. `torch.nn`'s classes bring the parameters and their initialisation."""

    def _layer(self, index: int, x: Tensor, lengths: Any, states: States, **options: Any) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def _stacked(self, name: str, index: int) -> Any:
        """A parameter of both directions. It is read anew on each call, so any edit to it takes effect."""
        if name.startswith("bias") and not self.bias:
            return None
        forward = getattr(self, f"{name}_l{index}")
        if not self.bidirectional:
            return forward.unsqueeze(0)
        return torch.stack([forward, getattr(self, f"{name}_l{index}_reverse")])

    def _weights(self, index: int) -> list[Any]:
        return [self._stacked(name, index) for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]

    def _run(self, input: Any, states: States, lengths: Any, resets: Any) -> tuple[Any, States]:
        if self.num_layers == 1 and not is_dynamo_compiling():
            results = direct.run(self, 0, input, lengths, resets, states, 1 if self.batch_first else 0)
            if results is not None:
                return results
        packed = isinstance(input, PackedSequence)
        if packed and lengths is not None:
            raise ArgumentError(f"{self.mode}: a PackedSequence carries its own lengths, so lengths must be None")
        if packed and resets is not None:
            raise ArgumentError(f"{self.mode}: resets need a padded input, not a PackedSequence")
        data = input.data if packed else input
        if isinstance(data, Proxy):
            output, final = fx.record(self, data, input, _as_hx(states), lengths, resets)
            return output, [final] if len(states) == 1 else list(final)
        if not isinstance(data, Tensor):
            raise DTypeError(f"{self.mode}: input must be a tensor or a PackedSequence, got {type(data).__name__}")
        if data.is_nested:
            raise DTypeError(f"{self.mode}: input must be a padded tensor, with lengths=, got a nested tensor")
        tracing = modes.in_jit_trace()
        if lengths is None and resets is None and routes.is_for_torch_nn(self, data, packed, tracing):
            output, final = super().forward(input, _as_hx(states))
            return output, [final] if len(states) == 1 else list(final)
        if packed:
            return self._run_packed(input, states)
        if tracing:
            with modes.unseen_by_jit():
                self._check_padded(input, states)
        else:
            self._check_padded(input, states)
        if input.dim() == 3:
            return self._run_layers(input, lengths, resets, states, int(self.batch_first))
        states = [None if state is None else state.unsqueeze(1) for state in states]
        if lengths is not None and not isinstance(lengths, (list, tuple)):
            lengths = lengths.reshape(-1) if hasattr(lengths, "reshape") else [lengths]
        resets = None if resets is None else torch.as_tensor(resets).unsqueeze(-1)
        y, finals = self._run_layers(input.unsqueeze(1), lengths, resets, states, 0)
        return y.squeeze(1), [final.squeeze(1) for final in finals]

    def _run_packed(self, packed: PackedSequence, states: States) -> tuple[PackedSequence, States]:
        data, batch_sizes, order, inverse = packed
        self._check_input(data, (2,))
        steps, rows = batch_sizes.shape[0], int(batch_sizes[0])
        self._check_states(states, (rows,))
        real = torch.arange(rows, device=batch_sizes.device) < batch_sizes.unsqueeze(1)  # [T, B], longest row first
        positions = real.flatten().nonzero().squeeze(1).to(data.device)
        states = [state if state is None or order is None else state.index_select(1, order) for state in states]
        y, finals = self._run_layers(_spread(data, positions, steps, rows), real.sum(0), None, states, 0, positions)
        output = PackedSequence(y.flatten(0, 1).index_select(0, positions), batch_sizes, order, inverse)
        return output, [final if inverse is None else final.index_select(1, inverse) for final in finals]

    def _run_layers(
        self, x: Tensor, lengths: Any, resets: Any, states: States, seq_axis: int, positions: Tensor | None = None
    ) -> tuple[Tensor, States]:
        directions, is_eager = 2 if self.bidirectional else 1, not is_dynamo_compiling()
        finals = []
        for index in range(self.num_layers):
            if index and self.training and self.dropout:
                x = self._drop(x, seq_axis, positions)
            own = states
            if self.num_layers > 1:
                own = [None if state is None else state.narrow(0, index * directions, directions) for state in states]
            results = direct.run(self, index, x, lengths, resets, own, seq_axis) if is_eager else None
            if results:
                x, final = results
            else:
                x, *final = self._layer(index, x, lengths, own, seq_axis=seq_axis, resets=resets)
            finals.append(final)
        if self.num_layers == 1:
            return x, finals[0]
        return x, [torch.cat([final[state] for final in finals]) for state in range(len(states))]

    def _drop(self, x: Tensor, seq_axis: int, positions: Tensor | None) -> Tensor:
        """Dropout in the layout that `torch.nn` draws it in, packed or time-major, so that a seed gives its mask."""
        if positions is None:
            return functional.dropout(x.transpose(0, seq_axis).contiguous(), self.dropout).transpose(0, seq_axis)
        data = functional.dropout(x.flatten(0, 1).index_select(0, positions), self.dropout)
        return _spread(data, positions, x.shape[0], x.shape[1])

    def _check_padded(self, input: Tensor, states: States) -> None:
        self._check_input(input, (2, 3))
        self._check_states(states, (input.shape[0 if self.batch_first else 1],) if input.dim() == 3 else ())

    def _check_input(self, input: Tensor, ranks: tuple[int, ...]) -> None:
        if input.dim() not in ranks:
            raise ShapeError(f"{self.mode}: input must have rank {' or '.join(map(str, ranks))}, got {input.dim()}")
        if input.shape[-1] != self.input_size:
            raise ShapeError(f"{self.mode}: input must end in input_size={self.input_size}, got {list(input.shape)}")

    def _check_states(self, states: States, rows: tuple[int, ...]) -> None:
        count = self.num_layers * (2 if self.bidirectional else 1)
        for position, state in enumerate(states):
            if state is None:
                continue
            name, size = ("c0", self.hidden_size) if position else ("h0", self.proj_size or self.hidden_size)
            if not isinstance(state, Tensor):
                raise DTypeError(f"{self.mode}: {name} must be a tensor, got {type(state).__name__}")
            if state.is_nested:
                raise DTypeError(f"{self.mode}: {name} must be dense, got a nested tensor")
            if state.dim() != 2 + len(rows) or state.shape != (count, *rows, size):
                raise ShapeError(f"{self.mode}: {name} must have shape {[count, *rows, size]}, got {list(state.shape)}")


let_dynamo_trace(_Recurrent)


def _as_hx(states: States) -> Any:
    return states[0] if len(states) == 1 or states[0] is None else tuple(states)


def _spread(data: Tensor, positions: Tensor, steps: int, rows: int) -> Tensor:
    """Packed steps as a time-major batch."""
    size = data.shape[1]
    return data.new_zeros(steps * rows, size).index_copy_(0, positions, data).view(steps, rows, size)


class RNN(_Recurrent, WithOneState, torch.nn.RNN):
    """`torch.nn.RNN`, which also takes `lengths` and `resets`, by the rules of `GRU`.

    >>> output, h = RNN(3, 4, nonlinearity="relu")(torch.ones(5, 2, 3), lengths=[5, 2])
    >>> output.shape, h.shape
    (torch.Size([5, 2, 4]), torch.Size([1, 2, 4]))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ArgumentError(f"RNN: nonlinearity must be 'tanh' or 'relu', got {nonlinearity!r}")
        super().__init__(
            input_size,
            hidden_size,
            num_layers,
            nonlinearity,
            bias,
            batch_first,
            dropout,
            bidirectional,
            device=device,
            dtype=dtype,
        )

    def forward(
        self, input: Any, hx: Tensor | None = None, lengths: Any = None, resets: Any = None
    ) -> tuple[Any, Tensor]:
        output, (h,) = self._run(input, [hx], lengths, resets)
        return output, h

    def _layer(self, index: int, x: Tensor, lengths: Any, states: States, **options: Any) -> tuple[Tensor, ...]:
        # As in `torch.nn`, it is the mode that counts.
        activation = "relu" if self.mode == "RNN_RELU" else "tanh"
        return ops.rnn(x, lengths, *self._weights(index), *states, activation=activation, **options)


class GRU(_Recurrent, WithOneState, torch.nn.GRU):
    """`torch.nn.GRU`, which also takes a padded batch with `lengths`, one per row.

    Padded outputs are 0, a final state is that of the row's last real step, and an empty row keeps its initial state.
    `resets`, bools shaped like the input's first two axes, mark the steps at which a new sequence starts from zeros.

    >>> output, h = GRU(3, 4, batch_first=True, bidirectional=True)(torch.ones(2, 5, 3), lengths=[5, 2])
    >>> output.shape, h.shape
    (torch.Size([2, 5, 8]), torch.Size([2, 2, 4]))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, device=device, dtype=dtype
        )

    def forward(
        self, input: Any, hx: Tensor | None = None, lengths: Any = None, resets: Any = None
    ) -> tuple[Any, Tensor]:
        output, (h,) = self._run(input, [hx], lengths, resets)
        return output, h

    def _layer(self, index: int, x: Tensor, lengths: Any, states: States, **options: Any) -> tuple[Tensor, ...]:
        return ops.gru(x, lengths, *self._weights(index), *states, **options)


class LSTM(_Recurrent, WithTwoStates, torch.nn.LSTM):
    """`torch.nn.LSTM`, which also takes a padded batch with `lengths`, by the rules of `GRU`.

    >>> output, (h, c) = LSTM(3, 4, proj_size=2)(torch.ones(5, 2, 3), lengths=[5, 0])
    >>> output.shape, h.shape, c.shape
    (torch.Size([5, 2, 2]), torch.Size([1, 2, 2]), torch.Size([1, 2, 4]))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, proj_size, device, dtype
        )

    def forward(
        self, input: Any, hx: tuple[Tensor, Tensor] | None = None, lengths: Any = None, resets: Any = None
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        if hx is not None and (not isinstance(hx, (tuple, list)) or len(hx) != 2):
            if isinstance(hx, Proxy):
                return fx.record(self, hx, input, hx, lengths, resets)
            raise DTypeError(f"LSTM: hx must be the pair (h0, c0), got {type(hx).__name__}; pass lengths by keyword")
        output, (h, c) = self._run(input, [None, None] if hx is None else [*hx], lengths, resets)
        return output, (h, c)

    def _layer(self, index: int, x: Tensor, lengths: Any, states: States, **options: Any) -> tuple[Tensor, ...]:
        w_hr = self._stacked("weight_hr", index) if self.proj_size else None
        return ops.lstm(x, lengths, *self._weights(index), *states, w_hr=w_hr, **options)
