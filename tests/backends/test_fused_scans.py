"""Scans that are no cell, which the native backend runs as a `time_loop`, against the same scan step by step."""

import pytest

import opforge as of
from opforge import ops
from opforge.backends.native import NativeProgram
from opforge.core import dims
from opforge.ops.loops import loop
from opforge.ops.sampling import values
from opforge.readers.formulas import element_indices
from opforge.testing import assert_matches

TABLE = values(30, 4, seed=4)


def matrix_state(x, h):
    def step(memory, x):
        memory = 0.9 * memory + x[:, :, None] * h[:, None]
        return memory, ops.sum(memory @ ops.tanh(memory), 1)

    return ops.scan(step, h[:, :, None] * h[:, None], ops.moveaxis(x, 1, 0), reverse=True)


def counted(x, h):
    """It reads at two places, uses its counter as a number, and carries a weight."""

    def step(i, carry):
        total, decay = carry
        now, mirrored = ops.gather(x, i, 1), ops.gather(x, ops.subtract(x.shape[1] - 1, i), 1)
        total = total * decay + ops.sum(now * mirrored, 1) / (ops.astype(i, x.dtype) + 1)
        return None, [total, decay], [total, i]

    return loop(step, [h[:, 0], ops.sigmoid(h[:, 1])], limit=x.shape[1])


def without_state(x, h):
    return ops.scan(lambda _, x: (None, ops.exp(x) + h), None, ops.moveaxis(x, 1, 0))[1]


def indexing(index):
    def function(x, h):
        def step(h, x):
            order = ops.stack([ops.argmax(x + h, 1), ops.argmin(x + h, 1) - 4], 1)
            return ops.sin(h / 2 + x + ops.mean(y := index(h, order), 1, keepdims=True) / 8), y

        return ops.scan(step, h, ops.moveaxis(x, 1, 0))

    return function


def of_each_row(h, order):
    rows = ops.arange(h.shape[0], like=h)
    return ops.gather_nd(
        h[:, :, None, None] * TABLE[:12].reshape(4, 4, 3), ops.stack([rows, order[:, 0], order[:, 1]], 1)
    )


FUNCTIONS = {
    "matrix state": matrix_state,
    "counted": counted,
    "without state": without_state,
    "GatherElements": indexing(lambda h, i: ops.gather_nd(h, element_indices(h, i, 1))),
    "take_along_axis": indexing(lambda h, i: ops.take_along_axis(h, i, 1)),
    "of each row": indexing(of_each_row),
    "of a table": indexing(lambda h, i: ops.gather_nd(TABLE, i)[:, None]),
    "scatter": indexing(lambda h, i: ops.scatter_nd(h, element_indices(h, i, 1), h[:, :2] * 2)),
    "scatter and add": indexing(lambda h, i: ops.scatter_add_nd(h, element_indices(h, i, 1), h[:, :2] * 2)),
}


def traced(function, rows="B", steps="T"):
    return of.trace(function, of.TensorType("float32", (rows, steps, 4)), of.TensorType("float32", (rows, 4)))


def loops(program):
    return [node for node in program.graph.walk() if node.op in ("scan", "recurrent", "time_loop")]


@pytest.mark.parametrize("sizes", [(), (4, 5)], ids=["free", "fixed"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_fused_loop_computes_what_the_scan_does(name, sizes):
    graph = traced(FUNCTIONS[name], *sizes)
    program = of.compile(graph)
    (node,) = loops(program)
    assert node.op == "time_loop"
    # Reading the whole batch by position would be right, but would keep its rows from running apart.
    reads = [inner for inner in node.attrs["body"].graph.nodes if inner.op == "take"]
    assert not any(read.attrs["axis"] == 0 and dims.symbols_of(read.inputs[0].shape) for read in reads)
    for rows, steps in [sizes] if sizes else [(3, 5), (1, 1), (2, 0), (0, 2)]:
        inputs = values(rows, steps, 4), values(rows, 4, seed=5)
        assert_matches(program(*inputs), NativeProgram(graph)(*inputs))


def test_a_size_may_meet_one_of_another_name():
    def function(x, h):
        return ops.scan(lambda total, x: (total / 2 + ops.tanh(x * h), total), x[:, 0], ops.moveaxis(x, 1, 0))

    graph = of.trace(function, of.TensorType("float32", (3, "T", 4)), of.TensorType("float32", ("N", 4)))
    program = of.compile(graph)
    assert [node.op for node in loops(program)] == ["time_loop"]
    for count in (3, 1):
        inputs = values(3, 5, 4), values(count, 4, seed=5)
        assert_matches(program(*inputs), NativeProgram(graph)(*inputs))


def test_an_index_outside_its_axis_still_raises():
    program = of.compile(traced(indexing(lambda h, i: ops.take_along_axis(h, i + 4, 1))))
    assert [node.op for node in loops(program)] == ["time_loop"]
    with pytest.raises(of.BoundsError):
        program(values(2, 3, 4), values(2, 4))


def test_a_scan_that_the_compiler_refuses_stays_but_one_inside_it_is_fused():
    def function(x, h):
        def step(h, now):
            return ops.sort(counted(x, h + now)[0][0][:, None] * h, axis=1), None

        return ops.scan(step, h, ops.moveaxis(x, 1, 0))[0]

    graph, inputs = traced(function), (values(2, 3, 4), values(2, 4))
    program = of.compile(graph)
    assert sorted(node.op for node in loops(program)) == ["scan", "time_loop"]
    assert_matches(program(*inputs), NativeProgram(graph)(*inputs))
