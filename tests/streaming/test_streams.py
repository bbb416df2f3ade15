"""`program.stream`."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opforge as of
from opforge.ops.sampling import values
from opforge.testing import assert_matches
from tests.readers.onnx.building import BACKENDS
from tests.streaming.chunks import chained

W = values(1, 192, 64) / 8


def gru(x, h=None):
    return of.gru(x, None, W, W, h0=h)


@pytest.fixture(scope="module")
def graph():
    """Its state comes first, and has a name of its own for the batch."""
    return of.trace(
        lambda h, x: gru(x, h)[::-1], *[of.TensorType("float32", s) for s in ((1, None, 64), ("B", "T", 64))]
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_streams_of_one_program_on_several_threads(graph, backend):
    program, signals = of.compile(graph, backend), [values(1 + seed % 2, 30, 64, seed=seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda x: chained(program.stream({"h": "output_0"}), [x], [1], [1]), signals)
    for x, actual in zip(signals, results, strict=True):
        assert_matches(actual, gru(x)[:1])


def test_streams_hold_no_weights(graph):
    program, x = of.compile(graph), values(1, 1, 64)
    program.stream({"h": "output_0"})(x)
    tracemalloc.start()
    try:
        streams = [program.stream({"h": "output_0"}) for _ in range(200)]
        for stream in streams:
            stream(x)
        assert tracemalloc.get_traced_memory()[0] < 200 * W.nbytes / 10
    finally:
        tracemalloc.stop()


def test_reset_and_a_call_that_fails(graph):
    stream, x, h = of.compile(graph).stream({"h": "output_0"}), values(2, 6, 64), values(1, 2, 64, seed=1)
    stream(x[:1])
    with pytest.raises(of.ShapeError):
        stream(x)
    stream.reset()
    stream(x[:, :2])
    with pytest.raises(of.DTypeError):
        stream(x.astype(np.float64))
    assert_matches(stream(x[:, 2:]), [gru(x)[0][:, 2:]])
    stream.reset({"h": (given := h.copy())})
    given[:] = 0
    assert_matches(stream(x), gru(x, h)[:1])


def test_a_state_of_unknown_size_needs_a_first_value():
    vector = of.TensorType("int64", (None,))
    stream = of.compile(of.trace(lambda x, past: [of.ops.concat([past, x])] * 2, vector, vector)).stream(
        {"past": "output_1"}
    )
    with pytest.raises(of.ShapeError, match=r"stream.reset\({'past': array}\)"):
        stream([1])
    stream.reset({"past": []})
    assert [stream(x)[0].tolist() for x in ([1], [2, 3])] == [[1], [1, 2, 3]]


def test_bad_arguments(graph):
    program = of.compile(graph)
    for states, error, message in (
        (None, of.ArgumentError, "no known states"),
        (["h"], of.DTypeError, "must be a dict"),
        ({"c": "output_0"}, of.ArgumentError, "'c' is none of the inputs"),
        ({"h": "h"}, of.ArgumentError, "'h' is none of the outputs"),
    ):
        with pytest.raises(error, match=message):
            program.stream(states)
    stream = program.stream({"h": "output_0"})
    with pytest.raises(of.ArgumentError, match=r"takes 1 inputs \['x'\], got 0"):
        stream()
    with pytest.raises(of.ShapeError, match="input 'x' must be"):
        stream(values(3, 64))
    with pytest.raises(of.ArgumentError, match=r"states are \['h'\]"):
        stream.reset({"x": 0})
    with pytest.raises(of.ShapeError, match="cannot feed"):
        of.compile(of.trace(lambda h: h[1:], of.TensorType("float32", (3,)))).stream({"h": "output_0"})
    with pytest.raises(of.ModelError, match="metadata"):
        of.compile(graph.with_metadata({"opforge.states": "[1]"})).stream()
