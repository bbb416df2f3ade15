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
from opforge.ops.recurrent.custom import ROWS
from opforge.torch.capture import aten, proof
from opforge.torch.steps import fusing
from opforge.transforms.refusals import Unfusable

POINTS = [-20, -3, -1, -0.5, 0, 0.25, 0.5, 0.75, 1, 3, 6, 20]
WEIGHT = torch.linspace(-1, 1, 9, dtype=torch.float64).view(3, 3)
ONES = torch.ones(3, dtype=torch.float64)


def assigned(a, b):
    a[b > 0] = 0.5
    return a


def whole(a):
    return a.nan_to_num(0, 50, -50).clamp(-50, 50).mul(4).long()


def places(a, count=3):
    return whole(a) % count


def squares(a, b):
    """Regular matrices, most of whose pivots lie off the diagonal."""
    return a.nan_to_num().tanh()[:, :, None] * b.nan_to_num().cos()[:, None] + 4 * torch.eye(3).roll(1, 0)


def positive(a, b):
    return squares(a, b) @ squares(a, b).mT + WEIGHT.triu(1)


def written(*indices, accumulate=False):
    def function(a, b):
        rows, x = torch.arange(len(a)), a[:, :, None] * b[:, None]
        given = [{"rows": rows, "one": places(a)[:, 0], "other": places(b)[:, 1]}.get(index) for index in indices]
        values = b[:, 0] if len(given) == 3 and all(index is not None for index in given) else b
        return torch.ops.aten.index_put(x, given, values, accumulate).cumsum(2).sum(1)

    return function


def through_views(a, b):
    x = a[:, :, None] * b[:, None]
    x.mT[:, 0] = b
    x[:, ::2, 1] += a[:, 1:]
    x[:, 1][a > 0] = 2
    return x.sum(1)


def without_gradient(a, b):
    a = a.clone()
    with torch.no_grad():
        scale, first = a.tanh().mul_(2), b[:, :1]
        a.clamp_(-1, 1)
    return a * scale + first * b


class Pair(torch.autograd.Function):
    """It saves an input, an output and a number, and its gradient is not the true one."""

    @staticmethod
    def forward(ctx, a, b, gain):
        y, mask = (a * b).sin(), a > b
        ctx.save_for_backward(a, y, mask)
        ctx.gain = gain
        ctx.mark_non_differentiable(mask)
        return y, b.floor() + a, mask

    @staticmethod
    def backward(ctx, first, second, _):
        a, y, mask = ctx.saved_tensors
        of_a = first.clone()
        of_a[mask] = 0
        return of_a * y * torch.arange(3) + second, ctx.gain * a * second * torch.tensor(0.5), None


def paired(a, b):
    y, z, mask = Pair.apply(a, b[:, :1] * 2, 3.0)
    return y + z * mask


def named(owner, names, use):
    return {name: functools.partial(use, getattr(owner, name)) for name in names.split()}


UNARY = """
    acos acosh asin asinh atan deg2rad rad2deg
    abs atanh ceil cos cosh erf exp exp2 expm1 floor frac log log10 log1p log2 logit neg reciprocal relu round rsqrt sgn
    sigmoid sign sin sinh sqrt tan tanh trunc nan_to_num zero_ clone
"""
BINARY = "add sub mul div floor_divide remainder fmod pow maximum minimum max min logaddexp copy_ clamp_min clamp_max"
BINARY += " atan2 fmax fmin hypot xlogy"
ACTIVATIONS = """
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu6 selu silu softplus
    softshrink softsign
"""
COMPARISONS = "eq ne lt le gt ge logical_and logical_or logical_xor"
REDUCTIONS = "amax amin logsumexp mean std sum var"
INTEGER = "add sub mul floor_divide remainder fmod maximum minimum bitwise_and bitwise_or bitwise_xor"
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
    **{f"integer {k}": g for k, g in named(torch, INTEGER, lambda g, a, b: a * g(whole(a), whole(b) | 1)).items()},
    "integer moves": lambda a, b: a * (~whole(a) + (whole(a) << places(b)) + (whole(a) >> 1) + whole(b).abs().sign()),
    "shifts": lambda a, b: a * whole(a).bitwise_left_shift(2).bitwise_right_shift(places(b)).int().clamp(-9, 70),
    "integer division": lambda a, b: a * whole(a).div(whole(b) | 1, rounding_mode="trunc") + whole(a) / 4,
    "promotion": lambda a, b: a.float() * places(b).to(torch.uint8) + (whole(a) > 0.5) * b + (a.float() >= b),
    "decimals": lambda a, b: (a / 7).round(decimals=2),
    "norm 3": lambda a, b: a.norm(3, 1, True) * b,
    "searches": lambda a, b: a * a.argmax(1, True) + b * b.argmin(1)[:, None] + a.max(1, True).indices,
    "extremes with indices": lambda a, b: torch.mul(*a.max(1, True)) * b + torch.mul(*b.min(1))[:, None],
    "topk": lambda a, b: (a + WEIGHT[0] / 9).topk(3).values + (b + WEIGHT[0] / 9).topk(1, largest=False).values,
    "tests": lambda a, b: a * (a > 0).any(1, True) + b * b.all(1, True),
    "running totals": lambda a, b: a.cumsum(1) + b.cumprod(1) + (a > 0).cumsum(-1) + a.prod(1, True),
    "logcumsumexp": lambda a, b: a.nan_to_num().logcumsumexp(1),
    "gather": lambda a, b: a.gather(1, places(b)) + a.take_along_dim(places(b)[:, :1], 1),
    "index_select": lambda a, b: a.index_select(1, torch.tensor([2, 2, 0])) + b[:, [-1, 0, 0]],
    "embedding": lambda a, b: a * f.embedding(places(b), WEIGHT).sum(1) + WEIGHT[places(a) - 3, places(b)],
    "a row's own entry": lambda a, b: a[torch.arange(len(a))[:, None], places(b) - 1],
    "indices apart": lambda a, b: (a[:, :, None] * b[:, None])[torch.arange(len(a)), :, places(b)[:, 0]],
    "indices behind": lambda a, b: (a[:, :, None] * b[:, None])[:, [0, 1, 2], [1, 1, 0]],
    "index_put": written("rows", "one", "other"),
    "index_put, added": written("rows", None, "other", accumulate=True),
    "one_hot": lambda a, b: a * f.one_hot(places(b), 3).sum(1),
    "scatter": lambda a, b: a.scatter(1, places(b)[:, :1], b[:, :1]) + a.scatter(1, places(b), 2.0),
    "scatter_add": lambda a, b: a.scatter_add(1, places(b), b),
    "index_add": lambda a, b: a.index_add(1, torch.tensor([2, 2, 0]), b, alpha=2),
    "index_copy": lambda a, b: a.index_copy(1, torch.tensor([2, 0]), b[:, 1:]).index_fill(1, torch.tensor([-2]), 3),
    "triangles": lambda a, b: squares(a, b).tril(-1).sum(1) + squares(a, b).triu().sum(2),
    "diagonals": lambda a, b: (a.diag_embed(1)[:, 1:, 1:] + b.diag_embed(-1, 2, 1)[:, :3, 1:].mT).diagonal(0, 1, 2),
    "windows": lambda a, b: torch.cat([a, b], 1).unfold(1, 2, 2).prod(2),
    "through views": through_views,
    "solve": lambda a, b: torch.linalg.solve(squares(a, b), b),
    "solve on the right": lambda a, b: torch.linalg.solve(squares(a, b), squares(b, a), left=False)[:, 0],
    "inv": lambda a, b: squares(a, b).inverse().cumsum(1).sum(2),
    "determinants": lambda a, b: (squares(a, b).det() + squares(b, a).logdet())[:, None] * b,
    "slogdet": lambda a, b: torch.mul(*torch.linalg.slogdet(-squares(a, b)))[:, None] * b,
    "cholesky": lambda a, b: sum(torch.linalg.cholesky(positive(a, b), upper=upper)[:, 1] for upper in (False, True)),
    "solve_triangular": lambda a, b: (
        torch.linalg.solve_triangular(positive(a, b), b.nan_to_num()[..., None].tanh(), upper=False)[..., 0]
        + torch.linalg.solve_triangular(squares(a, b), squares(b, a), upper=True, left=False, unitriangular=True)[:, 0]
    ),
    "cholesky_solve": lambda a, b: torch.cholesky_solve(squares(b, a), torch.linalg.cholesky(positive(a, b)))[:, 0],
    "cross": lambda a, b: torch.linalg.cross(a, b),
    "conv1d": lambda a, b: f.conv1d(torch.stack([a, b, a], 1).nan_to_num().tanh(), WEIGHT[None], ONES[:1], padding=1)[
        :, 0
    ],
    "attention": lambda a, b: (
        f.scaled_dot_product_attention(*[squares(a, b)[:, None]] * 3, is_causal=True)[:, 0, 1]
        + f.scaled_dot_product_attention(*[squares(a, b)] * 3, attn_mask=(b > 0)[:, None])[:, 0]
    ),
    "norms of matrices": lambda a, b: (
        f.group_norm(squares(a, b), 1, WEIGHT[0]) + f.batch_norm(squares(a, b), WEIGHT[2], ONES, WEIGHT[0])
    )[:, 1],
    **named(f, "mse_loss huber_loss smooth_l1_loss", lambda g, a, b: g(a, b, reduction="none")),
    "logistic loss": lambda a, b: f.binary_cross_entropy_with_logits(
        a.nan_to_num().clamp(-99, 99), b.sigmoid(), WEIGHT[0], reduction="none", pos_weight=WEIGHT[2]
    ),
    "cross_entropy": lambda a, b: (
        b * f.cross_entropy(a, places(b)[:, 0], WEIGHT[2], ignore_index=1, reduction="none")[:, None]
    ),
    "cosine_similarity": lambda a, b: f.cosine_similarity(a, b)[:, None] * b,
    "binary_cross_entropy": lambda a, b: f.binary_cross_entropy(
        *[(x.nan_to_num() / 9).sigmoid() for x in (a, b)], reduction="none"
    ),
    "counts": lambda a, b: (
        a.nansum(1, True) * b.count_nonzero(1)[:, None] + torch.bucketize(b.detach().contiguous(), WEIGHT[0])
    ),
    "distance": lambda a, b: f.pairwise_distance(a, b, keepdim=True) * b,
    "padding": lambda a, b: (f.pad(a[:, None], (2, 1), "reflect") * f.pad(b[:, None], (1, 2), "replicate"))[:, 0, ::2],
    "shifts in place": lambda a, b: a * whole(a).__ilshift__(2).__irshift__(places(b)),
    "no_grad": without_gradient,
    "an autograd function": paired,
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
    weights = translation.weights_from(found, a, {ROWS: len(a)})
    if translation.body is None:
        graph, order, weights = translation.hoisted.cell.graph, 1, translation.hoisted.operands(a[None], weights, 0)[1:]
    else:
        graph, order = translation.body.graph, -1
    weights = [w.detach().numpy() for w in weights]
    seed, expected = np.random.default_rng(0).uniform(1, 2, a.shape), function(a.clone(), b.clone())
    with np.errstate(all="ignore"):
        y, pullback = of.vjp(lambda *inputs: replay(graph, [*inputs[::order], *weights])[0], *arrays)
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


# `tests/pytorch/test_scan_steps.py` has these, and the draws. They do not work row by row.
ON_VECTORS = {"addmv", "addr", "diagonal_copy", "dot", "eye", "trace"}


def test_the_functions_above_reach_every_rule(monkeypatch):
    names = set()

    def noting(step, *others):
        backward = [own for call in step.calls if call.backward for own in call.backward.calls]
        for call in [call for call in (*step.calls, *backward) if not call.backward]:
            names.update([call.name, name := call.name.removesuffix("_"), f"{name}.{call.function._overloadname}"])
        raise Unfusable("only its calls are needed", "")

    monkeypatch.setattr(proof, "translate", noting)
    a, b = torch.ones(2, 2, 3, dtype=torch.float64)
    everything = Function(lambda a, b: sum(g(a.clone(), b) for g in FUNCTIONS.values()))
    fusing.outcome_of(everything, None, a[None].requires_grad_(), [b[None]], 0)
    # Some versions of PyTorch write these with other operators.
    assert aten.RULES.keys() - names - aten.draws.RULES.keys() - ON_VECTORS <= {
        "_safe_softmax",
        "hardshrink",
        "softshrink",
    }
