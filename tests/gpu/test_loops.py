"""The resident schedule on a card, or in the interpreter with every address and barrier checked."""

import os

import numpy as np
import pytest
import torch

from opforge.ops.loops.timed import TIME_LOOP, TIME_LOOP_BACKWARD, TIME_LOOP_TRAINING
import opforge.torch
from benchmarks.loop_workloads import WORKLOADS
from tests.compiler import random_loops
from tests.compiler.bodies import LOOPS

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


@pytest.fixture
def untried(card, monkeypatch):
    """A wrong kernel is not replaced by the decomposition."""
    monkeypatch.setattr("opforge.kernels.gpu.resident._passes_trial", lambda *call: True)
    return card


# OPFORGE_TEST_SEEDS="100 400" tries others.
@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("OPFORGE_TEST_SEEDS", "8").split())))
def test_random_loops(seed, untried, launches):
    loop = random_loops.RandomLoop(seed, *([] if untried.type == "cuda" else [19, 3] if seed % 4 else [2, 18]))
    used = [loop.random.random() < 0.7 for _ in range(6)]
    expected = random_loops.results_and_gradients(loop, loop.plain, torch.float64, used)
    found = random_loops.results_and_gradients(loop, loop.fused, getattr(torch, loop.dtype), used, untried)
    random_loops.assert_near(loop, found, expected)
    assert launches["run_sweep"] or launches["run_steps"]


SIZES = {
    "selective_scan": {"T": 18, "B": 2, "D": 40},
    "delta_rule": {"T": 5, "B": 2, "H": 2, "K": 40},
    "kalman": {"T": 4, "B": 9},
    "crf": {"T": 5, "B": 2},
    "biquad": {"T": 5, "B": 19},
    "buckets": {"T": 5, "B": 19},
    "advantages": {"T": 6, "B": 19},
    "neural_ode": {"T": 5, "B": 2},
    "spiking": {"T": 5, "B": 2},
    "attention_decoder": {"T": 4, "B": 2, "S": 7},
    "world_model": {"T": 4, "B": 2},
}


@pytest.mark.filterwarnings("ignore:.*autograd.function.Function.> should not be instantiated")
@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_through_scan_and_fuse(name, untried, launches, monkeypatch):
    torch.manual_seed(0)
    with untried:
        workload = WORKLOADS[name](**SIZES[name])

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
