"""Elementwise operators that are a runtime's own node, at the values where such nodes go wrong."""

from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import opforge as of
from opforge import ops
from opforge.testing import assert_matches
from tests.backends.routes import PROGRAMS, runner, typed

EDGES = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1e-20, -1e-6, 0.24, -0.3, 1, -1, 2.5, -7, 60, -60])
SLOPES = np.linspace(-1, 2, len(EDGES), dtype=np.float32)
NAMESAKES = "asin acos atan sinh cosh asinh acosh atanh tan log1p expm1 log2 log10 trunc isinf isfinite"
UNARY = {
    **{name: (getattr(ops, name), getattr(torch, name)) for name in NAMESAKES.split()},
    "leaky_relu": (lambda x: ops.leaky_relu(x, slope=0.2), lambda x: functional.leaky_relu(x, 0.2)),
    "steep": (lambda x: ops.leaky_relu(x, slope=-3), lambda x: functional.leaky_relu(x, -3)),
    "prelu": (lambda x: ops.leaky_relu(x, slope=SLOPES), lambda x: functional.prelu(x[None], torch.tensor(SLOPES))[0]),
    "elu": (lambda x: ops.elu(x, alpha=0.5), lambda x: functional.elu(x, 0.5)),
    "selu": (lambda x: ops.elu(x, alpha=1.6732632, scale=1.050701), functional.selu),
    "hard_sigmoid": (ops.hard_sigmoid, functional.hardsigmoid),
    "greater": (lambda x: ops.greater(x, 0), lambda x: x > 0),
    "greater_equal": (lambda x: ops.greater_equal(x, 0), lambda x: x >= 0),
    "softsign": (ops.softsign, functional.softsign),
    "mish": (ops.mish, functional.mish),
    "gelu_tanh": (lambda x: ops.gelu(x, approximate=True), lambda x: functional.gelu(x, approximate="tanh")),
}


def run_on(route, function, *inputs):
    return function(*inputs) if route == "eager" else runner(of.trace(function, *typed(*inputs)), route)(*inputs)


@pytest.mark.parametrize("route", ["eager", *PROGRAMS])
def test_edges_against_pytorch(route):
    with np.errstate(all="ignore"):
        results = run_on(route, lambda x: [ours(x) for ours, _ in UNARY.values()], EDGES)
    wrong = []
    for (name, (_, theirs)), y in zip(UNARY.items(), results, strict=True):
        floor = 0 if name in ("log1p", "expm1") else 1e-6
        close = np.isclose(y, theirs(torch.from_numpy(EDGES)).numpy(), rtol=1e-5, atol=floor, equal_nan=True)
        wrong += [(name, x, have) for x, have in zip(EDGES[~close].tolist(), y[~close].tolist(), strict=True)]
    assert not wrong


@pytest.mark.parametrize("route", PROGRAMS)
def test_atan2_in_every_quadrant(route):
    y, x = (np.ascontiguousarray(part) for part in np.meshgrid(EDGES, EDGES))
    assert_matches(run_on(route, ops.atan2, y, x), [np.arctan2(y, x)])


@pytest.mark.parametrize("route", PROGRAMS)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32"])
def test_shifts_wrap_and_run_out(route, dtype):
    limits = np.iinfo(dtype)
    x = np.array([[limits.min], [limits.max], [1], [77]], dtype)
    counts = np.array([0, 1, limits.bits - 1, limits.bits, 100, limits.min], dtype)
    results = run_on(route, lambda *xs: [ops.bitwise_left_shift(*xs), ops.bitwise_right_shift(*xs)], x, counts)
    assert_matches(results, [x << counts, x >> counts])


def test_openvino_refuses_a_shift_past_32_bits():
    with pytest.raises(of.ModelError, match="cut the int64 result"):
        run_on("openvino", ops.bitwise_left_shift, np.int64([1, 3]), np.int64([4, 30]))


def test_a_network_is_written_node_for_node(tmp_path):
    w, scale = np.full((4, 4, 3, 3), 0.1, np.float32), np.float32([1, 2, 3, 4])

    def network(x):
        x = ops.max_pool(ops.leaky_relu(ops.conv(x, w), slope=0.2), 2)
        x = ops.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], mode="reflect")
        x = ops.leaky_relu(ops.conv(x, w), slope=scale[:, None, None])
        x = ops.layer_norm(x, scale[:, None, None], -scale[:, None, None], axis=2)
        x = ops.resize(ops.elu(x), (x.shape[0], 4, 12, 12), mode="linear")
        x = x * ops.hard_sigmoid(ops.mean(x, (2, 3), keepdims=True))
        return ops.top_k(ops.gelu(ops.layer_norm(x, np.arange(12, dtype="f"), np.ones(12, "f"))), 2)

    graph = of.trace(network, of.TensorType("float32", ("N", 4, 14, 14)))
    of.save(graph, tmp_path / "m.onnx", opset=20)
    expected = """Conv LeakyRelu MaxPool Pad Conv PRelu InstanceNormalization Elu Resize GlobalAveragePool
        HardSigmoid Mul LayerNormalization Gelu TopK"""
    assert Counter(node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node) == Counter(expected.split())
    x = np.random.default_rng(0).standard_normal((2, 4, 14, 14), np.float32)
    assert_matches(runner(graph, "onnx")(x)[0], network(x)[0])


def test_a_normalisation_that_is_spelled_out_keeps_the_form_that_runtimes_fuse(tmp_path):
    def network(x):
        x = ops.silu(x)
        x = x - ops.mean(x, -1, keepdims=True)
        return x / ops.sqrt(ops.mean(x * x, -1, keepdims=True) + 1e-5)

    of.save(of.trace(network, of.TensorType("float32", ("N", 8))), tmp_path / "m.onnx")
    written = " ".join(node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node)
    assert written == "Sigmoid Mul ReduceMean Sub Pow ReduceMean Add Sqrt Div"


@pytest.mark.parametrize("route", PROGRAMS)
def test_a_maximum_of_bounded_values_keeps_nan(route):
    x = np.float32([[1, np.nan, 2, 0], [np.inf, -np.inf, 0, 1]])
    results = run_on(route, lambda x: [ops.max(ops.tanh(x), 1), ops.min(ops.tanh(x), 1), ops.max(-ops.relu(x), 1)], x)
    assert_matches(results, list(np.float32([[np.nan, 1], [np.nan, -1], [np.nan, 0]])))
