"""`Recurrent`: a layer from any cell module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.core.errors import DTypeError, ShapeError
from opforge.ops.lengths import BOUND_LENGTHS
from opforge.ops.loops import Carried
from opforge.torch.fusing import Signature, fuse, join_directions, run_fused, warn_of_loop


class Recurrent(torch.nn.Module):
    """Runs `state = cell(x_t, state)` over a padded batch, fused. `reverse_cell` adds a second, backward direction.

    A cell is any module in plain PyTorch, such as `torch.nn.GRUCell`. Its state is a tensor or a tuple of tensors
    [B, width], and its output is the state or the state's first entry. `hx` and the final state have a leading axis of
    directions. `lengths` and `resets` follow the rules of `GRU`.

    The cell is traced on every call, so every edit takes effect. One that cannot be fused runs as a plain loop, with a
    warning that names the cause.

    >>> layer = Recurrent(torch.nn.GRUCell(3, 4), torch.nn.GRUCell(3, 4))
    >>> output, h = layer(torch.ones(5, 2, 3), torch.zeros(2, 2, 4), lengths=[5, 2])
    >>> output.shape, h.shape
    (torch.Size([5, 2, 8]), torch.Size([2, 2, 4]))
    """

    def __init__(
        self, cell: torch.nn.Module, reverse_cell: torch.nn.Module | None = None, *, batch_first: bool = False
    ) -> None:
        super().__init__()
        for name, module in (("cell", cell), ("reverse_cell", cell if reverse_cell is None else reverse_cell)):
            if not isinstance(module, torch.nn.Module):
                raise DTypeError(f"Recurrent: {name} must be a torch.nn.Module, got {type(module).__name__}")
        self.cell, self.reverse_cell, self.batch_first = cell, reverse_cell, batch_first

    def extra_repr(self) -> str:
        return "batch_first=True" if self.batch_first else ""

    def forward(self, input: Tensor, hx: Any = None, lengths: Any = None, resets: Any = None) -> tuple[Tensor, Any]:
        """`hx` may be None for PyTorch's own cells, whose states are known."""
        cells = [self.cell] if self.reverse_cell is None else [self.cell, self.reverse_cell]
        if not isinstance(input, Tensor):
            raise DTypeError(f"Recurrent: input must be a padded tensor, with lengths=, got {type(input).__name__}")
        if input.dim() < 3:
            raise ShapeError(f"Recurrent: input must have axes for steps, rows and features, got {list(input.shape)}")
        seq_axis = int(self.batch_first)
        hx = self._zeros(input, len(cells)) if hx is None else hx
        states = [hx] if isinstance(hx, Tensor) else list(hx) if isinstance(hx, (tuple, list)) else []
        _check_states(states, hx, (len(cells), input.shape[1 - seq_axis]))
        # The Dynamo of PyTorch 2.11 cannot trace `is_autocast_available`.
        has_autocast = (
            not input.is_meta if torch.compiler.is_compiling() else torch.amp.is_autocast_available(input.device.type)
        )
        if has_autocast and torch.is_autocast_enabled(input.device.type):
            # Half-precision activations may meet float32 weights.
            input, *states = [
                x.float() if x.is_floating_point() and x.element_size() == 2 else x for x in (input, *states)
            ]
        layout = 0 if isinstance(hx, Tensor) else _like(hx, range(len(states)))
        outcomes: Sequence[Any] = ()
        if torch.compiler.is_dynamo_compiling():
            from opforge.torch.cell_graphs import run_in_graph

            results = run_in_graph(cells, layout, input, states, lengths, resets, seq_axis)
        elif type(steps := input.shape[seq_axis]) is int and steps == 1:
            # A decoder's single step is over before it could be traced.
            results = None
        else:
            rows, signature = input.shape[1 - seq_axis], Signature.of(layout, input, states)
            outcomes = [fuse(cell, signature, rows if type(rows) is int and rows else None) for cell in cells]
            fused = [outcome for outcome in outcomes if not isinstance(outcome, str)]
            results = run_fused(fused, input, states, lengths, resets, seq_axis) if len(fused) == len(cells) else None
        if results is None:
            masks = _masks(input, lengths, resets, seq_axis)
            results = join_directions(
                [_loop(cell, d, layout, input, states, masks, seq_axis) for d, cell in enumerate(cells)]
            )
            # Only now, because a cell that cannot be traced may simply be wrong.
            for cell, outcome in zip(cells, outcomes, strict=False):
                warn_of_loop(cell, outcome if isinstance(outcome, str) else "")
        return results[0], results[1] if isinstance(hx, Tensor) else _like(hx, results[1:])

    def _zeros(self, input: Tensor, directions: int) -> Any:
        if not isinstance(self.cell, torch.nn.RNNCellBase):
            raise DTypeError(f"Recurrent: hx is needed, because the state of a {type(self.cell).__name__} is not known")
        zeros = input.new_zeros(directions, input.shape[int(not self.batch_first)], self.cell.hidden_size)
        return (zeros, zeros) if isinstance(self.cell, torch.nn.LSTMCell) else zeros


def _like(container: Any, items: Any) -> Any:
    return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)


def _check_states(states: Sequence[Any], hx: Any, leading: tuple[int, int]) -> None:
    if not states or not all(isinstance(state, Tensor) for state in states):
        raise DTypeError(f"Recurrent: hx must be a tensor or a tuple of tensors, got {type(hx).__name__}")
    for position, state in enumerate(states):
        if state.dim() < 2 or state.shape[:2] != leading:
            name = "hx" if state is hx else f"hx[{position}]"
            raise ShapeError(f"Recurrent: {name} must start with [D, B] = {list(leading)}, got {list(state.shape)}")


def _masks(x: Tensor, lengths: Any, resets: Any, seq_axis: int) -> tuple[Tensor | None, Tensor | None]:
    """The real steps, and the marks among them, as [T, B]."""
    steps, rows, real = x.shape[seq_axis], x.shape[1 - seq_axis], None
    if lengths is not None:
        lengths = BOUND_LENGTHS(
            torch.as_tensor(lengths if len(lengths) else torch.zeros(0, dtype=torch.int64)),
            steps=steps,
            owner="Recurrent",
        )
        if lengths.shape[0] != rows:
            raise ShapeError(f"Recurrent: lengths has {lengths.shape[0]} entries, but input has {rows} rows")
        real = torch.arange(steps, device=x.device).unsqueeze(1) < lengths.to(x.device)
    if resets is None:
        return real, None
    resets = torch.as_tensor(resets, device=x.device)
    if resets.dtype != torch.bool:
        raise DTypeError(f"Recurrent: resets must be bool, got {resets.dtype}")
    if resets.shape != x.shape[:2]:
        raise ShapeError(f"Recurrent: resets must be {list(x.shape[:2])}, as input starts, got {list(resets.shape)}")
    resets = resets.transpose(0, seq_axis)
    return real, resets if real is None else resets & real


def _loop(
    cell: Any, direction: int, layout: Any, x: Tensor, initial: list[Tensor], masks: Any, seq_axis: int
) -> list[Tensor]:
    """The rules of `ops.recurrent.stepping.Batch` in PyTorch's own calls, which Dynamo can follow into the cell."""
    x, (real, marks), states = x.transpose(0, seq_axis), masks, [state[direction] for state in initial]
    steps, real = x.shape[0], real if x.shape[0] and x.shape[1] else None
    if real is not None:
        lender = real.sum(0).argmax(0, keepdim=True)
        x = _select(real, x, _select(real[0], x[0], None).index_select(0, lender))
    outputs = []
    for t, x_t in list(enumerate(x.unbind()))[:: -1 if direction else 1]:
        given = states
        if marks is not None and t + direction < steps:
            given = [_select(~marks[t + direction], state, None) for state in given]
        if real is not None:
            given = [_select(real[t], state, _select(real[0], state, None).index_select(0, lender)) for state in given]
        new = _step(cell, layout, x_t, given)
        outputs.append(new[0] if real is None else _select(real[t], new[0], None))
        states = new if real is None else [_select(real[t], a, b) for a, b in zip(new, states, strict=True)]
    y = torch.stack(outputs[:: -1 if direction else 1]) if steps else states[0].new_zeros(0, *states[0].shape)
    return [y.transpose(0, seq_axis), *[state.unsqueeze(0) for state in states]]


def _step(cell: Any, layout: Any, x: Tensor, states: list[Tensor]) -> list[Tensor]:
    # A cell may write to its arguments, which are also the caller's tensors and earlier outputs.
    x, *states = [tensor.clone() for tensor in (x, *states)]
    state = states[0] if layout == 0 else _like(layout, states)
    new = cell(x, state)
    if torch.compiler.is_dynamo_compiling():
        return [new] if layout == 0 else list(new)
    return Carried.of("Recurrent", "hx", state, ()).following(states, new)


def _select(mask: Tensor, chosen: Tensor, other: Tensor | None) -> Tensor:
    mask = mask.reshape(*mask.shape, *[1] * (chosen.dim() - mask.dim()))
    return torch.where(mask, chosen, chosen.new_zeros(()) if other is None else other)
