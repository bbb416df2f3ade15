"""What the node tests leave out, against ONNX Runtime: old opsets, symbolic and run-time sizes, and edge cases."""

import itertools

import numpy as np
import pytest

import opforge as of
from opforge.ops.sampling import ints, values
from tests.readers.onnx.building import BACKENDS, assert_runs_like_onnx_runtime, load, parsed, saved

IMAGE = "(float[N, 4, H, W] x) => (y)"
IMAGES = [[values(2, 4, 7, 8)], [values(1, 4, 6, 5)]]
WEIGHTS = {"w": values(4, 2, 3, 2), "b": values(4), "positive": values(4, low=0.5), "matrix": values(5, 4)}


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, "y = Slice<starts=[1, -3], ends=[3, 1000], axes=[1, 3]>(x)"),
        (9, "y = Pad<pads=[0, 0, 1, -1, 0, 1, -2, 2], value=1.5>(x)"),
        (9, 'y = Pad<pads=[0, 0, 2, -1, 0, 0, 1, 2], mode="reflect">(x)'),
        (9, "y = Clip<min=-0.5>(x)"),
        (9, "t = Unsqueeze<axes=[0, 3]>(x) y = Squeeze<axes=[3]>(t)"),
        (9, "t, y = Split<axis=1, split=[1, 3]>(x)"),
        (9, "y, t = TopK<k=3, axis=2>(x)"),
        (9, "y = BatchNormalization<epsilon=0.1>(x, b, b, b, positive)"),
        (11, "y = Softmax(x)"),
        (11, "y = LogSoftmax<axis=2>(x)"),
        (11, "y = ReduceSum<axes=[0, -1], keepdims=0>(x)"),
        (11, "y = ReduceLogSumExp<axes=[2]>(x)"),
        (11, 'y = Conv<group=2, auto_pad="SAME_LOWER", strides=[2, 3]>(x, w, b)'),
        (11, "y = Conv<group=2, pads=[0, 1, 2, 0], dilations=[2, 1]>(x, w)"),
        (11, 'y = ConvTranspose<group=2, auto_pad="SAME_UPPER", strides=[2, 2]>(x, w, b)'),
        (11, "y = ConvTranspose<group=2, pads=[1, 0, 0, 1], dilations=[2, 1]>(x, w, b)"),
        (12, "y = MaxPool<kernel_shape=[3, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)"),
        (19, "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)"),
        (19, 'y = AveragePool<kernel_shape=[3, 2], strides=[2, 2], auto_pad="SAME_UPPER">(x)'),
        (13, "t = GlobalMaxPool(x) f = Flatten(t) y = Gemm<transB=1, alpha=2.0>(f, matrix)"),
        (18, "t, y = Split<axis=2, num_outputs=2>(x)"),
        (20, "y = InstanceNormalization(x, b, positive)"),
        (20, "t, y = TopK<axis=1, largest=0>(x, two)"),
        (20, "y = Tile(x, repeats)"),
    ],
)
def test_on_symbolic_sizes(tmp_path, opset, body):
    constants = WEIGHTS | {"two": ints([2]), "repeats": ints([2, 1, 1, 3])}
    graph = assert_runs_like_onnx_runtime(
        saved(tmp_path, parsed(f"{IMAGE} {{ {body} }}", opset, **constants)), *IMAGES, backends=BACKENDS
    )
    assert all(source.producer is None for source, _ in graph.sources.values())


@pytest.mark.parametrize("step", [1, 2, -1, -2])
def test_slice_bounds_as_constants_and_at_run_time(tmp_path, step):
    bounds = [-(2**63), -9, -5, -1, 0, 2, 5, 9]
    pairs = list(itertools.product(bounds, [*bounds, 2**31 - 1, 2**63 - 1]))
    x, fixed = values(5), {"axes": ints([0]), "steps": ints([step])}
    text = "(float[N] x, int64[1] start, int64[1] end) => (y) { y = Slice(x, start, end, axes, steps) }"
    cases = [[x, ints([start]), ints([end])] for start, end in pairs]
    assert_runs_like_onnx_runtime(saved(tmp_path, parsed(text, **fixed)), *cases)

    names = [f"y{index}" for index in range(len(pairs))]
    body = " ".join(f"{y} = Slice(x, {y}_start, {y}_end, axes, steps)" for y in names)
    for y, (start, end) in zip(names, pairs, strict=True):
        fixed |= {f"{y}_start": ints([start]), f"{y}_end": ints([end])}
    model = parsed(f"(float[N] x) => ({', '.join(names)}) {{ {body} }}", **fixed)
    assert_runs_like_onnx_runtime(saved(tmp_path, model), [x], [values(1)])


def test_squeeze_with_an_empty_list_of_axes(tmp_path):
    model = parsed("(float[1, 3, 1] x) => (y) { y = Squeeze(x, axes) }", axes=np.zeros(0, np.int64))
    assert_runs_like_onnx_runtime(saved(tmp_path, model), [values(1, 3, 1)])


def test_integer_division_rounds_towards_zero(tmp_path):
    text = "(int32[N] a, int32[N] b) => (q, r, f) { q = Div(a, b) r = Mod(a, b) f = Mod<fmod=1>(a, b) }"
    a, b = ints(list(itertools.product([-7, -6, 0, 6, 7], [-3, -1, 2, 3])), "int32").T
    assert_runs_like_onnx_runtime(saved(tmp_path, parsed(text)), [a.copy(), b.copy()], backends=BACKENDS)


def test_a_size_that_may_be_negative_is_divided_towards_zero(tmp_path):
    text = "(float[N] x) => (y) { n = Shape(x) less = Sub(n, five) y = Div(less, two) }"
    path = saved(tmp_path, parsed(text, five=ints(5), two=ints(2)))
    graph = assert_runs_like_onnx_runtime(path, *[[values(size)] for size in (0, 2, 4, 8)])
    assert [node.op for node in graph.nodes] == ["from_dims"]


def test_shape_arithmetic_folds_into_dims(tmp_path):
    text = """(float[B, T, 6] x) => (y, steps, ones) {
        shape = Shape(x)
        b = Gather(shape, zero)
        t = Gather(shape, one)
        rows = Mul(b, t)
        first = Unsqueeze(rows, axes)
        target = Concat<axis=0>(first, rest)
        y = Reshape(x, target)
        steps = Range(zero, t, one)
        ones = ConstantOfShape<value=float[1] {1}>(shape)
    }"""
    path = saved(tmp_path, parsed(text, zero=ints(0), one=ints(1), axes=ints([0]), rest=ints([2, -1])))
    graph = assert_runs_like_onnx_runtime(path, [values(2, 5, 6)], backends=BACKENDS)
    assert [value.shape for value in graph.outputs] == [("B*T", 2, 3), ("T",), ("B", "T", 6)]


def test_a_size_from_data_does_not_hide_the_sizes_beside_it(tmp_path):
    text = "(float[1, 3] x, int64[1] n) => (y, z) { s = Concat<axis=0>(n, three) y = Expand(x, s) z = Reshape(y, s) }"
    path = saved(tmp_path, parsed(text, three=ints([3])))
    graph = assert_runs_like_onnx_runtime(path, [values(1, 3), ints([4])], backends=BACKENDS)
    assert [value.shape[1] for value in graph.outputs] == [3, 3]


def test_top_k_keeps_the_order_of_equal_elements(tmp_path):
    path = saved(tmp_path, parsed("(int64[N] x) => (y, i) { n = Shape(x) y, i = TopK(x, n) }"))
    assert_runs_like_onnx_runtime(path, [ints([2, 5, 2, 0, 5, 2])], backends=BACKENDS)


def test_integer_powers(tmp_path):
    graph = load(tmp_path, "(int64[N] a, int64[N] b) => (y) { y = Pow(a, b) }")
    assert of.compile(graph)([2, -1, -1, 1, 3], [-1, -3, -2, -5, 3])[0].tolist() == [0, -1, 1, 1, 27]


@pytest.mark.parametrize("slope", [0.25, 1.0, 0.0, -0.5, 2.0])
def test_prelu_with_constant_slopes(tmp_path, slope):
    path = saved(tmp_path, parsed("(float[N] x) => (y) { y = PRelu(x, slope) }", slope=np.float32([slope])))
    assert_runs_like_onnx_runtime(path, [np.float32([-2, 0, 3, np.inf, np.nan])])


@pytest.mark.parametrize("dtype", ["float", "int32"])
@pytest.mark.parametrize("operator", ["ReduceMax", "ReduceMin"])
def test_extremes_of_an_axis_that_turns_out_empty(tmp_path, operator, dtype):
    text = f"({dtype}[N, M] x) => (y, z) {{ y = {operator}(x) z = {operator}<keepdims=0>(x, first) }}"
    cases = [[values(*shape, dtype=dtype.replace("float", "float32"))] for shape in ((2, 3), (0, 3), (1, 3), (2, 0))]
    assert_runs_like_onnx_runtime(saved(tmp_path, parsed(text, first=ints([0]))), *cases, backends=BACKENDS)


def test_log_sum_exp_of_an_axis_that_turns_out_empty(tmp_path):
    path = saved(tmp_path, parsed("(float[N, 3] x) => (y) { y = ReduceLogSumExp<axes=[0]>(x) }", 13))
    assert_runs_like_onnx_runtime(path, [values(2, 3)], [values(0, 3)], backends=BACKENDS)


@pytest.mark.parametrize("bounds", [(0, 1, 0.01), (-0.3, 0.3, 0.1), (-1e-8, 1, 0.25), (1, 0, -0.1), (5, 1, 1)])
def test_a_range_of_floats_is_counted_in_float64(tmp_path, bounds):
    scalars = [np.array(bound, np.float32) for bound in bounds]
    at_run_time = parsed("(float a, float b, float c) => (y) { y = Range(a, b, c) }")
    assert_runs_like_onnx_runtime(saved(tmp_path, at_run_time), scalars, backends=("native", "onnxruntime"))
    constant = parsed("() => (y) { y = Range(a, b, c) }", **dict(zip("abc", scalars, strict=True)))
    assert_runs_like_onnx_runtime(saved(tmp_path, constant), [], backends=BACKENDS)


@pytest.mark.parametrize(("start", "step"), [(0, 0.5), (1, 3)])
def test_a_range_of_floats_up_to_a_size_runs_on_every_backend(tmp_path, start, step):
    text = "(float[N] x) => (y) { n = Size(x) limit = Cast<to=1>(n) y = Range(start, limit, step) }"
    path = saved(tmp_path, parsed(text, start=np.float32(start), step=np.float32(step)))
    assert_runs_like_onnx_runtime(path, [values(7)], [values(8)], backends=BACKENDS)


def test_batch_normalization_of_a_vector(tmp_path):
    text = "(float[N] x) => (y) { y = BatchNormalization(x, a, b, b, a) }"
    path = saved(tmp_path, parsed(text, a=np.float32([2]), b=np.float32([-1])))
    assert_runs_like_onnx_runtime(path, [values(4)], backends=BACKENDS)


def test_a_mean_in_half_precision_does_not_overflow(tmp_path):
    path = saved(tmp_path, parsed("(float16[N] x) => (y) { y = Mean(x, x) }"))
    assert_runs_like_onnx_runtime(path, [np.float16([60000, 1])])


@pytest.mark.parametrize("reduction", ["mul", "min", "max"])
def test_scatters_reduce_the_updates_of_a_place(tmp_path, reduction):
    text = f"""(float[4, 3, 2] x, int64[N, 2] i, float[N, 2] u) => (y) {{
        y = ScatterND<reduction="{reduction}">(x, i, u) }}"""
    random = np.random.default_rng(0)
    cases = [[values(4, 3, 2), random.integers(-2, 2, (count, 2)), values(count, 2)] for count in (0, 1, 70)]
    graph = assert_runs_like_onnx_runtime(saved(tmp_path, parsed(text)), *cases, backends=BACKENDS)
    with pytest.raises(of.BoundsError):
        of.compile(graph)(values(4, 3, 2), ints([[0, 3]]), values(1, 2))


@pytest.mark.parametrize("align_corners", [0, 1])
def test_a_spatial_transformer_on_every_backend(tmp_path, align_corners):
    text = f"""(float[N, 2, H, W] x, float[N, 2, 3] theta) => (y) {{
        size = Shape(x) grid = AffineGrid<align_corners={align_corners}>(theta, size)
        y = GridSample<align_corners={align_corners}>(x, grid) }}"""
    cases = [[values(rows, 2, 3, width), values(rows, 2, 3) / 2] for rows, width in ((2, 5), (1, 2))]
    assert_runs_like_onnx_runtime(saved(tmp_path, parsed(text)), *cases, backends=BACKENDS)
