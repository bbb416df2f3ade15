"""`loop`, the form in which readers give their loops, against plain Python."""

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.ops.loops import loop
from opforge.ops.sampling import values

STEPS = of.TensorType("float32", ("T", 2))


def test_a_carry_may_grow_and_the_data_may_end_the_loop():
    def decode(tokens):
        def step(index, carry):
            new = ops.sum(carry[0], 1, keepdims=True)
            return ops.max(new) < 20, [ops.concat([carry[0], new], 1)], [new[:, 0] + index]

        return loop(step, [tokens], limit=4)

    graph = of.trace(decode, of.TensorType("int64", ("B", 1)))
    assert str(graph.outputs[0].shape[0]) == str(graph.outputs[1].shape[1]) == "B"
    program = of.compile(graph)
    assert [y.tolist() for y in program([[1]])] == [[[1, 1, 2, 4, 8]], [[1], [3], [6], [11]]]
    assert [y.tolist() for y in program([[1], [10]])] == [[[1, 1, 2], [10, 10, 20]], [[1, 10], [3, 21]]]


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize("tests_first", [False, True])
@pytest.mark.parametrize(("start", "stride", "limit"), [(0, 1, None), (1, 2, None), (-2, 3, 2), (0, 1, 2**63 - 1)])
def test_a_counted_loop_becomes_a_scan(start, stride, limit, tests_first, dtype):
    def function(x):
        end = ops.astype(ops.from_dims(x.shape[0]), dtype)

        def step(_, carry):
            counter = carry[0] + stride
            return counter < carry[1], [counter, carry[1]], [carry[0]]

        first = np.array(start, dtype)
        return loop(step, [first, end], limit=limit, proceed=ops.less(first, end) if tests_first else None)[1]

    graph = of.trace(function, STEPS)
    assert "loop" not in [node.op for node in graph.nodes]
    program = of.compile(graph)
    for steps in range(7):
        expected = list(range(start, steps, stride))[:limit] or ([] if tests_first else [start])
        assert program(values(steps, 2))[0].tolist() == expected
    if (start, stride, tests_first) == (0, 1, True):
        assert str(graph.outputs[0].shape[0]) == "T"


def test_a_carry_that_never_changes_is_a_constant_again():
    seen = []

    def step(index, carry):
        seen.append(carry[1].constant is not None)
        return None, [carry[0] * carry[1], carry[1]], []

    graph = of.trace(lambda x: loop(step, [x, np.float32(2)], limit=3)[0], STEPS)
    assert seen[-1]
    assert of.compile(graph)([[1, 2]])[0].tolist() == [[8, 16]]


def test_a_carry_may_change_only_once_another_has_grown():
    def step(index, carry):
        grown, count = carry
        (count,) = ops.cond(ops.from_dims(grown.shape[0]) > 1, lambda: count + 1, lambda: count)
        return None, [ops.concat([grown, grown]), count], []

    graph = of.trace(lambda x, n: loop(step, [x, n], limit=3)[0][1], *[of.TensorType("int64", (1,))] * 2)
    assert of.compile(graph)([0], [0])[0].tolist() == [2]


def test_a_counted_loop_may_stack_nothing():
    assert loop(lambda i, carry: (None, [carry[0] + 1], []), [np.array(0)], limit=2) == ([2], [])


def test_outputs_must_keep_their_shape():
    graph = of.trace(lambda x: loop(lambda i, c: (None, [ops.concat([*c, x])], c), [x], limit=2)[1], STEPS)
    with pytest.raises(of.ShapeError, match="changes between steps"):
        of.compile(graph)(values(1, 2))


def test_deeply_nested_scans_compile_and_save(tmp_path):
    def nested(depth, x):
        if not depth:
            return x + 1
        return loop(lambda i, c: (None, [nested(depth - 1, c[0] + ops.astype(i, "float32"))], []), [x], limit=1)[0][0]

    graph = of.trace(lambda x: nested(24, x), STEPS)
    assert of.compile(graph)([[1, 2]])[0].tolist() == [[2, 3]]
    of.save(graph, tmp_path / "deep.onnx")


def test_deep_nesting_is_refused_before_it_takes_long():
    def nested(depth, x):
        if not depth:
            return ops.concat([x, x])
        return loop(lambda i, c: (None, [nested(depth - 1, c[0])], []), [x], limit=2)[0][0]

    with pytest.raises(of.ShapeError, match="have not settled"):
        of.trace(lambda x: nested(30, x), STEPS)
