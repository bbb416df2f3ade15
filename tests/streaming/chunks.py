"""Feeding a signal to a stream in chunks."""

import itertools

import numpy as np

LENGTHS = (1, 0, 2, 1, 5, 0, 3, 11)


def chained(stream, inputs, axes, output_axes, lengths=LENGTHS):
    """`axes` and `output_axes` have each time axis, or None. An output without one is the last chunk's."""
    steps = next(x.shape[axis] for x, axis in zip(inputs, axes, strict=True) if axis is not None)
    parts, start = [], 0
    for length in itertools.cycle(lengths):
        places = np.arange(start, start := min(start + length, steps))
        parts.append(
            stream(*[x if axis is None else x.take(places, axis) for x, axis in zip(inputs, axes, strict=True)])
        )
        if start == steps:
            break
    pairs = zip(zip(*parts, strict=True), output_axes, strict=True)
    return [chunks[-1] if axis is None else np.concatenate(chunks, axis) for chunks, axis in pairs]
