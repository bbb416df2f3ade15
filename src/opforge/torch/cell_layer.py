"""`Recurrent`: a layer from any cell module."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

from opforge.arrays.torch import modes
from opforge.core import first_use
from opforge.core.errors import ArgumentError, DTypeError, ShapeError
from opforge.torch.capture import trees
from opforge.torch.capture.forms import state_layout, step_of_cell
from opforge.torch.capture.outcomes import Captured, Refusal
from opforge.torch.int8_weights import has_int8_weights
from opforge.torch.steps.entry_points import ENTRY_POINTS
from opforge.torch.steps.looping import AFTER_DATA_ERROR, FusableLoop, data_errors, fusing
from opforge.torch.steps.stepping import (
    Batch,
    Results,
    batch_of,
    checked_resets,
    join_directions,
    with_bad_rows_spoiled,
)

_NOTHING = contextlib.nullcontext()


class Recurrent(Module):
    """Runs `state = cell(x_t, state)` over a padded batch, fused. `reverse_cell` adds a second, backward direction.

    A cell is any module in plain PyTorch, such as `torch.nn.GRUCell`. Its state is a tensor or a tuple of tensors
    [B, ...]. It returns the next state, whose first tensor is its output, or the pair `(output, state)`. `hx` and the
    final state have a leading axis of directions. `lengths` and `resets` follow the rules of `GRU`.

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
    seq_axis, outcomes, results = int(batch_first), [], None
    # A cell that runs as written may change what the next one reads, so the next is then captured afterwards.
    for own in cells:
        direction = _Direction(own, layout, len(states), seq_axis, False, cell)
        outcomes.append(direction.outcome((x,), (seq_axis,), states, lengths))
        if not isinstance(outcomes[-1], Captured):
            break
    if isinstance(outcomes[-1], Captured):
        try:
            results = fusing().run_fused(outcomes, x, states, lengths, resets, seq_axis, False)
        except data_errors():
            outcomes = [AFTER_DATA_ERROR] * len(cells)
    if results is None:
        steps, rows, parts = x.shape[seq_axis], x.shape[1 - seq_axis], []
        resets = None if resets is None else checked_resets("Recurrent", resets, x.device, steps, rows, seq_axis)
        batch = batch_of("Recurrent", [x.transpose(0, seq_axis)], lengths, resets)
        for d, own in enumerate(cells):
            direction = _Direction(own, layout, len(states), seq_axis, d == 1, cell)
            outcome = outcomes[d] if d < len(outcomes) else direction.outcome([x], [seq_axis], states, lengths)
            found = direction.run(outcome, batch, [state[d] for state in states])
            if lengths is not None and not (x.is_cpu or x.is_cuda):
                found = with_bad_rows_spoiled(found, lengths, steps, seq_axis)
            y = found.ys[0]
            y = y.to(states[0].dtype) if y.is_floating_point() and modes.is_autocasting(x.device) else y
            # As from a fused cell, no result is a view, which `detach_` would refuse.
            parts.append([y, *[torch.stack([final]) for final in found.states]])
        results = join_directions(parts)
    return results[0], results[1] if layout is None else trees.container(layout, None, results[1:])


ENTRY_POINTS.append(_run)
# A graph of `torch.fx` has no loops, so it calls this function.
torch.fx.wrap("_run")


@functools.cache
def _compile_during_the_proof(is_double: bool, training: bool) -> None:
    """Start compiling the kernels that all cells share. With an empty cache they take longer than Dynamo's import."""
    passes = first_use.module("opforge.kernels.cpu.recurrent.passes")
    passes.compile_meanwhile("float64" if is_double else "float32", training, everything=True)


class _Direction(FusableLoop):
    """One cell of a layer. Its states are captured with an axis of directions. A warning is given once per `owner`."""

    name, root, of_xs = "Recurrent", "hx", trees.LEAF

    def __init__(self, cell: Module, kind: type | None, states: int, seq_axis: int, backwards: bool, owner: Module):
        self.target, self.kind, self.states = cell, kind, states
        self.dim, self.backwards, self.owner = seq_axis, backwards, owner

    @property
    def step(self) -> Any:
        return step_of_cell(self.target, self.kind)

    @property
    def of_carry(self) -> Any:
        return state_layout(self.kind, self.states)

    def capture(self, xs: Sequence[Tensor], axes: Sequence[int], states: Sequence[Tensor]) -> Captured | Refusal:
        if not torch.compiler.is_compiling() and xs[0].is_cpu:
            _compile_during_the_proof(xs[0].dtype == torch.float64, torch.is_grad_enabled())
        outcome: Captured | Refusal = fusing().outcome_of(self.target, self.kind, xs[0], states, axes[0])
        return outcome

    def of_one_direction(self, states: Sequence[Tensor]) -> Sequence[Tensor]:
        return [state[0] for state in states]

    def for_capture(self, states: Sequence[Tensor]) -> Sequence[Tensor]:
        return [state[None] for state in states]

    def gains_in_one_step(self) -> bool:
        """A decoder's single step would otherwise have to widen int8 weights."""
        return has_int8_weights(self.target)

    def outputs_without_steps(self, xs: Sequence[Tensor], states: Sequence[Tensor], refusal: Refusal) -> Any:
        """A cell that may have an effect is not run, and its output is taken to be like its first state."""
        return super().outputs_without_steps(xs, states, refusal) if refusal.has_effects is False else states[0]

    def run_fused(self, captured: Captured, batch: Batch, states: list[Tensor]) -> Results:
        x, resets = batch.xs[0].transpose(0, self.dim), batch.resets
        given, resets = self.for_capture(states), None if resets is None else resets.transpose(0, self.dim)
        y, *finals = fusing().run_fused([captured], x, given, batch.lengths, resets, self.dim, self.backwards)
        return Results([final[0] for final in finals], [y], trees.LEAF)

    def warn(self, reason: Any) -> None:
        fusing().warn(self.target, reason, self.owner)


def cells_of(layer: Recurrent, x: Tensor, hx: Any) -> list[Any]:
    """The cell or the body of each direction for these arguments, or else the cause for which one is not fused."""
    modules, x, states, layout = _checked(layer.cell, layer.reverse_cell, layer.batch_first, x, hx)
    outcomes = [fusing().outcome_of(module, layout, x, states, int(layer.batch_first)) for module in modules]
    for outcome in outcomes:
        if isinstance(outcome, Refusal):
            return [outcome.reason.cause if outcome.reason else "it fills a cache or is lazy, and has not run yet"]
    return [outcome.translation.body or outcome.translation.hoisted.cell for outcome in outcomes]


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
