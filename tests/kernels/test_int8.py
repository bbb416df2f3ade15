"""Products with int8 weights, for each kind of instruction, and the option of `of.compile`."""

import sys

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.core.kinds import type_of
from opforge.core.threads import using_threads
from opforge.kernels.cpu.recurrent import sharing
from opforge.kernels.cpu.runtime import processor
from opforge.ops.recurrent.cells import GRU_CELL, LSTM_CELL
from opforge.ops.recurrent.quantized import Int8, rounded
from opforge.ops.recurrent.samples import random_operands
from tests.kernels.guarded import guarded, guarded_kernels, patched

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="guard pages need mprotect")
HOST = processor.vector_unit()
WAYS = {(HOST, processor.byte_products(HOST)), (processor.UNITS["neon"], "plain")}
if processor.host().has("avx2"):
    WAYS.add((processor.UNITS["avx2"], "pairs"))


@pytest.fixture(params=sorted(WAYS), ids=lambda way: way[1])
def levels(request):
    """Runs the test with these instructions. It gives the steps between the least and the greatest factor."""
    unit, way = request.param
    with patched(vector_unit=lambda: unit, byte_products=lambda _: way), guarded_kernels(True):
        yield 255 if way == "vnni" else 127


def product(x, weights, scales):
    """x @ weights.T, through a ReLU layer that has no recurrence."""
    w_ih, w_hh = (Int8(guarded(w[None], True), scales[None]) for w in (weights, np.zeros([len(weights)] * 2, np.int8)))
    return of.rnn(x[:, None], None, w_ih, w_hh, activation="relu")[0][:, 0]


@pytest.mark.arm
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 70, 9), (4, 3, 70), (13, 131, 45), (7, 4500, 33)])
def test_whole_numbers_are_multiplied_exactly_and_extremes_do_not_saturate(levels, rows, depth, columns):
    random = np.random.default_rng(0)
    x = random.integers(-20, levels - 20, (rows, depth)).astype(np.float32)
    # Every block of the depth then has the scale 1.
    x[:, ::3], x[:, 1::3] = -20, levels - 20
    weights = random.integers(-127, 128, (columns, depth), dtype=np.int8)
    x[0], weights[0] = levels, 127
    scales = random.random(columns, np.float32)
    expected = np.maximum(x.astype(np.float64) @ weights.T * scales, 0)
    np.testing.assert_allclose(product(x, weights, scales), expected, rtol=1e-6, atol=1e-4 * depth)


@pytest.mark.arm
def test_rows_that_are_zero_tiny_huge_or_not_finite(levels):
    x = np.ones((6, 40), np.float32) * np.array([0, 1e-30, 1e30, 1, 1, 1], np.float32)[:, None]
    x[3, 39], x[4, 0] = np.nan, np.inf
    y = product(x, np.ones((2, 40), np.int8), np.ones(2, np.float32))[:, 0]
    np.testing.assert_allclose(y[[0, 1, 2, 5]], [0, 4e-29, 4e31, 40], rtol=1e-6)
    assert not np.isfinite(y[3:5]).any()


@pytest.mark.arm
@pytest.mark.parametrize(("depth", "columns"), [(2, 9), (37, 70), (4500, 33)])
@pytest.mark.parametrize("sizes", [[1e3], [-30], [3e9], [1e6, -1e4, 100], [1e3] * 12], ids=str)
@pytest.mark.parametrize("unit", [1, 1e-6])
def test_outliers_do_not_round_the_rest_away(levels, depth, columns, sizes, unit):
    random, sizes = np.random.default_rng(0), sizes[: depth // 2]
    x = random.uniform(-1, 1, (7, depth)).astype(np.float32)
    weights, scales = random.integers(-127, 128, (columns, depth), dtype=np.int8), random.random(columns, np.float32)
    # The last features of every other row are large. Half of the columns do not read them.
    x[::2, -len(sizes) :], weights[::2, -len(sizes) :] = sizes, 0
    x *= np.float32(unit)
    exact = x.astype(np.float64) @ weights.T * scales
    # Five deviations of the rounding of a row within [-1, 1].
    allowed = 5 * unit * 2 / levels / 12**0.5 * np.linalg.norm(weights * scales[:, None], axis=1)
    error = np.abs(product(x, weights, scales) - np.maximum(exact, 0))
    assert (error <= allowed + 1e-6 * (np.abs(x) @ np.abs(weights.T) * scales)).all()


def test_a_row_with_outliers_changes_no_other():
    random = np.random.default_rng(0)
    x, weights = random.standard_normal((9, 40), np.float32), random.integers(-127, 128, (20, 40), dtype=np.int8)
    expected = product(x, weights, np.ones(20, np.float32))
    x[4, 7] = 1000
    np.testing.assert_equal(np.delete(product(x, weights, np.ones(20, np.float32)), 4, 0), np.delete(expected, 4, 0))


@pytest.mark.parametrize("where", ["input", "state"])
@pytest.mark.parametrize("transposed", [False, True])
def test_an_outlier_in_a_cell_of_your_own(where, transposed):
    random = np.random.default_rng(0)
    x, h = random.standard_normal((4, 6, 32), np.float32), np.zeros((4, 32), np.float32)
    w = random.uniform(-0.17, 0.17, (2, 32, 32)).astype(np.float32)
    (x if where == "input" else h)[..., 0] = 1000
    # The weights of that feature are 0, in a row that has a scale like the others.
    w[:, 0, :16] = 0
    weights = [np.ascontiguousarray(part.T) if transposed else part for part in w]

    def step(x, h, weights):
        u, v = [part.T if transposed else part for part in weights]
        y = ops.tanh(x @ u + h @ v)[:, :16]
        return y, ops.concat([h[:, :16], y], 1)

    graph = of.trace(lambda x, h: of.recurrent(step, x, None, h, weights)[0], *map(type_of, (x, h)))
    assert 0 < np.abs(of.compile(graph, int8=True)(x, h)[0] - of.compile(graph)(x, h)[0]).max() < 0.04


@pytest.mark.parametrize("where", ["input", "state"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_feature_with_tiny_weights_in_a_cell_of_your_own(where, transposed):
    random = np.random.default_rng(0)
    x, h = random.standard_normal((4, 6, 32), np.float32), np.zeros((4, 32), np.float32)
    w = random.uniform(-0.17, 0.17, (64, 16)).astype(np.float32)
    (x if where == "input" else h)[..., 2] = 1000
    w[2 if where == "input" else 34] /= 1000
    # One unit's weights are tiny too, and its result is scaled up.
    gain = np.where(np.arange(16) == 5, 1000, 1).astype(np.float32)
    w /= gain

    def step(x, h, weights):
        matrix = weights[0].T if transposed else weights[0]
        y = ops.tanh((x @ matrix[:32] + h @ matrix[32:]) * gain)
        return y, ops.concat([h[:, :16], y], 1)

    weights = [np.ascontiguousarray(w.T) if transposed else w]
    graph = of.trace(lambda x, h: of.recurrent(step, x, None, h, weights)[0], *map(type_of, (x, h)))
    assert 0 < np.abs(of.compile(graph, int8=True)(x, h)[0] - of.compile(graph)(x, h)[0]).max() < 0.04


@pytest.mark.parametrize("size", [1, 1000])
def test_only_a_matrix_with_a_tiny_column_gets_column_scales(size):
    x, lengths, w_ih, *rest = random_operands(GRU_CELL, [6, 2, 0, 5], 6, 37, 70)[:6]
    x[..., 3], w_ih[..., 3], w_ih[..., 4] = size, w_ih[..., 3] / size, 0
    graph = of.trace(lambda x: of.gru(x, lengths, w_ih, *rest)[0], type_of(x))
    program = of.compile(graph, int8=True)
    assert 0 < np.abs(program(x)[0] - of.compile(graph)(x)[0]).max() < 0.04
    (layer,) = [node for node in program.graph.nodes if node.op == "int8_layer"]
    assert [name for name in layer.attrs["given"] if "column" in name] == ["w_ih column scales"] * (size > 1)


@pytest.mark.parametrize("members", [2, 5])
def test_sharing_the_units_changes_nothing(members):
    x, lengths, w_ih, w_hh, *rest = random_operands(LSTM_CELL, [6, 2, 0, 5], 6, 37, 70)
    x[0, ::2, 3] = 50
    arguments = x, lengths, rounded(w_ih), rounded(w_hh), *rest
    with using_threads(1):
        expected = of.lstm(*arguments)
    with patched(choose=lambda *_: sharing.Sharing(1, 1, members)), guarded_kernels(True), using_threads(3):
        np.testing.assert_equal(of.lstm(*arguments), expected)


@pytest.mark.parametrize("reset_after", [True, False])
def test_compiled_graphs(reset_after):
    x, lengths, *weights = random_operands(GRU_CELL, [6, 2, 0, 5], 6, 37, 70)[:6]
    types = of.TensorType("float32", ("B", "T", 37)), of.TensorType("int64", ("B",))
    graph = of.trace(lambda x, lengths: of.gru(x, lengths, *weights, reset_after=reset_after), *types)
    program = of.compile(graph, int8=True)
    for actual, expected in zip(program(x, lengths), of.compile(graph)(x, lengths), strict=True):
        assert 0 < np.abs(actual - expected).max() < 0.04
    constants = [value.constant for node in program.graph.nodes for value in node.inputs if value.constant is not None]
    assert sum(data.nbytes for data in constants) < 0.3 * sum(weight.nbytes for weight in weights)
    with pytest.raises(of.LengthError, match="row 0"):
        program(x, lengths + 1)


def test_the_option_is_never_ignored_silently():
    graph = of.trace(lambda x: x + 1, of.TensorType("float32", (2,)))
    with pytest.warns(UserWarning, match="int8=True changed nothing"):
        of.compile(graph, int8=True)
    with pytest.raises(of.ArgumentError, match="needs the 'native' backend"):
        of.compile(graph, "openvino", int8=True)
