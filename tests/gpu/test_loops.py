"""The resident schedule on a card, or in the interpreter with every address and barrier checked."""

import os

import numpy as np
import pytest
import torch

import opforge as of
import opforge.torch
from benchmarks.loop_workloads import TINY, WORKLOADS
from opforge import ops
from opforge.compiler.loops import run_loop
from opforge.compiler.triton.staged.tiles import Card, Tile
from opforge.ops.annotating import checked
from opforge.ops.loops.timed import TIME_LOOP, TIME_LOOP_BACKWARD, TIME_LOOP_TRAINING
from tests.compiler import random_loops
from tests.compiler.bodies import DTYPES, LOOPS, MOVEMENTS, Loop, biquad, delta_rule, every_function, normal

# The interpreter computes on masked entries with NumPy, which warns.
pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore:.* encountered in :RuntimeWarning")]


def assert_close(found, expected):
    for have, want in zip(found, expected, strict=True):
        have = have.cpu().numpy()
        assert have.dtype == want.dtype
        scale = np.abs(want[np.isfinite(want)]).max(initial=1) if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(have, want, rtol=0, atol=(3e-5 if want.itemsize == 4 else 1e-12) * scale)


def check(loop, device, layout=lambda x: x, **attrs):
    """Each operator's kernel beside its NumPy meaning."""
    from opforge.kernels.gpu.sweep_plans import SweepPlan

    def run(op, arrays, attrs):
        tensors = [x if torch.is_tensor(x) else layout(torch.tensor(x, device=device)) for x in arrays]
        return SweepPlan(op, tensors, attrs)(tensors)

    attrs, flags = loop.attrs | attrs, loop.flags
    expected = TIME_LOOP.reference(*loop.operands, **attrs)
    *results, saved = run(TIME_LOOP_TRAINING, loop.operands, attrs)
    assert_close(results, expected)
    if any(flags["wanted"]):
        seeds = [np.asarray(np.cos(y)) for y in expected if y.dtype.kind == "f"]
        found = run(TIME_LOOP_BACKWARD, [*loop.operands, saved, *seeds], attrs | flags)
        assert_close(found, TIME_LOOP_BACKWARD.reference(*loop.operands, None, *seeds, **attrs, **flags))


SMALL = {
    "selective_scan": {"steps": 18, "rows": 1, "channels": 40},
    "delta_rule": {"steps": 3, "rows": 2, "heads": 2},
    "biquad": {"steps": 5},
    "small_solves": {"steps": 2},
    "attention": {"steps": 2, "rows": 2},
}


@pytest.mark.parametrize("name", LOOPS)
def test_bodies(name, card):
    check(LOOPS[name](**SMALL[name]), card)


LAYOUTS = {
    "transposed": lambda x: x.permute(*range(x.ndim)[::-1]).contiguous().permute(*range(x.ndim)[::-1]),
    "spaced": lambda x: torch.stack([x, x], -1)[..., 1],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["delta_rule", "biquad", "attention"])
def test_any_strides(name, layout, card):
    check(LOOPS[name](**SMALL[name]), card, LAYOUTS[layout], reverse=layout == "spaced")


@pytest.mark.parametrize("steps", [1, 16, 17])
def test_replay_at_the_ends_of_chunks(steps, card):
    check(delta_rule(steps, rows=1, heads=1, width=18), card, reverse=steps == 17)


def test_tiles_wait_their_turn_on_a_small_card(card, launches, monkeypatch):
    monkeypatch.setattr("opforge.kernels.gpu.launch.card_of", lambda device: Card(multiprocessors=1))
    monkeypatch.setattr("opforge.kernels.gpu.sweep_plans._WARPS", 2)
    check(LOOPS["selective_scan"](steps=2, rows=5, channels=8), card)
    assert all(grid[1] < 5 for grid in launches["run_sweep"]) and launches["add_shares"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_elementwise_operator(dtype, card):
    from opforge.kernels.gpu.sweep_plans import SweepPlan

    loop = every_function(dtype)
    tensors = [torch.tensor(x, device=card) for x in loop.operands]
    found = SweepPlan(TIME_LOOP, tensors, loop.attrs)(tensors)
    for have, want in zip(found, TIME_LOOP.reference(*loop.operands, **loop.attrs), strict=True):
        np.testing.assert_allclose(have.cpu().numpy(), want, rtol=1e-12 if dtype == "float64" else 1e-5, atol=1e-6)


@pytest.mark.parametrize("step", MOVEMENTS)
def test_movement_and_reductions(step, card):
    check(Loop.of(step, [normal(3, 5, 6)], [normal(2, 3, 5, 6)]), card)


def test_nan_wins_a_maximum_and_its_search(card):
    x = normal(2, 9, 12)
    x[1, 3, 5] = x[0, 8, 0] = np.nan
    loop = Loop.of(lambda x: [ops.max(x, 1), ops.argmax(x, 1), ops.min(x, 1)], [], [x])
    found = TIME_LOOP(torch.tensor(x, device=card), **loop.attrs)
    assert_close(found, TIME_LOOP.reference(x, **loop.attrs))


def on(device, loop):
    return [torch.tensor(x, device=device, requires_grad=x.dtype.kind == "f") for x in loop.operands]


def test_bad_data_is_an_error_and_padding_is_none(card):
    tokens = np.zeros((3, 9), int)
    tokens[2, 8] = 2**40
    loop = Loop.of(lambda h, token, table: [h + ops.take(table, token, 0)], [normal(9, 4)], [tokens], [normal(7, 4)])
    with pytest.raises(of.BoundsError):
        run_loop(loop.body, on(card, loop), axes=(0,))
    run_loop(loop.body, on(card, loop), axes=(0,), lengths=[3] * 8 + [2])
    loop = Loop.of(lambda h, x: [checked(h + x, x < 5, "it is too large")], [normal(9)], [normal(4, 9) + 9])
    with pytest.raises(of.ArgumentError, match="it is too large"):
        run_loop(loop.body, on(card, loop), axes=(0,))


def test_later_bad_indices_fail_an_assertion(card, failing_assertion):
    tokens = np.zeros((3, 9), int)
    loop = Loop.of(lambda h, token, table: [h + ops.take(table, token, 0)], [normal(9, 4)], [tokens], [normal(7, 4)])
    run_loop(loop.body, on(card, loop), axes=(0,))
    tokens[2, 8] = 7
    with pytest.raises(Exception, match="an index, a probability or a matrix in a step is not valid"):
        run_loop(loop.body, on(card, loop), axes=(0,))


def test_an_unused_state_adds_no_nan(untried, launches):
    loop = Loop.of(lambda h, x: [ops.sqrt(x), h * x], [normal(2)], [np.float32([[1, 2], [3, 0]])])
    operands = on(untried, loop)
    _, y = run_loop(loop.body, operands, axes=(0, 0))
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(y.sum(), operands))
    assert len(launches["run_sweep"]) == 2


def assert_right(loop, device):
    found = run_loop(loop.body, [x.detach() for x in on(device, loop)], axes=loop.attrs["axes"])
    assert_close(found, TIME_LOOP.reference(*loop.operands, **loop.attrs))


def test_a_kernel_is_tried_once_for_all_sizes(card, launches):
    assert_right(biquad(steps=3), card)
    assert len(launches.pop("run_sweep")) == 3
    assert_right(biquad(steps=4), card)
    assert len(launches["run_sweep"]) == 1


@pytest.mark.parametrize("fault", ["disagreed", "raised"])
def test_a_kernel_that_fails_its_trial_is_not_used(fault, card, monkeypatch):
    from opforge.kernels.gpu.sweep_plans import SweepPlan

    def spoiled(plan, inputs, raises=False, run=SweepPlan.__call__):
        return [y + 1 for y in run(plan, inputs)] if fault == "disagreed" else 1 / 0

    monkeypatch.setattr(SweepPlan, "__call__", spoiled)
    with pytest.warns(RuntimeWarning, match=f"dropped 1 .* {fault}"):
        assert_right(biquad(steps=3), card)
    assert_right(biquad(steps=4), card)


def test_a_lack_of_memory_in_a_trial_decides_nothing(card, launches, monkeypatch):
    def full(*call, **options):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr("opforge.kernels.gpu.sweep_plans.SweepPlan.__call__", full)
        assert_right(biquad(steps=3), card)
    assert_right(biquad(steps=3), card)
    assert launches["run_sweep"]


@pytest.mark.filterwarnings("ignore:.*autograd.function.Function.> should not be instantiated")
def test_a_compiled_backward_pass_does_not_repeat_the_forward_pass(untried, launches):
    with untried:
        workload = WORKLOADS["delta_rule"](T=3, B=2, H=2, K=8)
    torch.compiler.reset()
    compiled = torch.compile(workload.scanned, backend="aot_eager", fullgraph=True)
    workload.train(compiled)
    launches.clear()
    torch.testing.assert_close(workload.train(compiled), workload.train(workload.plain), rtol=1e-4, atol=1e-6)
    assert len(launches["run_sweep"]) == 2


def test_large_products_are_staged_with_several_inputs_and_outputs_and_a_rows_constants(card, launches, monkeypatch):
    monkeypatch.setattr("opforge.kernels.gpu.cell_routes.choose", lambda *_, **__: Tile(16, 512, 1, 4, resident=False))

    def step(h, x, gate, own, w):
        h = ops.tanh(h @ w + x + own)
        return h, h * gate, h + 1

    arrays = [normal(2, 384)], [normal(2, 2, 384), normal(2, 2, 384)], [normal(2, 384), normal(384, 384, scale=0.05)]
    loop = Loop.of(step, *arrays)

    def outcome(run):
        results = run(*(operands := on(card, loop)))
        return results, torch.autograd.grad(sum(y.sin().sum() for y in results), operands)

    def plain(h, xs, gates, *constants):
        first = step(h, xs[0], gates[0], *constants)
        second = step(first[0], xs[1], gates[1], *constants)
        return [second[0], *map(torch.stack, zip(first[1:], second[1:], strict=True))]

    found = outcome(lambda *operands: run_loop(loop.body, operands, axes=(0,) * 4))
    torch.testing.assert_close(found, outcome(plain), rtol=1e-4, atol=1e-4)
    assert len(launches["run_steps"]) == 2


@pytest.fixture
def untried(card, monkeypatch):
    """A wrong kernel is not replaced by the decomposition."""
    monkeypatch.setattr("opforge.kernels.gpu.resident._passes_trial", lambda *call: True)
    return card


# OPFORGE_TEST_SEEDS="100 400" tries others.
@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("OPFORGE_TEST_SEEDS", "8").split())))
@pytest.mark.thorough(but_every=3)
def test_random_loops(seed, untried, launches):
    loop = random_loops.RandomLoop(seed, *([] if untried.type == "cuda" else [19, 3] if seed % 4 else [2, 18]))
    used = [loop.random.random() < 0.7 for _ in range(6)]
    expected = random_loops.results_and_gradients(loop, loop.plain, torch.float64, used)
    found = random_loops.results_and_gradients(loop, loop.fused, getattr(torch, loop.dtype), used, untried)
    random_loops.assert_near(loop, found, expected)
    assert launches["run_sweep"] or launches["run_steps"]


LARGEST = ("attention_decoder", "world_model")


@pytest.mark.filterwarnings("ignore:.*autograd.function.Function.> should not be instantiated")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.thorough] * (name in LARGEST)) for name in WORKLOADS]
)
def test_workloads_through_scan_and_fuse(name, untried, launches, monkeypatch):
    torch.manual_seed(0)
    with untried:
        workload = WORKLOADS[name](**TINY[name])

    def outcome(form):
        torch.manual_seed(1)
        results = workload.results(form)
        loss = sum(result.square().mean() for result in results if result.requires_grad)
        return [*results, *(torch.autograd.grad(loss, workload.leaves) if workload.leaves else ())]

    expected = outcome(workload.plain)
    for form in (workload.scanned, opforge.torch.fuse(workload.plain)):
        launches.clear()
        found = outcome(form)
        assert len(launches["run_sweep"]) == 1 + bool(workload.leaves)
        if workload.is_random:
            # The decomposition draws the same numbers.
            with monkeypatch.context() as patch:
                patch.setattr("opforge.kernels.gpu.resident.run", lambda *call: NotImplemented)
                expected = outcome(form)
        for have, want in zip(found, expected, strict=True):
            torch.testing.assert_close(have, want, rtol=0, atol=1e-4 * want.abs().max().item())
