"""`Recurrent`: a layer from any cell module."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

from opforge.arrays.torch import internals, modes
from opforge.core import first_use
from opforge.core.errors import ArgumentError, DTypeError, ShapeError
from opforge.torch.capture.outcomes import Captured, Refusal
from opforge.torch.int8_weights import has_int8_weights
from opforge.torch.stepping import (
    Batch,
    batch_of,
    join_directions,
    may_see_padding,
    packed,
    run_loop,
    with_bad_rows_spoiled,
    without_rows,
)

_NOTHING = contextlib.nullcontext()
_AS_WRITTEN = Refusal(None)
# Cells whose first step ran as written while the tensors that autograd saves were being watched.
_settled: weakref.WeakSet[Module] = weakref.WeakSet()


class Recurrent(Module):
    """Runs `state = cell(x_t, state)` over a padded batch, fused. `reverse_cell` adds a second, backward direction.

    A cell is any module in plain PyTorch, such as `torch.nn.GRUCell`. Its state is a tensor or a tuple of tensors
    [B, width], and its output is the state or the state's first entry. `hx` and the final state have a leading axis of
    directions. `lengths` and `resets` follow the rules of `GRU`.

    The cell is fused only where it is proved that all its steps are alike, and every edit takes effect. Any other cell
    runs as a plain loop, with a warning that names the cause.

    >>> layer = Recurrent(torch.nn.GRUCell(3, 4), torch.nn.GRUCell(3, 4))
    >>> output, h = layer(torch.ones(5, 2, 3), torch.zeros(2, 2, 4), lengths=[5, 2])
    >>> output.shape, h.shape
    (torch.Size([5, 2, 8]), torch.Size([2, 2, 4]))
    """

    def __init__(self, cell: Module, reverse_cell: Module | None = None, *, batch_first: bool = False) -> None:
        super().__init__()
        for name, module in (("cell", cell), ("reverse_cell", cell if reverse_cell is None else reverse_cell)):
            if not isinstance(module, Module):
                raise DTypeError(f"Recurrent: {name} must be a torch.nn.Module, got {type(module).__name__}")
            if isinstance(module, torch.nn.RNNBase):
                problem = f"{name} must compute one step, as torch.nn.GRUCell does"
                raise DTypeError(f"Recurrent: {problem}, but {type(module).__name__} is a whole layer")
        self.cell, self.reverse_cell, self.batch_first = cell, reverse_cell, batch_first

    def extra_repr(self) -> str:
        return "batch_first=True" if self.batch_first else ""

    def forward(self, input: Tensor, hx: Any = None, lengths: Any = None, resets: Any = None) -> tuple[Tensor, Any]:
        """`hx` may be None for PyTorch's own cells, whose states are known."""
        result = _run(self.cell, self.reverse_cell, self.batch_first, input, hx, lengths, resets)
        return result[0], result[1]

    def __prepare_scriptable__(self) -> NoReturn:
        raise ArgumentError(
            "torch.jit.script cannot compile a Recurrent layer; replace it by torch.jit.trace(layer, (input, hx)), "
            "which takes any number of steps and may be part of a scripted model"
        )


def _run(
    cell: Module, reverse_cell: Module | None, batch_first: bool, input: Tensor, hx: Any, lengths: Any, resets: Any
) -> tuple[Tensor, Any]:
    cells, x, states, layout = _checked(cell, reverse_cell, batch_first, input, hx)
    seq_axis, outcomes = int(batch_first), []
    # A cell that runs as written may change what the next one reads, so the next is then captured afterwards.
    for own in cells:
        outcomes.append(_outcome_of(own, layout, x, states, lengths, seq_axis))
        if not isinstance(outcomes[-1], Captured):
            break
    if isinstance(outcomes[-1], Captured):
        results = _fusing().run_fused(outcomes, x, states, lengths, resets, seq_axis, False)
    else:
        batch, directions = batch_of(x, lengths, resets, seq_axis), []
        for d, own in enumerate(cells):
            outcome = outcomes[d] if d < len(outcomes) else _outcome_of(own, layout, x, states, lengths, seq_axis)
            direction = _Direction(own, layout, d == 1, cell)
            y, *finals = direction.run(outcome, batch, [state[d] for state in states], seq_axis)
            # As from a fused cell, no result is a view, which `detach_` would refuse.
            directions.append([y, *[torch.stack([final]) for final in finals]])
        results = join_directions(directions)
        if lengths is not None and not (x.is_cpu or x.is_cuda):
            results = with_bad_rows_spoiled(results, lengths, x.shape[seq_axis], seq_axis)
    return results[0], packed(layout, results[1:])


# A graph of `torch.fx` has no loops, so it calls this function.
torch.fx.wrap("_run")


def _fusing() -> Any:
    """On use, because it builds on PyTorch's private names."""
    if torch.compiler.is_dynamo_compiling():
        from opforge.torch import cell_graphs

        return cell_graphs
    return first_use.module("opforge.torch.fusing")


def _outcome_of(
    cell: Module,
    layout: type | None,
    x: Tensor,
    states: list[Tensor],
    lengths: Any,
    seq_axis: int,
    may_settle: bool = True,
) -> Captured | Refusal:
    steps = x.shape[seq_axis]
    if not torch.compiler.is_dynamo_compiling():
        # A decoder's single step gains nothing, unless it would have to widen int8 weights.
        is_single = type(steps) is int and steps == 1 and lengths is None
        if x.is_meta or (is_single and not has_int8_weights(cell)):
            return _AS_WRITTEN
        # Checkpointing runs a layer again, and it must then save what it saved the first time.
        if may_settle and _settled and cell in _settled and internals.saving_hooks(True):
            return Refusal(None, settles=True)
    outcome: Captured | Refusal = _fusing().outcome_of(cell, layout, x, states, seq_axis)
    fills = isinstance(outcome, Refusal) and outcome.fills
    if (fills or (isinstance(outcome, Captured) and outcome.assigns)) and steps:
        # A step for its effects alone, which do not depend on the data.
        with modes.uncounted(x):
            cell(x.select(seq_axis, 0).clone(), packed(layout, [state[0].clone() for state in states]))
    return _fusing().outcome_of(cell, layout, x, states, seq_axis) if fills and steps else outcome


class _Direction(NamedTuple):
    """One cell of a layer that is not fused whole. A warning is given once for each `owner`."""

    cell: Module
    layout: type | None
    backwards: bool
    owner: Module

    def run(
        self, outcome: Any, batch: Batch, states: list[Tensor], seq_axis: int, may_settle: bool = True
    ) -> list[Tensor]:
        """`y` and the final states. Neither these nor `states` have an axis of directions."""
        x, lengths, resets = batch
        if isinstance(outcome, Captured):
            x, resets = x.transpose(0, seq_axis), None if resets is None else resets.transpose(0, seq_axis)
            given = [state[None] for state in states]
            y, *finals = _fusing().run_fused([outcome], x, given, lengths, resets, seq_axis, self.backwards)
            return [y, *[final[0] for final in finals]]
        if torch.compiler.is_dynamo_compiling() and lengths is not None and not may_see_padding(outcome):
            torch._dynamo.graph_break("Recurrent: this cell must be given only the rows that have not ended")
        if outcome.settles and may_settle and batch.has_known_lengths and batch.longest() > 1:
            return self._after_first_step(outcome, batch, states, seq_axis)
        results = run_loop(self.cell, self.layout, batch, states, self.backwards, outcome, seq_axis)
        # Only now, because a cell that cannot be traced may simply be wrong.
        if outcome.reason is not None:
            _fusing().warn(self.cell, outcome.reason, self.owner)
        return results

    def _after_first_step(self, refusal: Refusal, batch: Batch, states: list[Tensor], seq_axis: int) -> list[Tensor]:
        """The first step differs from the others, so it runs as written. The others may then be fused."""
        early, late = batch.cut(batch.longest() - 1 if self.backwards else 1)
        first, rest = (late, early) if self.backwards else (early, late)
        y, *states = run_loop(self.cell, self.layout, first, states, self.backwards, refusal, seq_axis)
        if self.backwards and late.resets is not None:
            states = without_rows(late.resets[0], states)
        outcome = _outcome_of(self.cell, self.layout, rest.x, [state[None] for state in states], rest.lengths, 0, False)
        if isinstance(outcome, Captured) and not torch.compiler.is_dynamo_compiling() and internals.saving_hooks(True):
            _settled.add(self.cell)
        others, *states = self.run(outcome, rest, states, seq_axis, may_settle=False)
        return [torch.cat([others, y] if self.backwards else [y, others], seq_axis), *states]


def cells_of(layer: Recurrent, x: Tensor, hx: Any) -> list[Any]:
    """The cell of each direction for these arguments, or else the cause for which one runs as a plain loop."""
    modules, x, states, layout = _checked(layer.cell, layer.reverse_cell, layer.batch_first, x, hx)
    outcomes = [_fusing().outcome_of(module, layout, x, states, int(layer.batch_first)) for module in modules]
    for outcome in outcomes:
        if isinstance(outcome, Refusal):
            return [outcome.reason.cause if outcome.reason else "it fills a cache or is lazy, and has not run yet"]
    return [outcome.translation.hoisted.cell for outcome in outcomes]


def _checked(
    cell: Module, reverse_cell: Module | None, batch_first: bool, input: Tensor, hx: Any
) -> tuple[list[Module], Tensor, list[Tensor], type | None]:
    """The cells, the input, the tensors in `hx`, and its layout."""
    cells = [cell] if reverse_cell is None else [cell, reverse_cell]
    if not isinstance(input, Tensor) or input.is_nested or input.layout != torch.strided:
        kind = type(input).__name__ if not isinstance(input, Tensor) else "a nested or sparse one"
        raise DTypeError(f"Recurrent: input must be a padded tensor, with lengths=, got {kind}")
    if input.dim() < 3:
        raise ShapeError(f"Recurrent: input must have axes for steps, rows and features, got {list(input.shape)}")
    leading = len(cells), input.shape[int(not batch_first)]
    hx = _zeros(cell, input, leading) if hx is None else hx
    states = [hx] if isinstance(hx, Tensor) else list(hx) if isinstance(hx, (tuple, list)) else []
    with modes.unseen_by_jit() if modes.in_jit_trace() else _NOTHING:
        _check_states(states, hx, leading)
    if modes.is_autocasting(input.device):
        input, *states = modes.widened_to_meet([input, *states], [*cell.parameters(), *cell.buffers()])
    return cells, input, states, None if isinstance(hx, Tensor) else type(hx)


def _zeros(cell: Module, input: Tensor, leading: tuple[int, int]) -> Any:
    if not isinstance(cell, torch.nn.RNNCellBase):
        raise DTypeError(f"Recurrent: hx is needed, because the state of a {type(cell).__name__} is not known")
    zeros = input.new_zeros(*leading, cell.hidden_size)
    return (zeros, zeros) if isinstance(cell, torch.nn.LSTMCell) else zeros


def _check_states(states: Sequence[Any], hx: Any, leading: tuple[int, int]) -> None:
    if not states or not all(isinstance(state, Tensor) for state in states):
        raise DTypeError(f"Recurrent: hx must be a tensor or a tuple of tensors, got {type(hx).__name__}")
    for position, state in enumerate(states):
        if state.dim() < 2 or state.shape[:2] != leading:
            name = "hx" if state is hx else f"hx[{position}]"
            raise ShapeError(f"Recurrent: {name} must start with [D, B] = {list(leading)}, got {list(state.shape)}")
