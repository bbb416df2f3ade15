"""`of.vjp` and `of.value_and_grad`, beyond the finite differences that every operator gets."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import opforge as of
from opforge import TensorType, ops
from opforge.ops.sampling import values
from opforge.testing import assert_matches


def test_complex_broadcast_cross_matches_jax():
    a, b, g = (values(*shape, dtype="complex64", seed=1) for shape in ((4, 1, 3), (5, 3), (4, 5, 3)))
    assert_matches(of.vjp(of.cross, a, b)[1](g), jax.vjp(jnp.cross, a, b)[1](g))


def test_containers_integers_and_unused_arguments():
    def function(weights, lengths, unused):
        return {"sum": weights["a"] * weights["a"] + weights["b"][0], "count": ops.sum(lengths)}

    result, pullback = of.vjp(function, {"a": np.array([1.0, 2.0]), "b": [np.array(3.0)]}, [1, 2], np.ones(2))
    np.testing.assert_equal(result, {"sum": [4, 7], "count": 3})
    np.testing.assert_equal(pullback({"sum": np.ones(2), "count": None}), ({"a": [2, 4], "b": [2]}, None, [0, 0]))


def test_captured_values_are_never_stale():
    scale = np.array([2.0])

    def function(x):
        return x * scale

    first = of.vjp(function, np.ones(1))[1]
    scale[0] = 3
    assert of.vjp(function, np.ones(1))[1](np.ones(1)) == (3,)
    assert first(np.ones(1)) == (2,)


def test_changing_inputs_or_results_before_the_pullback_changes_nothing():
    x = values(4)
    y, pullback = of.vjp(lambda x: ops.tanh(of.reshape(x, (2, 2)) ** 2), x)
    expected = pullback(np.ones_like(y))
    x[:], y[:] = 0, 0
    assert_matches(pullback(np.ones_like(y)), expected, exact=True)


def test_gradients_can_be_updated_in_place():
    g = np.ones(3)
    first, second, third = of.vjp(lambda a, b, c: a + b + ops.sum(c), *np.ones((3, 3)))[1](g)
    first += 1
    third += 1
    assert (g.tolist(), second.tolist(), third.tolist()) == ([1] * 3, [1] * 3, [4] * 3)


def test_reshape_keeps_only_the_shape():
    x = values(6, 4)
    alive = weakref.ref(x)
    _, pullback = of.vjp(lambda x: ops.sum(of.reshape(x, (-1,))), x)
    del x
    assert alive() is None
    assert pullback(1.0)[0].shape == (6, 4)


def test_second_order_matches_jax():
    def function(xp, x):
        return xp.sum(xp.tanh(xp.cross(x, x[::-1] ** 2)))

    def slope_size(x):
        return ops.sum(of.vjp(lambda x: function(ops, x), x)[1](1.0)[0] ** 2)

    x = values(4, 3) / 2
    expected = jax.grad(lambda x: jnp.sum(jax.grad(lambda x: function(jnp, x))(x) ** 2))(x)
    assert_matches(of.vjp(slope_size, x)[1](1.0)[0], expected)
    graph = of.value_and_grad(of.trace(slope_size, TensorType("float32", ("N", 3))), wrt="x")
    assert_matches(of.compile(graph)(x)[1], expected)


def test_unknown_rank():
    unranked = TensorType("float32", None)
    graph = of.trace(lambda a, b: ops.mean(of.reshape(a * b, (-1,))), unranked, unranked)
    _, da, db = of.compile(of.value_and_grad(graph, wrt=["a", "b"]))([[1, 2], [3, 4]], [4, 8])
    assert (da.tolist(), db.tolist()) == ([[1, 2], [1, 2]], [1, 1.5])


def test_an_operator_without_a_gradient_is_named():
    opaque = of.Operator("opaque", lambda x: x, np.sort)
    with pytest.raises(of.GradientError, match="opaque"):
        of.vjp(opaque, values(3))[1](values(3))


@pytest.mark.parametrize(
    ("function", "wrt", "error", "match"),
    [
        (lambda x, n: x, "x", of.ShapeError, "must be a scalar"),
        (lambda x, n: x.sum(), "y", of.ArgumentError, "wrt names 'y'"),
        (lambda x, n: x.sum(), "n", of.DTypeError, "has no gradient"),
    ],
)
def test_bad_requests(function, wrt, error, match):
    with pytest.raises(error, match=match):
        of.value_and_grad(of.trace(function, TensorType("float32", (3,)), TensorType("int32", ())), wrt=wrt)


@pytest.mark.parametrize(
    ("cotangent", "error"), [(values(2), of.ShapeError), (values(3, dtype="int32"), of.DTypeError)]
)
def test_bad_cotangent(cotangent, error):
    with pytest.raises(error, match="cotangent"):
        of.vjp(ops.tanh, values(3))[1](cotangent)


def test_check_op_catches_wrong_rules():
    from opforge.testing import check_op

    right = {
        "infer": lambda x: x,
        "reference": lambda x: x[::-1].copy(),
        "gradient": of.Gradient(lambda back: [of.reverse(back.cotangent, 0)]),
        "decompose": lambda x: of.reverse(x, 0),
        "samples": lambda: [of.Sample(values(5))],
    }
    check_op(of.Operator("flip", **right))
    for wrong in (
        {"infer": lambda x: TensorType("float64", x.shape)},
        {"gradient": of.Gradient(lambda back: back.cotangents)},
        {"decompose": lambda x: x * 1},
    ):
        with pytest.raises(AssertionError):
            check_op(of.Operator("flip", **{**right, **wrong}))
