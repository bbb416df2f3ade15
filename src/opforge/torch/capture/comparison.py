"""A second line of defence: a new translation beside one real step, in values and gradients.

It finds what Dynamo sees otherwise than Python does, such as the contents of an `lru_cache`, and a wrong translation.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.arrays.torch import internals, modes
from opforge.core.dispatch import apply
from opforge.core.operator import Attrs, Operator
from opforge.core.replay import replay
from opforge.torch.capture.outcomes import Captured
from opforge.transforms.refusals import Unfusable

Results = Callable[[list[Tensor]], Sequence[Tensor]]

# Rounding may move a few entries across a threshold, so only a difference in many counts.
_SHARE_OF_ENTRIES = 0.25
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-2}


def difference(captured: Captured, given: Sequence[Tensor], real: Results, translated: Results) -> Unfusable | None:
    """Why the two differ, if they do. Each gives the results of one step, for inputs like those `given`.

    The step has been proved to have no effect that running it again would add to. If it fails on data that it is really
    given, that error is raised.
    """
    translation, generator = captured.translation, torch.Generator().manual_seed(0)
    floats = [ref.dtype for ref in (*translation.step.inputs, *translation.step.outputs) if ref.dtype.is_floating_point]
    # Half precision is computed in float32, and draws are not PyTorch's, so both differ.
    if translation.draws or not _TOLERANCES.keys() >= {
        *floats,
        *[x.dtype for x in captured.leaves if x.is_floating_point()],
    }:
        return None
    if given[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return None

    def noise(like: Tensor) -> Tensor:
        return torch.rand(like.shape, generator=generator, dtype=like.dtype, device="cpu").to(like.device)

    def really(data: Callable[[Tensor], Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        inputs = [data(t).requires_grad_(modes.wants_gradient([t])) if t.is_floating_point() else t for t in given]
        return inputs, list(real([tensor.clone() for tensor in inputs]))

    def gradients_of(results: Sequence[Tensor]) -> list[Tensor]:
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        losses = [(y * seed).sum() for y, seed in zip(results, seeds, strict=True) if y.requires_grad]
        if not losses or not wanted:
            return list(map(torch.zeros_like, wanted))
        return list(torch.autograd.grad(losses, wanted, retain_graph=True, materialize_grads=True))

    with internals.without_autocast(), modes.uncounted(given[0]):
        try:
            # The caller's data may be padding or all zeros. But a random matrix may be all but singular.
            inputs, expected = really(Tensor.detach if translation.has_factorisations else noise)
        except Exception as error:
            if translation.hoisted is not None:
                return Unfusable(f"a real step fails where its trace does not ({error})", "mend that error")
            inputs, expected = really(Tensor.detach)
        seeds = [noise(y) if y.is_floating_point() else y for y in expected]
        try:
            found = list(translated([tensor.clone() for tensor in inputs]))
        except Exception as error:
            return Unfusable(f"its translation fails where a real step does not ({error})", "report this to opforge")
        # PyTorch has no gradient for a few operators.
        with contextlib.suppress(RuntimeError):
            expected, found = expected + gradients_of(expected), found + gradients_of(found)
    tolerance = max([_TOLERANCES[dtype] for dtype in floats], default=0)
    pairs = list(zip(found, expected, strict=False))
    is_alike = len(found) == len(expected) and all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs)
    if is_alike and all(_is_close(have.detach(), want.detach(), tolerance) for have, want in pairs):
        return None
    remedy = "keep what it reads in attributes, and not in a cache such as functools.lru_cache"
    return Unfusable("a real step gives other results than its trace", remedy)


def translated_step(captured: Captured, sizes: Mapping[str, Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    """`sizes` are the named ones."""
    translation, count = captured.translation, captured.translation.step.sequences
    xs, states = inputs[:count], inputs[count:]
    weights = translation.weights_from(captured.found, xs[0], sizes)
    if translation.body is not None:
        return replay(translation.body.graph, [*states, *xs, *weights], _without_kernels)
    assert translation.hoisted is not None
    joined, *weights = translation.hoisted.operands(xs[0][None], weights, 0)
    y, *states = replay(translation.hoisted.cell.graph, [joined[0], *states, *weights], _without_kernels)
    return [*states, y][: len(translation.step.outputs)]


def _without_kernels(op: Operator, inputs: Sequence[Any], attrs: Attrs) -> Any:
    """A kernel that the layer itself does not need would take seconds to compile."""
    return inputs[0].flip(attrs["axes"]) if op.key == "reverse" else apply(op, inputs, attrs)


def _is_close(found: Any, expected: Any, tolerance: float) -> bool:
    if not expected.is_floating_point():
        found, expected, tolerance = found.double(), expected.double(), 0
    scale = max(1.0, float(expected.nan_to_num(0, 0, 0).abs().max())) if expected.numel() else 1.0
    differs = ((found - expected).abs() > tolerance * scale) & expected.isfinite()
    return bool(differs.sum() <= max(2, _SHARE_OF_ENTRIES * expected.numel()))
