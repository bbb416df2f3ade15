"""Models from ONNX Runtime's own quantiser: right on every route, and as small after conversion."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import opforge as of
from opforge.ops.sampling import ints, values
from opforge.testing import assert_matches
from tests.ops.test_sorting import EVERYWHERE, compiled
from tests.readers.onnx.building import by_onnx_runtime, load, parsed, saved

NETWORK = """(float[N, 8, 6, 6] x) => (float[N, 96] y) {
    c = Conv<pads=[1, 1, 1, 1]>(x, filters, bias) r = Relu(c) flat = Flatten(r) y = MatMul(flat, w) }"""
LSTM = """(float[T, B, 64] x, int32[B] lengths, float[{D}, B, 32] h0) => (float[T, {D}, B, 32] y, h, c) {{
    y, h, c = LSTM<hidden_size=32, {attributes}>(x, w, r, b, lengths, h0, h0{peepholes}) }}"""


def stored(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def standard(folder, text, **initializers):
    model = parsed(text, **initializers)
    del model.opset_import[1]
    return saved(folder, onnx.shape_inference.infer_shapes(model))


def check_written(graph, source, kept):
    """Both formats hold the weights in 8 bits, and ONNX holds these nodes."""
    for name, weights in (("written.onnx", "written.onnx"), ("written.xml", "written.bin")):
        of.save(graph, source.with_name(name))
        assert source.with_name(weights).stat().st_size < 1.1 * source.stat().st_size + 8000
    before, after = (
        Counter(n.op_type for n in onnx.load(p).graph.node) for p in (source, source.with_name("written.onnx"))
    )
    assert all(after[name] == before[name] > 0 for name in kept)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, x):
        self._feeds = iter([{"x": x}])

    def get_next(self):
        return next(self._feeds, None)


@pytest.mark.parametrize("method", ["dynamic", "QDQ", "QOperator"])
def test_networks(tmp_path, method):
    weights = {"filters": values(16, 8, 3, 3) / 8, "bias": values(16), "w": values(576, 96) / 24}
    path, x = standard(tmp_path, NETWORK, **weights), values(3, 8, 6, 6)
    # 7-bit weights, because ONNX Runtime saturates its sums on processors without VNNI.
    if method == "dynamic":
        quantization.quantize_dynamic(path, path, reduce_range=True)
    else:
        form = quantization.QuantFormat[method]
        quantization.quantize_static(path, path, Calibration(x), form, per_channel=True, reduce_range=True)
    graph, (expected,) = of.load(path), by_onnx_runtime(path, [x])
    for route in EVERYWHERE:
        errors = abs(compiled(graph, route)(x)[0] - expected)
        # A last bit may move a value to the next level.
        assert np.median(errors) < 1e-5 and errors.max() < np.ptp(expected) / 200, route
    kept = {
        "dynamic": ["DynamicQuantizeLinear", "ConvInteger", "MatMulInteger"],
        "QDQ": ["QuantizeLinear", "DequantizeLinear"],
        "QOperator": [],
    }
    check_written(graph, path, kept[method])


# On a file, ONNX Runtime rounds them by default, as it does on the source.
@pytest.mark.parametrize("route", [route for route in EVERYWHERE if route != "onnx"])
def test_dequantised_weights_meet_unrounded_activations(tmp_path, route):
    w, x = stored("int8", 256, 64), values(5, 256)
    text = "(float[N, 256] x) => (y) { real = DequantizeLinear(w, scale) y = MatMul(x, real) }"
    graph = load(tmp_path, text, w=w, scale=(scale := values(64, low=0.5)))
    assert_matches(compiled(graph, route)(x), [x @ (w * scale)])


@pytest.mark.parametrize("route", EVERYWHERE)
def test_long_integer_sums_are_exact(tmp_path, route):
    a, b = stored("uint8", 3, 5000) | 128, stored("uint8", 5000, 4) | 128
    graph = load(tmp_path, "(uint8[N, 5000] a) => (y) { y = MatMulInteger(a, b, zero) }", b=b, zero=ints(1, "uint8"))
    assert_matches(compiled(graph, route)(a), [(a.astype(np.int32) - 1) @ b])


@pytest.mark.parametrize(
    ("attributes", "options"),
    [
        ('direction="bidirectional"', {}),
        ('direction="reverse"', {"per_channel": True}),
        ('direction="forward"', {"weight_type": quantization.QuantType.QUInt8}),
        ('clip=0.5, activations=["Sigmoid", "Relu", "Tanh"]', {}),
        ("input_forget=0", {}),
    ],
)
def test_lstm(tmp_path, attributes, options):
    count, has_peepholes = 1 + ("bidirectional" in attributes), "input_forget" in attributes
    weights = {"w": values(count, 128, 64) / 8, "r": values(count, 128, 32) / 8, "b": values(count, 256) / 4}
    text = LSTM.format(D=count, attributes=attributes, peepholes=", p" * has_peepholes)
    path = standard(tmp_path, text, **weights, **({"p": values(1, 96)} if has_peepholes else {}))
    quantization.quantize_dynamic(path, path, reduce_range=True, **options)
    graph, h0 = of.load(path), values(count, 3, 32) / 2
    inputs = [values(5, 3, 64), ints([5, 0, 2], "int32"), h0]
    expected = by_onnx_runtime(path, inputs)
    for final in expected[1:]:
        final[:, 1] = h0[:, 1]
    for route in EVERYWHERE:
        run = compiled(graph, route)
        for have, want in zip(run(*inputs), expected, strict=True):
            np.testing.assert_allclose(have, want, atol=0.03, err_msg=route)
        assert_matches(run(inputs[0], inputs[1] * 0, h0), [expected[0] * 0, h0, h0])
        assert_matches(run(inputs[0][:0], inputs[1] * 0, h0), [expected[0][:0], h0, h0])
        assert run(inputs[0][:, :0], inputs[1][:0], h0[:, :0])[0].shape == (5, count, 0, 32)
        if route in ("native", "openvino", "onnxruntime"):
            with pytest.raises(of.LengthError):
                run(inputs[0], inputs[1] + 1, h0)
    check_written(graph, path, ["DynamicQuantizeLSTM"] if "direction" in attributes else [])
