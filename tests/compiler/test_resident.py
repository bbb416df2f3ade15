"""The resident schedule's machine code beside the loop's NumPy meaning, between inaccessible pages."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.compiler.loops import run_loop
from opforge.compiler.schedule import resident as schedule
from opforge.compiler.schedule.blocking import Machine
from opforge.core import plans
from opforge.core.subgraphs import Subgraph
from opforge.core.tape import linearize
from opforge.core.threads import using_threads
from opforge.core.tracing import trace
from opforge.kernels.cpu import resident, resident_tables
from opforge.kernels.cpu.runtime import launch, memory
from opforge.ops.annotating import checked, with_gradient
from opforge.ops.loops.timed import TIME_LOOP, TIME_LOOP_BACKWARD, TIME_LOOP_TRAINING
from tests.compiler.bodies import DTYPES, LOOPS, MOVEMENTS, Loop, biquad, delta_rule, every_function, normal
from tests.kernels.guarded import guarded, guarded_empty

pytestmark = pytest.mark.arm


def assert_close(found, expected):
    for have, want in zip(found, expected, strict=True):
        assert have.dtype == want.dtype
        scale = np.abs(want[np.isfinite(want)]).max(initial=1) if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(have, want, rtol=0, atol=3e-5 * scale)


def guarded_call(op, inputs, attrs, at_end, pick=None):
    """Inputs, outputs and the workspace all touch a guard page, and the last two start as NaN."""
    inputs, types = [guarded(x, at_end) for x in inputs], op.output_types(plans.host_types(op, inputs, attrs), attrs)
    runner = plans.choose_kernel(op, plans.Call(inputs, types, attrs))
    runner.schedules = runner.schedules if pick is None else runner.schedules[pick:][:1]
    with mock.patch.object(memory, "workspace", lambda purpose, size: guarded_empty(size, np.uint8, at_end)):
        return runner.fill(inputs, [guarded_empty(type.shape, type.dtype, at_end) for type in types])


def check(loop, *, at_end=True, pick=None, layout=lambda x: x, **attrs):
    operands, attrs, flags = list(map(layout, loop.operands)), loop.attrs | attrs, loop.flags
    expected = TIME_LOOP.reference(*operands, **attrs)
    *results, saved = guarded_call(TIME_LOOP_TRAINING, operands, attrs, at_end, pick)
    assert_close(results, expected)
    if any(flags["wanted"]):
        inputs = [*operands, saved, *[layout(np.asarray(np.cos(y))) for y in expected if y.dtype.kind == "f"]]
        found = guarded_call(TIME_LOOP_BACKWARD, inputs, attrs | flags, at_end, pick)
        assert_close(found, TIME_LOOP_BACKWARD.reference(*inputs, **attrs, **flags))


LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": np.asfortranarray,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "spaced": lambda x: np.stack([x, x], -1)[..., 0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", LOOPS)
def test_any_strides_stay_between_guard_pages(name, layout):
    for at_end, pick, threads in ((False, 0, 1), (True, -1, 3), (True, 0, 5)):
        with using_threads(threads), mock.patch.object(resident_tables, "_CYCLES_PER_PART", 1):
            check(LOOPS[name](), at_end=at_end, pick=pick, layout=LAYOUTS[layout], reverse=layout == "reversed")


@pytest.mark.parametrize("machine", [Machine(16, 32), Machine(64, 32)])
@pytest.mark.parametrize("name", LOOPS)
def test_the_vectors_of_other_processors(name, machine):
    with mock.patch.object(resident, "machine", lambda: machine):
        check(LOOPS[name](), pick=0)


@pytest.mark.parametrize("steps", [1, 15, 16, 17, 33, 1100])
def test_replay_at_the_ends_of_chunks(steps):
    for reverse in (False, True):
        check(delta_rule(steps, heads=1, width=18), reverse=reverse)


def test_new_rows_and_steps_compile_nothing():
    check(LOOPS["attention"]())
    loaded = len(launch._kernels)
    for rows, steps in ((2, 1), (37, 9)):
        check(LOOPS["attention"](steps, rows))
    assert len(launch._kernels) == loaded


def test_training_memory_does_not_grow_as_steps_times_state():
    loop = delta_rule(steps=4096, rows=1, heads=1, width=64)

    def train():
        results, pullback = linearize(lambda *xs: run_loop(loop.body, xs, axes=(0,) * 4), loop.operands, [True] * 4)
        pullback(results)

    train()
    memory._idle.clear()
    tracemalloc.start()
    train()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096 * loop.operands[0].nbytes / 4


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_elementwise_operator(dtype):
    loop = every_function(dtype)
    x, y = loop.operands
    for have, want in zip(TIME_LOOP(x, y, **loop.attrs), TIME_LOOP.reference(x, y, **loop.attrs), strict=True):
        np.testing.assert_allclose(have, want, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("step", MOVEMENTS)
def test_movement_and_reductions(step):
    for rows in (1, 11):
        check(Loop.of(step, [normal(rows, 5, 6)], [normal(3, rows, 5, 6)]))


def test_nan_wins_a_maximum_and_its_search():
    x = normal(2, 9, 12)
    x[1, 3, 5] = x[0, 8, 0] = np.nan
    loop = Loop.of(lambda x: [ops.max(x, 1), ops.argmax(x, 1), ops.min(x, 1)], [], [x])
    assert_close(TIME_LOOP(x, **loop.attrs), TIME_LOOP.reference(x, **loop.attrs))


@pytest.mark.parametrize("index", [7, -8, 2**40])
def test_an_index_outside_its_table_is_an_error(index):
    tokens = np.zeros((3, 9), int)
    tokens[2, 8] = index
    loop = Loop.of(lambda h, token, table: [h + ops.take(table, token, 0)], [normal(9, 4)], [tokens], [normal(7, 4)])
    with pytest.raises(of.BoundsError):
        guarded_call(TIME_LOOP, loop.operands, loop.attrs, True)
    # It is padding here.
    run_loop(loop.body, loop.operands, axes=(0,), lengths=[3] * 8 + [2])


def test_a_check_that_fails_is_an_error():
    loop = Loop.of(lambda h, x: [checked(h + x, x < 5, "it is too large")], [normal(9)], [normal(4, 9)])
    TIME_LOOP(*loop.operands, **loop.attrs)
    loop.operands[1][3, 8] = 6
    with pytest.raises(of.ArgumentError, match="it is too large"):
        TIME_LOOP(*loop.operands, **loop.attrs)


def test_a_gradient_rule_that_is_not_linear_sees_no_spare_lanes():
    def step(h, x, w):
        y = h * w + x
        return with_gradient([y], [y], [], Subgraph(trace(lambda g: ops.tanh(g) + 1, y.type)))

    check(Loop.of(step, [normal(3, 2)], [normal(4, 3, 2)], [normal(2)]))


def test_an_unused_state_adds_no_nan():
    xs = np.array([[1.0, 2.0], [3.0, 0.0]], np.float32)
    loop = Loop.of(lambda h, x: [ops.sqrt(x), h * x], [normal(2)], [xs])
    results, pullback = linearize(lambda *own: TIME_LOOP(*own, **loop.attrs), loop.operands, [True, True])
    assert all(np.isfinite(gradient).all() for gradient in pullback([None, np.ones_like(results[1])]))


@pytest.mark.parametrize("reverse", [False, True])
def test_padding_reaches_no_result_and_no_gradient(reverse):
    def step(h, x, own, w):
        h = ops.tanh(h * w + ops.log(x) / own)
        return h, h

    lengths, x, own = np.array([3, 0, 5, 1]), np.abs(normal(5, 4, 2)) + 0.1, np.abs(normal(4, 2)) + 1
    x[np.arange(5)[:, None] >= lengths], own[1] = np.nan, 0
    loop = Loop.of(step, [normal(4, 2)], [x], [own, normal(2)])

    def by_rows(h, x, own, w):
        ys = []
        for row, length in enumerate(lengths):
            state = h[row]
            for t in range(length)[:: -1 if reverse else 1]:
                state = step(state, x[t, row], own[row], w)[0]
                ys.append(ops.sum(state))
            ys.append(ops.sum(state))
        return [sum(ys)]

    def fused(*operands):
        return [sum(map(ops.sum, run_loop(loop.body, operands, axes=(0, 0), reverse=reverse, lengths=lengths)))]

    found, expected = (linearize(run, loop.operands, [True] * 4) for run in (fused, by_rows))
    assert_close(
        *[[*map(np.asarray, (*results, *pullback([np.float32(1)])))] for results, pullback in (found, expected)]
    )


@pytest.mark.parametrize(
    ("marks", "error"),
    [
        ({"lengths": [71] * 19}, of.LengthError),
        ({"lengths": [1, 2]}, of.ShapeError),
        ({"resets": np.zeros((19, 70), bool)}, of.ShapeError),
        ({"resets": np.zeros((70, 19))}, of.DTypeError),
    ],
)
def test_bad_lengths_and_resets(marks, error):
    loop = biquad()
    run_loop(loop.body, loop.operands, axes=(0, 0))
    with pytest.raises(error, match="scan"):
        run_loop(loop.body, loop.operands, axes=(0, 0), **marks)


def test_results_repeat_bit_for_bit_on_several_threads():
    loop = LOOPS["selective_scan"]()
    with using_threads(3), mock.patch.object(resident_tables, "_CYCLES_PER_PART", 1):
        *results, saved = TIME_LOOP_TRAINING(*loop.operands, **loop.attrs)
        runs = [TIME_LOOP_BACKWARD(*loop.operands, saved, *results, **loop.attrs, **loop.flags) for _ in range(5)]
    assert all(np.array_equal(a, b) for run in runs for a, b in zip(run, runs[0], strict=True))


@pytest.mark.parametrize("name", LOOPS)
def test_a_long_step_in_several_functions(name):
    schedule.schedules.cache_clear()
    with mock.patch.object(schedule, "_SECTION_LENGTH", 7):
        check(LOOPS[name](), pick=0)
    schedule.schedules.cache_clear()
