"""The quick path of the built-in layers, which reads tensors by address, against `torch.nn`."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import opforge as of
from opforge.core import plans
from opforge.torch import convert, direct


def pair(kind=nn.LSTM, **options):
    torch.manual_seed(0)
    theirs = kind(37, 50, **options)
    return convert(copy.deepcopy(theirs)), theirs


def flat(results):
    return [results[0], *(results[1] if isinstance(results[1], tuple) else results[1:])]


@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
@pytest.mark.parametrize("steps", [1, 30])
@pytest.mark.parametrize(
    "options",
    [
        {"kind": nn.GRU, "bidirectional": True, "batch_first": True},
        {"proj_size": 33, "num_layers": 2},
        {"kind": nn.RNN, "bias": False, "nonlinearity": "relu"},
    ],
)
def test_no_operator_is_needed_forward_or_backward(options, steps, monkeypatch):
    ours, theirs = pair(**options)
    monkeypatch.setattr(type(ours), "_layer", None)
    monkeypatch.setattr(direct.Form, "backward_by_operator", None)
    x = torch.randn(3, steps, 37) if ours.batch_first else torch.randn(3, steps, 37).transpose(0, 1)
    found = []
    for layer in (ours, theirs):
        given = x.detach().requires_grad_()
        first = layer(given)
        results = flat(first) + flat(layer(given, first[1]))
        loss = sum(y.sin().sum() for y in results)
        found.append((results, torch.autograd.grad(loss, [given, *layer.parameters()])))
    assert_close(*found, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_every_edit_takes_effect_on_the_next_step():
    layers, x = pair(nn.GRU, bidirectional=True), torch.randn(1, 2, 37)
    other = torch.randn(50, 150) / 8

    def replace_data(layer):
        layer.weight_hh_l0.data = other.T

    for edit in (
        lambda layer: None,
        lambda layer: layer.weight_ih_l0_reverse.data.mul_(2),
        lambda layer: setattr(layer, "weight_hh_l0", nn.Parameter(other.T.contiguous())),
        replace_data,
    ):
        for layer in layers:
            edit(layer)
        assert_close(*[layer(x, torch.ones(2, 2, 50)) for layer in layers])


@torch.no_grad()
def test_weights_that_no_longer_fit_are_never_read():
    layer, x = pair(nn.GRU, bidirectional=True)[0], torch.randn(1, 2, 37)
    layer(x)
    layer.weight_hh_l0_reverse.data = torch.ones(3, 50)
    with pytest.raises(RuntimeError, match="stack expects"):
        layer(x)
    layer = pair(nn.GRU)[0]
    layer.bias_hh_l0.data = layer.bias_hh_l0.data.half()
    with pytest.raises(of.DTypeError):
        layer(x)


@pytest.mark.parametrize("has_guards", [True, False])
@torch.no_grad()
def test_calls_that_differ_from_the_last_in_little(has_guards, monkeypatch):
    if not has_guards:
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    x, h, c = torch.randn(4, 4, 37), *torch.randn(2, 1, 4, 50)
    negated = torch.complex(x, x).conj().imag.as_strided(x.shape, x.stride())
    calls = [(x, (h, c)), (x, (h, h)), (x.transpose(0, 1), (h, c)), (negated, (h, c)), (x, (h, c.mT.contiguous().mT))]
    layers, doubles = pair(), [layer.double() for layer in pair()]
    for arguments in calls:
        assert_close(*[layer(*calls[0]) for layer in layers])
        assert_close(*[layer(*arguments) for layer in layers])
        with pytest.raises(of.DTypeError):
            doubles[0](*arguments)
    with pytest.raises(of.ShapeError):
        layers[0](x, (h, c[:, :3]))


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("options", [{}, {"bidirectional": True, "num_layers": 2, "batch_first": True}])
@pytest.mark.parametrize(("rows", "width"), [(1, 20), (1, 300), (16, 100)])
@torch.no_grad()
def test_a_repeated_call_needs_no_plan(kind, options, rows, width, monkeypatch):
    theirs = kind(width, width, **options)
    ours, xs = convert(copy.deepcopy(theirs)), torch.randn(4, *(rows, 2)[:: 1 if options else -1], width)
    for state in (None, theirs(xs[0])[1]):
        for x in xs[:2]:
            ours(x, state)
        with monkeypatch.context() as patch:
            patch.setattr(direct, "_run_layer", None)
            # All results are held at once, so none may share its memory with the next.
            assert_close(*[[layer(x, state) for x in xs] for layer in (ours, theirs)])


def test_a_repeated_call_notices_what_has_changed_around_it():
    (ours, theirs), x = pair(nn.RNN), torch.randn(2, 2, 37)

    def again(context=None):
        with torch.no_grad():
            ours(x), ours(x)
        with context or contextlib.nullcontext():
            return ours(x)[0]

    assert again().requires_grad
    ours.requires_grad_(False)(x), ours(x)
    assert ours(x.detach().requires_grad_())[0].requires_grad
    with torch.autocast("cpu"), mock.patch.object(ours, "_layer", wraps=ours._layer) as by_operator:
        ours(x)
    assert by_operator.called
    assert again(torch.inference_mode()).is_inference()
    again(counter := FlopCounterMode(display=False))
    assert counter.get_total_flops()
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(ours(forward_ad.make_dual(x, x))[0]).tangent is not None
    for name, value in (("mode", "RNN_RELU"), ("batch_first", True)):
        again()
        vars(ours)[name] = vars(theirs)[name] = value
        assert_close(ours(x), theirs(x))
    ours.weight_hh_l0.untyped_storage().resize_(0)
    with pytest.raises((RuntimeError, of.OpforgeError)):
        ours(x)


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
def test_a_repeated_call_is_seen_by_tracers_and_transforms():
    (ours, theirs), (x, other) = [layer.requires_grad_(False) for layer in pair(nn.GRU)], torch.randn(2, 3, 2, 37)
    for tool in (
        lambda layer: torch.jit.trace(layer, x, check_trace=False)(other),
        lambda layer: make_fx(lambda x: layer(x))(x)(other),
        lambda layer: torch.func.grad(lambda scale: (layer(x)[0] * scale).sum())(torch.ones(())),
        lambda layer: torch.func.functionalize(layer)(x),
    ):
        ours(x), ours(x)
        assert_close(tool(ours), tool(theirs))


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("change", ["to_sparse", "to_sparse_csr", "to_mkldnn", "tolist"])
@torch.no_grad()
def test_a_repeated_call_refuses_other_layouts(change):
    layer, x, h = pair(nn.GRU)[0], torch.ones(2, 2, 37), torch.ones(1, 2, 50)
    for arguments in ((getattr(x, change)(), h), (x, getattr(h, change)())):
        layer(x, h), layer(x, h)
        with pytest.raises((of.OpforgeError, RuntimeError)):
            layer(*arguments)


@torch.no_grad()
def test_a_short_call_where_no_plan_is_kept(monkeypatch):
    layers, x = pair(nn.GRU), torch.randn(3, 5, 37)
    monkeypatch.setattr(plans, "MAX_PLAN_BYTES", -1)
    assert_close(*[layer(x) for layer in layers])


def test_a_weight_that_changes_before_the_backward_pass_is_noticed():
    layer, x = pair(nn.GRU)[0], torch.randn(4, 2, 37)
    y = layer(x)[0]
    with torch.no_grad():
        layer.weight_hh_l0.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    y = layer(x)[0]
    layer.weight_hh_l0.data = torch.ones(3, 50)
    with pytest.raises(of.ShapeError):
        y.sum().backward()


def test_unused_outputs_refilled_lengths_and_checkpoints():
    (ours, theirs), x, lengths = pair(), torch.randn(6, 2, 37), torch.tensor([6, 6])
    theirs(x)[1][1].square().sum().backward()
    loss = ours(x, None, lengths)[1][1].square().sum() / 2
    loss = loss + checkpoint(ours, x, use_reentrant=False)[1][1].square().sum() / 2
    lengths[:] = 1
    loss.backward()
    assert_close(*[[weight.grad for weight in layer.parameters()] for layer in (ours, theirs)], rtol=1e-4, atol=1e-5)


def test_cotangents_without_memory():
    layer, x = pair(nn.GRU)[0], torch.randn(4, 2, 37, requires_grad=True)
    y, h = layer(x)
    assert not torch.autograd.grad(y.sgn().sum() + h.sgn().sum(), x)[0].any()
