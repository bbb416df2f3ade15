"""Loops as known models and libraries write them. Those over time are fused, and the others give no warning."""

import collections
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.fuse.comparing import assert_fused, assert_silent, sequence

# Dynamo instantiates one itself.
pytestmark = pytest.mark.filterwarnings("ignore:.*autograd.function.Function.> should not be instantiated")


def test_holt_winters():
    def f(x):
        y = x.abs() + 1
        seas = [y[i] for i in range(4)]
        levs = [y[0]]
        for i in range(1, len(x)):
            lev = 0.3 * y[i] / seas[i] + 0.7 * levs[i - 1]
            levs.append(lev)
            seas.append(0.2 * y[i] / lev + 0.8 * seas[i])
        return torch.stack(levs), torch.stack(seas)

    assert_fused(f, lengths=(30, 30, 37))


def test_norse():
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

    assert_fused(f)


def test_planet_prefilled():
    cell = nn.GRUCell(3, 3).double()

    def f(x):
        T = len(x) + 1
        beliefs, states = [torch.empty(0)] * T, [torch.empty(0)] * T
        beliefs[0], states[0] = x[0], x[1]
        for t in range(T - 1):
            beliefs[t + 1] = cell(states[t] + x[t], beliefs[t])
            states[t + 1] = beliefs[t + 1].tanh()
        return torch.stack(beliefs[1:], dim=0), torch.stack(states[1:], dim=0)

    assert_fused(f)


def test_reinforce_returns():
    def f(x):
        R = 0
        returns = collections.deque()
        for r in x.flip(0):
            R = r + 0.99 * R
            returns.appendleft(R)
        return torch.stack(list(returns))

    assert_fused(f, trains=False)


def test_spikingjelly():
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

    assert_fused(f)


def test_moe_experts():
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

    assert_silent(f)


def test_per_sample():
    def f(x):
        rows = x.flatten(1)[:4]
        outs = []
        for b in range(rows.shape[0]):
            outs.append(rows[b][rows[b] > -1].sum())
        return torch.stack(outs)

    assert_silent(f)


def test_stateless_blocks():
    def f(x):
        outs = []
        for q in x.split(128):
            outs.append(torch.softmax(q @ x.T / 8, -1) @ x)
        return torch.cat(outs)

    assert_silent(f, lengths=(1024, 1024), make=lambda steps: [sequence(steps, 64)])
