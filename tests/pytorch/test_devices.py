"""The routes for tensors that are not on the host, taken by CPU tensors that are declared not to be."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import opforge as of
import opforge.torch
from opforge.arrays.torch import constant, execution, modes, to_host, vendor_recurrent
from opforge.core.operator import registry
from opforge.kernels import gpu
from opforge.testing import assert_matches
from opforge.testing.checks import reference_results, sample_function

# Their results have sizes that depend on data, which would stall a device.
HOST_ONLY = {"size_carrier", "sum_to_shape"}


@pytest.fixture
def leave_host(monkeypatch):
    def refuse(op, tensors, attrs):
        raise AssertionError(f"{op.name} was computed on the host")

    def leave():
        monkeypatch.setattr(modes, "is_host", lambda device: False)
        monkeypatch.setattr("opforge.torch.layers.repeats.find", lambda key: None)
        monkeypatch.setattr(execution, "on_cpu", refuse)
        monkeypatch.setattr(gpu, "run", lambda op, inputs, attrs, out=None: NotImplemented)

    return leave


@pytest.mark.parametrize("name", sorted(registry.keys() - HOST_ONLY))
def test_every_operator_stays_on_its_device(name, leave_host):
    op = registry[name]
    samples = [sample for sample in op.samples() if sample.error is None and sample.inputs]
    expected = [reference_results(op, sample) for sample in samples]
    leave_host()
    for sample, results in zip(samples, expected, strict=True):
        found = sample_function(op, sample)(*[constant(x, None) for x in sample.inputs])
        assert_matches([to_host(y) for y in found], results)


def test_the_gpu_kernel_comes_first_in_both_passes(leave_host, monkeypatch):
    calls = []

    def kernel(op, inputs, attrs, out=None):
        calls.append((op.name, torch.is_grad_enabled() and inputs[0].requires_grad, out is not None))
        return inputs[0].flip(1) if out is None else out

    leave_host()
    monkeypatch.setattr(gpu, "run", kernel)
    x = torch.ones(2, 3, requires_grad=True)
    of.reverse_sequence(x, [3, 3]).sum().backward()
    of.reverse_sequence(x.detach(), [3, 3], out=torch.empty(2, 3))
    assert calls == [("reverse_sequence", False, False)] * 2 + [("reverse_sequence", False, True)]


@pytest.mark.parametrize("cell", ["GRU", "LSTM"])
@pytest.mark.parametrize("mode", ["eager", "compiled", "func.grad"])
def test_layers_train_through_the_vendors_layer(cell, mode, leave_host, monkeypatch):
    layer, calls = getattr(opforge.torch, cell)(3, 4, bidirectional=True), []
    x, lengths = torch.randn(5, 3, 3, requires_grad=True), torch.tensor([5, 0, 2])

    def loss(x):
        return layer(x, lengths=lengths)[0].sin().sum()

    def vendor(*arguments, run=vendor_recurrent.run, **keywords):
        calls.append(cell)
        return run(*arguments, **keywords)

    expected = torch.autograd.grad(loss(x), [x, *layer.parameters()])
    leave_host()
    monkeypatch.setattr(vendor_recurrent, "run", vendor)
    if mode == "func.grad":
        assert_close(torch.func.grad(loss)(x), expected[0])
    else:
        torch.compiler.reset()
        run = loss if mode == "eager" else torch.compile(loss, backend="aot_eager", fullgraph=True)
        assert_close(torch.autograd.grad(run(x), [x, *layer.parameters()]), expected)
    # As an opaque step, the layer runs again in its backward pass.
    assert len(calls) == (1 if mode == "eager" else 2)


def test_host_lengths_and_indices_are_checked_before_upload(leave_host):
    leave_host()
    x = torch.ones(2, 3, 1)
    with pytest.raises(of.LengthError, match="row 1"):
        of.reverse_sequence(x, [3, 4])
    with pytest.raises(of.LengthError, match="row 0"):
        of.gru(x, torch.tensor([-1, 2]), torch.ones(1, 3, 1), torch.ones(1, 3, 1))
    with pytest.raises(of.BoundsError):
        of.ops.take(x, [2], axis=0)


def test_an_operator_with_only_a_reference_is_refused(leave_host):
    leave_host()
    with pytest.raises(of.ArgumentError, match="mine: there is no implementation"):
        of.Operator("mine", lambda x: x, abs)(torch.ones(2))


def test_results_are_on_the_device_of_the_inputs():
    with FakeTensorMode():
        x = torch.empty(2, 5, 3, device="cuda")
        weights = torch.empty(1, 9, 3, device="cuda")
        results = [
            of.reverse_sequence(x, [5, 1]),
            *of.gru(x, torch.tensor([5, 1]), weights, weights),
            of.ops.add(of.ops.arange(3, like=x), 1),
        ]
    assert {y.device.type for y in results} == {"cuda"}
