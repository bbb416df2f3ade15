"""Each of JAX's primitives in the step of `opforge.jax.scan`, against `lax.scan`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn, random
from jax.scipy import linalg, special

from opforge.ops.sampling import values
from tests.arrays.jax_checks import assert_like_lax_scan

PRECISIONS = pytest.mark.parametrize("dtype", ["float32", "float64"])

# Ties, zeros, halves and bounds.
KINKS = np.array([[[0, 1, -1, 0.5], [-0.5, 1, 1, 2.5], [0, 0, -1.5, 6]], [[3, -3, 0, 0], [1, 0.5, 0.5, -2], [2] * 4]])
# For an axis of 4, and so some are outside it.
INDICES = np.array([[1, 3, 1], [-1, 4, -6], [0, 9, 2]], np.int32)
ROWS = np.arange(3)
# Later versions make `searchsorted` and `frexp` primitives of their own, which are not fused.
EXPANDS = jax.__version_info__ < (0, 11)


@pytest.fixture(autouse=True)
def bodies_on_the_reference(small_loops_fused, monkeypatch):
    """These steps are too large to compile in a test. Kernels have tests of their own."""

    def run_into(op, inputs, attrs, outputs):
        for out, result in zip(outputs, op.reference(*inputs, **attrs), strict=True):
            out[...] = result

    monkeypatch.setattr("opforge.kernels.cpu.resident.run_into", run_into)


def check(functions, *sequences, dtype="float32"):
    """Each function gets its own copy of a step of the sequences, and so has its own gradients."""
    sequences = [x.astype(dtype) if x.dtype.kind == "f" else x for x in sequences]

    def model(scan, copies):
        return scan(lambda _, xs: (None, [f(*own) for f, own in zip(functions, xs, strict=True)]), None, copies)[1]

    with jax.enable_x64(dtype == "float64"):
        assert_like_lax_scan(model, [sequences] * len(functions))


@PRECISIONS
def test_smooth_functions(dtype):
    anywhere = [jnp.sin, jnp.cos, jnp.tanh, jnp.sinh, jnp.cosh, jnp.arctan, jnp.arcsinh, jnp.exp, jnp.exp2, jnp.expm1]
    anywhere += [jnp.cbrt, jnp.square, lax.erf, lax.erfc, nn.sigmoid, nn.softplus, nn.silu, nn.gelu, nn.log_sigmoid]
    anywhere += [nn.mish, nn.softmax, nn.log_softmax, nn.logsumexp, nn.standardize, lambda x: x**-3 + x**0 + x**5]
    anywhere += [lambda x: jnp.arctan2(x, x[::-1]), lambda x: jnp.logaddexp(x, x[0]), lambda x: 2**x]
    check(anywhere, values(2, 3, 4), dtype=dtype)
    inside = [jnp.log, jnp.log1p, jnp.log2, jnp.sqrt, lax.rsqrt, jnp.tan, jnp.arcsin, jnp.arccos, jnp.arctanh]
    inside += [special.logit, lambda x: jnp.arccosh(1 + x), lambda x: x ** x[0], lambda x: special.xlogy(x, x[0])]
    check(inside, np.linspace(0.05, 0.95, 24).reshape(2, 3, 4), dtype=dtype)


@PRECISIONS
def test_special_functions_keep_their_tails(dtype):
    functions = [
        lambda x: jnp.log(lax.erfc(9 * x)),
        lambda x: lax.erf_inv(jnp.tanh(4 * x)),
        lambda x: lax.lgamma(30 * x**3 + 0.37),
        lambda x: lax.digamma(30 * x**3 + 0.37),
    ]
    check(functions[:1] + functions[2:], np.linspace(-0.25, 1, 32).reshape(2, 16), dtype=dtype)
    # XLA rounds the square of the argument, so these have squares that round well.
    ends = 1 - 0.5 ** np.array([0, 1, 4, 8, 11, 23, *([26, 45, 53] if dtype == "float64" else [])])
    check(
        [lambda x: lax.erf_inv(lax.stop_gradient(x))], np.stack([np.append(ends, 1), -np.append(ends, 2)]), dtype=dtype
    )
    check(functions[1:2], values(2, 3) / 4, dtype=dtype)


def test_ties_and_bounds():
    functions = [jnp.abs, jnp.sign, jnp.floor, jnp.ceil, jnp.round, lax.round, jnp.trunc, jnp.max, jnp.min, jnp.prod]
    functions += [nn.relu, nn.relu6, nn.leaky_relu, nn.elu, nn.celu, nn.selu, nn.hard_tanh, nn.hard_swish, nn.softplus]
    functions += [
        lambda x: jnp.maximum(x, x[::-1]) + jnp.minimum(x, 1),
        lambda x: jnp.clip(x, 0, 1),
        lambda x: lax.clamp(x[::-1], x, jnp.ones_like(x)),
        lambda x: (x % 1.5, jnp.fmod(x, x[0, 1] + 7), x // 2),
        lambda x: (x.argmax(0), x.argmin(), (x > 0).argmax(1), (x > 0).any(1), (x > 0).all(0), jnp.isfinite(1 / x)),
        lambda x: (jnp.cumsum(x, 1), lax.cumsum(x, 0, reverse=True), jnp.cumprod(x, 1)),
        lambda x: (lax.cummax(x, 1), lax.cummin(x, 1, reverse=True), lax.cumlogsumexp(x, 1)),
        lambda x: jnp.searchsorted(jnp.arange(4.0), x, side="right", method="compare_all") if EXPANDS else x,
        lambda x: lax.select_n(jnp.clip(x.astype(int), 0, 2), x, 2 * x, -x),
    ]
    check(functions, KINKS)


@PRECISIONS
def test_integers(dtype):
    def unsigned(a):
        return a.astype(jnp.uint32)

    functions = [
        lambda x, a: (lax.div(a, a[::-1]), lax.rem(a, a[::-1]), a // 2, a % 3, a**3, -a, abs(a), a.sum(), a.max(0)),
        lambda x, a: (a << 3, a >> 1, lax.shift_right_logical(a, 2 * jnp.ones_like(a)), a & 6, a | 1, a ^ 5, ~a),
        lambda x, a: (unsigned(a) // unsigned(a[::-1]), unsigned(a) > 5, lax.population_count(a), lax.clz(a)),
        lambda x, a: ((x * 1e9).astype(jnp.int32), (x / x).astype(jnp.int32), x.astype(jnp.uint32), x.astype(bool)),
        lambda x, a: (a @ a.T, (a > 0) @ (a > 1).T, (a > 0) < (a > 1), jnp.logical_xor.reduce(a > 0), x ** (a % 3)),
        lambda x, a: (nn.one_hot(a, 3), a * x, a.view(jnp.uint32), jnp.cumsum(a, 1)),
    ]
    check(functions, KINKS, (KINKS * 3).astype(np.int32), dtype=dtype)


@PRECISIONS
def test_the_bits_of_floats(dtype):
    limits = np.finfo(dtype)
    edges = [0, 1, 1 - limits.epsneg, 2 + 2 * limits.eps, 0.1, 3e10, 2 * limits.tiny, limits.max, np.inf]
    functions = [jnp.signbit, lambda x: jnp.copysign(jnp.clip(x, 1, 2), x), lambda x: jnp.frexp(lax.stop_gradient(x))]
    check(functions if EXPANDS else functions[:2], np.array([edges, np.negative(edges)]), dtype=dtype)


def test_moves():
    functions = [
        lambda x: (x.T, x.reshape(2, 6), x[None, :, None], x[::2, 1:], x[::-1, ::-2], jnp.roll(x, 1, 1)),
        lambda x: (jnp.split(x, [1, 3], 1), jnp.unstack(x), jnp.stack([x, 2 * x], 1), jnp.tile(x, (2, 1, 3))),
        lambda x: (jnp.concatenate([x, jnp.ones((3, 1)), x[:, :0]], 1), jnp.repeat(x, 2, 1), jnp.tril(x), jnp.diag(x)),
        lambda x: (lax.pad(x, x[0, 0], [(1, -1, 0), (-2, 3, 2)]), jnp.pad(x, 2, mode="reflect"), jnp.diag(x[0])),
        lambda x: (lax.reshape(x, (12,), (1, 0)), jnp.broadcast_to(x[0], (2, 4)).sum(0), jnp.trace(x), jnp.zeros(2)),
    ]
    check(functions, values(2, 3, 4))


def test_products_and_convolutions():
    def convolved(x, **options):
        return lax.conv_general_dilated(x, x[:, :2, :2], **options)

    functions = [
        lambda x: (x[0] @ x[1].T, x @ x[0, 0], x[0, 0] @ x[1, 1], x[0, :, 0] @ x, jnp.outer(x[0, 0], x[1, 1])),
        lambda x: (jnp.einsum("bij,bkj->kbi", x, x), jnp.einsum("bij,bij->b", x, x), jnp.tensordot(x, x, (1, 1))),
        lambda x: (jnp.einsum("bij,cij->bc", x, x), jnp.einsum("bij,bj->bi", x, x[:, 0]), jnp.kron(x[0], x[1])),
        lambda x: convolved(x, window_strides=(2,), padding=[(1, 2)], rhs_dilation=(2,), feature_group_count=2),
        lambda x: lax.conv_general_dilated(x, x.mT[:, :, :3], (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")),
        lambda x: jnp.convolve(x[0, 0], x[1, 1, :3]),
    ]
    check(functions, values(2, 2, 4, 5) / 2)


def test_linear_algebra():
    def positive(a):
        return a @ a.mT + jnp.eye(a.shape[-1])

    functions = [
        lambda a: (jnp.linalg.solve(a, a.mT[..., :2]), jnp.linalg.solve(a, a[0, 0]), jnp.linalg.solve(a[0], a.mT)),
        lambda a: (jnp.linalg.inv(a), jnp.linalg.det(a), jnp.linalg.slogdet(a[:, ::-1]), linalg.inv(a[0])),
        lambda a: (jnp.linalg.cholesky(positive(a)), linalg.cholesky(positive(a) + 0.01 * a)),
        lambda a: (linalg.solve_triangular(a, a, lower=True, trans=1), linalg.solve_triangular(a[0], a[1, 0])),
        lambda a: lax.linalg.triangular_solve(a, a[:, :2], unit_diagonal=True),
        lambda a: (linalg.solve(positive(a[0]), a[1], assume_a="pos"), linalg.solve(a[0], a[1])),
        lambda a: (jax.vmap(jnp.linalg.solve, (1, 1))(a.swapaxes(0, 1), a[:, 0].T), lax.linalg.lu(a[:, ::-1])),
        lambda a: jnp.linalg.det(jnp.kron(a[0, :2, :2], a[1, 1:, 1:])),
        lambda a: jax.scipy.stats.multivariate_normal.logpdf(a[1], a[1, 0], positive(a[0])),
    ]
    for first in range(0, len(functions), 3):
        check(functions[first : first + 3], values(2, 2, 3, 3) / 3 + 1.5 * np.eye(3))
    check([lambda a: jnp.isnan(jnp.linalg.cholesky(a))], np.stack([np.eye(2), [[1, 2], [2, 1]]]))


@PRECISIONS
def test_reading_at_indices(dtype):
    functions = [
        lambda x, i: (x[:, i], x[:, i[0]], x[i[0], i[1]], x[i, i], x[i[:, None], i], x[:2, i], x[:, np.array([2, 0])]),
        lambda x, i: (x[jnp.arange(3), i], x[ROWS[:, None], i], jnp.take_along_axis(x, i[:, None], 1, fill_value=7)),
        lambda x, i: (jnp.take(x, i, 1, mode="clip"), jnp.take(x, i[1], 1, fill_value=2), jnp.take(i, i)),
        lambda x, i: (lax.dynamic_slice(x, (i[0], i[1]), (2, 3)), x[:, i[1].astype(jnp.uint32)], (x > 0)[i]),
        lambda x, i: jax.vmap(lambda row, start: lax.dynamic_slice(row, (start,), (2,)))(x, i),
        lambda x, i: jax.vmap(lambda start: lax.dynamic_slice(x, (start, start), (2, 2)))(i),
    ]
    check(functions, values(3, 3, 4), INDICES, dtype=dtype)


def test_writing_at_indices():
    functions = [
        lambda x, i: (x.at[0].set(x[1]), x.at[1:, 2].add(x[0, :2]), x.at[:, ::2].set(1), x.at[0, 1].divide(2)),
        lambda x, i: (x.at[:, i[1]].set(x[:, 0]), x.at[i[0], i[1]].add(x[0, 0]), x.at[:, i[1]].max(x[:, 0] + 1)),
        lambda x, i: (x.at[:, i].add(x[:, :3]), x.at[:2, i].subtract(x[1:, 1:]), x.at[i, i].add(x[0, :3], mode="clip")),
        lambda x, i: (x.at[jnp.arange(3), i].set(x[::-1, 0]), x.at[jnp.arange(3), i].add(x[:, 0]), i.at[i].add(1)),
        lambda x, i: (x.at[:, i[1:]].set(x[:, :2]), x.at[jnp.arange(3), i].min(x[:, 0] - 1), jnp.bincount(i, length=3)),
        lambda x, i: lax.dynamic_update_slice(x, 2 * x[:2, :3], (i[0], i[1])),
        lambda x, i: jax.vmap(lambda row, start: lax.dynamic_update_slice(row, -row[:2], (start,)))(x, i),
    ]
    check(functions, values(3, 3, 4), INDICES)


@PRECISIONS
def test_keys_give_jaxs_own_numbers(dtype):
    functions = [
        lambda x, k: (random.split(k, 3), random.fold_in(k, 7), random.bits(k, (2, 3)), random.key(k[0].astype(int))),
        lambda x, k: (random.uniform(k, (5,), minval=x[0, 0]), x * random.normal(k, x.shape), random.gumbel(k)),
        lambda x, k: (random.bernoulli(k, nn.sigmoid(x)), random.categorical(k, x), random.randint(k, (4,), -3, 100)),
        lambda x, k: jax.vmap(random.exponential)(random.split(random.wrap_key_data(k), (2, 2)).T[::-1, 1]),
        lambda x, k: random.uniform(k, (9,), jnp.bfloat16).astype(x.dtype),
    ]
    # With 64 bits, only the seed and the bits differ.
    functions = functions[: 2 if dtype == "float64" else None]
    check(functions, values(2, 3, 4), np.array([[0, 42], [2**32 - 1, 2**31]], np.uint32), dtype=dtype)


def test_inner_loops_and_branches():
    def count(x):
        return lax.scan(lambda c, row: (jnp.tanh(c * x[0] + row), (c, row.sum())), x[1], x, reverse=True)

    functions = [
        count,
        lambda x: lax.fori_loop(0, 3, lambda k, c: c * x[k] + k, x[0]),
        lambda x: jax.checkpoint(jax.jit(lambda x: jnp.sin(x) @ x.T))(x),
        # The root that is not taken has no finite gradient.
        lambda x: lax.cond(x[0, 0] > 0, lambda: jnp.sqrt(x[0, 0]) * x, lambda: jnp.sqrt(-x[0, 0]) + x),
        lambda x: lax.switch(x.argmax() % 3, [jnp.sin, jnp.cos, jnp.abs], x),
        lambda x: jax.grad(lambda x: jnp.tanh(x @ x.T).sum())(x),
    ]
    check(functions, values(1, 3, 4) * np.array([1, -1, 2])[:, None, None])


def test_custom_derivatives():
    @jax.custom_vjp
    def clipped(x, limit, count):
        return x * count, x.sum()

    clipped.defvjp(
        lambda x, limit, count: (clipped(x, limit, count), limit),
        lambda limit, g: (jnp.clip(g[0], -limit, limit) * np.arange(4) + g[1], None, None),
    )

    @jax.custom_jvp
    def relu(x):
        return (x > 0).astype(x.dtype)

    relu.defjvp(lambda primals, tangents: (relu(*primals), tangents[0] * nn.sigmoid(primals[0] + relu(*primals))))
    functions = [relu, lambda x: clipped(x, 0.3, 2), lambda x: clipped(x, x[0, 0] ** 2, x.argmax())[0]]
    check([*functions, lambda x: x + lax.stop_gradient(jnp.round(x) - x)], values(2, 3, 4))
