"""What a function can still see of its loop afterwards: identities, views, gradient modes, errors and warnings."""

import collections
import contextlib
import math
import subprocess
import sys
import warnings
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from opforge.core.errors import GradientError
from opforge.torch import fuse
from tests.fuse.comparing import assert_fused, assert_refused, compare, sequence

# Dynamo instantiates one itself.
pytestmark = pytest.mark.filterwarnings("ignore:.*autograd.function.Function.> should not be instantiated")

CASES = collections.defaultdict(list)


def case(expected, **options):
    """Each gives a function that must be `right`, and also `fused`, `silent` or `refused`, or that `raises`."""
    return lambda make: CASES[expected].append(pytest.param(make, options, id=make.__name__))


@case("right")
def big_ints():
    def f(x):
        h = torch.zeros_like(x[0])
        for t in range(len(x)):
            h = h + x[t] * ((t * 6364136223846793005 + 1442695040888963407) % 7)
        return h

    return f


@case("right", trains=False)
def kept_views_of_input():
    def f(x):
        h, seen = torch.zeros_like(x[0]), []
        for v in x:
            h = h * 0.5 + v
            seen.append(v)
        x.clamp_(min=0)
        return h, torch.stack(seen)

    return f


@case("right", trains=False)
def last_view_written():
    def f(x):
        h = torch.zeros_like(x[0])
        for t in range(len(x)):
            last = x[t]
            h = h * 0.5 + last
        last += h
        return h

    return f


@case("right")
def list_looped_under_no_grad():
    def f(x):
        h, ys = torch.zeros_like(x[0]), []
        for v in x:
            h = torch.tanh(h + v)
            ys.append(h)
        with torch.no_grad():
            m = torch.zeros_like(h)
            for y in ys:
                m = 0.9 * m + y
        return torch.stack(ys), m

    return f


@case("right", trains=False)
def list_of_views_goes_stale():
    def f(x):
        rows = [x[t] for t in range(len(x) - 1)]
        for t, row in enumerate(rows):
            x[t + 1] += 0.5 * row
        return x

    return f


@case("right")
def list_read_under_no_grad():
    def f(x):
        h, ys = torch.zeros_like(x[0]), []
        for v in x:
            h = torch.tanh(h + v)
            ys.append(h)
        with torch.no_grad():
            peak = max([y.abs().max() for y in ys])
        return torch.stack(ys), peak

    return f


@case("right")
def list_updated_while_iterated():
    def f(x):
        h, ys = torch.zeros_like(x[0]), []
        for v in x:
            h = torch.tanh(h + v)
            ys.append(h)
        for t, y in enumerate(ys):
            if t + 1 < len(x):
                ys[t + 1] = x[t] + 0.5 * y
        return torch.stack(ys)

    return f


@case("right")
def other_objects():
    class A:
        def __init__(s):
            s.h = 0.0

        def __call__(s, v):
            s.h = s.h * 0.5 + v
            return s.h

    class B:
        def __init__(s):
            s.g = [0.0]
            s.h = 3.0

        def __call__(s, v):
            s.g[0] = s.g[0] * 0.1 + v
            return s.g[0] * s.h

    def loop(x, p, q):
        ys = []
        for v in x:
            ys.append(q(p(v)))
        return torch.stack(ys)

    def f(x):
        a = A()
        return loop(x, A(), A()), loop(x, a, a), loop(x, B(), A()), loop(x[:, 0], A(), A()), a.h

    return f


@case("right", trains=False)
def producer_two_slices():
    def f(x):
        r = torch.linspace(0, 1, 512, dtype=x.dtype)
        wide = x[..., None] * r
        h = wide[0]
        for t in range(1, len(x)):
            h += wide[t] * 0.1 + wide[0] * 0.1
        return h

    return f


@case("right", trains=False)
def producer_view_stale():
    def f(x):
        r = torch.linspace(0, 1, 512, dtype=x.dtype)
        wide = x[..., None] * r
        first = wide[0]
        wide *= 2
        h = 0
        for t in range(len(x)):
            h = h * 0.5 + wide[t]
        return h, first

    return f


@case("right")
def record_identity():
    class S:
        pass

    def f(x):
        s = S()
        s.h = x[0]
        s.cfg = cfg = {"k": 0.5}
        for v in x:
            n = S()
            n.h = s.h * s.cfg["k"] + v
            n.cfg = s.cfg
            s = n
        return s.h, s.cfg is cfg

    return f


@case("right")
def requires_grad_spreads():
    def f(x):
        h, n, spikes = torch.zeros_like(x[0]), torch.zeros_like(x[0]), []
        for v in x:
            h = torch.tanh(h + v)
            n = n + (h > 0)
            spikes.append(h.detach())
        return h, n.requires_grad, torch.stack(spikes).requires_grad

    return f


@case("right", trains=False)
def reversed_tensor_is_a_copy():
    def f(x):
        acc = torch.zeros_like(x[0])
        for r in reversed(x):
            r += 0.9 * acc
            acc = r
        return acc

    return f


@case("right")
def same_list_twice():
    def loop(x, a, b):
        h = torch.zeros_like(x[0])
        for v in x:
            h = h * 0.5 + v
            a.append(h)
            b.append(-h)

    def f(x):
        a, b, c = [], [], []
        loop(x, a, b)
        loop(x, a, b)
        loop(x, c, c)
        return a, b, c

    return f


@case("right", trains=False)
def second_loop_changes_items():
    def f(x):
        h = h0 = torch.ones_like(x[0])
        ys = [h0]
        for v in x:
            h = h * 0.5 + v
            ys.append(h)
        for y in ys:
            y.mul_(2)
        return h, h0

    return f


@case("right", trains=False)
def stack_changed_in_return():
    def f(x):
        h, ys = torch.zeros_like(x[0]), [torch.zeros_like(x[0])][:0]
        ys = []
        for v in x:
            h = torch.tanh(h + v)
            ys.append(h)
        return F.relu(torch.stack(ys), inplace=True), torch.stack(ys)

    return f


@case("right")
def state_read_by_other_name():
    def loop(x, a, b):
        for v in x:
            a["h"] = torch.tanh(b["h"] * 0.5 + v + a["h"])

    def f(x):
        a, b, c = {"h": x[0]}, {"h": x[1]}, {"h": x[2]}
        loop(x, a, b)
        loop(x, a, b)
        loop(x, c, c)
        return a, b, c

    return f


@case("right")
def suppressed():
    def f(x):
        h = torch.zeros_like(x[0])
        y = h
        with contextlib.suppress(IndexError):
            for t in range(100):
                y = h * 2 + x[t]
                h = torch.tanh(y)
            y = None
        return h, y

    return f


@case("right", trains=False)
def two_lists_one_item():
    def f(x):
        h, a, b = torch.zeros_like(x[0]), [], []
        for v in x:
            h = h * 0.5 + v
            a.append(h)
            b.append(h)
        for y in a:
            y.mul_(2)
        return torch.stack(b)

    return f


@case("right")
def unbind_read_under_no_grad():
    def f(x):
        cols = x.unbind(0)
        with torch.no_grad():
            peak = torch.stack(cols).abs().max()
        h = torch.zeros_like(x[0])
        for t in range(len(x)):
            h = torch.tanh(h + cols[t] / peak)
        return h, cols[0] * 2

    return f


@case("right")
def walrus_in_filter():
    def f(x):
        h = torch.zeros_like(x[0])
        for v in x:
            h = len([k for k in (1, 2) if (z := h + k * v) is not None]) * torch.tanh(z)
        return h, z

    return f


@case("right", trains=False)
def numpy_shared_memory():
    def loop(x, out):
        for t in range(1, len(x)):
            out[t] = x[t - 1] * 0.5 + x[t]
        return out

    def f(x):
        a = x.numpy()
        return loop(torch.from_numpy(a[1:]), torch.from_numpy(a[1:])), loop(
            torch.from_numpy(a[:-1]), torch.from_numpy(a[1:])
        )

    return f


@case("right")
def shared_neuron_second_model():
    class N(nn.Module):
        def forward(s, v):
            s.v = 0.5 * s.v + v
            return torch.tanh(s.v)

    def loop(net, x):
        for m in net:
            m.v = torch.zeros_like(x[0])
        ys = []
        for v in x:
            ys.append(net(v))
        return torch.stack(ys)

    def f(x):
        n = N()
        return (
            loop(nn.Sequential(N(), N()), x),
            loop(nn.Sequential(n, n), x),
            loop(nn.Sequential(N(), N(), N()), x),
            loop(nn.Sequential(N()), x),
        )

    return f


@case("right", trains=False)
def state_is_last_of_list():
    def f(x):
        ys = [v.clone() for v in x]
        acc = ys[-1]
        for y in ys:
            acc += y
        return acc

    return f


@case("right")
def gradient_by_hidden_state():
    def f(x):
        h, hs = torch.zeros_like(x[0]), []
        for v in x:
            h = torch.tanh(h + v)
            hs.append(h)
        return torch.autograd.grad(h.sum(), hs[3], retain_graph=True)

    return f


@case("right")
def item_view():
    def f(x):
        h, ys = torch.zeros_like(x[0]), []
        for v in x:
            h = torch.tanh(h + v)
            ys.append(h)
        return torch.stack(ys, 1), ys[5].view(-1), h.view(-1)

    return f


@case("raises")
def math_domain():
    def f(x):
        h = torch.zeros_like(x[0])
        for t in range(len(x)):
            h = h + x[t] * math.sqrt(8 - t)
        return h

    return f


@case("raises")
def zero_division():
    def f(x):
        h = torch.zeros_like(x[0])
        for t in range(len(x)):
            h = h + x[t] * (1 / (len(x) - 1 - t))
        return h

    return f


@case("right")
def detached_state_keeps_graph():
    def loop(x, w, trace):
        h = torch.zeros_like(x[0])
        for v in x:
            h = torch.tanh(h * w + v - trace)
            trace = 0.9 * trace + h.detach()
        return h, trace

    def f(x):
        w = torch.ones(3, dtype=x.dtype, requires_grad=True)
        trace = torch.zeros_like(x[0])
        for batch in (x.detach(), -x.detach()):
            h, trace = loop(batch, w, trace)
            h.sum().backward()
        return w.grad

    return f


@case("right")
def gradient_by_last_state():
    def f(x):
        h, ys = torch.zeros_like(x[0]), []
        for v in x:
            h = torch.tanh(h + v)
            ys.append(h)
        h.register_hook(lambda g: g * 0)
        return torch.stack(ys)

    return f


@case("right")
def list_under_inference_mode():
    def f(x):
        with torch.inference_mode():
            h, ys = torch.zeros_like(x[0]), []
            for v in x:
                h = torch.tanh(h + v)
                ys.append(h)
        return torch.stack(ys).clone()

    return f


@case("right")
def producer_contiguous():
    def f(x):
        r = torch.linspace(0, 1, 512, dtype=x.dtype)
        xb = x.transpose(0, 1).contiguous()
        wide = (xb[..., None] * r).transpose(0, 1).contiguous()
        h = 0
        for t in range(len(x)):
            h = h * 0.5 + wide[t].view(-1)
        return h, wide.view(len(x), -1)

    return f


@case("right")
def slice_of_list_of_pairs():
    def f(x):
        h = torch.zeros_like(x[0])
        for t, v in list(enumerate(x))[::-1]:
            h = torch.tanh(h + v * t)
        return h

    return f


@case("refused")
def np_arange():
    def f(x):
        h = torch.zeros_like(x[0])
        for t in np.arange(len(x)):
            h = torch.tanh(h + x[t])
        return h

    return f


@case("refused")
def zip_named_before():
    def f(x):
        h = torch.zeros_like(x[0])
        pairs = zip(x, x * 2, strict=True)
        for a, b in pairs:
            h = torch.tanh(h * b + a)
        return h

    return f


@case("silent")
def moe_experts():
    W = nn.Parameter(torch.randn(8, 3, 3).double())

    def f(x):
        h = x.flatten(0, 1)
        pick = (h[:, 0].abs() * 100).long() % 8
        mask = F.one_hot(pick, 8).t()
        out = torch.zeros_like(h)
        for e in range(8):
            (idx,) = torch.where(mask[e])
            out.index_add_(0, idx, h[idx] @ W[e])
        return out

    return f


@case("silent")
def per_sample():
    def f(x):
        rows = x.flatten(1)[:4]
        outs = []
        for b in range(rows.shape[0]):
            outs.append(rows[b][rows[b] > -1].sum())
        return torch.stack(outs)

    return f


@case("fused")
def while_without_index():
    def f(x):
        h = x[0]
        t = 0.0
        ys = []
        while t < 4.0:
            h = h + 0.1 * torch.tanh(h)
            t += 0.1
            ys.append(h)
        return torch.stack(ys)

    return f


@case("refused")
def wrapped_range():
    def progress(items):
        yield from items

    def f(x):
        h = x[0]
        for t in progress(range(len(x))):
            h = torch.tanh(h + x[t])
        return h

    return f


@case("silent", lengths=(1024, 1024), make=lambda steps: [sequence(steps, 64)])
def stateless_blocks():
    def f(x):
        outs = []
        for q in x.split(128):
            outs.append(torch.softmax(q @ x.T / 8, -1) @ x)
        return torch.cat(outs)

    return f


@case("fused", lengths=(30, 30, 37))
def holt_winters():
    def f(x):
        y = x.abs() + 1
        seas = [y[i] for i in range(4)]
        levs = [y[0]]
        for i in range(1, len(x)):
            lev = 0.3 * y[i] / seas[i] + 0.7 * levs[i - 1]
            levs.append(lev)
            seas.append(0.2 * y[i] / lev + 0.8 * seas[i])
        return torch.stack(levs), torch.stack(seas)

    return f


@case("fused")
def insert_in_attribute():
    class M:
        pass

    def f(x):
        m = M()
        m.out = []
        h = x[0]
        for v in x:
            h = torch.tanh(h + v)
            m.out.insert(0, h)
        return torch.stack(m.out)

    return f


@case("fused")
def norse():
    class St(NamedTuple):
        v: torch.Tensor
        i: torch.Tensor

    class P(NamedTuple):
        tau: torch.Tensor = torch.as_tensor(100.0)
        v_leak: torch.Tensor = torch.as_tensor(0.0)

    def step(x, s, p, dt=0.001):
        if s is None:
            s = St(torch.full(x.shape, p.v_leak.detach(), dtype=x.dtype), torch.zeros_like(x))
            s.v.requires_grad = True
        v = s.v + dt * p.tau * ((p.v_leak - s.v) + s.i)
        z = torch.sigmoid(v - 1)
        return z, St((1 - z) * v, s.i * 0.8 + x)

    def f(x):
        s = None
        outs = []
        p = P()
        for ts in range(len(x)):
            z, s = step(x[ts], s, p)
            outs += [z]
        return torch.stack(outs), s

    return f


@case("fused")
def planet_prefilled():
    cell = nn.GRUCell(3, 3).double()

    def f(x):
        T = len(x) + 1
        beliefs, states = [torch.empty(0)] * T, [torch.empty(0)] * T
        beliefs[0], states[0] = x[0], x[1]
        for t in range(T - 1):
            beliefs[t + 1] = cell(states[t] + x[t], beliefs[t])
            states[t + 1] = beliefs[t + 1].tanh()
        return torch.stack(beliefs[1:], dim=0), torch.stack(states[1:], dim=0)

    return f


@case("fused", trains=False)
def reinforce_returns():
    def f(x):
        R = 0
        returns = collections.deque()
        for r in x.flip(0):
            R = r + 0.99 * R
            returns.appendleft(R)
        return torch.stack(list(returns))

    return f


@case("fused")
def spikingjelly():
    class Sg(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, alpha):
            if x.requires_grad:
                ctx.save_for_backward(x)
                ctx.alpha = alpha
            return (x >= 0).to(x)

        @staticmethod
        def backward(ctx, g):
            s = (ctx.saved_tensors[0] * ctx.alpha).sigmoid_()
            return g * (1.0 - s) * s * ctx.alpha, None

    class LIF(nn.Module):
        def __init__(s):
            super().__init__()
            s._memories = {"v": 0.0}

        def __getattr__(s, n):
            if "_memories" in s.__dict__ and n in s.__dict__["_memories"]:
                return s.__dict__["_memories"][n]
            return super().__getattr__(n)

        def __setattr__(s, n, v):
            m = s.__dict__.get("_memories")
            if m is not None and n in m:
                m[n] = v
            else:
                super().__setattr__(n, v)

        def forward(s, x):
            if isinstance(s.v, float):
                s.v = torch.full_like(x.data, s.v)
            s.v = s.v + (x - s.v) / 2.0
            spike = Sg.apply(s.v - 1.0, 4.0)
            s.v = (1.0 - spike) * s.v
            return spike

    net = nn.Sequential(nn.Linear(3, 3).double(), LIF())

    def f(x):
        net[1].v = 0.0
        y = []
        for t in range(x.shape[0]):
            y.append(net(x[t] * 4).unsqueeze(0))
        return torch.cat(y, 0)

    return f


@pytest.mark.filterwarnings("ignore:.*is not fused")
@pytest.mark.parametrize(("make", "options"), CASES["right"])
def test_it_is_right_whether_fused_or_not(make, options):
    compare(make(), **{"lengths": (12, 12), **options})


@pytest.mark.parametrize(("make", "options"), CASES["fused"])
def test_it_is_fused(make, options):
    assert_fused(make(), **options)


@pytest.mark.parametrize(("make", "options"), CASES["silent"])
def test_it_is_silent(make, options):
    with warnings.catch_warnings(action="error"):
        compare(make(), **{"lengths": (12, 12), **options})


@pytest.mark.parametrize(("make", "options"), CASES["refused"])
def test_items_that_are_known_one_by_one_warn(make, options):
    assert_refused(make(), "one by one", **options)


@pytest.mark.parametrize(("make", "options"), CASES["raises"])
def test_pythons_own_errors_are_raised(make, options):
    with pytest.raises((ArithmeticError, ValueError)) as plain:
        make()(sequence(12))
    with pytest.raises(plain.type):
        fuse(make())(sequence(12))


@pytest.mark.parametrize("ask", [torch.Tensor.retain_grad, lambda h: h.register_hook(print), None])
def test_a_caller_gets_no_partial_gradient_of_a_state(ask):
    @fuse
    def states(x):
        h, hs = x[0], []
        for a in x:
            hs.append(h := torch.tanh(h + a))
        return hs

    hs = states(sequence(12).requires_grad_())
    with pytest.raises(GradientError, match="keeps no gradient"):
        torch.autograd.grad(sum(hs).sum(), hs[5]) if ask is None else (ask(hs[5]), sum(hs).sum().backward())


def test_a_call_while_its_module_is_imported(tmp_path):
    loop = "def run(x, h=0):\n    for a in x:\n        h = torch.tanh(h + a)\n    return h\n"
    (tmp_path / "warm.py").write_text(
        f"import torch, opforge.torch\n{loop}print(opforge.torch.explain(run, torch.ones(9, 3)))"
    )
    done = subprocess.run(
        [sys.executable, "-c", "import warm"], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert "warm.py:3: fused" in done.stdout, done.stderr
