"""Cells that do more than compute: they write, log, draw numbers or leave autograd."""

import collections
import contextlib
import copy
import functools
import random
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opforge as of
from opforge.torch import Recurrent
from opforge.torch.steps import fusing
from tests.cells.checking import LENGTHS, Applied, Returning, applying, assert_like_loop, problem, writing
from tests.cells.modules import IndRNN, LightGRU


class Leaky(nn.Module):
    def forward(self, x, v):
        return v.mul_(0.5).add_(x.neg_())


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_cell_may_write_to_its_arguments(steps, hooked):
    layer, x, v, seen = Recurrent(Leaky()), torch.ones(steps, 2, 3), torch.zeros(1, 2, 3), []
    if hooked:
        layer.cell.register_forward_pre_hook(lambda cell, arguments: seen.append(arguments[0].sum().item()))
    with pytest.warns(UserWarning, match="forward hook") if hooked and steps > 1 else contextlib.nullcontext():
        y, _ = layer(x, v)
    assert y[:, 0, 0].tolist() == [-1, -1.5, -1.75][:steps]
    assert (x == 1).all() and (v == 0).all() and seen == [6] * steps * hooked


class Keeping(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.kept = function, {"log": collections.deque(), "counts": types.SimpleNamespace(steps=0)}

    def forward(self, x, h):
        return self.function(self.kept, h + x)


def caching(kept, h):
    return h * kept.setdefault("twos", torch.full((3,), 2.0, device=h.device))


def counting(kept, h):
    kept["counts"].steps += 1
    return h * kept["counts"].steps


def logging(kept, h):
    kept["log"].append(h)
    return h * len(kept["log"])


@pytest.mark.parametrize(
    ("function", "expected"), [(caching, [2, 6, 14]), (counting, [1, 4, 15]), (logging, [1, 4, 15])]
)
def test_tracing_leaves_nothing_in_a_cells_containers(function, expected):
    layer, x, h = Recurrent(Keeping(function)), torch.ones(3, 2, 3), torch.zeros(1, 2, 3)
    with (
        contextlib.nullcontext()
        if function is caching
        else pytest.warns(UserWarning, match="each step changes .*attribute")
    ):
        assert layer(x, h)[0][:, 0, 0].tolist() == expected
    assert not layer.cell(x[0], h[0]).is_meta


def test_threads_may_share_a_cell_that_assigns_its_weight():
    layer, x, h, _ = problem(IndRNN, directions=1)
    prune.l1_unstructured(layer.cell, "w", 0.3)
    expected, interval = layer(x, h, LENGTHS), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            assert_close(list(pool.map(lambda _: layer(x, h, LENGTHS), range(60))), [expected] * 60)
    finally:
        sys.setswitchinterval(interval)


def test_a_log_outside_the_module_gets_every_step():
    log = []
    layer, x, h, _ = problem(applying(lambda z, h: log.append(z) or z), directions=1)
    with pytest.warns(UserWarning, match="changes a Python object outside it"):
        layer(x, h, LENGTHS)
    assert [len(z) for z in log] == [4, 3, 3, 2, 2, 1]


def test_checkpointing_and_offloading_see_only_real_tensors():
    (layer, x, h, resets), saved = problem(IndRNN), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.is_meta) or t, lambda t: t):
        layer(x, h, LENGTHS)
    assert saved and not any(saved)
    assert_like_loop(layer, x, h, LENGTHS, resets, functools.partial(checkpoint, layer, use_reentrant=False))


def test_a_cell_that_is_not_fused_is_exported_as_its_loop():
    layer, x, h, _ = problem(applying(lambda z, h: z.sort(1).values), directions=1)
    with pytest.warns(UserWarning, match="sort"):
        assert_close(torch.export.export(layer, (x[:1], h[:, :1])).module()(x[:1], h[:, :1]), layer(x[:1], h[:, :1]))


def test_an_assigned_column_is_fused_for_any_number_of_rows():
    layer, x, h, _ = problem(applying(writing), directions=1)
    assert fusing.outcome_of(layer.cell, None, x, [h], 1).translation.hoisted.per_row == 0


def test_the_first_of_equal_maxima_gets_the_gradient():
    layer = Recurrent(Returning(lambda h, c: (h.max(1, keepdim=True).values.expand_as(h), c)))
    h = torch.tensor([[[0.0, 1, 1], [2, torch.nan, 3]]], requires_grad=True)
    y, _ = layer(torch.ones(2, 2, 3), (h, h.detach()))
    assert y[0, 1].isnan().all() and torch.autograd.grad(y[0, 0].sum(), h)[0][0, 0].tolist() == [0, 3, 0]


def test_each_state_keeps_its_dtype():
    layer = Recurrent(Returning(lambda h, c: (c.half(), c / 3)))
    y, (h, c) = layer(torch.ones(2, 2, 3).half(), (torch.ones(1, 2, 3).half(), torch.ones(1, 2, 3)))
    assert y.dtype == h.dtype == torch.float16
    assert_close(c, torch.full((1, 2, 3), 1 / 9))


def test_rounding_on_purpose_is_kept():
    layer = Recurrent(Returning(lambda h, c: (h.bfloat16().float(), c)))
    with pytest.warns(UserWarning, match="rounds to torch.bfloat16"):
        y, _ = layer(torch.ones(2, 2, 3), (torch.full((1, 2, 3), 1.001),) * 2)
    assert (y == 1).all()


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return (z > 0).to(z.dtype)

    @staticmethod
    def backward(ctx, g):
        return g * 0.3


def with_hook(z, h):
    z.register_hook(lambda g: g * 0.5)
    return z


def without_gradient(z, h):
    with torch.no_grad():
        scale = z.exp()
    return z / scale


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda z, h: z.sort(1).values, "sort"),
        (lambda z, h: z + (z * 2).detach_(), "detach_"),
        (lambda z, h: z.detach().mul_(2) + z, "writes through detach"),
        (lambda z, h: z * 2 if z.isfinite().all() else z, "control flow depends on the data"),
        (lambda z, h: z * (z.tolist()[0][0] * 0 + 1), "cannot be traced|reads a number out of a tensor"),
        (with_hook, "hook on a tensor.*autograd.Function"),
        (lambda z, h: (z / h.norm(dim=1, keepdim=True)).sort(1).values, "sort"),
    ],
)
def test_other_cells_are_right_and_warn_once(function, cause):
    layer, x, hx, _ = problem(applying(function), directions=1)
    with pytest.warns(UserWarning, match=cause) as caught:
        assert_like_loop(layer, x, hx, LENGTHS, None)
        layer(x, hx, LENGTHS)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda z, h: z[:, [1, 0, 2, 4, 3]].cumsum(1) + z[:, torch.arange(4, -1, -1)],
        lambda z, h: Surrogate.apply(z) + without_gradient(z, h),
    ],
)
def test_cells_that_are_not_flat_arithmetic_are_fused(function):
    layer, x, hx, resets = problem(applying(function))
    assert_like_loop(layer, x, hx, LENGTHS, resets)


def test_a_cell_that_is_too_large_to_be_staged_is_fused_as_a_body(monkeypatch):
    monkeypatch.setattr("opforge.compiler.staged.blocks.MAX_BLOCKS", 100)
    layer, x, hx, _ = problem(applying(lambda z, h: z + h.flip(1)), hidden=70, directions=1)
    assert_like_loop(layer, x, hx, LENGTHS, None)
    text = of.explain_cell(layer, x, hx, target="triton")
    assert text.startswith("Forward, one step") and "@triton.jit" in text


def test_the_plain_loop_keeps_the_rules_for_resets_and_directions():
    layer, x, hx, resets = problem(applying(lambda z, h: z.sort(1).values))
    with pytest.warns(UserWarning, match="sort"):
        assert_like_loop(layer, x, hx, LENGTHS, resets)
        with pytest.raises(of.LengthError, match="row 1"):
            layer(x, hx, [1, 7, 1, 1, 1])


class Counting(Applied):
    count = 0

    def forward(self, x, h):
        self.count += 1
        return super().forward(x, h) * self.count


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (applying(lambda z, h: torch.poisson(z.abs()) + z), "poisson"),
        (applying(lambda z, h: z - z.mean(0)), "across the rows"),
        (lambda *sizes: LightGRU(*sizes).train(), "changes one of its|statistics of the batch"),
        (lambda *sizes: Counting(*sizes, lambda z, h: z), "changes its attribute 'count'"),
    ],
)
def test_what_varies_between_steps_is_never_frozen(make, cause):
    layer, x, h, _ = problem(make, directions=1)
    twin, x, expected = copy.deepcopy(layer.cell), x.nan_to_num(), [h[0]]
    torch.manual_seed(3)
    for x_t in x.unbind(1):
        expected.append(twin(x_t, expected[-1]))
    torch.manual_seed(3)
    with pytest.warns(UserWarning, match=cause):
        assert_close(layer(x, h)[0], torch.stack(expected[1:], 1))
    assert_close(layer.cell.state_dict(), twin.state_dict())


def test_a_coin_tossed_in_python_is_noticed():
    layer, x, h, _ = problem(applying(lambda z, h: h if random.random() < 1e-9 else z), directions=1)
    with pytest.warns(UserWarning, match="random numbers"):
        layer(x, h)
