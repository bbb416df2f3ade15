"""The forms of a step: a cell's `cell(x, state)`, a scan's `step(carry, x)`, and the flat one that is captured."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.core.errors import DTypeError
from opforge.torch.capture import trees
from opforge.torch.capture.trees import LEAF

NUMBERS = (bool, int, float)


def state_layout(kind: type | None, count: int) -> Any:
    """For a cell's state, whose `kind` is the type of its container, or None for one tensor."""
    return LEAF if kind is None else (kind, None, (LEAF,) * count)


def step_of_cell(cell: Any, kind: type | None) -> Callable[[Any, Any], tuple[Any, Any]]:
    """A cell returns its state, whose first tensor is the output, or else the pair of its output and its state."""

    def step(state: Any, x: Tensor) -> tuple[Any, Any]:
        new = cell(x, state)
        if not isinstance(new, (tuple, list)) or not new:
            return new, new
        y = new[0]
        if len(new) == 2 and (kind is None or isinstance(new[1], (tuple, list))):
            new = new[1]
            if not isinstance(y, Tensor):
                raise DTypeError(f"Recurrent: a cell's output must be one tensor, got {type(y).__name__}")
        if kind is None or type(new) is kind or len(new) != len(state):
            return new, y
        return trees.container(kind, None, new), y

    return step


def flat_cell(cell: Any, kind: type | None) -> Callable[..., Any]:
    def flat(*inputs: Tensor) -> Any:
        return flat_step(step_of_cell(cell, kind), (state_layout(kind, len(inputs) - 1), LEAF, 1))(*inputs)

    return flat


def flat_step(step: Any, layouts: tuple[Any, Any, int]) -> Callable[..., Any]:
    """`layouts` are those of the carry and of xs, then the number of sequences. A wrong result gives no states."""
    of_carry, of_xs, count = layouts

    def flat(*inputs: Tensor) -> Any:
        result = step(trees.unflatten(of_carry, inputs[count:]), trees.unflatten(of_xs, inputs[:count]))
        states: list[Any] = []
        outputs: list[Any] = []
        if not (is_pair(result) and trees.flatten_like(of_carry, result[0], states)):
            return [None], [], None
        layout = trees.flatten(result[1], outputs)
        return as_states(states, inputs[count:]), [as_output(y, inputs[0]) for y in outputs], layout

    return flat


def is_pair(result: Any) -> bool:
    return isinstance(result, (tuple, list)) and len(result) == 2


def as_states(found: Sequence[Any], given: Sequence[Tensor]) -> list[Any]:
    """A number that a step returns fills the state that it replaces."""
    return [
        torch.full_like(old, new) if isinstance(new, NUMBERS) else new for new, old in zip(found, given, strict=True)
    ]


def as_output(y: Any, like: Tensor) -> Any:
    return torch.full((), y, device=like.device) if isinstance(y, NUMBERS) else y


def modules_of(target: Any) -> list[torch.nn.Module]:
    """The modules that a step is, or holds directly, with all their submodules."""
    held = [target, getattr(target, "__self__", None)]
    for cell in getattr(target, "__closure__", None) or ():
        with contextlib.suppress(ValueError):
            held.append(cell.cell_contents)
    return [part for item in held if isinstance(item, torch.nn.Module) for part in item.modules()]
