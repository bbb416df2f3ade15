"""A model's own functions."""

import time

import pytest

import opforge as of
from opforge.ops.sampling import ints, values
from tests.readers.onnx.building import assert_runs_like_onnx_runtime, load, parsed, saved


def function(text, opset=20):
    return f'<domain: "custom", opset_import: ["": {opset}, "custom": 1]> {text}'


def test_calls_pass_attributes_and_leave_out_inputs(tmp_path):
    text = """(float[N, 3] x, int64 n) => (a, b, c) <float top = {0.5}> {
        a = custom.Layer<slope=0.3, axis=0>(x, top)
        b = custom.Layer(a)
        c = custom.Repeat<gain=2.0>(b, n)
    }"""
    layer = """Layer <axis, slope: float = 0.2> (x, high) => (y) {
        a = LeakyRelu<alpha: float = @slope>(x)
        b = Clip(a, , high)
        y = Softmax<axis: int = @axis>(b)
    }"""
    repeat = """Repeat <gain> (x, n) => (y) {
        y = Loop(n, , x) <body = step (int64 i, bool go, float[N, 3] a) => (bool on, float[N, 3] b) {
            on = Identity(go)
            negated = Neg(a)
            b = custom.Layer<slope: float = @gain>(negated)
        }>
    }"""
    path = saved(tmp_path, parsed(text + function(layer) + function(repeat)))
    assert_runs_like_onnx_runtime(path, [values(2, 3), ints(3)])


def test_one_message_lists_what_bodies_and_called_functions_lack(tmp_path):
    text = """(float[N] x, int64 n) => (y) {
        a = custom.Missing(x)
        y = Loop(n, , a) <body = step (i, go, b) => (go, d) { c = Det(b) d = custom.Called(c) }>
    }"""
    text += function("Called (x) => (y) { y = StringNormalizer(x) }") + function("Unused (x) => (y) { y = LRN(x) }")
    with pytest.raises(of.ModelError, match=r"operators: Det, StringNormalizer, custom.Missing$"):
        load(tmp_path, text)


@pytest.mark.parametrize(
    ("call", "definitions", "message"),
    [
        ("F(x)", ["F (a) => (b) { b = custom.G(a) }", "G (a) => (b) { b = custom.F(a) }"], "calls itself"),
        ("F(x)", ["F (a) => (b) { b = Neg(a) }"] * 2, "defined twice"),
        ("F(x)", ["F (a) => (b) { b = Add(a, x) }"], "'x' is used before"),
        ("F(x, x)", ["F (a) => (b) { b = Neg(a) }"], "has 1 input"),
        ("F<k=1>(x)", ["F (a) => (b) { b = Neg(a) }"], "no attribute 'k'"),
    ],
)
def test_bad_functions_are_refused(tmp_path, call, definitions, message):
    with pytest.raises(of.ModelError, match=message):
        load(tmp_path, f"(float[N] x) => (y) {{ y = custom.{call} }}" + "".join(map(function, definitions)))


@pytest.mark.parametrize(("levels", "calls", "message"), [(30, 2, "nodes are more than"), (900, 1, "nesting")])
def test_small_functions_cannot_stand_for_a_huge_model(tmp_path, levels, calls, message):
    def level(i):
        nodes = " ".join(f"v{k + 1} = custom.F{i + 1}(v{k})" for k in range(calls))
        return function(f"F{i} (v0) => (v{calls}) {{ {nodes} }}")

    text = "(float[N] x) => (y) { y = custom.F0(x) }" + "".join(map(level, range(levels)))
    start = time.thread_time()
    with pytest.raises(of.ModelError, match=message):
        load(tmp_path, text + function(f"F{levels} (a) => (b) {{ b = Neg(a) }}"))
    assert time.thread_time() - start < 2
