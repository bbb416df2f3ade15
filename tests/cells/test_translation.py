"""Every translated operator against the installed PyTorch, in values and gradients, at ties, bounds and kinks."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as f

import opforge as of
from opforge.core.replay import replay
from opforge.torch import Recurrent, fusing
from opforge.torch.capture import aten, proof

POINTS = [-20, -3, -1, -0.5, 0, 0.25, 0.5, 0.75, 1, 3, 6, 20]
WEIGHT = torch.linspace(-1, 1, 9, dtype=torch.float64).view(3, 3)
ONES = torch.ones(3, dtype=torch.float64)


def assigned(a, b):
    a[b > 0] = 0.5
    return a


def named(owner, names, use):
    return {name: functools.partial(use, getattr(owner, name)) for name in names.split()}


UNARY = """
    abs atanh ceil cos cosh erf exp exp2 expm1 floor frac log log10 log1p log2 logit neg reciprocal relu round rsqrt sgn
    sigmoid sign sin sinh sqrt tan tanh trunc nan_to_num zero_ clone
"""
BINARY = "add sub mul div floor_divide remainder fmod pow maximum minimum max min logaddexp copy_ clamp_min clamp_max"
ACTIVATIONS = """
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu6 selu silu softplus
    softshrink softsign
"""
COMPARISONS = "eq ne lt le gt ge logical_and logical_or logical_xor"
REDUCTIONS = "amax amin logsumexp mean std sum var"
# Each takes two matrices of three columns.
FUNCTIONS = {
    **named(torch.Tensor, UNARY, lambda g, a, b: g(a)),
    **named(torch.Tensor, BINARY, lambda g, a, b: g(a, b)),
    **named(f, ACTIVATIONS, lambda g, a, b: g(a)),
    **named(torch, COMPARISONS, lambda g, a, b: a * g(a, b)),
    **named(torch, REDUCTIONS, lambda g, a, b: g(a, 1, keepdim=True) * b),
    **{f"power {p}": lambda a, b, p=p: a**p for p in (0, 1, 2, 3, 0.5, -1, -0.5, 1.5)},
    **{f"norm {p}": lambda a, b, p=p: a.norm(p, 1, True) * b for p in (1, 2, math.inf)},
    "power of 0": lambda a, b: 0**a + 2**b,
    "clamp below": lambda a, b: a.clamp(min=0) + b.clamp_min(0.5),
    "clamp above": lambda a, b: a.clamp(max=1) + b.clamp_max(0.5),
    "clamp between": lambda a, b: a.clamp(-1, 3),
    "clamp to one number": lambda a, b: a.clamp(1, 1),
    "clamp, crossed": lambda a, b: a.clamp(3, -1),
    "clamp below a tensor": lambda a, b: a.clamp(min=b),
    "clamp above a tensor": lambda a, b: a.clamp(max=b),
    "clamp between tensors": lambda a, b: a.clamp(b, b.roll(1, 1)),
    "max along": lambda a, b: a.max(1, keepdim=True).values * b + b.min(1, keepdim=True).values,
    "amax across a stack": lambda a, b: torch.stack([a, b, a.roll(1, 1)], 1).amax(1),
    "scaled": lambda a, b: torch.add(a, b, alpha=3) + torch.rsub(a, b, alpha=0.5) + torch.addcmul(a, a, b, value=3),
    "addcdiv": lambda a, b: torch.addcdiv(a, a, b, value=3) + torch.addcdiv(a, a, b),
    "rounded division": lambda a, b: a.div(b, rounding_mode="trunc") + a.div(b, rounding_mode="floor"),
    "lerp": lambda a, b: torch.lerp(a, b, a.roll(1, 1)) + torch.lerp(a, b, 0.25) + torch.lerp(a, b, 0.75),
    "heaviside": lambda a, b: torch.heaviside(a.detach(), b.detach()) * a,
    "logit within": lambda a, b: a.logit(0.25),
    "threshold": lambda a, b: f.threshold(a, 0.5, -2.0),
    "softplus at its threshold": lambda a, b: f.softplus(a, 2, 6),
    "gelu by tanh": lambda a, b: f.gelu(a, approximate="tanh"),
    "prelu": lambda a, b: f.prelu(a, WEIGHT[0]),
    "glu": lambda a, b: f.glu(torch.cat([a, b], 1)),
    "softmax": lambda a, b: a.softmax(1) + b.log_softmax(1),
    "moments": lambda a, b: torch.mul(*torch.std_mean(a, 1, keepdim=True)) + b * torch.var_mean(b, 1, keepdim=True)[0],
    "layer_norm": lambda a, b: f.layer_norm(a, [3], WEIGHT[0], WEIGHT[1]),
    "group_norm": lambda a, b: f.group_norm(a, 1, WEIGHT[0], WEIGHT[1]),
    "batch_norm": lambda a, b: f.batch_norm(a, WEIGHT[2], ONES, WEIGHT[0], WEIGHT[1]),
    "products": lambda a, b: torch.addmm(a, b, WEIGHT, beta=3, alpha=0.5) + a @ WEIGHT + (b @ WEIGHT[0])[:, None],
    "stacked products": lambda a, b: (torch.baddbmm(b[None], a[None], WEIGHT[None]) + a[None].bmm(WEIGHT[None]))[0],
    "moves": lambda a, b: f.pad(a.flip(1), (1, -1), value=2.0) + b[:, :1].repeat(1, 3) + a.clone().fill_(2),
    "masks": lambda a, b: a * ((a > 0) & (b > 0) | ~(a > 1) ^ (b > 1)).logical_not().to(a.dtype),
    "choices": lambda a, b: torch.where(a > b, a, b).masked_fill(a.isnan() | b.isinf(), 1),
    "assigned": assigned,
}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, h):
        return self.function(x, h)


def rows_of(points):
    """Every pair of points meets in some entry, and rows have ties of two and of three."""
    pairs = np.array(list(itertools.product(points, repeat=2)), np.float64)
    rows = [pairs[:, order] for order in ([0, 0, 0], [1, 1, 1], [0, 0, 1], [1, 0, 1], [0, 1, 0])]
    return np.concatenate([rows[0], rows[2], rows[4], rows[0]]), np.concatenate([rows[1], rows[3], rows[0], rows[3]])


def captured(function, a, b):
    outcome = fusing.outcome_of(Function(function), None, a[None], [b[None]], 0)
    assert hasattr(outcome, "translation"), outcome.reason
    return outcome


def compare(function, arrays, with_gradients):
    a, b = (torch.tensor(array, requires_grad=True) for array in arrays)
    translation, found, *_ = captured(function, a, b)
    weights = [
        w.detach().numpy() for w in translation.hoisted.operands(a[None], translation.weights_from(found, a, {}), 0)[1:]
    ]
    seed, expected = np.random.default_rng(0).uniform(1, 2, a.shape), function(a.clone(), b.clone())
    with np.errstate(all="ignore"):
        y, pullback = of.vjp(lambda *inputs: replay(translation.hoisted.cell.graph, [*inputs, *weights])[0], *arrays)
        gradients = pullback(seed)
    pairs = [(y, expected.detach())]
    if with_gradients and expected.requires_grad:
        try:
            wanted = torch.autograd.grad(expected, [a, b], torch.tensor(seed), materialize_grads=True)
        except RuntimeError as error:
            assert "not implemented" in str(error)
        else:
            pairs += zip(gradients, map(torch.clone, wanted), strict=True)
    for position, (have, want) in enumerate(pairs):
        # Where PyTorch itself has no value, it has no gradient to follow.
        defined = np.isfinite(expected.detach().numpy()).all(1) & ~want.isnan().any(1).numpy() if position else ...
        differ = ~np.isclose(have[defined], want.numpy()[defined], rtol=1e-7, atol=1e-8, equal_nan=True).all(1)
        cases = [values[defined][differ][:1].tolist() for values in (*arrays, have, want.numpy())]
        assert not differ.any(), f"result {position}: a, b, ours and PyTorch's are {cases}"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_are_pytorchs(name):
    compare(FUNCTIONS[name], rows_of(POINTS), with_gradients=True)
    compare(FUNCTIONS[name], rows_of([-math.inf, -1e3, -1, 0, 1, 1e3, math.inf, math.nan]), with_gradients=False)


def test_the_functions_above_reach_every_rule(monkeypatch):
    names, translate = set(), proof.translate

    def noting(step):
        for call in step.calls:
            names.update([name := call.name.removesuffix("_"), f"{name}.{call.function._overloadname}"])
        return translate(step)

    monkeypatch.setattr(proof, "translate", noting)
    a, b = torch.ones(2, 2, 3, dtype=torch.float64)
    of.explain_cell(
        Recurrent(Function(lambda a, b: sum(g(a.clone(), b) for g in FUNCTIONS.values()))), a[None], b[None]
    )
    # Some versions of PyTorch write these with other operators.
    assert {*aten.ARITHMETIC, *aten.LOGIC} - names <= {"hardshrink", "index_put", "softshrink"}
