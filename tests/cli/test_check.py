"""What the check of `convert` accepts, rejects, and admits that it cannot tell."""

import os
import stat
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import openvino
import pytest

import opforge as of
from opforge import api, ops
from opforge.checking import check, differences
from opforge.checking.runtimes import in_onnxruntime, in_openvino
from opforge.checking.workers import TimedOut
from opforge.readers.onnx import OPERATORS

FILES = pytest.mark.parametrize("name", ["m.onnx", "m.xml"])


def weights(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def source(text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), key) for key, x in constants.items())
    onnx.save(model, "source.onnx")
    return "source.onnx"


def write_instead(monkeypatch, function):
    def save(graph, path):
        of.save(of.trace(function, *[value.type for value in graph.inputs]), path)

    monkeypatch.setattr(api, "save", save)


def verdict(opforge, *arguments):
    return opforge("convert", *arguments, "--json").json["check"]


@FILES
@pytest.mark.parametrize(("gain", "offset"), [(1e-9, 0), (1, 1000)])
def test_an_output_is_judged_on_its_own_scale(opforge, monkeypatch, name, gain, offset):
    text = "(float[N] x) => (float[N] large, float[N] y) { large = Exp(x) t = Mul(x, gain) y = Add(t, offset) }"
    model = source(text, gain=np.float32(gain), offset=np.float32(offset))
    assert verdict(opforge, model, name)["checked"]
    write_instead(monkeypatch, lambda x: (ops.exp(x), x * (0.95 * gain) + offset))
    result = opforge("convert", model, name)
    result.assert_fails("'y' is off by", "the source in ONNX Runtime")
    assert result.err.index("-i FILE") < result.err.index("--no-check")


def test_an_output_that_does_not_respond_is_not_called_checked(opforge):
    text = (
        "(float[N] x) => (float[N] y, float[N] z, int64[1] n) { t = Sub(x, far) y = Relu(t) z = Neg(x) n = Shape(x) }"
    )
    model = source(text, far=np.float32(50))
    found = verdict(opforge, model, "m.onnx")
    assert not found["checked"] and found["agreeing_outputs"] == ["z", "n"]
    assert "Could not check it: 'y' does not respond" in opforge("convert", model, "m.onnx").out
    np.save("x.npy", 100 * weights(20))
    assert verdict(opforge, model, "m.onnx", "-i", "x.npy")["checked"]


def test_an_unchecked_file_shows_its_difference_and_strict_refuses_it(opforge, monkeypatch):
    model = source("(float[N] x) => (float[N] y) { t = Mul(x, gain) y = Sin(t) }", gain=np.float32(1e7))
    write_instead(monkeypatch, lambda x: ops.sin(x * 1e7) + 0.125)
    measured = "the largest difference from the source in ONNX Runtime is 0.125"
    opforge("convert", model, "m.onnx", "--strict").assert_fails("a fault could hide", measured, "nothing was written")
    assert os.listdir() == [model]
    result = opforge("convert", model, "m.onnx")
    assert result.status == 0 and "Could not check it" in result.out and measured in result.out


def test_strict_accepts_a_checked_file_and_needs_the_check(opforge):
    model = source("(float[N] x) => (float[N] y) { y = Tanh(x) }")
    assert verdict(opforge, model, "m.onnx", "--strict")["checked"]
    opforge("convert", model, "m.onnx", "--strict", "--no-check").assert_fails("--strict", status=2)


def test_no_difference_is_claimed_where_nothing_was_compared(opforge):
    model = source("(float[N] x) => (float[N] y) { r = RandomNormalLike(x) y = Add(x, r) }")
    assert verdict(opforge, model, "m.onnx")["largest_difference"] is None
    assert "largest difference" not in opforge("convert", model, "m.onnx").out


@FILES
@pytest.mark.parametrize("inputs", [(), ("-i", "x.npy")], ids=["generated", "given"])
def test_a_file_must_load_and_run_even_without_a_reference(opforge, monkeypatch, name, inputs):
    def hang(*arguments):
        raise TimedOut("did not finish within 60 s")

    model = source("(float[N] x) => (float[N] y) { y = Tanh(x) }")
    np.save("x.npy", weights(9))
    monkeypatch.setattr(check._Check, "_generated_groups", hang)
    monkeypatch.setattr(check._Check, "_given_groups", hang)
    monkeypatch.setattr(api, "save", lambda graph, path: path.write_text("<net"))
    opforge("convert", model, name, *inputs).assert_fails("cannot run the converted model", "nothing was written")
    write_instead(monkeypatch, lambda x: ops.reshape(x, (1009, -1)))
    opforge("convert", model, name, *inputs).assert_fails("cannot run the converted model", "nothing was written")
    write_instead(monkeypatch, lambda x: ops.tanh(x))
    found = verdict(opforge, model, name, *inputs)
    assert "did not finish" in found["reason"] and "loads and runs the written file" in found["notes"][0]


def test_ir_is_checked_with_the_default_precision(opforge, monkeypatch):
    def in_half_precision(path):
        run = in_openvino(path)
        return lambda sample: [y.astype(np.float16).astype(np.float32) for y in run(sample)]

    model, settings = source("(float[N] x) => (float[N] y) { y = Tanh(x) }"), []
    compile_model = openvino.Core.compile_model
    monkeypatch.setattr(openvino.Core, "compile_model", lambda *xs: settings.append(xs[-1]) or compile_model(*xs))
    assert verdict(opforge, model, "m.xml")["checked"] and "INFERENCE_PRECISION_HINT" not in settings[-1]
    monkeypatch.setitem(check.TARGETS, ".xml", check.TARGETS[".xml"]._replace(load=in_half_precision))
    found = verdict(opforge, model, "m.xml")
    assert not found["checked"] and found["largest_difference"] > 1e-4 and "PRECISION_HINT" in found["reason"]
    found = verdict(opforge, model, "m.xml", "--runtime-precision")
    assert found["checked"] and "ran in float32" in found["notes"][0] and "Precision" not in Path("m.xml").read_text()
    opforge("convert", model, "m.onnx", "--runtime-precision").assert_fails("--runtime-precision", status=2)


def test_a_fault_of_the_reader_is_found(opforge, monkeypatch):
    monkeypatch.setattr("opforge.readers.onnx.walker.OPERATORS", OPERATORS | {"Tanh": OPERATORS["Sigmoid"]})
    model = source("(float[N] x) => (float[N] y) { t = Tanh(x) y = Neg(t) }")
    opforge("convert", model, "m.onnx").assert_fails("'y' is off by")
    opforge("convert", model, "m.onnx", "--select", "t").assert_fails("'t' is off by")


@FILES
def test_the_tolerance_follows_the_precision_within(opforge, monkeypatch, name):
    text = """(float[N, 32] x) => (float[N, 32] y) {
        h = Cast<to=10>(x) p = MatMul(h, w) t = Tanh(p) q = MatMul(t, w) y = Cast<to=1>(q) }"""
    model = source(text, w=(weights(32, 32) / 6).astype(np.float16))
    assert verdict(opforge, model, name)["checked"]
    write_instead(monkeypatch, lambda x: x)
    opforge("convert", model, name).assert_fails("is off by")


def test_the_tolerance_follows_the_sensitivity(opforge, monkeypatch):
    def model(gain):
        text = "(float[N, 16] x) => (float[N, 16] y) { p = MatMul(x, w) q = Mul(p, gain) y = Sin(q) }"
        write_instead(monkeypatch, lambda x: ops.sin(x @ (weights(16, 16) * np.float32(gain))))
        return source(text, w=weights(16, 16), gain=np.float32(gain))

    found = verdict(opforge, model(1001), "m.onnx")
    assert found["checked"] and found["largest_difference"] > 2e-4
    assert "a fault could hide" in verdict(opforge, model(1e7), "m.onnx")["reason"]


@FILES
def test_half_weights(opforge, name):
    model = source("(float[N, 256] x) => (float[N, 256] y) { y = MatMul(x, w) }", w=weights(256, 256))
    report = opforge("convert", model, name, "--half-weights", "--json").json
    assert report["check"]["checked"] and report["check"]["largest_difference"] > 1e-4
    assert sum(map(os.path.getsize, report["files"])) < 0.55 * os.path.getsize(model)


def test_opset(opforge):
    model = source("(float[N, 4] x) => (float[N, 1] y) { y = ReduceMean<axes=[1]>(x) }")
    for opset in (17, 21):
        assert verdict(opforge, model, "m.onnx", "--opset", opset)["checked"]
        assert onnx.load("m.onnx").opset_import[0].version == opset
    opforge("convert", model, "m.onnx", "--opset", 16).assert_fails("17", status=2)
    opforge("convert", model, "m.onnx", "--opset", 999).assert_fails("999")
    opforge("convert", model, "m.xml", "--opset", 17).assert_fails("--opset", status=2)


def test_random_numbers_are_silenced_or_admitted(opforge, monkeypatch):
    text = """(float[N] x, float[2] scales) => (float[N] y) {
        r = RandomNormalLike(x) s = Gather(scales, one) n = Mul(r, s) y = Add(x, n) }"""
    model = source(text, one=np.int64(1))
    found = verdict(opforge, model, "m.onnx")
    assert found["checked"] and "0 in scales[1] silences" in found["notes"][0]
    np.savez("loud.npz", x=weights(9), scales=np.ones(2, np.float32))
    assert "'y' depends on random numbers" in verdict(opforge, model, "m.onnx", "-i", "loud.npz")["reason"]
    write_instead(monkeypatch, lambda x, scales: -x)
    opforge("convert", model, "m.onnx").assert_fails("is off by")


def test_both_sides_of_a_branch_are_tried_or_the_gap_is_admitted(opforge, monkeypatch):
    def model(threshold):
        text = """(float[N, 4] x) => (float[N, 4] y) { m = ReduceMean<keepdims=0>(x) c = Greater(m, threshold)
            y = If(c) <then_branch = a () => (float[N, 4] p) { p = MatMul(x, w) },
                       else_branch = b () => (float[N, 4] q) { q = Neg(x) }> }"""
        return source(text, w=weights(4, 4), threshold=np.float32(threshold))

    assert verdict(opforge, model(0.3), "m.onnx")["checked"]
    write_instead(monkeypatch, lambda x: -x)
    opforge("convert", model(0.3), "m.onnx").assert_fails("is off by")
    assert "only one side" in verdict(opforge, model(9), "m.onnx")["reason"]


def test_the_rule_for_empty_rows_is_announced_and_not_held_against_the_file(opforge):
    def model(state):
        text = f"""(float[T, B, 2] x, int32[B] n, float[1, B, 3] h0) => (float[1, B, 3] h) {{
            y, h = GRU<hidden_size=3>(x, w, r, "", n {state}) }}"""
        return source(text, w=weights(1, 9, 2), r=weights(1, 9, 3))

    assert "Changed" not in opforge("convert", model(""), "m.onnx").out
    assert "Changed: a row of length 0 keeps its initial state" in opforge("convert", model(", h0"), "m.onnx").out
    for lengths, reference in (([4, 0], "the native program"), ([4, 1], "the source in ONNX Runtime")):
        np.savez("in.npz", x=weights(4, 2, 2), n=np.int32(lengths), h0=weights(1, 2, 3))
        found = verdict(opforge, "source.onnx", "m.onnx", "-i", "in.npz")
        assert found["checked"] and found["reference"] == reference


def test_metadata_survives(opforge):
    model, notes = onnx.load(source("(float[N] x) => (float[N] y) { y = Tanh(x) }")), {"character": '<\n"\n中\n&'}
    onnx.helper.set_model_props(model, notes)
    onnx.save(model, "source.onnx")
    for name in ("m.onnx", "m.xml"):
        assert opforge("convert", "source.onnx", name, "--shape", "x=3", "--select", "y").status == 0
    assert onnxruntime.InferenceSession("m.onnx").get_modelmeta().custom_metadata_map == notes
    assert openvino.Core().read_model("m.xml").get_rt_info(["framework", "character"]).astype(str) == notes["character"]


def test_only_a_models_own_weights_are_replaced(opforge):
    model = source("(float[N, 4] x) => (float[N, 4] y) { y = MatMul(x, w) }", w=weights(4, 4))
    Path("m.bin").write_text("another program's")
    with pytest.raises(FileExistsError, match=r"m\.bin"):
        of.save(of.load(model), "m.xml")
    for settings in (None, "<settings/>"):
        if settings:
            Path("m.xml").write_text(settings)
        opforge("convert", model, "m.xml").assert_fails("m.bin", "not part of a model")
        assert Path("m.bin").read_text() == "another program's"
    Path("m.bin").write_text("")
    assert opforge("convert", model, "m.xml").status == 0
    os.chmod("m.xml", 0o640), os.chmod("m.bin", 0o400)
    assert opforge("convert", model, "m.xml").status == 0
    assert [stat.S_IMODE(os.stat(name).st_mode) for name in ("m.xml", "m.bin")] == [0o640, 0o400]


@pytest.mark.parametrize(("name", "culprit"), [("m.onnx", "m.onnx"), ("m.xml", "m.bin")])
def test_a_failed_write_names_the_file_and_the_cause(opforge, name, culprit):
    resource = pytest.importorskip("resource")
    model = source("(float[N, 256] x) => (float[N, 256] y) { y = MatMul(x, w) }", w=weights(256, 256))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        result = opforge("convert", model, name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    result.assert_fails(f"error: {culprit}: File too large")
    assert os.listdir() == [model]


def test_an_archive_gets_a_hint(opforge):
    Path("model.tar.gz").write_bytes(b"\x1f\x8b")
    opforge("convert", "model.tar.gz", "m.onnx").assert_fails("archive; unpack it")
    opforge("inspect", ".").assert_fails("unpack the archive model.tar.gz")


@pytest.mark.parametrize(
    ("actual", "expected", "distance"),
    [
        ([np.nan, np.inf, 1.5], [np.nan, np.inf, 1.0], 0.5),
        ([np.nan], [1.0], np.inf),
        ([np.inf], [-np.inf], np.inf),
        ([1.0], [[1.0]], np.inf),
        ([2**62 + 1, 0], [2**62, 0], 0.5),
        ([True], [False], 1),
        (3, 3, 0),
        ([], [], 0),
    ],
)
def test_distances(actual, expected, distance):
    pair = np.array(actual), np.array(expected)
    assert differences.distance([pair]) == distance and bool(differences.largest_gap(*pair)) == bool(distance)


def test_an_error_of_the_sources_runtime_is_not_held_against_the_file(opforge, monkeypatch):
    def inexact(model):
        run = in_onnxruntime(model)
        return lambda sample: [y * np.float32(1.003) for y in run(sample)]

    monkeypatch.setattr("opforge.checking.runtimes.in_onnxruntime", inexact)
    model = source("(float[N] x) => (float[N] y) { y = Tanh(x) }")
    found = verdict(opforge, model, "m.xml")
    assert found["checked"] and found["largest_difference"] > 1e-3
    write_instead(monkeypatch, lambda x: ops.tanh(x) * 1.001)
    opforge("convert", model, "m.xml").assert_fails("is off by")


@pytest.mark.parametrize("suffix", [".onnx", ".xml"])
def test_an_output_whose_rank_depends_on_a_size(opforge, suffix):
    model = source("(float[B,1] x) => (float y) { s = Squeeze(x) y = Tanh(s) }")
    np.save("x.npy", np.ones((1, 1), np.float32))
    for inputs in ((), ("-i", "x.npy")):
        report = opforge("convert", model, f"out{suffix}", *inputs, "--json").json
        assert report["check"]["checked"]
        assert len(report["changes"]) == (suffix == ".xml")
