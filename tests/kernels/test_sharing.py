"""Threads: any number of them gives the same answer every time, and a launch does without those that are missing."""

import itertools
import sys

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.core.threads import using_threads
from opforge.kernels.cpu.recurrent.sharing import Costs, Sharing, _cycles, choose, is_worth_a_launch
from opforge.kernels.cpu.runtime import pool
from opforge.ops.recurrent.samples import random_operands
from opforge.ops.sampling import values
from tests.kernels.guarded import always_packed, never_packed, patched
from tests.kernels.processes import linux_only, run
from tests.kernels.test_recurrent import CELLS, assert_accurate, ours, packed_torch


@pytest.mark.parametrize("threads", [3, 16, 64])
@pytest.mark.parametrize(
    ("name", "lengths", "features", "hidden", "directions"),
    [("lstm", [60], 100, 400, 1), ("gru", [1], 512, 512, 2), ("lstm", [1 + row % 4 for row in range(70)], 37, 200, 2)],
)
def test_many_threads_match_pytorch_and_repeat(threads, name, lengths, features, hidden, directions, monkeypatch):
    operands = random_operands(CELLS[name], lengths, max(lengths), features, hidden, directions)
    with using_threads(threads):
        first = ours(name, operands)
        assert_accurate(first, packed_torch(name, operands))
        # On our own helpers, and then with none, as on a busy host.
        for halvings in (0, 10):
            monkeypatch.setattr(pool, "_load", pool.Load())
            pool._load.busy_until, pool._load.halvings = np.inf, halvings
            np.testing.assert_equal(ours(name, operands), first)


@pytest.mark.arm
@pytest.mark.parametrize("reuse", [always_packed, never_packed])
def test_a_thread_group_runs_a_cell_with_reductions_resets_and_shared_weights(reuse):
    def step(x, h, w):
        mixed = ops.layer_norm(ops.concat([x, h], 1) @ w["both"], w["gain"]) + h @ w["both"][:45] + h @ w["twice"].T
        h = ops.tanh(mixed @ w["twice"]) * w["gain"]
        return h, h

    shapes = {"both": (54, 45), "gain": (45,), "twice": (45, 45)}
    arrays = values(5, 7, 9), values(5, 45, seed=1), *[values(*s, seed=len(n)) / 4 for n, s in shapes.items()]
    lengths, resets = np.array([7, 0, 3, 7, 5]), values(5, 7, seed=9) > 1

    def fused(x, h, weights):
        return of.recurrent(step, x, lengths, h, weights, resets=resets)

    def by_loop(x, h, weights):
        outputs = []
        for t in range(7):
            y, new = step(x[:, t], ops.where(resets[:, t, None], 0, h), weights)
            outputs.append(ops.where(t < lengths[:, None], y, 0))
            h = ops.where(t < lengths[:, None], new, h)
        return ops.stack(outputs, 1), h

    def trained(layer):
        results, pullback = of.vjp(lambda x, h, *weights: layer(x, h, dict(zip(shapes, weights, strict=True))), *arrays)
        return results, pullback(results)

    with using_threads(4), patched(choose=lambda *_: Sharing(2, 2, 3), _reuse=reuse):
        assert_accurate(trained(fused), trained(by_loop))


def lstm_costs(features, hidden):
    return Costs(4 * hidden**2, 4 * hidden * features, 80 * hidden, 16 * hidden**2, 16 * hidden * features, 2)


@pytest.mark.parametrize(("rows", "directions", "training"), list(itertools.product([1, 64], [1, 2], [False, True])))
def test_more_threads_are_used_without_more_copies_of_wide_gradients(rows, directions, training):
    costs, before = lstm_costs(512, 512), np.inf
    for threads in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64):
        sharing = choose(costs, rows, 100, directions, threads, training)
        cycles = _cycles(costs, sharing, rows, 100, directions, threads, training)
        assert cycles <= before and (cycles < 0.92 * before or threads > 8)
        assert sharing.thread_groups <= 8
        before = cycles


def test_small_calls_stay_on_one_thread():
    assert not is_worth_a_launch(lstm_costs(32, 32), Sharing(1, 1, 1), 1, 1, 2, 64, False)
    assert is_worth_a_launch(lstm_costs(32, 32), Sharing(1, 1, 1), 1, 500, 2, 64, False)
    assert choose(lstm_costs(32, 32), 1, 1, 2, 64, False) == Sharing(1, 1, 1)
    assert choose(lstm_costs(32, 32), 1, 500, 1, 64, False) == Sharing(1, 1, 1)


def test_a_short_call_that_packs_divides_its_weights():
    kept = lstm_costs(59, 160)
    packing = kept._replace(packed_bytes=kept.bytes + kept.chunk_bytes)
    assert choose(kept, 48, 1, 1, 2, False) == choose(packing, 48, 100, 1, 2, False) == Sharing(2, 2, 1)
    assert choose(packing, 48, 1, 1, 2, False) == Sharing(1, 1, 2)


def test_stalls_lead_to_pauses_that_grow_and_end():
    load = pool.Load()
    load.note(0.004, 100.0)
    load.note(0.004, 101.0)
    assert load.busy_until == 0
    now, lost = 102.0, 0.0
    while now < 132:
        load.note(0.008, now := now + 0.008)
        now, lost = max(now, load.busy_until), lost + 0.008
    assert lost < 0.015 * 30 and load.halvings == 1
    load.note(0.008, now - 0.5)
    assert load.halvings == 2
    load.ran_well = 0.1
    load.note(0.008, 200.0)
    assert load.halvings == 1 and load.busy_until < 200.1


@linux_only
def test_a_launch_does_not_wait_for_helpers_that_never_run():
    script = """
    import opforge as of
    from opforge.kernels.cpu.runtime import pool
    pool._start_thread = lambda function, seat: 1
    w = np.full((1, 2048, 512), 1e-3, np.float32)
    y = of.lstm(np.ones((1, 60, 512), np.float32), None, w, w)[0]
    print(check(), pool.idle[0].hired > 0, bool((y == y[..., :1]).all() and y.min() > 0))
    """
    assert run(script, OMP_NUM_THREADS="8") == "True True True"


@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch has GNU OpenMP only there")
def test_pytorchs_workers_are_used_where_it_is_loaded():
    script = """
    import torch
    torch.ones(1 << 22).exp()
    before = len(os.listdir("/proc/self/task"))
    from opforge.kernels.cpu.runtime import pool
    pool._load.note = lambda lost, now: None
    print(check(), len(pool.idle), pool.idle[0].hired)
    """
    assert run(script, OMP_NUM_THREADS="2") == "True 1 0"
