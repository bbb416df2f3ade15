"""Loops on every route, against the native backend, with trip counts that grow, shrink and become 0."""

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.backends.common.lowering import lower
from opforge.backends.onnx.rules import ONNX
from opforge.backends.openvino.rules import OPENVINO
from opforge.ops.loops import loop
from opforge.ops.sampling import values
from opforge.testing import assert_matches
from tests.backends.routes import ROUTES, runner
from tests.paddle.test_operators import DATA, mismatches

TYPES = of.TensorType("float32", ("T", "B", 3)), of.TensorType("int64", ())
# The steps, the rows, and `n`.
CALLS = (4, 2, 3), (0, 2, 0), (7, 3, 5), (1, 1, 1), (3, 0, 2), (4, 2, 0), (4, 2, 3)
W = values(3, 3, seed=1)


def both_ways(x, n):
    def step(h, x):
        return ops.tanh(h @ W + x), (h * x, x > 0, ops.sum(h), h[:, :0])

    return [ops.scan(step, ops.sum(x, 0), x, reverse=reverse) for reverse in (False, True)]


def swapping(x, n):
    h = ops.sum(x, 0)
    return ops.scan(lambda c, x: ((c[1] * 1, c[2], c[0] + x, c[3], x), c[1]), (h, h + 1, h * 2, -h, h), x)


def counting(x, n):
    return ops.while_loop(lambda c: c[0] < c[3], lambda c: (c[0] + 1, c[1] + c[0], ~c[2], c[3]), (0, n, False, n))


def growing(x, n):
    def step(i, carry):
        tokens = ops.concat([carry[0], ops.sum(carry[0], 1, keepdims=True)], 1)
        return i < 3, [tokens, carry[1][1:]], [tokens[:, -1], i]

    return loop(step, [ops.sum(x, 0), np.arange(9, dtype=np.float32)], limit=n)


def nested(x, n):
    def step(h, x):
        def rows():
            return ops.scan(lambda total, row: (total + row, total), ops.sum(h, 0), x)[1]

        _, h = ops.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 2, c[1] / 2 + x), (0, h))
        return ops.cond(ops.sum(x) > 0, rows, lambda: h)[0], h

    return ops.cond(n > 0, lambda: ops.scan(step, ops.sum(x, 0), x), lambda: (ops.sum(x, 0), x))


def known_steps(x, n):
    return ops.scan(lambda h, row: (ops.sin(h) + row, h), ops.sum(x, (0, 1)), W)


def gradient(x, n):
    (_, y), pullback = of.vjp(lambda x: ops.scan(lambda h, x: (ops.tanh(h @ W + x), h), ops.sum(x, 0), x), x)
    return pullback((ops.sum(y, 0), y))


def decoder(x, n):
    """As PyTorch exports one: each step runs a layer on `min(T, 1)` steps."""

    def step(carry, _):
        y, h = of.gru(carry[0], None, values(1, 9, 3), values(1, 9, 3, seed=1), h0=carry[1], seq_axis=0)
        return (y, h), y

    return ops.scan(step, (x[:1], ops.sum(x, 0, keepdims=True)), x)


def lengths_of(x, n):
    return ops.minimum(ops.arange(x.shape[1], like=x) * n, x.shape[0])


def own_cell(x, n):
    def step(x, h, w):
        h = ops.tanh(ops.layer_norm(x + h @ w[0]))
        return h, h

    resets = x[:, :, 0] > 1
    return of.recurrent(step, x, lengths_of(x, n), ops.sum(x, 0), (W,), seq_axis=0, reverse=True, resets=resets)


def layer_gradient(x, n):
    def layer(x, w):
        return of.gru(x, lengths_of(x, n), w, values(2, 6, 2), seq_axis=0)

    results, pullback = of.vjp(layer, x, ops.sum(x) / 9 + values(2, 6, 3))
    return pullback(results)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "function",
    [both_ways, swapping, counting, growing, nested, known_steps, gradient, decoder, own_cell, layer_gradient],
)
def test_loops(function, route):
    graph = of.trace(function, *TYPES)
    native, run = of.compile(graph), runner(graph, route)
    for steps, rows, n in CALLS:
        inputs = values(steps, rows, 3, seed=n), np.array(n)
        assert_matches(list(run(*inputs)), native(*inputs))


@pytest.mark.parametrize("target", [ONNX, OPENVINO], ids=["onnx", "openvino"])
def test_steps_have_no_guards_against_empty_sizes(target):
    (body,) = [c.attributes["body"] for c in lower(of.trace(decoder, *TYPES), target).walk() if c.op_type == "Loop"]
    guards = {"Pad", "Slice", "Where", "Select", "Concat", "Max", "Maximum"}
    assert not guards.intersection(call.op_type for call in body.calls)


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: ops.while_loop(lambda i: np.array(True), lambda i: i + 1, n),
        lambda x, n: ops.while_loop(lambda c: c[0], lambda c: (c[0], -c[1]), (True, x)),
        lambda x, n: loop(lambda i, carry: (None, [carry[0] + 1], [i]), [np.zeros(1, np.float32)]),
        lambda x, n: loop(lambda i, carry: (np.array(True), [-carry[0]], []), [x], limit=2**63 - 1, proceed=n > 0),
    ],
)
def test_a_loop_that_cannot_end_is_refused(function, backend):
    with pytest.raises(of.ModelError, match="loop: it would never end"):
        of.compile(of.trace(function, *TYPES), backend)


@pytest.mark.parametrize("route", ["openvino", "xml"])
def test_a_quotient_is_exact_where_a_later_step_rounds_it(route):
    def function(x):
        floors, quotients = ops.scan(lambda c, x: (x / 41, (ops.floor(c), x / 41)), np.float32(0), x)[1]
        return floors, ops.floor(quotients)

    run = runner(of.trace(function, of.TensorType("float32", ("T",))), route)
    assert [y.tolist() for y in run(np.arange(30, dtype=np.float32) * 41)] == [[0, *range(29)], [*range(30)]]


@pytest.mark.parametrize("route", ["xml", "onnx"])
def test_half_precision_without_steps(route):
    def function(x):
        return ops.scan(lambda c, x: (x, c), np.float16(1), x)

    run = runner(of.trace(function, of.TensorType("float16", ("T",))), route)
    for x in (np.arange(3, dtype=np.float16), np.zeros(0, np.float16)):
        assert_matches(list(run(x)), function(x))


def test_paddles_recurrent_gradients_run_on_onnx_runtime():
    assert mismatches(DATA / "paddle" / "pir_recurrent_gradients", "onnxruntime") == {}


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_a_check_that_fails_in_a_step_ends_the_loop(backend):
    def search(x, n):
        return ops.while_loop(lambda i: ops.gather(x, i) < 5, lambda i: i + 1, n)

    program = of.compile(of.trace(search, of.TensorType("float32", ("N",)), TYPES[1]), backend)
    with pytest.raises(IndexError):
        program([1, 2, 3], 0)
    assert program([1, 2, 7], 0)[0] == 2
