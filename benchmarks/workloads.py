"""Sizes, lengths and index arithmetic that several suites share. It imports no framework."""

from typing import Any

import numpy as np

# B, T, I, H
LAYERS = {
    "single": (1, 100, 128, 128),
    "tagger": (32, 100, 128, 128),
    "speech": (16, 400, 80, 256),
    "wide": (64, 100, 512, 512),
}


def random_lengths(rows: int, steps: int) -> Any:
    return np.random.default_rng(0).integers(steps // 4, steps + 1, rows)


def source_steps(xp: Any, lengths: Any, steps: int, seq_axis: int, **placement: Any) -> Any:
    """For each row and step, the step that `reverse_sequence` reads. `xp` is NumPy, PyTorch or `jax.numpy`."""
    step = xp.arange(steps, **placement)
    step, lengths = (step[None], lengths[:, None]) if seq_axis else (step[:, None], lengths[None])
    mirrored = lengths - 1 - step
    return xp.where(mirrored < 0, step, mirrored)


def reverse_by_gather(torch: Any, x: Any, lengths: Any, seq_axis: int) -> Any:
    source = source_steps(torch, lengths, x.shape[seq_axis], seq_axis, device=x.device)
    return x.gather(seq_axis, source.view(*source.shape, *[1] * (x.ndim - 2)).expand(x.shape))
