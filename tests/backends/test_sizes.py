"""Sizes that grow from call to call, turn out 0, or break a rule only once the data has arrived."""

import subprocess
import sys

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.backends.common.lowering import lower
from opforge.backends.openvino.rules import OPENVINO
from opforge.core.threads import using_threads
from opforge.core.tracing import as_outputs
from opforge.ops.sampling import values
from opforge.readers.formulas import extreme
from opforge.testing import assert_matches
from tests.backends.random_graphs import layer, weights
from tests.backends.routes import PROGRAMS, ROUTES, runner, typed

STEPS = of.TensorType("float32", ("B", "T", 3))
OWN_ROUTES = (*PROGRAMS, "xml", "onnx")


def check(function, route, *sizes):
    run = runner(of.trace(function, STEPS), route)
    for rows, steps in sizes:
        x = values(rows, steps, 3, seed=steps)
        assert_matches(run(x), as_outputs(function(x)))


def chosen(x):
    return ops.cond(ops.sum(x) > 0, lambda: x * 2, lambda: x * 3)[0]


def chosen_at_a_known_size(x):
    widths = (0, 4 - x.shape[0]), (0, 30 - x.shape[1]), (0, 0)
    return ops.cond(ops.sum(x) > 0, lambda: ops.pad(x, widths), lambda: ops.pad(-x, widths))[0]


def chosen_inside_a_branch(x):
    return ops.cond(x[0, 0, 0] > 0, lambda: ops.sum(ops.stack([chosen(x) + 1] * 9), 0), lambda: x)[0]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("choose", [chosen, chosen_at_a_known_size, chosen_inside_a_branch])
def test_results_of_a_conditional_survive_larger_tensors_after_them(choose, route):
    def function(x):
        y = choose(x) + 1
        return ops.sum(y @ ops.matrix_transpose(y), 1), ops.sum(ops.concat([choose(-x) + 2] * 9, 1), 1)

    check(function, route, (2, 6), (2, 6), (2, 9), (1, 2), (4, 20))


@pytest.mark.parametrize("route", OWN_ROUTES)
def test_arithmetic_on_a_later_result_of_lower_rank(route):
    def function(x):
        _, h = of.gru(x, None, *[part * x[0, 0, 0] for part in layer(x, 3, 1)])
        _, y = ops.cond(x[0, 0, 0] > 0, lambda: (x, x[0, :, :2].sum(0)), lambda: (-x, x[0, 0, :2]))
        return -h, y[None, :, None] * np.full((1, 1, 1), 3, np.float32)

    check(function, route, (5, 7), (3, 2))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("shape", [("B", "T", 3), (20, 9, 3)], ids=str)
def test_two_recurrent_layers_on_one_input(shape, ragged, route):
    def function(x):
        lengths = ops.arange(x.shape[1], like=x) % 5 if ragged else None
        first, second = (of.gru(x, lengths, *layer(x, 3, 1), seq_axis=0, reset_after=flag)[0] for flag in (True, False))
        return first, second, ops.transpose(x, (1, 0, 2))

    x = values(20, 9, 3)
    assert_matches(runner(of.trace(function, of.TensorType("float32", shape)), route)(x), function(x))


@pytest.mark.parametrize("route", ROUTES)
def test_intermediates_that_turn_out_empty(route):
    def function(x):
        rest = x[:, 2:]
        image = ops.conv(rest[:, None], weights(2, 1, 2, 2), weights(2), pads=1)
        spread = ops.broadcast_to(x[:, :1], rest.shape) + x[:, :1]
        return (
            ops.sum(ops.ones_like(rest) * 2),
            spread,
            ops.zeros_like(rest, dtype="int32") - 1,
            image,
            ops.ones_like(rest[0, :, 0]) * 2,
        )

    check(function, route, (2, 2), (2, 5), (1, 1), (3, 3))


@pytest.mark.parametrize("route", OWN_ROUTES)
def test_padding_a_batch_that_turns_out_empty(route):
    def function(x):
        return [ops.pad(x[2:], [(0, 0), (0, 0), (1, 2)], mode=mode) for mode in ("reflect", "edge")]

    check(function, route, (3, 2), (2, 2))


@pytest.mark.parametrize("backend", PROGRAMS)
def test_pooling_a_batch_that_turns_out_empty(backend):
    def function(x):
        (chosen,) = ops.cond(x[0, 0, 0] < 99, lambda: x[2:], lambda: x)
        parts = x[2:], x[:, 2:], x[5:2], chosen
        return [pool(part, 2) for part in parts for pool in (ops.max_pool, ops.avg_pool)]

    check(function, backend, (3, 3), (2, 3), (3, 2), (4, 4))


@pytest.mark.parametrize("route", OWN_ROUTES)
@pytest.mark.parametrize("cut", [np.s_[5:2], np.s_[-1:-3], np.s_[:, 5:2], np.s_[..., 2:2]], ids=str)
def test_recurrent_layers_on_what_is_always_empty(cut, route):
    def function(x):
        x = x[cut]
        return *of.lstm(x, None, *layer(x, 4, 2)), *of.gru(x, None, *layer(x, 3, 1), weights(1, 6))

    check(function, route, (6, 7), (1, 2))


@pytest.mark.parametrize("route", ROUTES)
def test_empty_constants_keep_their_shape(route):
    def function(x):
        return x[:0, :0], np.zeros((0,), np.int64), ops.concat([x[0, :, 0], np.zeros(0, np.float32)]), x[0, 0, :0] > 0

    check(function, route, (2, 3))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("route", OWN_ROUTES)
def test_a_computed_shape_that_does_not_fit_fails_every_time(route, threads):
    x = values(2, 3)
    with using_threads(threads):
        run = runner(of.trace(lambda x, shape: of.reshape(x, shape) + 1, *typed(x, np.array([3, 2]))), route)
    bad_shapes = [5, 5], [0, 2], [0, 10**6], [4, -1], [-1, -1], [-2, -3], [-2, 3], [6, 0], [2**16 + 1, 2**16 - 1]
    for bad, good in zip(bad_shapes, [[3, 2], [0, -1], [-1, 1]] * 3, strict=True):
        for _ in range(2):
            with pytest.raises(of.ShapeError if route in PROGRAMS else Exception, match=r"(?i)shape"):
                run(x, np.array(bad))
        assert_matches(run(x, np.array(good)), [of.reshape(x, good) + 1])


@pytest.mark.parametrize("backend", PROGRAMS)
def test_a_computed_shape_for_what_turns_out_empty(backend):
    def function(x, shape):
        return [of.reshape(x[2:], shape)]

    program, x = of.compile(of.trace(function, STEPS, of.TensorType("int64", (2,))), backend), values(2, 2, 3)
    assert_matches(program(x, [-1, 5]), function(x, [-1, 5]))
    for shape in ([0, -1], [3, 0]):
        with pytest.raises(of.ShapeError):
            program(x, shape)


LATE_RULES = {
    "add": lambda part, x: part + x,
    "concat": lambda part, x: ops.concat([part, x], 1),
    "matmul": lambda part, x: x.T @ part,
    "reshape": lambda part, x: of.reshape(part, (2, x.shape[0] * 2)),
    "broadcast": lambda part, x: ops.broadcast_to(part, x.shape),
    "lengths": lambda part, x: of.reverse_sequence(
        part, ops.full((4,), 4, dtype="int64", like=x), seq_axis=0, batch_axis=1
    ),
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("backend", PROGRAMS)
@pytest.mark.parametrize("name", LATE_RULES)
def test_a_size_from_data_that_breaks_a_rule_fails_every_time(name, backend, threads):
    def function(x, count):
        return [LATE_RULES[name](x[: ops.to_dim(count)], x)]

    with using_threads(threads):
        program = of.compile(of.trace(function, of.TensorType("float32", ("N", 4)), *typed(np.array(1))), backend)
    for seed, count in enumerate([4, 3, 3, 4, 2, 2, 4]):
        x = values(4, 4, seed=seed)
        if count == 4:
            assert_matches(program(x, count), function(x, np.array(count)))
        else:
            with pytest.raises((of.ShapeError, of.LengthError)):
                program(x, count)


@pytest.mark.parametrize("backend", PROGRAMS)
def test_values_are_checked_in_branches_and_for_empty_results(backend):
    def function(x, lengths, index):
        return *ops.cond(index > 0, lambda: of.reverse_sequence(x, lengths), lambda: x), ops.gather(x[:, :0], index)

    x, lengths = values(2, 3), np.array([3, 1])
    program = of.compile(of.trace(function, *typed(x, lengths, np.array(1))), backend)
    assert_matches(program(x, lengths, 1), function(x, lengths, np.array(1)))
    with pytest.raises(of.LengthError, match="row 0"):
        program(x, [4, 1], 1)
    with pytest.raises(of.OpforgeError, match="index 2 is outside"):
        program(x, lengths, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stops_growing_with_new_shapes():
    script = """
import numpy as np
import opforge as of
w = np.ones((1, 16, 4), np.float32)
program = of.compile(of.trace(lambda x: of.lstm(x, None, w, w), of.TensorType("float32", ("B", "T", 4))), "openvino")
for batches in (range(1, 11), range(11, 21)):
    for rows in batches:
        for steps in range(1, 21):
            program(np.ones((rows, steps, 4), np.float32))
    print(open("/proc/self/statm").read().split()[5])
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    before, after = map(int, printed.split())
    assert after < 1.1 * before


@pytest.mark.parametrize("route", OWN_ROUTES)
def test_sizes_are_divided_exactly(route):
    def function(x):
        n = x.shape[0]
        return ops.from_dims([n // 2, (n + 3) // 4, (n - 9) // 8, (5 - n) // 2, n // 3], like=x)

    run = runner(of.trace(function, of.TensorType("uint8", ("N",))), route)
    # The last two are not float32 numbers.
    for size in (1, 2, 3, 8, 9, 41, 2**24 + 1, 2**24 + 3):
        x = np.zeros(size, np.uint8)
        assert_matches(run(x), [function(x)])


def test_openvino_raises_on_one_thread_without_handing_over_the_call(monkeypatch):
    with using_threads(1):
        program = of.compile(of.trace(ops.add, *typed(values(2), values(3), symbolic=True)), "openvino")
    monkeypatch.setattr("openvino.InferRequest.start_async", None)
    for _ in range(2):
        assert_matches(program(values(2), values(2)), [values(2) * 2])
        # Past the program's own check of the sizes.
        with pytest.raises(RuntimeError, match="shape"):
            program._run([values(2), values(3)])


@pytest.mark.parametrize(
    ("source", "padded_in", "least_steps"),
    [
        (lambda x: x, ["file"], 0),
        (lambda x: x[:, 2:], ["file", "program"], 0),
        (lambda x: ops.moveaxis(ops.conv(ops.moveaxis(x, 1, 2), values(3, 3, 2)), 2, 1), [], 2),
    ],
)
def test_a_maximum_is_padded_only_where_its_axis_can_be_empty(source, padded_in, least_steps):
    def function(x):
        return extreme(source(x), (1,), False, largest=True)

    for kind in ("file", "program"):
        calls = lower(of.trace(function, STEPS), OPENVINO, for_program=kind == "program").calls
        assert any(call.op_type == "Pad" for call in calls) == (kind in padded_in)
    for route in OWN_ROUTES:
        check(function, route, (2, 5), (2, 2), (2, least_steps), (1, 4))
