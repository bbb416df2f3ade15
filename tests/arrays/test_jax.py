"""Every operator on JAX arrays, eagerly and under its transformations."""

import dataclasses
import functools
import math
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.arrays.jax import routes
from opforge.core.dtypes import is_half, is_inexact
from opforge.core.operator import registry
from opforge.ops.recurrent.built_in import GRU
from opforge.ops.recurrent.cells import GRU_CELL, LSTM_CELL
from opforge.ops.recurrent.samples import random_operands
from opforge.ops.recurrent.signature import Operands
from opforge.ops.sampling import values
from opforge.ops.viterbi import viterbi
from opforge.testing import assert_matches
from opforge.testing.checks import reference_results, sample_function
from tests.arrays.jax_checks import quickly

OPERATORS = dict(registry)
# A shape or a branch depends on the data of these.
NEED_VALUES = {"cond", "loop", "nonzero", "reshape_dynamic", "size_carrier", "sum_to_shape"}
# The gradient of a recurrent layer runs these.
PRIVATE = {name for name in OPERATORS if name.endswith(("_training", "_backward"))}
TRACEABLE = [name for name in OPERATORS if name not in NEED_VALUES | PRIVATE]
CELLS = pytest.mark.parametrize("cell", [GRU_CELL, LSTM_CELL], ids=lambda cell: cell.name)


def valid_samples(op):
    return [sample for sample in op.samples() if sample.error is None and sample.inputs]


def narrowed(arrays):
    return [np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype)) for x in arrays]


def with_gradients(function, inputs, seeds):
    """The results, then the gradients of the floating-point inputs for these cotangents."""
    results, pullback = jax.vjp(function, *inputs)
    gradients = pullback(type(results)(seeds))
    return [*results, *[g for g, x in zip(gradients, inputs, strict=True) if is_inexact(x.dtype)]]


def expected_with_gradients(function, inputs):
    results, pullback = of.vjp(function, *inputs)
    seeds = [values(*y.shape, dtype=y.dtype, seed=5) for y in results]
    return seeds, [*results, *[g for g in pullback(seeds) if g is not None]]


@pytest.fixture(params=["kernel", "composed"])
def route(request, monkeypatch):
    for op in routes.KERNEL_FROM:
        monkeypatch.setitem(
            routes.KERNEL_FROM, op, routes.Threshold(*[0 if request.param == "kernel" else math.inf] * 2)
        )
    if request.param == "composed":
        monkeypatch.setattr(routes.devices, "on_cpu", lambda inputs: False)
    return request.param


@pytest.mark.parametrize("name", TRACEABLE)
def test_samples_under_jit(name):
    op = OPERATORS[name]
    samples = valid_samples(op)

    def everything(inputs):
        return [sample_function(op, sample)(*arrays) for sample, arrays in zip(samples, inputs, strict=True)]

    with jax.enable_x64():
        results = quickly(everything, [sample.inputs for sample in samples])
    assert_matches(results, [reference_results(op, sample) for sample in samples])


@pytest.mark.parametrize("name", TRACEABLE)
def test_grad_and_vmap_without_x64(name):
    op = OPERATORS[name]
    samples = [s for s in valid_samples(op) if not any(is_half(x.dtype) for x in s.inputs)]
    for sample in sorted(samples, key=lambda sample: sample.inputs[0].dtype != np.float32)[:1]:
        function, expected = sample_function(op, sample), reference_results(op, sample)
        stacked = [np.stack([x, np.array(np.flip(x)) if is_inexact(x.dtype) else x]) for x in sample.inputs]
        rows = [function(*[x[row, ...] for x in stacked]) for row in range(2)]
        assert_matches(quickly(jax.vmap(function), *stacked), narrowed(map(np.stack, zip(*rows, strict=True))))
        has_gradient = (op.gradient or op.decompose) and name != "int8_layer"
        if has_gradient and all(is_inexact(x.dtype) for x in (sample.inputs[0], *expected)):
            seeds, expected = expected_with_gradients(function, sample.inputs)
            found = quickly(lambda *xs: with_gradients(function, xs, narrowed(seeds)), *sample.inputs)  # noqa: B023
            assert_matches(found, narrowed(expected))


@pytest.mark.parametrize("name", sorted(OPERATORS.keys() - PRIVATE))
def test_bad_samples(name):
    op = OPERATORS[name]
    for sample in op.samples():
        if sample.error is not None:
            with jax.enable_x64(), pytest.raises(sample.error) as caught:
                sample_function(op, sample)(*map(jax.device_put, sample.inputs))
            assert sample.match in str(caught.value)


@pytest.mark.parametrize("name", sorted(NEED_VALUES))
def test_operators_that_need_values_run_eagerly_and_refuse_tracers(name):
    op = OPERATORS[name]
    sample = valid_samples(op)[0]
    function = sample_function(op, sample)
    assert_matches(function(*map(jnp.asarray, sample.inputs)), narrowed(reference_results(op, sample)))
    with pytest.raises(of.OpforgeError, match=r"JAX is tracing|branches that return the same shapes"):
        jax.jit(function)(*sample.inputs)


@pytest.mark.parametrize("name", ["reverse", "reverse_sequence", "cross", "gru", "lstm"])
def test_both_routes_with_gradients(name, route):
    op = OPERATORS[name]
    samples = [s for s in valid_samples(op) if s.inputs[0].dtype in (np.float32, np.complex128)]
    # For a layer: time-major, with NaN in the padding, and the last, which has no steps or resets before the product.
    samples = [samples[i] for i in (6, 8, -1)] if name in ("gru", "lstm") else samples[::3]
    functions = [sample_function(op, sample) for sample in samples]
    seeds, expected = zip(*map(expected_with_gradients, functions, [s.inputs for s in samples]), strict=True)

    def everything(inputs):
        return list(map(with_gradients, functions, inputs, seeds))

    with jax.enable_x64():
        inputs = [sample.inputs for sample in samples]
        assert ("callback" in jax.jit(everything).lower(inputs).as_text()) == (route == "kernel")
        assert_matches(quickly(everything, inputs), expected)


def test_eager_calls_and_gradients(route):
    x, lengths = values(3, 4, 3), [4, 0, 2]

    def function(x):
        return [of.cross(of.reverse_sequence(x, lengths), of.reverse(x, 0))]

    seeds, expected = expected_with_gradients(function, [x])
    assert isinstance(function(jnp.asarray(x))[0], jax.Array)
    assert_matches(with_gradients(function, [x], seeds), expected)


def test_our_own_vjp_takes_jax_arrays(route):
    operands = random_operands(GRU_CELL, [4, 0, 2], directions=1).present
    seeds, expected = expected_with_gradients(of.gru, operands)

    def differentiate(operands, seeds):
        results, pullback = of.vjp(of.gru, *operands)
        return [*results, *[g for g in pullback(seeds) if g is not None]]

    assert_matches(quickly(differentiate, operands, seeds), expected)


def test_second_derivatives_agree_with_jax(route):
    a, b = jnp.asarray(values(3)), jnp.asarray(values(3, seed=1))

    def hessian(cross):
        return quickly(jax.jacrev(jax.grad(lambda a: jnp.sum(cross(a, a * b) ** 2))), a)

    assert_matches(hessian(of.cross), hessian(jnp.cross))


def test_second_derivatives_of_a_layer(route):
    x, lengths, w_ih, w_hh = random_operands(GRU_CELL, [2, 1], steps=2, directions=1)[:4]

    def slope(w, grad, sum):
        inner = grad(lambda x: sum(of.gru(x, lengths, like(w_ih, w), w)[1] ** 2), like(x, w))
        return sum(inner * inner)

    def like(data, w):
        return jnp.asarray(data) if isinstance(w, jax.Array) else data

    def by_tape(function, x):
        return of.vjp(function, x)[1](1.0)[0]

    found = quickly(jax.grad(lambda w: slope(w, lambda f, x: jax.grad(f)(x), jnp.sum)), w_hh)
    assert_matches(found, by_tape(lambda w: slope(w, by_tape, ops.sum), w_hh))


def test_gradients_at_kinks_follow_our_rules():
    assert jax.grad(ops.softplus)(0.0) == 0.5 and jax.grad(ops.relu)(0.0) == 0


def test_concrete_lengths_are_checked(route):
    x = jnp.arange(6).reshape(2, 3)
    for lengths in ([1, 2**32 + 2], np.array([1, 4]), jnp.array([1, -1])):
        with pytest.raises(of.LengthError, match="row 1"):
            of.reverse_sequence(x, lengths)
        with pytest.raises(of.LengthError, match="row 1"):
            jax.jit(lambda x, lengths=lengths: of.reverse_sequence(x, lengths))(x)


def taking_lengths(name):
    """A function of x, [B, T, 3], and the lengths, whose results have the rows first."""
    *weights, w = map(jnp.asarray, [*random_operands(LSTM_CELL, [1], directions=2)[2:4], values(3, 3)])

    def lstm(x, lengths):
        y, *states = of.lstm(x.swapaxes(0, 1), lengths, *weights, seq_axis=0)
        return [result.swapaxes(0, 1) for result in (y, *states)]

    def own_cell(x, lengths):
        state = jnp.zeros((len(x), 3))
        return list(of.recurrent(lambda x, h, w: (ops.tanh(x + h @ w[0]),) * 2, x, lengths, state, [w]))

    return {"lstm": lstm, "own cell": own_cell, "reversal": lambda *inputs: [of.reverse_sequence(*inputs)]}[name]


def results_and_gradient(function, x, lengths):
    results, pullback = jax.vjp(lambda x: function(x, lengths), x)
    return [*results, *pullback([jnp.ones_like(result) for result in results])]


def by_example(function):
    return jax.vmap(lambda x, length: [y[0] for y in results_and_gradient(function, x[None], length[None])])


def assert_only_bad_rows_are_nan(run, function):
    x, good = jnp.asarray(values(4, 5, 3)), jnp.array([5, 3, 1, 0])
    expected = results_and_gradient(function, x, good)
    for found, right in zip(run(x, jnp.array([6, 3, -1, 0])), expected, strict=True):
        assert np.isnan(found[::2]).all()
        assert_matches(found[1::2], right[1::2])


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("name", ["lstm", "own cell", "reversal"])
def test_a_bad_traced_length_is_an_error_in_a_kernel_and_nan_elsewhere(name, mapped, route):
    function = taking_lengths(name)
    run = jax.jit(by_example(function) if mapped else functools.partial(results_and_gradient, function))
    if route == "composed":
        return assert_only_bad_rows_are_nan(run, function)
    x = jnp.asarray(values(2, 5, 3))
    for bad in (6, -1):
        with pytest.raises(Exception, match=rf"lengths\[1\] is {bad}"):
            jax.block_until_ready(run(x, jnp.array([5, bad])))
    assert all(np.isfinite(result).all() for result in run(x, jnp.array([5, 0])))


@pytest.mark.parametrize("name", ["lstm", "own cell", "reversal"])
def test_an_exported_program_gives_nan_for_a_bad_length(name):
    function = taking_lengths(name)
    types = jax.export.symbolic_args_specs((values(4, 5, 3), np.ones(4, np.int32)), ("4, time, _", "4"))
    exported = jax.export.export(jax.jit(functools.partial(results_and_gradient, function)))(*types)
    assert_only_bad_rows_are_nan(exported.call, function)


@pytest.mark.parametrize("lengths", [np.array([-128, 2], np.int8), np.array([2**32 - 1, 2], np.uint32)], ids=str)
def test_integer_results_of_a_bad_row_are_the_lowest(lengths):
    lowest, scores = np.iinfo(np.int32).min, [jnp.zeros(shape) for shape in ((2, 2), 2, 2)]
    assert quickly(of.reverse_sequence, jnp.arange(6).reshape(2, 3), lengths).tolist() == [[lowest] * 3, [4, 3, 5]]
    assert quickly(viterbi, jnp.ones((2, 3, 2)), lengths, *scores).tolist() == [[lowest] * 3, [0] * 3]


def test_jax_finds_no_nan_in_the_saved_values():
    x, *others = map(jnp.asarray, random_operands(GRU_CELL, [4, 0], directions=1).present)
    with jax.debug_nans():
        *_, saved = GRU.training(x, *others, given=Operands._fields[:7], seq_axis=1, reverse=False, reset_after=True)
        found = jax.grad(lambda x: of.gru(x, *others)[0].sum())(x)
    assert saved.size == 0
    assert_matches(found, of.vjp(lambda x: of.gru(x, *map(np.asarray, others))[0].sum(), np.asarray(x))[1](1.0)[0])


def test_host_indices_are_checked_under_jit():
    with pytest.raises(of.BoundsError, match="index 3"):
        jax.jit(lambda x: ops.take(x, [3], axis=0))(jnp.ones(3))
    assert ops.take(jnp.arange(300), np.array([-1], np.int8), axis=0).tolist() == [299]


def test_a_negative_power_of_an_integer_is_the_truncated_quotient():
    x, exponents = np.array([[-3], [-1], [1], [2]]), np.array([-3, -2, 0, 3])
    assert quickly(ops.pow, x, exponents).tolist() == np.trunc(x.astype(float) ** exponents).tolist()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8", "uint32"])
def test_a_number_that_passes_through_jit_takes_the_other_operands_dtype(dtype):
    def function(library, x, number):
        return library.multiply(x, number), library.maximum(number, x), library.where(x > 1, x, number)

    x = jnp.arange(3, dtype=dtype)
    for number in (2, 0.5):
        assert_matches(*[quickly(functools.partial(function, library), x, number) for library in (ops, jnp)])


def test_refusals():
    x = jnp.ones(3)
    with pytest.raises(of.DTypeError, match="immutable"):
        of.cross(x, x, out=x)
    with pytest.raises(of.DTypeError, match="one array library"):
        of.cross(x, np.ones(3, np.float32))
    with pytest.raises(of.ArgumentError, match="does not fit int32"):
        ops.full((1,), 2**40, like=x)


# A user's operator with nothing but a reference, and a rule that is not the true derivative, so that its use shows.
CUBE = of.Operator(
    "cube",
    lambda x, factor: x,
    lambda x, factor: x**3 * factor,
    gradient=of.Gradient(lambda back, factor: [back.cotangent * back.inputs[0] * factor], outputs=()),
)


@pytest.mark.parametrize("op", [CUBE, dataclasses.replace(CUBE, decompose=lambda x, factor: x * x * x * factor)])
def test_an_operator_of_the_users(op):
    x = jnp.array([1.0, 2.0])
    assert op(x, factor=2).tolist() == [2, 16]
    found = jax.jit(jax.vmap(jax.value_and_grad(lambda x: op(x, factor=2))))(x)
    assert [part.tolist() for part in found] == [[2, 16], [2, 4]]


def test_users_operators_with_several_outputs_unknown_sizes_or_no_gradient():
    ranked = of.Operator(
        "ranked",
        lambda x: (x, of.TensorType("int64", x.shape)),
        lambda x: (np.sort(x), np.argsort(x)),
        gradient=of.Gradient(lambda back: [ops.scatter_add(back.cotangent * 0, back.outputs[1], back.cotangent)]),
        multiple=True,
    )
    x = jnp.array([3.0, 1.0, 2.0])
    assert jax.jit(jax.grad(lambda x: ranked(x)[0] @ jnp.array([10.0, 20.0, 30.0])))(x).tolist() == [30, 10, 20]
    with pytest.raises(of.GradientError, match="ranked has no gradient"):
        jax.grad(lambda x: dataclasses.replace(ranked, gradient=None)(x)[0].sum())(x)
    unique = of.Operator("unique", lambda x: of.TensorType(x.dtype, (None,)), np.unique)
    assert unique(jnp.array([2, 1, 2])).tolist() == [1, 2]
    with pytest.raises(of.TracingError, match="sizes depend on the data"):
        jax.jit(unique)(x)


def test_an_operator_without_a_decomposition_does_not_leave_its_device(monkeypatch):
    monkeypatch.setattr(routes.devices, "platform_of", lambda x: "gpu")
    with pytest.raises(of.ArgumentError, match=r"no decomposition.* on gpu"):
        CUBE(jnp.ones(2), factor=1)


SEVERAL_DEVICES = """
import jax, jax.numpy as jnp, numpy as np, pytest
import opforge as of
from tests.arrays import jax_meshes

first, second = jax.devices()
x = jax.device_put(np.ones((2, 3), np.float32), second)
assert of.reverse_sequence(x, jax.device_put(np.array([1, 2]), first)).device == second
assert of.ops.zeros((2,), like=x).device == second
with pytest.raises(of.ArgumentError, match="one device"):
    of.cross(x, jax.device_put(x, first))

jax_meshes.main()

# The process must end cleanly with a kernel still queued.
jax.jit(lambda x, w: of.gru(jnp.sin(x @ x.T @ x)[None], None, w, w)[0])(jnp.ones((900, 64)), jnp.ones((1, 192, 64)))
"""


def test_several_devices():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", SEVERAL_DEVICES], env=environment, cwd=root, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
