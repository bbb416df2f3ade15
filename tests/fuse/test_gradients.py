"""What a function can still see of its fused loop through autograd: gradient modes, hooks and gradients of states."""

import pytest
import torch

from opforge.core.errors import GradientError
from opforge.torch import fuse
from tests.fuse.comparing import assert_right, sequence


def test_list_looped_under_no_grad():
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

    assert_right(f)


def test_list_read_under_no_grad():
    def f(x):
        h, ys = torch.zeros_like(x[0]), []
        for v in x:
            h = torch.tanh(h + v)
            ys.append(h)
        with torch.no_grad():
            peak = max([y.abs().max() for y in ys])
        return torch.stack(ys), peak

    assert_right(f)


def test_requires_grad_spreads():
    def f(x):
        h, n, spikes = torch.zeros_like(x[0]), torch.zeros_like(x[0]), []
        for v in x:
            h = torch.tanh(h + v)
            n = n + (h > 0)
            spikes.append(h.detach())
        return h, n.requires_grad, torch.stack(spikes).requires_grad

    assert_right(f)


def test_unbind_read_under_no_grad():
    def f(x):
        cols = x.unbind(0)
        with torch.no_grad():
            peak = torch.stack(cols).abs().max()
        h = torch.zeros_like(x[0])
        for t in range(len(x)):
            h = torch.tanh(h + cols[t] / peak)
        return h, cols[0] * 2

    assert_right(f)


def test_gradient_by_hidden_state():
    def f(x):
        h, hs = torch.zeros_like(x[0]), []
        for v in x:
            h = torch.tanh(h + v)
            hs.append(h)
        return torch.autograd.grad(h.sum(), hs[3], retain_graph=True)

    assert_right(f)


def test_detached_state_keeps_graph():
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

    assert_right(f)


def test_gradient_by_last_state():
    def f(x):
        h, ys = torch.zeros_like(x[0]), []
        for v in x:
            h = torch.tanh(h + v)
            ys.append(h)
        h.register_hook(lambda g: g * 0)
        return torch.stack(ys)

    assert_right(f)


def test_list_under_inference_mode():
    def f(x):
        with torch.inference_mode():
            h, ys = torch.zeros_like(x[0]), []
            for v in x:
                h = torch.tanh(h + v)
                ys.append(h)
        return torch.stack(ys).clone()

    assert_right(f)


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
