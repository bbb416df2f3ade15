"""Scans that become a recurrent layer, and scans that lose what nothing reads, against the loops as traced."""

import signal

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.backends.native import NativeProgram
from opforge.compiler.fusion import fuse_loops
from opforge.core.replay import rebuild
from opforge.ops.loops import loop
from opforge.ops.sampling import values
from opforge.testing import assert_matches
from opforge.transforms.simplify import simplify

TYPES = [
    of.TensorType("float32", ("B", "T", 3)),
    of.TensorType("float32", ("B", 4)),
    of.TensorType("int64", ("B",)),
]
W, U, BIAS, TABLE = values(3, 4, seed=1) / 2, values(4, 4, seed=2) / 2, values(4, seed=3), values(9, 3, seed=4)


def cell(x, h):
    return ops.tanh(x @ W + h @ U + BIAS)


def counted(read, carry, steps, limit=None):
    def step(i, carry):
        h, ys = read(i, carry[1], carry[0])
        return None, [h, carry[1] - 1], ys

    last = ops.astype(ops.from_dims(steps - 1), "int32")
    return loop(step, [carry, last], limit=steps if limit is None else limit)


def plain(x, h, lengths):
    return ops.scan(lambda h, x: (cell(x, h),) * 2, h, ops.moveaxis(x, 1, 0), reverse=True)


def masked_and_backwards(x, h, lengths):
    def read(i, back, h):
        new, is_real = cell(ops.gather(x, back, 1), h), ops.expand_dims(ops.astype(back, "int64") < lengths, 1)
        return ops.where(is_real, new, h), [ops.where(is_real, new, 0), h, i]

    return counted(read, h, x.shape[1])


def embedding_inside(x, h, lengths):
    ids = ops.astype(ops.abs(x[:, :, 0]), "int64") % 9
    return counted(lambda i, back, h: (cell(ops.gather(TABLE, ops.gather(ids, i, 1)), h), []), h, x.shape[1])


def all_but_the_last(x, h, lengths):
    def read(i, back, h):
        return (new := ops.expand_dims(cell(ops.gather(x, i, 1), h[0]), 0)), [new]

    return counted(read, ops.expand_dims(h, 0), x.shape[1], limit=x.shape[1] - 1)


def without_inputs(x, h, lengths):
    return counted(lambda i, back, h: (cell(ops.sum(x, 1), h), [h]), h, x.shape[1])


def carrying_weights(x, h, lengths):
    return ops.scan(lambda c, x: ((cell(x, c[0] @ c[1]), c[1]), None), (h, U), ops.moveaxis(x, 1, 0))[0]


def across_rows(x, h, lengths):
    return ops.scan(lambda h, x: (cell(x, h) - ops.sum(h, 0), h), h, ops.moveaxis(x, 1, 0))


def calls():
    for rows, steps in ((3, 5), (1, 1), (2, 0), (0, 2)):
        yield values(rows, steps, 3), values(rows, 4, seed=5), np.arange(rows) * steps // 2


def operators(graph):
    return [node.op for node in graph.walk()]


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(
    "function",
    [plain, masked_and_backwards, embedding_inside, all_but_the_last, without_inputs, carrying_weights, across_rows],
)
def test_the_layer_computes_what_the_loop_does(function, fixed):
    for inputs in list(calls())[: 2 if fixed else None]:
        graph = of.trace(function, *[of.TensorType(x.dtype, x.shape) for x in inputs] if fixed else TYPES)
        fused = fuse_loops(graph)
        if not fixed or len(inputs[0]) > 1:
            assert ("time_loop" if function is across_rows else "recurrent") in operators(fused)
        # Decomposed, so that no kernel is compiled.
        assert_matches(NativeProgram(of.decompose(fused))(*inputs), NativeProgram(graph)(*inputs))


def test_the_native_backend_runs_the_layer():
    graph = of.trace(masked_and_backwards, *TYPES)
    program = of.compile(graph)
    assert operators(program.graph).count("recurrent") == 1
    for inputs in calls():
        assert_matches(program(*inputs), NativeProgram(graph)(*inputs))


def test_inputs_may_name_the_batch_differently():
    def function(x, h):
        return counted(lambda i, back, h: (cell(ops.gather(x, i, 1), h), [h]), h, x.shape[1])

    graph = of.trace(function, TYPES[0], of.TensorType("float32", ("rows", 4)))
    fused, inputs = fuse_loops(graph), next(calls())[:2]
    assert "recurrent" in operators(fused)
    assert_matches(NativeProgram(of.decompose(fused))(*inputs), NativeProgram(graph)(*inputs))
    with pytest.raises(of.ShapeError, match="would broadcast its carry"):
        NativeProgram(graph)(inputs[0], inputs[1][:1])


def test_a_scan_loses_what_nothing_reads():
    def function(x, h, lengths):
        def step(carry, x):
            unread, feeding, shown = carry
            return (ops.exp(unread), ops.sin(feeding), shown + feeding), (ops.cos(x), ops.zeros((h.shape[0],), like=x))

        (_, _, shown), (_, zeros) = ops.scan(step, (h, ops.sum(h), ops.sum(x)), ops.moveaxis(x, 1, 0))
        return shown, zeros

    graph = of.trace(function, *TYPES)
    assert {"sin", "cos"} & set(operators(simplify(graph))) == {"sin"}
    for inputs in calls():
        assert_matches(of.compile(graph)(*inputs), NativeProgram(graph)(*inputs))


def test_a_branch_that_a_known_size_chooses_is_inlined():
    inner = of.trace(lambda h: ops.cond(ops.from_dims(h.shape[0]) > 2, lambda: h[0], lambda: h), TYPES[1])
    graph = simplify(rebuild(inner, types=[of.TensorType("float32", (3, 4))]))
    assert "cond" not in operators(graph) and graph.outputs[0].shape == (4,)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
@pytest.mark.parametrize(
    "endless",
    [
        lambda x: ops.while_loop(lambda x: x > 0, lambda x: x * 1, x),
        lambda x: loop(lambda i, carry: (None, [carry[0] + 1], [i]), [x]),
        lambda x: loop(lambda i, carry: (None, [carry[0] + 1], []), [np.float32(0)], limit=2**40)[0],
    ],
)
def test_an_endless_loop_compiles_and_can_be_interrupted(endless):
    program = of.compile(of.trace(endless, of.TensorType("float32", ())))
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            program(1.0)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
