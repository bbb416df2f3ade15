"""What `of.streaming` accepts beyond the random models, and what it says of the rest."""

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.ops.sampling import values
from opforge.testing import assert_matches
from tests.readers.onnx.building import by_onnx_runtime, load
from tests.streaming.chunks import chained

W, BOTH, FILTERS = values(1, 12, 4) / 2, values(2, 12, 4) / 2, values(4, 4, 3)
SIGNAL = of.TensorType("float32", ("B", "T", 4))


def conv(x, **options):
    return ops.conv(x.mT, FILTERS, **options).mT


def gru(x, **options):
    return of.gru(x, None, W, W, **options)


def own_cell(x):
    start = ops.ones((x.shape[0], 4), dtype="float32", like=x)
    return of.recurrent(lambda x, h, w: (ops.tanh(x + h @ w[0]),) * 2, x, None, start, (W[0, :4],))[0]


ACCEPTED = {
    "a head on the last state": (lambda x: (gru(x)[0], ops.tanh(gru(conv(x, pads=[(2, 0)]))[1])), [1, None]),
    "resets": (lambda x: gru(x, resets=x[:, :, 0] > 1)[0], [1]),
    "full rows as lengths": (lambda x: of.gru(x, ops.full(x.shape[:1], x.shape[1], like=x), W, W)[0], [1]),
    "a look-up": (lambda x: ops.gather(W[0], ops.argmax(x, 2)), [1]),
    "a look-up by coordinates": (lambda x: ops.gather_nd(FILTERS, ops.astype(x[..., :2] > 0, "int64")), [1]),
    "coordinates before time": (lambda x: ops.gather_nd(x.transpose(2, 0, 1), [[3], [1]]), [2]),
    "several entries for a step": (lambda x: conv(ops.resize(x, (x.shape[0], 3 * x.shape[1], 4)), pads=[(2, 0)]), [1]),
    "a stride within a step": (lambda x: ops.max_pool(x.reshape(x.shape[0], 1, -1), 6, strides=2, pads=[(4, 0)]), [2]),
    "a delay that makes up for a look ahead": (
        lambda x: ops.pad(conv(x, pads=1), [(0, 0), (1, 0), (0, 0)])[:, :-1],
        [1],
    ),
    "positions": (lambda x: x + ops.sin(ops.arange(x.shape[1], dtype="float32", like=x))[:, None], [1]),
    "time before the batch": (lambda x: ops.softmax(x.transpose(1, 0, 2).reshape(-1, 4), 1), [0]),
    "an output without time": (lambda x: (x, ops.ones((x.shape[0], 2), like=x)), [1, None]),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_accepted(name):
    (function, axes), x = ACCEPTED[name], values(2, 23, 4)
    whole = of.trace(function, SIGNAL)
    stream = of.compile(of.streaming(whole, {"x": -2})).stream()
    assert_matches(chained(stream, [x], [1], axes), of.compile(whole)(x))


REFUSED = {
    "conv '%.*' looks 1 step ahead; conv .* looks 2 steps ahead": lambda x: conv(conv(x, pads=1), pads=[(0, 2)]),
    "conv .* looks 2 steps ahead$": lambda x: gru(conv(x))[0],
    "slice .* looks 1 step ahead": lambda x: ops.pad(x[:, 1:], [(0, 0), (0, 1), (0, 0)]),
    "pad .* looks 1 step ahead": lambda x: ops.pad(x[:, :-1], [(0, 0), (0, 1), (0, 0)]),
    "gru .* is bidirectional.*; softmax .* across all of time": lambda x: ops.softmax(
        of.gru(x, None, BOTH, BOTH)[0], 1
    ),
    "gru .* runs backwards": lambda x: gru(x, reverse=True)[0],
    "scan .* runs backwards": lambda x: ops.scan(
        lambda h, x: (h + x.sum(), h), np.float32(0), x.transpose(1, 0, 2), reverse=True
    )[1],
    "gives each step a state from the end": lambda x: gru(x, h0=gru(x)[1])[0],
    "final state that is taken past": lambda x: gru(ops.pad(x, [(0, 0), (0, 1), (0, 0)]))[1],
    "takes lengths": lambda x: of.gru(x, ops.ones(x.shape[:1], dtype="int64", like=x), W, W)[0],
    "mean .* across all of time; reverse .* across all of time": lambda x: ops.reverse(x - x.mean(1, keepdims=True), 1),
    "layer_norm .* across all of time": lambda x: ops.layer_norm(x, axis=1),
    "matmul .* pairs each step with every other": lambda x: (x @ x.mT) @ x,
    "depends on the length": lambda x: ops.divide(x, x.shape[1]),
    "picks steps by their place": lambda x: x[:, -1],
    "picks steps": lambda x: x[:, :50],
    "skips steps": lambda x: x[:, ::2],
    "stride of 2 along time": lambda x: conv(x, strides=2, pads=[(2, 0)]),
    "groups several steps": lambda x: x.reshape(x.shape[0], -1, 8),
    "in mode 'reflect'": lambda x: conv(ops.pad(x, [(0, 0), (2, 0), (0, 0)], mode="reflect")),
    "joins signals end to end": lambda x: ops.concat([x, x], 1),
    "is longer by 2": lambda x: conv(x, pads=2),
    "is shorter by 1": lambda x: x[:, :-1],
    "merged into an earlier axis": lambda x: x.reshape(-1, 4),
    "coordinates along time": lambda x: ops.scatter_nd(x, [[0, 1]], np.ones((1, 4), np.float32)),
    "draws random numbers": lambda x: x + ops.random_normal((4,), like=x),
    "cond .* is not known to treat each step by itself": lambda x: ops.cond(x.sum() > 0, lambda: x, lambda: -x),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message):
    with pytest.raises(of.ModelError, match=message):
        of.streaming(of.trace(REFUSED[message], SIGNAL), {"x": 1})


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + values(9, 4),
        lambda x: x * x[:, :1],
        lambda x: x[:, 8:],
        lambda x: x.mT @ x,
        lambda x: x.reshape(2, 3, 12),
    ],
)
def test_a_fixed_length_hides_nothing(function):
    with pytest.raises(of.ModelError):
        of.streaming(of.trace(function, of.TensorType("float32", (2, 9, 4))), {"x": 1})


def test_nodes_have_the_names_of_the_file(tmp_path):
    text = """(float[1, 4, T] x) => (float[1, 4, T] y) {
        [centred] a = Conv<pads=[1, 1]>(x, w)  b = Relu(a)  [norm] y = InstanceNormalization(b, ones, ones) }"""
    graph = load(tmp_path, text, w=FILTERS, ones=np.ones(4, np.float32))
    with pytest.raises(of.ModelError) as caught:
        of.streaming(graph, {"x": 2})
    assert str(caught.value).endswith(
        ": node 'centred' (Conv) looks 1 step ahead; node 'norm' (InstanceNormalization) works across all of time"
    )


def test_a_loop_that_reads_its_step(tmp_path):
    text = """(float[T, 4] x, float[4] start) => (float[T, 4] y) {
        shape = Shape(x)  zero = Constant<value_int=0>()  steps = Gather(shape, zero)
        last, y = Loop(steps, , start) <body = step (int64 t, bool go, float[4] h) => (bool on, new, y_t) {
            on = Identity(go)  x_t = Gather(x, t)  total = Add(x_t, h)  new = Tanh(total)  y_t = Neg(new) }> }"""
    graph, inputs = of.streaming(load(tmp_path, text), {"x": 0}), [values(15, 4), values(4)]
    actual = chained(of.compile(graph).stream(), inputs, [0, None], [0])
    assert_matches(actual, by_onnx_runtime(tmp_path / "model.onnx", inputs))


def test_a_file_that_opforge_wrote(tmp_path):
    whole, x = of.trace(lambda x: (*gru(x), own_cell(x)), SIGNAL), values(2, 15, 4)
    of.save(whole, tmp_path / "whole.onnx")
    for graph in (whole, of.load(tmp_path / "whole.onnx")):
        stream = of.compile(of.streaming(graph, {"x": 1})).stream()
        assert_matches(chained(stream, [x], [1], [1, None, 1]), of.compile(whole)(x))


def test_new_names_and_metadata_spare_the_old():
    whole = of.trace(lambda x, state_0: gru(x)[0] * state_0, SIGNAL, of.TensorType("float32", (4,)))
    graph = of.streaming(whole.with_metadata({"licence": "MIT"}), {"x": 1})
    assert [value.name for value in graph.inputs] == ["x", "state_0", "state_1"]
    assert graph.metadata == {"licence": "MIT", "opforge.states": '{"state_1": "next_state_1"}'}


@pytest.mark.parametrize(
    ("shapes", "axes", "error", "message"),
    [
        ([("T", 4), ("T", 4)], {"x": 0}, of.ShapeError, "name its time axis too"),
        ([("T", "T"), (1,)], {"x": 0}, of.ShapeError, "only one"),
        ([(1, 4), (4,)], {"x": 0}, of.ShapeError, "fixed at 1"),
        ([("T", 4), (4,)], {"x": 2}, of.ShapeError, "out of range"),
        ([("T", 4), (4,)], {"z": 0}, of.ArgumentError, r"inputs \['x', 'y'\]"),
        ([("T", 4), (4,)], {}, of.ArgumentError, "one or more"),
        ([("T", 4), (4,)], ["x"], of.DTypeError, "must be a dict"),
    ],
)
def test_bad_arguments(shapes, axes, error, message):
    graph = of.trace(lambda x, y: x + y, *[of.TensorType("float32", shape) for shape in shapes])
    with pytest.raises(error, match=message):
        of.streaming(graph, axes)
