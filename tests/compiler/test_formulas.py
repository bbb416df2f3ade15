"""The formulas against NumPy and PyTorch, traced with a symbolic batch, and the draws by their statistics."""

import itertools
import math

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.compiler.formulas import convolution, draws, indexing, linalg
from opforge.core.replay import replay
from opforge.core.tape import linearize
from opforge.transforms.refusals import Unfusable

torch = pytest.importorskip("torch")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def traced(function, *batched):
    """`function`, through a graph in which the first axis of these arguments is a symbol."""

    def run(*arrays):
        shapes = [("B", *x.shape[1:]) if i in batched else x.shape for i, x in enumerate(arrays)]
        graph = of.trace(function, *[of.TensorType(x.dtype, shape) for x, shape in zip(arrays, shapes, strict=True)])
        with np.errstate(all="ignore"):
            return replay(graph, arrays)

    return run


def gradients_of(function):
    """The gradients of the sum of the sines of the results."""

    def gradients(*inputs):
        results, pullback = linearize(function, inputs, [True] * len(inputs))
        return pullback([ops.cos(y) for y in results])

    return gradients


def torch_gradients_of(function):
    def gradients(*inputs):
        return torch.autograd.grad(sum(y.sin().sum() for y in function(*inputs)), inputs, create_graph=True)

    return gradients


def compare(ours, theirs, arrays, batched=(0,), orders=3):
    for _ in range(orders):
        expected = theirs(*[torch.tensor(x, requires_grad=True) for x in arrays])
        for found, wanted in zip(traced(ours, *batched)(*arrays), expected, strict=True):
            np.testing.assert_allclose(found, wanted.detach().numpy(), rtol=1e-8, atol=1e-10, strict=True)
        ours, theirs = gradients_of(ours), torch_gradients_of(theirs)


def well_conditioned(*shape):
    """Far from singular, but with rows that must be swapped."""
    a = (0.3 * normal(*shape) / math.sqrt(shape[-1]) + np.eye(shape[-1])).reshape(-1, *shape[-2:])
    rng = np.random.default_rng(1)
    return np.stack([rng.permutation(matrix) for matrix in a]).reshape(shape)


@pytest.mark.parametrize("order", [1, 2, 3, 5])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        pytest.param(lambda a: linalg.inverse(a)[:1], lambda a: [torch.linalg.inv(a)], id="inverse"),
        pytest.param(lambda a: [linalg.determinant(a)], lambda a: [torch.linalg.det(a)], id="determinant"),
        pytest.param(linalg.slogdet, lambda a: torch.linalg.slogdet(a), id="slogdet"),
    ],
)
def test_functions_of_a_matrix_and_two_derivatives(ours, theirs, order):
    compare(ours, theirs, [well_conditioned(3, 2, order, order)])


@pytest.mark.parametrize("order", [1, 2, 4])
@pytest.mark.parametrize(
    ("of_a", "of_b", "batched"), [((3,), (3,), (0, 1)), ((), (5,), (1,)), ((3, 1), (5,), (0,)), ((1,), (1,), ())]
)
def test_solves_broadcast(order, of_a, of_b, batched):
    arrays = [well_conditioned(*of_a, order, order), normal(*of_b, order, 2)]
    compare(lambda a, b: linalg.solve(a, b)[:1], lambda a, b: [torch.linalg.solve(a, b)], arrays, batched)


@pytest.mark.parametrize("order", [1, 2, 4])
def test_cholesky_reads_one_triangle_and_has_a_symmetric_gradient(order):
    root = well_conditioned(3, order, order)
    a = root @ root.swapaxes(1, 2)
    a[:, *np.triu_indices(order, 1)] = np.nan
    compare(lambda a: linalg.cholesky(a)[:1], lambda a: [torch.linalg.cholesky(a)], [a])


@pytest.mark.parametrize("order", [1, 4])
@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("unit", [False, True])
def test_triangular_solves(order, upper, unit):
    compare(
        lambda a, b: [linalg.solve_triangular(a, b, upper=upper, unit=unit)],
        lambda a, b: [torch.linalg.solve_triangular(a, b, upper=upper, unitriangular=unit)],
        [0.3 * normal(3, order, order) + 2 * np.eye(order), normal(order, 2)],
    )


@pytest.mark.parametrize("order", [2, 7, 16])
@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e25])
def test_solves_are_as_accurate_as_lapacks(order, scale):
    a, b = (scale * normal(200, order, order)).astype("float32"), normal(200, order, 1, seed=1).astype("float32")
    x, is_regular = traced(linalg.solve, 0, 1)(a, b)
    theirs = torch.linalg.solve(torch.tensor(a), torch.tensor(b)).numpy()

    def backward_error(x):
        exact, x = a.astype("float64"), x.astype("float64")
        return (abs(exact @ x - b).max((1, 2)) / (abs(exact) @ abs(x)).max((1, 2))).mean()

    assert is_regular.all()
    assert x.dtype == "float32"
    assert backward_error(x) < 1.5 * backward_error(theirs)
    np.testing.assert_allclose(traced(linalg.slogdet, 0)(a)[1], np.linalg.slogdet(a.astype("float64"))[1], atol=2e-3)


def test_singular_matrices():
    a = np.array([np.eye(3), [[0, 1, 2], [0, 3, 5], [0, 7, 4]], [[1, 2, 4], [2, 4, 8], [1, 0, 1]], np.zeros((3, 3))])
    x, is_regular = traced(linalg.inverse, 0)(a)
    assert is_regular.tolist() == np.isfinite(x).all((1, 2)).tolist() == [True, False, False, False]
    np.testing.assert_array_equal(traced(linalg.slogdet, 0)(a), [[1, 0, 0, 0], [0, -np.inf, -np.inf, -np.inf]])
    cofactors = np.cross(np.roll(a, -1, 1), np.roll(a, -2, 1))
    (gradient,) = traced(gradients_of(lambda a: [linalg.determinant(a)]), 0)(a)
    np.testing.assert_allclose(gradient, cofactors * np.cos([1, 0, 0, 0])[:, None, None], atol=1e-14)
    assert traced(linalg.cholesky, 0)(np.array([np.eye(2), [[1, 2], [2, 1]]]))[1].tolist() == [True, False]


def by_permutations(a):
    """The determinant as a polynomial, so that PyTorch differentiates it exactly. Its own `det` divides."""
    orders = torch.tensor(list(itertools.permutations(range(a.shape[-1]))))
    signs = 1 - 2 * ((orders[:, :, None] > orders[:, None]).triu().sum((1, 2)) % 2)
    return [(signs * math.prod(a[:, torch.arange(a.shape[-1]), orders].unbind(-1))).sum(-1)]


@pytest.mark.parametrize("order", [2, 3, 4, 5, 6])
def test_three_derivatives_of_the_determinant_at_singular_matrices(order):
    """Of every rank, exactly or up to rounding, and with the first zero pivot in every place."""
    rng, columns = np.random.default_rng(0), np.arange(order)
    whole, rough = rng.integers(-1, 2, (2, order, order)) / 2, normal(2, order, order) / 2
    a = [x[0, :, :rank] @ x[1, :rank] for x in (whole, rough) for rank in range(order)]
    a += [rough[0] * np.where(columns == k, scale, 1) for k in columns for scale in (0, 1e-20)]
    a += [np.diag(1.0 * (columns >= k)) for k in columns]
    compare(lambda a: [linalg.determinant(a)], by_permutations, [np.stack(a)], orders=4)


def test_the_graph_grows_with_the_order_up_to_a_limit():
    def size(order):
        return len(of.trace(linalg.inverse, of.TensorType("float32", ("B", order, order))).nodes)

    assert size(16) < 2.5 * size(8)
    for order in (17, "N"):
        with pytest.raises(Unfusable, match=f"order {order}"):
            size(order)
    with pytest.raises(of.ShapeError, match="square"):
        linalg.determinant(normal(2, 3))
    with pytest.raises(of.ShapeError, match="2 rows"):
        linalg.solve(normal(2, 2), normal(3, 1))


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("count", [0, 1, 6])
@pytest.mark.parametrize("dtype", ["float32", "int32", "bool"])
def test_indexing_along_an_axis(axis, count, dtype):
    shape = [3, 4, 4]
    x = (2 * normal(*shape)).round().astype(dtype)
    shape[axis] = count
    indices, updates = np.random.default_rng(0).integers(0, 4, shape), (2 * normal(*shape)).round().astype(dtype)
    if dtype == "float32":
        x[0, 0, 0], x[1, 1, 1], updates[2, :1, :1] = np.nan, np.inf, np.nan

    def ours(x, i, u):
        return indexing.pick(x, i, axis), indexing.add_along(x, i, u, axis), indexing.put_along(x, i, u, axis)

    t, i, u = map(torch.tensor, (x, indices, updates))
    expected = t.gather(axis, i), t.scatter_add(axis, i, u), t.scatter(axis, i, u)
    for found, wanted in zip(traced(ours, 0, 1, 2)(x, indices, updates), expected, strict=True):
        np.testing.assert_array_equal(found, wanted.numpy(), strict=True)


def test_one_hot():
    (found,) = traced(lambda i: indexing.one_hot(i, 300, "float32"), 0)(np.array([[3], [255]], "uint8"))
    np.testing.assert_array_equal(found, np.eye(300, dtype="float32")[[[3], [255]]], strict=True)
    assert indexing.one_hot(np.array(1), 3, "bool").tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("stride", "padding", "dilation", "groups"), [(1, 0, 1, 1), (2, 3, 2, 2), (3, (2, 0), 1, 4), (1, (-1, 2), 1, 1)]
)
def test_convolutions_of_any_length(stride, padding, dilation, groups):
    keywords = {"stride": stride, "dilation": dilation, "groups": groups}
    widths = (padding, padding) if isinstance(padding, int) else padding

    def ours(x, w):
        return [convolution.conv1d(x, w, padding=padding, **keywords)]

    def theirs(x, w):
        return [torch.nn.functional.conv1d(torch.nn.functional.pad(x, widths), w, **keywords)]

    w = normal(8, 4 // groups, 3)
    compare(ours, theirs, [normal(2, 4, 9), w], orders=2)
    graph = of.trace(ours, of.TensorType("float64", ("B", 4, "L")), of.TensorType("float64", w.shape))
    for x in (normal(1, 4, 3), normal(3, 4, 10)):
        np.testing.assert_allclose(replay(graph, [x, w])[0], theirs(torch.tensor(x), torch.tensor(w))[0], atol=1e-12)


def drawn(function, keys, dtype, shape=(64, 32)):
    graph = of.trace(
        lambda key, x: function(key, x.shape, dtype), of.TensorType("int32", (2,)), of.TensorType("bool", ("B", "N"))
    )
    return np.stack([replay(graph, [key, np.empty(shape, bool)])[0] for key in np.asarray(keys, "int32")])


KEYS = {
    "random": np.random.default_rng(0).integers(-(2**31), 2**31, (200, 2)),
    "second word counts": [(7, step) for step in range(200)],
}


@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("function", [draws.uniform, draws.normal])
def test_draws_have_their_distribution_and_are_independent(function, dtype, keys):
    x = drawn(function, KEYS[keys], dtype)
    assert x.dtype == dtype
    u = (torch.special.ndtr(torch.tensor(x).double()).numpy() if function is draws.normal else x).astype("float64")
    assert 0 <= u.min() <= u.max() < 1
    # Kolmogorov and Smirnov's statistic, at a level of 0.001.
    assert abs(np.sort(u, None) - np.arange(u.size) / u.size).max() < 1.95 / math.sqrt(u.size)
    if function is draws.normal:
        for power, mean, variance in ((1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)):
            assert abs((x.astype("float64") ** power).mean() - mean) < 4 * math.sqrt(variance / x.size)
    # Keys stand for steps and sites. Each pair of neighbours falls in one of 256 cells.
    cells = (u * 16).astype(int)
    for axis in range(3):
        counts = np.bincount((cells * 16 + np.roll(cells, 1, axis)).ravel(), minlength=256)
        assert abs(((counts - counts.mean()) ** 2).sum() / counts.mean() - 255) < 4 * math.sqrt(2 * 255)


def test_draws_use_all_their_bits():
    for dtype, bits in (("float32", 24), ("float64", 53)):
        whole = drawn(draws.uniform, KEYS["random"][:20], dtype) * 2.0**bits
        assert (whole == np.floor(whole)).all()
        for bit in range(bits):
            assert abs((whole.astype("int64") >> bit & 1).mean() - 0.5) < 2 / math.sqrt(whole.size)


@pytest.mark.parametrize("function", [draws.uniform, draws.normal])
@pytest.mark.parametrize("shape", [(), (5, 7)])
def test_draws_are_the_same_on_onnx_runtime(function, shape):
    pytest.importorskip("onnxruntime")
    key = np.array([-(2**31) + 3, 2**31 - 5], "int32")
    graph = of.trace(lambda key: function(key, shape, "float32"), of.TensorType("int32", (2,)))
    (found,) = of.compile(graph, backend="onnxruntime")(key)
    np.testing.assert_allclose(found, function(key, shape, "float32"), atol=1e-5 * (function is draws.normal))
