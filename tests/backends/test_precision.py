"""Saved IR computes in float32 under OpenVINO's default settings, unless `runtime_precision` is given."""

from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.ops.sampling import values
from opforge.testing import assert_matches
from tests.backends.routes import CORE

X, TYPE = values(3, 8, 16), of.TensorType("float32", ("B", 8, 16))
W, FILTERS, STATISTICS = values(16, 16) / 8, values(8, 8, 3) / 8, values(4, 8, low=0.5)
PER_CHANNEL = STATISTICS[0, :, None]
NETWORKS = {
    "dense": lambda x: ops.tanh(x @ W + W[0]) @ W * W[1],
    "dense rows": lambda x: ops.reshape(ops.reshape(x, (-1, 16)) @ W, x.shape) + W[0],
    "products": lambda x: (x.mT @ ops.tanh(x)) @ ops.sum(x, 0).mT,
    "batch norm": lambda x: ops.batch_norm(ops.conv(x, FILTERS, STATISTICS[1]), *STATISTICS),
    "groups": lambda x: 2 * (ops.conv(x, FILTERS[:, :4], groups=2) - PER_CHANNEL) / PER_CHANNEL,
    "transposed": lambda x: ops.conv_transpose(ops.conv_transpose(x, FILTERS) * PER_CHANNEL, FILTERS) + 1,
    "transposed groups": lambda x: ops.conv_transpose(x, FILTERS[:, :4], groups=2) * PER_CHANNEL,
    "scaled input": lambda x: ops.conv(ops.tanh(ops.conv(x, FILTERS)) / 3, FILTERS),
    "padded input": lambda x: ops.conv(ops.pad(x, [(0, 0), (0, 0), (2, 1)]), FILTERS, pads=[(1, 0)]),
    "resized": lambda x: ops.resize(ops.conv(x, FILTERS)[..., None], (x.shape[0], 8, 20, 3), mode="linear"),
    "bilstm": lambda x: of.lstm(x, None, values(2, 16, 16) / 8, values(2, 16, 4))[0] @ W[:8] + W[0],
    "bigru": lambda x: of.gru(x, None, values(2, 12, 16) / 8, values(2, 12, 4), None, None, values(2, 3, 4))[1],
    "loop": lambda x: ops.scan(lambda h, x: (ops.tanh(h @ W + W[0] + x), h), ops.sum(x, 0), x)[1],
}
# These must not be folded.
NEAR_MISSES = {
    "a second reader": lambda x: (y := ops.conv(x, FILTERS)) * 2 + ops.tanh(y),
    "a scale for each step": lambda x: ops.conv(x, FILTERS) * W[0, :14],
    "a scale that adds an axis": lambda x: ops.conv(x, FILTERS) * PER_CHANNEL[None, None],
    "a subtrahend": lambda x: (PER_CHANNEL - ops.conv(x, FILTERS)) * 2,
    "a divisor": lambda x: 2 / (ops.conv(x, FILTERS) + 9),
    "padding of ones": lambda x: ops.conv(ops.pad(x, [(0, 0), (0, 0), (2, 1)], value=1), FILTERS),
    "padded channels": lambda x: ops.conv(ops.pad(x[:, :7], [(0, 0), (0, 1), (0, 0)]), FILTERS),
}


@pytest.fixture
def saved(tmp_path):
    def save(network, **options):
        of.save(of.trace(network, TYPE), path := tmp_path / "m.xml", **options)
        return path

    return save


@pytest.mark.parametrize("name", NETWORKS | NEAR_MISSES)
def test_results_under_default_settings(saved, name):
    network = (NETWORKS | NEAR_MISSES)[name]
    assert_matches(CORE.compile_model(saved(network), "CPU")(X).to_tuple(), [network(X)])


@pytest.mark.skipif(
    CORE.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name() == "f32",
    reason="needs a processor on which OpenVINO's default is bfloat16 or float16",
)
def test_the_runtime_may_compute_in_less(saved):
    network = NETWORKS["dense"]
    assert np.abs(CORE.compile_model(saved(network, runtime_precision=True), "CPU")(X)[0] - network(X)).max() > 1e-4


@pytest.mark.parametrize("runtime_precision", [False, True])
def test_every_node_is_marked(saved, runtime_precision):
    layers = list(ElementTree.parse(saved(NETWORKS["loop"], runtime_precision=runtime_precision)).iter("layer"))
    marks = {layer.find("rt_info/attribute[@name='DisablePrecisionConversion']") is not None for layer in layers}
    assert {"If", "Loop", "Tanh"} <= {layer.get("type") for layer in layers} and marks == {not runtime_precision}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dense", "MatMul PRelu Add Tanh MatMul PRelu Multiply"),
        ("products", "Tanh MatMul ReduceSum Unsqueeze MatMul"),
        ("batch norm", "Convolution Add"),
        ("groups", "GroupConvolution Add"),
        ("scaled input", "Convolution Tanh Divide PRelu Convolution"),
        ("padded input", "Convolution"),
    ],
)
def test_layers_are_written_in_forms_that_keep_their_marks(saved, name, expected):
    written = Counter(node.get_type_name() for node in CORE.read_model(saved(NETWORKS[name])).get_ops())
    assert written - Counter(Parameter=1, Result=1, Constant=written["Constant"]) == Counter(expected.split())


@pytest.mark.parametrize("name", NETWORKS)
def test_those_forms_add_no_work(saved, name):
    def steps(**options):
        compiled = CORE.compile_model(saved(NETWORKS[name], **options), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        kinds = [node.get_rt_info()["layerType"].astype(str) for node in compiled.get_runtime_model().get_ops()]
        return len(kinds) - kinds.count("Const")

    assert steps() <= steps(runtime_precision=True)


def test_onnx_has_no_such_option(tmp_path):
    with pytest.raises(of.ArgumentError, match="runtime_precision"):
        of.save(of.trace(ops.tanh, TYPE), tmp_path / "m.onnx", runtime_precision=True)
