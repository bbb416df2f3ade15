"""A graph as one frame, whatever its size, with all its memory between inaccessible pages."""

from unittest import mock

import numpy as np

import opforge as of
from opforge.compiler.frames.rewriting import obstacle
from opforge.compiler.frames.specializing import with_shapes
from opforge.kernels.cpu import frames
from tests.kernels.guarded import guarded, guarded_empty


def as_frame(graph, inputs, machine=None, at_end=True):
    """The outputs, or None if no frame can hold the graph."""
    graph = with_shapes(graph, [x.shape for x in inputs])
    if any(map(obstacle, graph.nodes)):
        return None
    with (
        mock.patch.object(frames, "machine", (lambda: machine) if machine else frames.machine),
        mock.patch.object(frames.memory, "aligned_bytes", lambda size, *_: guarded_empty(size, np.uint8, at_end)),
    ):
        frame = frames.Frame(graph)
    # Reading what was never written then shows as NaN.
    frame._idle[0][0].fill(255)
    outputs = [guarded_empty(y.shape, y.dtype, at_end) for y in graph.outputs]
    frame.fill([*[guarded(np.asarray(x, order="C"), at_end) for x in inputs], *outputs])
    return outputs


def assert_near(found, expected, tolerance=2e-5):
    for have, want in zip(found, expected, strict=True):
        assert (have.dtype, have.shape) == (want.dtype, want.shape)
        if want.dtype.kind != "f":
            np.testing.assert_array_equal(have, want)
            continue
        scale = np.abs(want[np.isfinite(want)]).max(initial=1)
        np.testing.assert_allclose(have, want, rtol=0, atol=tolerance * scale)


def check(function, *inputs, **options):
    graph = of.trace(function, *[of.TensorType(x.dtype, x.shape) for x in inputs])
    assert_near(as_frame(graph, inputs, **options), of.compile(graph, interpret=True)(*inputs))
