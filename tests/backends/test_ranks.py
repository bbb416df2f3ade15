"""Branches that return different ranks, on the runtimes and in their files."""

import itertools

import numpy as np
import onnx
import pytest

import opforge as of
from opforge import ops
from opforge.ops.sampling import values
from opforge.testing import assert_matches
from tests.backends.routes import PROGRAMS, runner

ROUTES = (*PROGRAMS, "onnx", "xml")
TYPES = of.TensorType("float32", ("B", 3)), of.TensorType("bool", ()), of.TensorType("bool", ())


def either(flag, x):
    return ops.cond(flag, lambda: ops.sum(x, 0), lambda: x * 2)[0]


def as_outputs(x, p, q):
    nested = ops.cond(p, lambda: either(q, x), lambda: ops.astype(ops.argmax(x), "float32"))
    return x + 1, *nested, ops.cond(q, lambda: x[None] > 0, lambda: q)[0]


def read_by_later_nodes(x, p, q):
    a, b = either(p, x), either(q, ops.tanh(x))
    return ops.softmax(a * b + a) @ values(3, 2), ops.sum(a), ops.reshape(b, (-1,))


def passed_into_a_branch(x, p, q):
    a = either(p, x)
    return ops.cond(q, lambda: ops.exp(a), lambda: ops.sum(a))


def within_a_loop(x, p, q):
    return ops.scan(lambda total, row: (total + ops.sum(either(p, ops.stack([row, row]))), total), ops.sum(x), x)


def read_by_a_loop(x, p, q):
    a = either(p, x)
    return ops.scan(lambda total, row: (total + ops.sum(a * row), None), ops.sum(x), x)[:1]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "function", [as_outputs, read_by_later_nodes, passed_into_a_branch, within_a_loop, read_by_a_loop]
)
def test_each_branch_gives_its_own_rank(function, route):
    run = runner(of.trace(function, *TYPES), route)
    cases = [
        (values(rows, 3), *map(np.array, flags)) for rows in (1, 4) for flags in itertools.product(*[(True, False)] * 2)
    ]
    expected = [[np.asarray(y) for y in function(*case)] for case in cases]
    highest = np.max([[y.ndim for y in outputs] for outputs in expected], 0)
    for case, outputs in zip(cases, expected, strict=True):
        for actual, y, rank in zip(run(*case), outputs, highest, strict=True):
            assert_matches(actual, y[(None,) * (rank - y.ndim)] if route == "xml" else y)


@pytest.mark.parametrize("route", ROUTES)
def test_a_rank_that_a_later_node_refuses_is_an_error(route):
    run = runner(of.trace(lambda x, p, q: ops.sum(either(p, x), 1), *TYPES), route)
    x, no = values(4, 3), np.array(False)
    assert_matches(run(x, no, no)[0], (x * 2).sum(1))
    with pytest.raises(Exception, match=r"(?i)axis|bounds|range|shape"):
        run(x, np.array(True), no)


@pytest.mark.parametrize("backend", ["native", "openvino"])
def test_the_written_file_loads_back(backend, tmp_path):
    of.save(of.trace(as_outputs, *TYPES), tmp_path / "model.onnx")
    assert [len(y.type.tensor_type.shape.dim) for y in onnx.load(tmp_path / "model.onnx").graph.output] == [2, 0, 0]
    program, x = of.compile(of.load(tmp_path / "model.onnx"), backend), values(4, 3)
    for p, q in itertools.product(map(np.array, (True, False)), repeat=2):
        for actual, expected in zip(program(x, p, q), as_outputs(x, p, q), strict=True):
            assert_matches(actual, np.asarray(expected))
