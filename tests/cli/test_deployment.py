"""`--streaming`, `--float32` and `--int8`."""

import os
from pathlib import Path

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.ops.sampling import values
from opforge.transforms.streaming import timeline
from tests.readers.onnx.building import by_onnx_runtime, parsed, saved
from tests.streaming.chunks import chained

W, FILTERS = values(1, 48, 16) / 8, values(16, 16, 3) / 8


def denoiser(pads=(2, 0), steps="T"):
    def model(x):
        return of.gru(ops.conv(x.mT, FILTERS, pads=[pads]).mT, None, W, W)[0]

    of.save(of.trace(model, of.TensorType("float32", ("B", steps, 16))), "source.onnx")
    return "source.onnx"


@pytest.mark.parametrize("steps", ["T", 20])
@pytest.mark.parametrize("result", ["out.onnx", "out.xml"])
def test_streaming(opforge, result, steps):
    report = opforge("convert", denoiser(steps=steps), result, "--streaming", "x=1", "--json").json
    assert report["states"] == {"state_0": "next_state_0", "state_1": "next_state_1"}
    assert report["check"]["checked"] and report["check"]["largest_difference"] < 1e-5
    if result == "out.onnx":
        x = values(2, 20, 16)
        (actual,) = chained(of.compile(of.load(result)).stream(), [x], [1], [1])
        np.testing.assert_allclose(actual, by_onnx_runtime("source.onnx", [x])[0], atol=1e-5)


def test_the_check_finds_a_state_that_is_not_carried(opforge, monkeypatch):
    keep = timeline.Chunks.keep
    monkeypatch.setattr(timeline.Chunks, "keep", lambda self, state, new: keep(self, state, new * 0))
    opforge("convert", denoiser(), "out.onnx", "--streaming", "x=1").assert_fails("nothing was written")
    assert os.listdir() == ["source.onnx"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--streaming", "y=1"], "write INPUT=AXIS, where the inputs are ['x']"),
        (["--streaming", "x=time"], "as a whole number"),
        (["--streaming", "x=1", "--streaming", "x=0"], "give each input one axis"),
        (["--streaming", "x=3"], "axis"),
        (["--streaming", "x=1", "--shape", "x=1,4,16"], "--shape fixes the time axis"),
        (["--streaming", "x=1"], "(Conv) looks 1 step ahead"),
    ],
)
def test_streaming_is_refused(opforge, options, message):
    opforge("convert", denoiser(pads=(1, 1)), "out.onnx", *options).assert_fails(message)
    assert os.listdir() == ["source.onnx"]


def with_float64(nodes, kind="float"):
    text = f"({kind}[N,4] x) => ({kind}[N,4] y) {{ wide = Cast<to=11>(x) {nodes} y = CastLike(z, x) }}"
    return saved(Path(), parsed(text, small=np.array(0.1), large=np.array(1e7)))


@pytest.mark.parametrize("kind", ["float", "double"])
def test_float32_is_offered_and_checked(opforge, kind):
    source = with_float64("a = Mul(wide, small)  z = Sin(a)", kind)
    opforge("convert", source, "out.xml").assert_fails("float64", "--float32")
    report = opforge("convert", source, "out.xml", "--float32", "--json").json
    assert report["check"]["checked"] and report["outputs"][0]["dtype"] == "float32"
    assert "float32" in report["changes"][-1]


def test_float32_is_refused_where_it_loses_the_result(opforge):
    source = with_float64("a = Add(wide, large)  z = Sin(a)")
    opforge("convert", source, "out.xml", "--float32").assert_fails("nothing was written")
    assert not Path("out.xml").exists()


def test_float32_reaches_into_loops_and_branches(tmp_path):
    def model(x):
        def step(h, x):
            return ops.cond(ops.sum(x) > 0, lambda: h * 0.1 + x, lambda: h - np.float64(0.3)) * 2

        return ops.scan(step, np.zeros(4), ops.astype(x, "float64"))[1]

    graph, x = of.trace(model, of.TensorType("float32", ("T", 4))), values(7, 4)
    of.save(graph, tmp_path / "out.onnx", float32=True)
    (actual,) = by_onnx_runtime(tmp_path / "out.onnx", [x])
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, model(x), atol=1e-6)


def test_run_reports_the_error_of_int8(opforge):
    np.save("x.npy", x := values(2, 5, 16))
    report = opforge("run", denoiser(), "-i", "x.npy", "--int8", "--json").json["int8"]
    assert report["steps"] >= 1000 and report["calls"] == 1
    long = np.tile(x, (1, report["steps"] // 5, 1))
    exact, (rounded,) = by_onnx_runtime("source.onnx", [long]), of.compile(of.load("source.onnx"), int8=True)(long)
    assert report["outputs"][0]["largest_error"] == pytest.approx(np.abs(rounded - exact[0]).max(), rel=0.01)


def test_bench_carries_the_states_of_a_model_of_single_steps(opforge):
    assert opforge("convert", denoiser(), "out.onnx", "--streaming", "x=1", "--no-check").status == 0
    options = "--shape", "x=1,1,16", "--int8", "-b", "native", "--seconds", 0
    report = opforge("bench", "out.onnx", *options, "--json").json
    assert list(report["backends"]) == ["native", "native int8"]
    assert report["int8"]["calls"] == 1000 and 0 < report["int8"]["outputs"][0]["largest_error"] < 0.05
    assert "over 1,000 steps, in 1,000 calls" in opforge("bench", "out.onnx", *options).out


def test_stored_int8_needs_no_option(opforge):
    text = """(float[T,1,16] x) => (float[T,1,1,16] y) {
        w = DequantizeLinear(q, scale)  y = GRU<hidden_size=16, linear_before_reset=1>(x, w, w) }"""
    source = saved(Path(), parsed(text, q=np.round(W * 400).astype(np.int8), scale=np.float32(0.002)))
    options = "-b", "native", "--seconds", 0
    assert "stored int8" in opforge("bench", source, *options).out
    assert "stored int8" not in opforge("bench", source, "--no-int8", *options).out


def test_int8_is_refused(opforge):
    source = with_float64("z = Sin(wide)")
    opforge("bench", source, "--int8").assert_fails("no fused recurrent layer")
    opforge("run", source, "--int8", "-b", "openvino").assert_fails("native backend", status=2)
