"""Sorting and searching against PyTorch, at the edges, on every route."""

import numpy as np
import pytest
import torch

import opforge as of
from opforge import ops
from opforge.testing import assert_matches
from tests.backends.routes import PROGRAMS, runner, typed

EVERYWHERE = ("native", *PROGRAMS, "xml", "onnx")
TOP = np.finfo(np.float32).max
POOLS = ([0, 1, 2], [0.0, -0.0], [np.nan, 1, np.inf, -np.inf, TOP, -TOP], [np.nan], [np.nan] * 40 + [1])


def compiled(graph, route):
    return of.compile(graph) if route == "native" else runner(graph, route)


def by_torch(x, k, axis, largest):
    return [y.narrow(axis, 0, k).numpy() for y in torch.from_numpy(x).sort(dim=axis, descending=largest, stable=True)]


@pytest.mark.parametrize("route", EVERYWHERE)
@pytest.mark.parametrize("axis", [0, 1])
def test_top_k_with_ties_nan_and_a_k_that_arrives_at_run_time(route, axis):
    def function(x, k):
        return *ops.top_k(x, k, axis), *ops.top_k(x, k, axis, largest=False)

    run = compiled(of.trace(function, of.TensorType("float32", ("M", "N")), of.TensorType("int64", ())), route)
    rng = np.random.default_rng(0)
    for pool in POOLS:
        for size, k in ((5, 3), (5, 0), (200, 1), (200, 7), (200, 200), (0, 0), (1, 1)):
            x = np.moveaxis(rng.choice(pool, (3, size)).astype(np.float32), 1, axis).copy()
            assert_matches(run(x, np.int64(k)), by_torch(x, k, axis, True) + by_torch(x, k, axis, False))


@pytest.mark.parametrize("route", ["native", *PROGRAMS])
@pytest.mark.parametrize("k", [-1, 4])
def test_a_k_outside_the_axis_is_an_error(route, k):
    run = compiled(of.trace(ops.top_k, of.TensorType("float32", ("N",)), of.TensorType("int64", ())), route)
    with pytest.raises(of.ShapeError, match=f"got {k}|k must be"):
        run(np.ones(3, np.float32), np.int64(k))


@pytest.mark.parametrize("route", EVERYWHERE)
def test_sorting_what_a_mask_selects(route):
    def function(x):
        chosen = ops.gather_nd(x, ops.argwhere(x > 0))
        return ops.sort(chosen), ops.argsort(chosen, descending=True), *ops.nonzero(x)

    run = compiled(of.trace(function, of.TensorType("float32", ("M", "N"))), route)
    for rows in ([[3, 0, 1], [-2, 3, np.nan]], [[0, -1]], [[0.0]], [[2, 2, 2, 1]]):
        x = np.array(rows, np.float32)
        assert_matches(run(x), [np.sort(x[x > 0]), np.argsort(-x[x > 0], stable=True), *np.nonzero(x)])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "uint64"])
def test_the_ends_of_an_integer_range(dtype):
    limits = np.iinfo(dtype)
    x = np.array([1, limits.min, limits.max, limits.min, 1] * 20, dtype)
    assert ops.top_k(x, 2)[1].tolist() == [2, 7]
    assert ops.top_k(x, 2, largest=False)[1].tolist() == [1, 3]
    assert_matches(runner(of.trace(lambda x: ops.top_k(x, 40), *typed(x)), "onnx")(x), ops.top_k(x, 40))
    assert ops.sort(x, descending=True).tolist() == sorted(x.tolist(), reverse=True)
