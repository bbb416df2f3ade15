"""A written file keeps the small operands of a large constant, and stores each weight once."""

import numpy as np
import onnx
import onnxruntime
import pytest

import opforge as of
from opforge import ops
from tests.backends.routes import CORE
from tests.readers.onnx.building import by_onnx_runtime, parsed, saved

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((3, 128), np.float32)
BYTES = RANDOM.integers(-127, 128, (128, 128), np.int8)
SCALES = RANDOM.uniform(0.001, 0.002, (128, 1)).astype(np.float32)
WIDENED = "c = Cast<to=1>(q)  w = Mul(c, s)"
SMALL = {f"q{k}": BYTES[16 * k : 16 * k + 16] for k in range(8)}

# The nodes that compute `y` from `x`, and the initializers.
MODELS = {
    "int8": (f"{WIDENED}  y = MatMul(x, w)", {"q": BYTES, "s": SCALES}),
    "float16": ("w = Cast<to=1>(h)  y = MatMul(x, w)", {"h": (BYTES * SCALES).astype(np.float16)}),
    "a table": ("angles = Mul(s, f)  w = Cos(angles)  y = MatMul(x, w)", {"s": SCALES * 999, "f": X[:1]}),
    "many small matrices": (
        " ".join(f"w{k} = Cast<to=1>(q{k})  y{k} = Gemm<transB=1, alpha=0.001>(x, w{k})" for k in range(8))
        + f" y = Concat<axis=1>({', '.join(f'y{k}' for k in range(8))})",
        SMALL,
    ),
    "parts inside and outside a loop": (
        f"""{WIDENED}  u, v = Split<axis=1, num_outputs=2>(w)  p = MatMul(x, u)  first = ReduceMax<keepdims=0>(x, zero)
        last, y = Scan<num_scan_inputs=1, body=step (float[128] h, float[64] a) => (float[128] new, float[128] out) {{
            b = MatMul(h, v)  both = Concat<axis=0>(a, b)  new = Tanh(both)  out = Identity(new) }}>(first, p)""",
        {"q": BYTES, "s": SCALES, "zero": np.array([0])},
    ),
    "floats in both branches": (
        """top = ReduceMax<keepdims=0>(x)  positive = Cast<to=9>(top)
        y = If(positive) <then_branch=a () => (float[N,128] p) { p = MatMul(x, w) },
                          else_branch=b () => (float[N,128] n) { m = MatMul(x, w)  n = Neg(m) }>""",
        {"w": BYTES * SCALES},
    ),
}


def run(path, x):
    if path.suffix == ".xml":
        return CORE.compile_model(path, "CPU")([x])[0]
    onnx.checker.check_model(path, full_check=True)
    return onnxruntime.InferenceSession(path).run(None, {"x": x})[0]


@pytest.mark.parametrize(("name", "weights"), [("out.onnx", "out.onnx"), ("out.xml", "out.bin")])
@pytest.mark.parametrize("model", MODELS)
def test_a_file_is_about_as_large_as_its_source(model, name, weights, tmp_path):
    nodes, initializers = MODELS[model]
    source = saved(tmp_path, parsed(f"(float[N,128] x) => (float[N,128] y) {{ {nodes} }}", **initializers))
    of.save(of.load(source), tmp_path / name)
    assert (tmp_path / weights).stat().st_size < source.stat().st_size + 5000
    (expected,) = by_onnx_runtime(source, [X])
    np.testing.assert_allclose(run(tmp_path / name, X), expected, atol=2e-5, rtol=1e-5)


def test_what_a_runtime_could_round_otherwise_stays_folded(tmp_path):
    def model(x):
        t, f = (x.trace.constant(each) for each in (np.arange(128, dtype=np.float32)[:, None], np.abs(X[:1])))
        return x @ ops.floor(ops.exp(ops.log(t * f + 1)))

    of.save(of.trace(model, of.TensorType("float32", ("N", 128))), tmp_path / "out.onnx")
    assert [node.op_type for node in onnx.load(tmp_path / "out.onnx").graph.node] == ["MatMul"]


def test_a_saved_loop_is_read_back_as_a_layer(tmp_path):
    def model(x):
        # Exporters give a loop one step where it would have none.
        padded = ops.pad(x, [(0, 1 // (x.shape[0] + 1)), (0, 0), (0, 0)])
        first = ops.zeros(x.shape[1:], dtype="float32", like=x)
        return ops.scan(lambda h, x: (ops.tanh(x + h @ (BYTES * SCALES)),) * 2, first, padded)[1][: x.shape[0]]

    graph = of.trace(model, of.TensorType("float32", ("T", "B", 128)))
    of.save(graph, tmp_path / "out.onnx")
    program = of.compile(of.load(tmp_path / "out.onnx"))
    assert "recurrent" in [node.op for node in program.graph.walk()]
    for x in (X[:, None], X[:0, None]):
        np.testing.assert_allclose(program(x)[0], run(tmp_path / "out.onnx", x), atol=1e-5)
        np.testing.assert_allclose(program(x)[0], of.compile(graph)(x)[0], atol=1e-5)
