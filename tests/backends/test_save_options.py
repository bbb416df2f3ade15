"""`opset`, `half_weights` and metadata, as the runtimes read them."""

import numpy as np
import onnx
import onnxruntime
import pytest

import opforge as of
from opforge import ops
from opforge.ops.sampling import values
from tests.backends.routes import CORE

X, LENGTHS = values(3, 5, 64), np.array([5, 0, 2])
TYPES = of.TensorType("float32", ("B", "T", 64)), of.TensorType("int64", ("B",))


def network(x, lengths, rounded=lambda w: w):
    w_ih, w_hh, w = (rounded(values(*shape) / 16) for shape in ((1, 256, 64), (1, 256, 64), (64, 64)))
    y, _, c = of.lstm(x, lengths, w_ih, w_hh)
    return c, ops.mean(ops.scan(lambda h, y: (ops.tanh(h @ w + y), h), ops.sum(y, 0), y)[1], 2)


def run(path, *arrays):
    if path.suffix == ".xml":
        return CORE.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(arrays).to_tuple()
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), arrays, strict=True)})


@pytest.mark.parametrize("opset", [17, 18, 21, 23])
def test_opset(opset, tmp_path):
    of.save(of.trace(network, *TYPES), path := tmp_path / "m.onnx", opset=opset)
    assert [entry.version for entry in onnx.load(path).opset_import] == [opset]
    for have, want in zip(run(path, X, LENGTHS), network(X, LENGTHS), strict=True):
        np.testing.assert_allclose(have, want, atol=1e-5)


@pytest.mark.parametrize(("name", "opset"), [("m.onnx", 16), ("m.onnx", 999), ("m.xml", 19), ("m.onnx", "19")])
def test_bad_opset(name, opset, tmp_path):
    with pytest.raises(of.OpforgeError, match="opset"):
        of.save(of.trace(ops.tanh, TYPES[0]), tmp_path / name, opset=opset)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("suffix", "weights"), [(".onnx", ".onnx"), (".xml", ".bin")])
def test_half_weights(suffix, weights, tmp_path):
    full, half = tmp_path / f"full{suffix}", tmp_path / f"half{suffix}"
    of.save(graph := of.trace(network, *TYPES), full)
    of.save(graph, half, half_weights=True)
    assert half.with_suffix(weights).stat().st_size < 0.6 * full.with_suffix(weights).stat().st_size
    expected = network(X, LENGTHS, lambda w: w.astype(np.float16).astype(np.float32))
    for have, want in zip(run(half, X, LENGTHS), expected, strict=True):
        np.testing.assert_allclose(have, want, atol=1e-5)


@pytest.mark.parametrize("scale", [1e6, 1e-7])
def test_weights_beyond_float16_stay_as_they_are(scale, tmp_path):
    w = values(5, 64) * np.float32(scale)
    of.save(of.trace(lambda x: x * w, TYPES[0]), path := tmp_path / "m.onnx", half_weights=True)
    np.testing.assert_array_equal(run(path, X)[0], X * w)


def test_metadata(tmp_path):
    entries = {"character": " a\n\tb\r\n<&>\"'\x01字 ", "a key/1 <": "", "1": "007", "version": "v"}
    graph = of.trace(ops.tanh, TYPES[0]).with_metadata(entries)
    of.save(graph, tmp_path / "m.onnx")
    of.save(graph, tmp_path / "m.xml")
    assert onnxruntime.InferenceSession(tmp_path / "m.onnx").get_modelmeta().custom_metadata_map == entries
    model = CORE.read_model(tmp_path / "m.xml")
    assert {key: model.get_rt_info(["framework", key]).astype(str) for key in entries} == entries
    for name, text in (("bad.xml", "a\0b"), ("bad.onnx", "\ud800")):
        with pytest.raises(of.ModelError, match="metadata entry 'key'"):
            of.save(graph.with_metadata({"key": text}), tmp_path / name)
