"""Matrices that a model stores in int8 run on the int8 kernels, with the values that they stand for."""

import warnings

import numpy as np
import onnxruntime
import pytest
import torch

import opforge as of
from opforge import ops
from opforge.core.tracing import Trace
from opforge.ops.recurrent.quantized import INT8_LAYER
from opforge.torch import Recurrent, quantize
from opforge.transforms.stored_int8 import stored_int8

RANDOM = np.random.default_rng(0)
BYTES = RANDOM.integers(-127, 128, (32, 32), np.int8)
SCALES = RANDOM.uniform(0.001, 0.002, (32, 1)).astype(np.float32)
SIGNAL, X = of.TensorType("float32", ("T", "B", 32)), RANDOM.standard_normal((9, 2, 32), np.float32)


def matrices(program):
    """How many the int8 kernels multiply by."""
    return sum(x.dtype == np.int8 for node in program.graph.walk() if node.operator is INT8_LAYER for x in node.inputs)


def widened(scales=SCALES):
    return ops.astype(Trace.active().constant(BYTES), "float32") * scales


MOVES = [
    lambda w: w.T,
    lambda w: w[::-1],
    lambda w: w[:, 2:],
    lambda w: ops.concat(ops.split(w, 2, 0)[::-1], 0) if w.shape[0] % 2 == 0 else w,
    lambda w: ops.concat([w, w[:8]], 0),
    lambda w: ops.concat([w, 2 * w], 1),
    lambda w: w.reshape(w.shape[::-1]),
    lambda w: w * np.linspace(1, 2, w.shape[1], dtype=np.float32),
    lambda w: w + 0.001,
    lambda w: ops.pad(w, [(0, 1), (0, 0)]),
    lambda w: ops.astype(ops.astype(w, "float16"), "float32"),
]


def test_the_bytes_that_are_found_stand_for_the_constant():
    found = 0
    for seed in range(300):
        random = np.random.default_rng(seed)
        with Trace():
            w = widened([SCALES, SCALES.T, SCALES[0, 0], np.kron(SCALES[::2], np.ones((2, 32), "f"))][seed % 4])
            for move in random.choice(MOVES, random.integers(4)):
                w = move(w)
            w = ops.expand_dims(w, 0)
            int8 = stored_int8(w)
        if int8 is not None:
            found += 1
            np.testing.assert_allclose(int8.widened(), w.constant, rtol=1e-6, err_msg=f"seed {seed}")
    assert 80 < found < 250


def loop(x, w):
    first = ops.zeros(x.shape[1:], dtype="float32", like=x)
    return ops.scan(lambda h, x: (ops.tanh(x + h @ w),) * 2, first, x)[1]


@pytest.mark.parametrize(
    ("model", "count"),
    [
        (lambda x: of.rnn(x, None, widened()[None], widened()[None], seq_axis=0)[0], 2),
        (lambda x: of.rnn(x, None, widened()[None], (BYTES * SCALES)[None], seq_axis=0)[0], 1),
        (lambda x: loop(x @ widened().T + 0.5, widened()), 2),
        (lambda x: loop(x, widened()) @ widened(), 1),
        (lambda x: x @ widened(), 0),
    ],
)
def test_only_the_layers_matrices_run_in_int8(model, count):
    graph = of.trace(model, SIGNAL)
    program, floats = of.compile(graph), of.compile(graph, stored_int8=False)
    assert (matrices(program), matrices(floats)) == (count, 0)
    (expected,) = of.compile(graph, "onnxruntime")(X)
    np.testing.assert_allclose(floats(X)[0], expected, atol=1e-5)
    np.testing.assert_allclose(program(X)[0], expected, atol=0.04)
    assert program(X[:0])[0].shape == (0, 2, 32) and program(X[:, :0])[0].shape == (9, 0, 32)


def test_the_option_rounds_a_cells_input_product_too():
    w = BYTES * SCALES
    graph = of.trace(lambda x: loop(x @ w, w) @ w, SIGNAL)
    program = of.compile(graph, int8=True)
    assert (matrices(of.compile(graph)), matrices(program)) == (0, 2)
    np.testing.assert_allclose(program(X)[0], of.compile(graph, "onnxruntime")(X)[0], atol=0.04)


def test_bad_options():
    graph = of.trace(lambda x: x + 1, SIGNAL)
    with pytest.raises(of.ArgumentError, match="contradict"):
        of.compile(graph, int8=True, stored_int8=False)
    with pytest.raises(of.ArgumentError, match="stored_int8=False needs the 'native' backend"):
        of.compile(graph, "onnxruntime", stored_int8=False)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.built_in = Recurrent(torch.nn.GRUCell(64, 64)), torch.nn.LSTM(64, 64)

    def forward(self, x):
        return self.built_in(self.own(x)[0])[0]


@pytest.mark.parametrize("dynamo", [True, pytest.param(False, marks=pytest.mark.torchscript)])
def test_a_quantised_model_stays_int8_through_export_conversion_and_streaming(dynamo, tmp_path):
    torch.manual_seed(0)
    model, x, source, result = Net().eval(), torch.randn(9, 3, 64), tmp_path / "source.onnx", tmp_path / "out.onnx"
    as_floats = sum(parameter.nbytes for parameter in model.parameters())
    free = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    options = {"dynamic_shapes": (free,), "external_data": False} if dynamo else {"dynamic_axes": {"x": [0, 1]}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(quantize(model), (x,), source, input_names=["x"], dynamo=dynamo, verbose=False, **options)
    graph = of.load(source)
    of.save(graph, result)
    assert source.stat().st_size < as_floats and result.stat().st_size < as_floats / 2.5
    with torch.no_grad():
        expected = model(x).numpy()
    streamed = of.compile(of.streaming(graph, {"x": 0}))
    programs = of.compile(graph), of.compile(of.load(result))
    assert list(map(matrices, (*programs, streamed))) == [4] * 3
    for run in (*programs, streamed.stream()):
        np.testing.assert_allclose(run(x.numpy())[0], expected, atol=1e-3)
    widened = [onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})[0] for path in (source, result)]
    np.testing.assert_allclose(*widened, atol=1e-6)
