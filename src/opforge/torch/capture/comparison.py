"""A second line of defence: a new cell beside one real step, in values and gradients.

It finds what Dynamo sees otherwise than Python does, such as the contents of an `lru_cache`, and a wrong translation.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.arrays.torch import internals, modes
from opforge.core.dispatch import apply
from opforge.core.operator import Attrs, Operator
from opforge.core.replay import replay
from opforge.torch.capture.outcomes import Captured
from opforge.transforms.refusals import Unfusable

# Rounding may move a few entries across a threshold, so only a difference in many counts.
_SHARE_OF_ENTRIES = 0.25
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-2}


def difference(
    step: Callable[..., Sequence[Tensor]], captured: Captured, x: Tensor, states: Sequence[Tensor]
) -> Unfusable | None:
    """Why the two differ, if they do. The step has been proved to have no effect that running it again would add to."""
    tolerance = _TOLERANCES.get(x.dtype)
    if tolerance is None or any(state.dtype != x.dtype for state in states):
        # Half precision is computed in float32, and so differs.
        return None
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    translation, generator = captured.translation, torch.Generator().manual_seed(0)

    def noise(like: Tensor) -> Tensor:
        return torch.rand(like.shape, generator=generator, dtype=like.dtype, device="cpu").to(like.device)

    def by_cell(x: Tensor, *states: Tensor) -> Sequence[Tensor]:
        joined, *weights = translation.hoisted.operands(x[None], translation.weights_from(captured.found, x, len(x)), 0)
        return replay(translation.hoisted.cell.graph, [joined[0], *states, *weights], _without_kernels)[1:]

    def gradients_of(results: Sequence[Tensor]) -> list[Tensor]:
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        losses = [(y * seed).sum() for y, seed in zip(results, seeds, strict=True) if y.requires_grad]
        if not losses or not wanted:
            return list(map(torch.zeros_like, wanted))
        return list(torch.autograd.grad(losses, wanted, retain_graph=True, materialize_grads=True))

    # The data is not the caller's, which may be padding or all zeros.
    with internals.without_autocast(), modes.uncounted(x):
        inputs = [noise(t).requires_grad_(modes.wants_gradient([t])) for t in (x, *states)]
        seeds = list(map(noise, states))
        try:
            expected = list(step(*[tensor.clone() for tensor in inputs]))
        except Exception as error:
            return Unfusable(f"a real step fails where its trace does not ({error})", "mend that error")
        found = list(by_cell(*inputs))
        # PyTorch has no gradient for a few operators.
        with contextlib.suppress(RuntimeError):
            expected, found = expected + gradients_of(expected), found + gradients_of(found)
    if all(_is_close(have.detach(), want.detach(), tolerance) for have, want in zip(found, expected, strict=True)):
        return None
    remedy = "keep what it reads in attributes, and not in a cache such as functools.lru_cache"
    return Unfusable("a real step gives other results than its trace", remedy)


def _without_kernels(op: Operator, inputs: Sequence[Any], attrs: Attrs) -> Any:
    """A kernel that the layer itself does not need would take seconds to compile."""
    return inputs[0].flip(attrs["axes"]) if op.key == "reverse" else apply(op, inputs, attrs)


def _is_close(found: Any, expected: Any, tolerance: float) -> bool:
    scale = max(1.0, float(expected.nan_to_num(0, 0, 0).abs().max())) if expected.numel() else 1.0
    differs = ((found - expected).abs() > tolerance * scale) & expected.isfinite()
    return bool(differs.sum() <= max(2, _SHARE_OF_ENTRIES * expected.numel()))
