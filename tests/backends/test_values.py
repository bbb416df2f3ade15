"""Values at which a runtime departs from NumPy: the result is right, or the call is refused."""

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.backends import onnx, openvino
from opforge.backends.common.lowering import lower
from opforge.backends.onnx.rules import ONNX
from opforge.backends.openvino.rules import OPENVINO
from opforge.ops.quantized.linear import quantize
from opforge.readers.formulas import extreme
from opforge.testing import assert_matches
from tests.backends.routes import PROGRAMS, ROUTES, runner, typed

BIG = 2**24 + 1


def check(function, route, *inputs):
    with np.errstate(all="ignore"):
        expected = function(*inputs)
    for symbolic in (False, True):
        assert_matches(runner(of.trace(function, *typed(*inputs, symbolic=symbolic)), route)(*inputs), expected)


def call(function, backend, *inputs):
    return of.compile(of.trace(function, *typed(*inputs, symbolic=True)), backend)(*inputs)


@pytest.mark.parametrize("backend", PROGRAMS)
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_beyond_float32_stay_exact(backend, dtype):
    def function(a, b, x):
        return (
            *(a + b, a - b, a * 3, -a, abs(a), a // b, a % b, a // 7, a % -7, a == BIG, a > b, ops.relu(a)),
            *(ops.clip(a, -3, BIG + 2), ops.where(x < 0.3, a, b) + 2, ops.pad(a, [(1, 2)], value=BIG)),
        )

    a = np.array([BIG, -BIG - 2, 2**29 + 1, 7, -7, 7, -7, 5, 5, BIG - 1], dtype)
    b = np.array([2**21 + 1, 3, 3, 2, 2, -2, -2, 0, -1, 1], dtype)
    check(function, backend, a, b, np.linspace(0, 1, 10, dtype=np.float32))


def test_onnx_runtime_wraps_integers_and_survives_dividing_the_lowest_by_minus_1():
    for dtype in ("int8", "uint16", "int32", "uint32", "int64", "uint64"):
        limits = np.iinfo(dtype)
        a, b = np.array([limits.min, limits.max, 100], dtype), np.array([-1, 3, 0]).astype(dtype)
        check(lambda a, b: (a // b, a % b, -a, a * b, ops.maximum(a, b), ops.where(a < b, a, b)), "onnxruntime", a, b)
    check(lambda a: (ops.sum(a, dtype="int32"),), "onnxruntime", np.array([2**31 - 1, 5], np.int32))


@pytest.mark.parametrize(
    ("backend", "function", "data", "reason"),
    [
        ("openvino", lambda x: of.reverse(x, 0), [1, 2**32 + 2], "input 'x' holds 4294967298"),
        ("openvino", lambda x: x * x, [1, 2**16], "multiply: it would cut the int64 result"),
        ("openvino", ops.sum, [2**24 - 1, 2], "sum: it would round"),
        ("openvino", ops.max, [BIG, 2], "max: it would round"),
        ("openvino", lambda x: x @ x, [2**12, 1], "matmul: it would round"),
        ("openvino", lambda x: x // 3, [2**30 + 1, 1], "floor_divide: it would round"),
        ("openvino", lambda x: ops.astype(x + 1, "uint8"), [300, 1], "astype: it would saturate"),
        ("openvino", lambda x: ops.astype(x, "int64"), np.float32([3e9, 1]), "astype: it would saturate or cut"),
        ("onnxruntime", ops.sum, [2**60, 1], "sum: it would round"),
    ],
)
def test_values_that_would_change_are_refused_and_others_are_not(backend, function, data, reason):
    data = np.asarray(data)
    program = of.compile(of.trace(function, *typed(data, symbolic=True)), backend)
    with pytest.raises(of.ModelError, match=reason):
        program(data)
    small = np.array([3, 2], data.dtype)
    assert_matches(program(small), [function(small)])


@pytest.mark.parametrize("backend", ["eager", "native", *PROGRAMS])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_have_no_negative_powers(backend, dtype):
    bad, good = np.array([2, -1], dtype), np.array([3, 0], dtype)
    run = ops.pow if backend == "eager" else of.compile(of.trace(ops.pow, *typed(good, good, symbolic=True)), backend)
    with pytest.raises(of.ArgumentError, match="pow: an integer cannot be raised to a negative power, got -1"):
        run(good, bad)
    assert np.ravel(run(bad, good)).tolist() == [8, 1]


def test_every_problem_is_listed_before_anything_runs():
    def function(x, pixels, ids):
        return x + 1, pixels * pixels, ids + 2**40, of.reverse(pixels, 0)

    graph = of.trace(function, *[of.TensorType(dtype, (3,)) for dtype in ("float64", "uint8", "int64")])
    assert onnx.unsupported(graph) == []
    problems = openvino.unsupported(graph)
    assert problems == [
        "input 'x': it does not compute in float64",
        "output 'output_0': it does not compute in float64",
        "add: it does not compute in float64",
        "multiply: it saturates uint8 arithmetic, where ours wraps",
        "add: it would cut the constant 1099511627776 to 32 bits",
    ]
    with pytest.raises(of.ModelError) as caught:
        of.compile(graph, "openvino")
    assert all(problem in str(caught.value) for problem in problems)


@pytest.mark.parametrize("module", [onnx, openvino])
def test_sizes_that_a_node_needs_must_be_known(module):
    assert "unknown rank" in module.unsupported(of.trace(ops.exp, of.TensorType("float32", None)))[0]
    types = [of.TensorType("float32", shape) for shape in ((2, 4, 3), (1, "G", 3), (1, "G", "H"))]
    graph = of.trace(lambda x, w_ih, w_hh: of.gru(x, None, w_ih, w_hh), *types)
    assert module.unsupported(graph) == ["gru: the hidden size must be known, got H"]
    image, filters = of.TensorType("float32", (1, 2, 5)), of.TensorType("float32", (3, 2, "K"))
    update = of.trace(ops.scatter_nd, image, of.TensorType("int64", ("K",)), of.TensorType("float32", (5,)))
    for graph in (of.trace(ops.conv, image, filters), update):
        assert ["must be known" in problem for problem in module.unsupported(graph)] == [True] * (module is openvino)


@pytest.mark.parametrize("backend", PROGRAMS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_nan_and_infinity(backend, dtype):
    def function(x):
        y = of.reverse(x, 1)
        return (
            *(ops.maximum(x, y), ops.minimum(x, y), ops.relu(x), ops.clip(x, 0, 1), ops.exp(x), ops.sign(x)),
            *(ops.max(x, 1), ops.min(x, 1), ops.argmax(x, 1), ops.argmin(x, 1), ops.softmax(x), ops.log_softmax(x)),
            *(ops.astype(x, "bool"), ops.isnan(x), ops.tanh(x), ops.sigmoid(x), ops.softplus(x), x // y, x % y),
            ops.max_pool(ops.expand_dims(x, 0), 2),
        )

    rows = [[1, np.nan, -2, 0], [-np.inf, -np.inf, 3, 3], [np.inf, 2, -0.5, 1], [np.nan, 4, 1.5, np.nan], [0, 1, 2, 3]]
    check(function, backend, np.array(rows, dtype))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("after_layer", [False, True])
def test_extremes_of_nothing_but_infinities(after_layer, route):
    def function(x, mask):
        y = x @ np.ones((3, 3), np.float32) + mask if after_layer else mask
        return ops.max(y, 1), ops.min(y, 1), ops.max(y[0]), ops.argmax(y, 1), ops.max_pool(y[None], 2, strides=1)

    top = np.finfo(np.float32).max
    mask = np.array([[-np.inf] * 3, [np.inf] * 3, [-top, -np.inf, -top], [top, np.inf, top], [1, -np.inf, 2]], "f")
    inputs = np.ones_like(mask), mask
    for symbolic in (False, True):
        run = runner(of.trace(function, *typed(*inputs, symbolic=symbolic)), route)
        assert_matches(run(*inputs), function(*inputs), exact=True)


@pytest.mark.parametrize("route", [*PROGRAMS, "xml", "onnx"])
@pytest.mark.parametrize("divisor", [41, 47, 55])
def test_exact_quotients_are_exact_where_it_shows(divisor, route):
    def function(x, d):
        return (
            *(ops.floor(x / divisor), ops.ceil(x / divisor), ops.round(x / (2 * divisor)), ops.floor(x / d)),
            *(ops.astype(x / divisor, "int32"), x / divisor >= 1, ops.floor(ops.transpose(x / divisor + 1))),
            *(ops.floor(x @ np.eye(8, dtype=np.float32) / divisor), ops.floor(ops.mean(ops.stack([x] * divisor), 0))),
            *ops.cond(d > 0, lambda: ops.floor(x / divisor), lambda: x),
            ops.floor(*ops.cond(d > 0, lambda: x / divisor, lambda: x)),
        )

    inputs = np.arange(-200, 200, dtype=np.float32).reshape(-1, 8) * divisor, np.array(divisor, np.float32)
    for symbolic in (False, True):
        results = runner(of.trace(function, *typed(*inputs, symbolic=symbolic)), route)(*inputs)
        for result, expected in zip(results, function(*inputs), strict=True):
            np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("route", ["openvino", "xml"])
def test_openvino_quantises_ties_to_even_and_nan_to_the_lowest_level(route):
    def function(x, scale):
        levels = quantize(x, scale, np.int8(1))
        return levels, ops.astype(levels, "float32")

    halves = np.append(np.arange(-260, 260, dtype=np.float32) / 2, np.float32([np.nan, np.inf]))
    run = runner(of.trace(function, *typed(halves, np.float32(1), symbolic=True)), route)
    expected = np.nan_to_num(np.rint(halves) + 1, nan=-128).clip(-128, 127)
    for scale in np.float32([41, 47, 55]):
        assert_matches(run(halves * scale, np.array(scale)), [expected.astype(np.int8), expected], exact=True)


@pytest.mark.parametrize("route", ROUTES)
def test_logarithms_of_small_activations(route):
    def function(x):
        return ops.log(ops.sigmoid(x)), ops.log(ops.sigmoid(x) / 2), ops.log(ops.softplus(x)), ops.log(abs(ops.silu(x)))

    check(function, route, np.array([-80, -30, -18, -5.5, -4.5, 1, 18], np.float32))


@pytest.mark.parametrize("route", [*PROGRAMS, "xml", "onnx"])
def test_softplus_is_never_negative(route):
    def function(x):
        # Only after a layer do the nodes of the second stay as they are written.
        return ops.softplus(x), ops.log(1 + ops.exp(x @ np.eye(2, dtype=np.float32)))

    x = np.linspace(-100, 0, 20_000, dtype=np.float32).reshape(-1, 2)
    for y in runner(of.trace(function, *typed(x, symbolic=True)), route)(x):
        assert y.min() >= 0
        np.testing.assert_allclose(y, np.logaddexp(0, x.astype(np.float64)), rtol=0, atol=5e-7)


def test_mish_that_is_spelled_out_is_one_node_on_openvino():
    graph = of.trace(lambda x: ops.tanh(ops.softplus(x)) * x, of.TensorType("float32", ("N",)))
    assert [call.op_type for call in lower(graph, OPENVINO).calls] == ["Mish"]


@pytest.mark.parametrize("route", [*PROGRAMS, "xml", "onnx"])
def test_floats_are_divided_with_an_exact_remainder(route):
    def function(a, b):
        return [(a // divisor, a % divisor) for divisor in (b, 0.1, -0.3, 2 * np.pi, 0.25)]

    random = np.random.default_rng(0)
    b = (random.standard_normal(6000) * 10.0 ** random.integers(-1, 3, 6000)).astype(np.float32)
    near_multiples = np.float32([*np.arange(-1000, 1000) * 0.1, *np.arange(2000) * b[2000:4000]])
    a = np.append(near_multiples, (random.uniform(-1, 1, 2000) * 2.0 ** random.integers(-9, 22, 2000)).astype("f"))
    quotients, remainders = map(np.stack, zip(*function(a, b), strict=True))
    for symbolic in (False, True):
        graph = of.trace(lambda a, b: [y for pair in function(a, b) for y in pair], *typed(a, b, symbolic=symbolic))
        results = np.stack(runner(graph, route)(a, b))
        np.testing.assert_array_equal(results[1::2], remainders)
        # Past 2**22, a quotient's last bits are the runtime's.
        np.testing.assert_allclose(results[::2], quotients, rtol=2.0**-22)


@pytest.mark.parametrize("route", ROUTES)
def test_choosing_between_bools(route):
    def function(counts, x):
        flags = ops.astype(counts, "bool")
        return ops.where(flags, flags, flags), ops.where(flags, x > 0, ~flags)

    check(function, route, np.array([0, 2, 1, 0]), np.array([1, 1, -1, -1], np.float32))


def test_other_divisions_and_sigmoids_stay_single_nodes():
    graph = of.trace(lambda x: ops.sigmoid(x / 41), of.TensorType("float32", ("N",)))
    for target in (ONNX, OPENVINO):
        assert [call.op_type[:3] for call in lower(graph, target).calls] == ["Div", "Sig"]


@pytest.mark.parametrize("backend", PROGRAMS)
def test_reductions_and_products_over_a_computed_empty_axis(backend):
    def function(x):
        none = x[:, 3:]
        return ops.sum(none, 1), ops.prod(none, 1), ops.mean(none, 1), none @ none.T, none @ none[0], none[0] @ none[1]

    check(function, backend, np.ones((2, 3), np.float32))


@pytest.mark.parametrize("backend", PROGRAMS)
@pytest.mark.parametrize("index", [3, -4, 2**31 - 1, 2**32])
def test_indices_out_of_range(backend, index):
    x, indices = np.ones((3, 2), np.float32), np.array([0, index])
    for function in (
        ops.gather,
        lambda x, indices: ops.scatter_add(x, indices, x[:2]),
        lambda x, indices: ops.gather_nd(x, indices[:, None]),
        lambda x, indices: ops.scatter_nd(x, indices[:, None], x[:2]),
    ):
        with pytest.raises(of.OpforgeError, match=f"index {index} is outside axis 0"):
            call(function, backend, x, indices)


@pytest.mark.parametrize("route", ["xml", "onnx"])
def test_an_index_out_of_range_fails_a_call_of_a_file(route):
    x, good = np.arange(6, dtype=np.float32).reshape(3, 2), np.array([2, -3])
    for function in (
        ops.gather,
        lambda x, indices: ops.scatter_add(x, indices, x[:2]),
        lambda x, indices: ops.gather_nd(x, indices[:, None]),
        lambda x, indices: ops.scatter_nd(x, indices[:, None], x[:2]),
    ):
        for symbolic in (False, True):
            run = runner(of.trace(function, *typed(x, good, symbolic=symbolic)), route)
            for index in (3, -4, 2**31 - 1):
                with pytest.raises(Exception, match=r"indice|index"):
                    run(x, np.array([0, index]))
                assert_matches(run(x, good), [function(x, good)])
    run = runner(of.trace(lambda x: ops.gather(x, good), *typed(x, symbolic=True)), route)
    assert_matches(run(x), [x[good]])
    with pytest.raises(Exception, match=r"indice|index"):
        run(x[:2])


@pytest.mark.parametrize("backend", PROGRAMS)
def test_repeated_indices_accumulate(backend):
    indices = np.arange(20_000) % 3 - 1
    check(
        lambda *inputs: (ops.scatter_add(*inputs),), backend, np.zeros((3, 8), "f"), indices, np.ones((20_000, 8), "f")
    )


@pytest.mark.parametrize("backend", PROGRAMS)
def test_sizes_that_are_data(backend):
    def function(x, shape, count):
        return of.reshape(x, shape), ops.arange(ops.to_dim(count), like=x) + x.shape[0]

    x = np.ones((2, 3), np.float32)
    program = of.compile(of.trace(function, *typed(x, np.array([3, 2]), np.array(1))), backend)
    for shape, count in (([3, 2], 4), ([0, -1], 0)):
        assert_matches(program(x, shape, count), function(x, np.array(shape), np.array(count)))
    for shape, count in (([0, 2], 1), ([4, -1], 1), ([-2, 3], 1), ([3, 2], -1)):
        with pytest.raises(of.ShapeError):
            program(x, shape, count)


@pytest.mark.parametrize("backend", PROGRAMS)
def test_slices_with_symbolic_bounds(backend):
    def function(x, y):
        n = y.shape[0]
        return x[n:], x[:-n], x[n::-2], x[-n::-1], x[: n - 4 : -1], x[(n - 5) // 2 :], x[-(2**40) : 2**40]

    program = of.compile(of.trace(function, *[of.TensorType("float32", (name,)) for name in "TN"]), backend)
    for n in (1, 3, 9):
        x, y = np.arange(5, dtype=np.float32), np.ones(n, np.float32)
        assert_matches(program(x, y), function(x, y))


def test_the_largest_of_int64_lengths_reaches_openvino():
    graph = of.trace(lambda n: extreme(n, [0], False, largest=True), of.TensorType("int64", ("B",)))
    for route in ("openvino", "xml"):
        assert runner(graph, route)(np.array([3, -9, 7]))[0] == 7


@pytest.mark.parametrize("route", [route for route in ROUTES if route != "onnx in openvino"])
@pytest.mark.parametrize("before", [lambda y: y / ops.abs(y), lambda y: ops.max_pool(y, 2, strides=1)])
def test_a_transposed_convolution_reads_only_its_own_channels(before, route):
    x, w = np.random.default_rng(0).standard_normal((2, 3, 3, 6), np.float32)

    def function(x):
        return [ops.conv_transpose(before(ops.avg_pool(x, 2, strides=1)), w, strides=2, output_padding=1)]

    assert_matches(runner(of.trace(function, *typed(x, symbolic=False)), route)(x), function(x))
