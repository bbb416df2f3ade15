"""Conditionals, gradient graphs, threads and the ownership of arrays."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.core.tracing import as_outputs
from opforge.ops.sampling import strided, values
from opforge.testing import assert_matches
from tests.backends.routes import PROGRAMS, ROUTES, runner, typed


@pytest.mark.parametrize("route", ROUTES)
def test_nested_conditionals(route):
    def function(x, mode):
        def inner():
            return ops.cond(mode > 1, lambda: (x[1:] * 2, x), lambda: (np.ones((1, 3), np.float32), x + 1))

        rows, other = ops.cond(mode > 0, inner, lambda: (x, x))
        return rows, other, ops.zeros(rows.shape, dtype="float32", like=x)

    run = runner(of.trace(function, of.TensorType("float32", ("N", 3)), of.TensorType("int32", ())), route)
    for mode in np.arange(3, dtype=np.int32):
        assert_matches(run(values(4, 3), np.array(mode)), function(values(4, 3), mode))


@pytest.mark.parametrize("backend", PROGRAMS)
def test_only_the_branch_that_runs_is_checked(backend):
    def function(x, y, index, mode):
        return ops.cond(mode, lambda: ops.gather(x, index) + of.reshape(x, (2, -1)).sum(), lambda: y.sum())

    types = of.TensorType("float32", ("N",)), *typed(values(2), np.array(0), np.array(True))
    program, y = of.compile(of.trace(function, *types), backend), values(2)
    assert_matches(program(values(3), y, 7, False), [y.sum()])
    assert_matches(program(values(4), y, 3, True), function(values(4), y, 3, np.True_))
    with pytest.raises(of.OpforgeError, match="index 7 is outside"):
        program(values(4), y, 7, True)
    with pytest.raises(of.ShapeError, match="does not fit"):
        program(values(3), y, 0, True)


@pytest.mark.parametrize("route", ROUTES)
def test_gradient_graphs(route):
    def loss(table, w, ids, lengths):
        x = of.reverse_sequence(ops.gather(table, ids), lengths)
        y = ops.layer_norm(of.cross(ops.tanh(x @ w), x))[:, ::2]
        return ops.mean(ops.log_softmax(y)[..., 0] * ops.max(ops.gelu(y), -1))

    inputs = values(6, 3), values(3, 3), np.array([[0, 5, 5, 1], [2, 0, 3, 5]]), np.array([4, 2])
    types = *typed(*inputs[:2]), of.TensorType("int64", ("B", "T")), of.TensorType("int64", ("B",))
    graph = of.value_and_grad(of.trace(loss, *types), wrt=["table", "w"])
    assert_matches(runner(graph, route)(*inputs), of.compile(graph)(*inputs))


@pytest.mark.parametrize("backend", PROGRAMS)
def test_eight_threads(backend):
    graph = of.trace(
        lambda x, lengths: of.reverse_sequence(x, lengths) * 2, *typed(values(2, 3), np.array([1, 2]), symbolic=True)
    )
    program = of.compile(graph, backend)

    def work(seed):
        for steps in range(1, 30):
            x, lengths = values(2, steps, seed=seed), np.array([steps, seed % steps])
            assert_matches(program(x, lengths), [of.reverse_sequence(x, lengths) * 2])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.parametrize("backend", PROGRAMS)
def test_arrays_belong_to_the_caller(backend):
    constant, first = values(2), values(2, 3)
    program = of.compile(of.trace(lambda x: (x, x, x + 1, constant), *typed(first)), backend)
    results = program(first)
    read_only = values(2, 3, seed=1)
    read_only.flags.writeable = False
    for x in (read_only, strided(read_only)):
        assert_matches(program(x), [x, x, x + 1, constant])
    assert_matches([first, *results], [values(2, 3), first, first, first + 1, constant], exact=True)
    for position, result in enumerate(results):
        assert not any(np.shares_memory(result, other) for other in (first, *results[:position]))
        result[...] = 0
    assert_matches(program(first), [first, first, first + 1, constant])


UNCHANGED = {
    "itself": lambda x: x,
    "twice": lambda x: (x, x),
    "beside a result": lambda x: (x + 1, x),
    "whole slice": lambda x: x[:],
    "long slice": lambda x: x[: 2**31 - 1],
    "reshape": lambda x: of.reshape(x[None], (-1,)),
    "double reversal": lambda x: of.reverse(of.reverse(x, 0), 0),
    "casts": lambda x: ops.astype(ops.astype(x, "int64" if x.dtype == np.int32 else "float16"), x.dtype),
    "casts around nothing": lambda x: ops.astype(
        ops.astype(x, "int64" if x.dtype == np.int32 else "float16") * 1, x.dtype
    ),
    "neutral arithmetic": lambda x: x * 1 + 0,
    "joined with nothing": lambda x: ops.concat([x, x[:0]]),
    "branch": lambda x: ops.cond(x[0] > 1, lambda: x, lambda: x),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("name", UNCHANGED)
def test_returning_an_input_leaves_earlier_calls_alone(name, dtype, route):
    run = runner(of.trace(UNCHANGED[name], of.TensorType(dtype, ("N",))), route)
    inputs, originals = ([np.full(n, i, dtype) for i, n in enumerate([8, 8, 4, 4, 6, 900, 3])] for _ in range(2))
    results = [run(x) for x in inputs]
    assert_matches(inputs, originals, exact=True)
    assert_matches(results, [as_outputs(UNCHANGED[name](x)) for x in originals], exact=True)


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_an_operator_of_your_own_may_share_a_name_with_ours(backend):
    def compiled(**rules):
        double = of.Operator("sin", lambda x: x, lambda x: x * 2, **rules)
        return of.compile(of.trace(double, of.TensorType("float32", ("N",))), backend)

    assert compiled(decompose=lambda x: x + x)(np.ones(2, np.float32))[0].tolist() == [2, 2]
    with pytest.raises(of.ModelError, match="sin: no such operator"):
        compiled()
