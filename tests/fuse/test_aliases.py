"""Tensors, lists and objects that share memory or are one and the same, during a fused loop and after it."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.fuse.comparing import assert_right


def test_kept_views_of_input():
    def f(x):
        h, seen = torch.zeros_like(x[0]), []
        for v in x:
            h = h * 0.5 + v
            seen.append(v)
        x.clamp_(min=0)
        return h, torch.stack(seen)

    assert_right(f, trains=False)


def test_last_view_written():
    def f(x):
        h = torch.zeros_like(x[0])
        for t in range(len(x)):
            last = x[t]
            h = h * 0.5 + last
        last += h
        return h

    assert_right(f, trains=False)


def test_list_of_views_goes_stale():
    def f(x):
        rows = [x[t] for t in range(len(x) - 1)]
        for t, row in enumerate(rows):
            x[t + 1] += 0.5 * row
        return x

    assert_right(f, trains=False)


def test_list_updated_while_iterated():
    def f(x):
        h, ys = torch.zeros_like(x[0]), []
        for v in x:
            h = torch.tanh(h + v)
            ys.append(h)
        for t, y in enumerate(ys):
            if t + 1 < len(x):
                ys[t + 1] = x[t] + 0.5 * y
        return torch.stack(ys)

    assert_right(f)


def test_other_objects():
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

    assert_right(f)


def test_producer_two_slices():
    def f(x):
        r = torch.linspace(0, 1, 512, dtype=x.dtype)
        wide = x[..., None] * r
        h = wide[0]
        for t in range(1, len(x)):
            h += wide[t] * 0.1 + wide[0] * 0.1
        return h

    assert_right(f, trains=False)


def test_producer_view_stale():
    def f(x):
        r = torch.linspace(0, 1, 512, dtype=x.dtype)
        wide = x[..., None] * r
        first = wide[0]
        wide *= 2
        h = 0
        for t in range(len(x)):
            h = h * 0.5 + wide[t]
        return h, first

    assert_right(f, trains=False)


def test_record_identity():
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

    assert_right(f)


def test_reversed_tensor_is_a_copy():
    def f(x):
        acc = torch.zeros_like(x[0])
        for r in reversed(x):
            r += 0.9 * acc
            acc = r
        return acc

    assert_right(f, trains=False)


def test_same_list_twice():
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

    assert_right(f)


def test_second_loop_changes_items():
    def f(x):
        h = h0 = torch.ones_like(x[0])
        ys = [h0]
        for v in x:
            h = h * 0.5 + v
            ys.append(h)
        for y in ys:
            y.mul_(2)
        return h, h0

    assert_right(f, trains=False)


def test_stack_changed_in_return():
    def f(x):
        h, ys = torch.zeros_like(x[0]), [torch.zeros_like(x[0])][:0]
        ys = []
        for v in x:
            h = torch.tanh(h + v)
            ys.append(h)
        return F.relu(torch.stack(ys), inplace=True), torch.stack(ys)

    assert_right(f, trains=False)


def test_state_read_by_other_name():
    def loop(x, a, b):
        for v in x:
            a["h"] = torch.tanh(b["h"] * 0.5 + v + a["h"])

    def f(x):
        a, b, c = {"h": x[0]}, {"h": x[1]}, {"h": x[2]}
        loop(x, a, b)
        loop(x, a, b)
        loop(x, c, c)
        return a, b, c

    assert_right(f)


def test_two_lists_one_item():
    def f(x):
        h, a, b = torch.zeros_like(x[0]), [], []
        for v in x:
            h = h * 0.5 + v
            a.append(h)
            b.append(h)
        for y in a:
            y.mul_(2)
        return torch.stack(b)

    assert_right(f, trains=False)


def test_numpy_shared_memory():
    def loop(x, out):
        for t in range(1, len(x)):
            out[t] = x[t - 1] * 0.5 + x[t]
        return out

    def f(x):
        a = x.numpy()
        return loop(torch.from_numpy(a[1:]), torch.from_numpy(a[1:])), loop(
            torch.from_numpy(a[:-1]), torch.from_numpy(a[1:])
        )

    assert_right(f, trains=False)


def test_shared_neuron_second_model():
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

    assert_right(f)


def test_state_is_last_of_list():
    def f(x):
        ys = [v.clone() for v in x]
        acc = ys[-1]
        for y in ys:
            acc += y
        return acc

    assert_right(f, trains=False)


def test_item_view():
    def f(x):
        h, ys = torch.zeros_like(x[0]), []
        for v in x:
            h = torch.tanh(h + v)
            ys.append(h)
        return torch.stack(ys, 1), ys[5].view(-1), h.view(-1)

    assert_right(f)


def test_producer_contiguous():
    def f(x):
        r = torch.linspace(0, 1, 512, dtype=x.dtype)
        xb = x.transpose(0, 1).contiguous()
        wide = (xb[..., None] * r).transpose(0, 1).contiguous()
        h = 0
        for t in range(len(x)):
            h = h * 0.5 + wide[t].view(-1)
        return h, wide.view(len(x), -1)

    assert_right(f)
