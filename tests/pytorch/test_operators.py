"""Every registered operator on tensors, against its NumPy reference and its own gradient rule."""

import numpy as np
import pytest
import torch

import opforge as of
from opforge.arrays.torch import constant, to_host
from opforge.core.dtypes import is_half, is_inexact
from opforge.core.operator import registry
from opforge.testing import assert_matches
from opforge.testing.checks import reference_results, sample_function

OPERATORS = {name: op for name, op in registry.items() if any(sample.inputs for sample in op.samples())}


def tensors(arrays):
    return [constant(x, None) for x in arrays]


def arrays(results):
    assert all(type(y) is torch.Tensor for y in results)
    return [to_host(y) for y in results]


def good_samples(op):
    return [sample for sample in op.samples() if sample.error is None]


@pytest.mark.parametrize("name", OPERATORS)
def test_results_match_the_reference(name):
    op = OPERATORS[name]
    for sample in good_samples(op):
        inputs = tensors(sample.inputs)
        assert_matches(arrays(sample_function(op, sample)(*inputs)), reference_results(op, sample))
        assert_matches(arrays(inputs), sample.inputs, exact=True)


@pytest.mark.parametrize("name", OPERATORS)
def test_bad_calls_raise_the_numpy_error(name):
    op = OPERATORS[name]
    for sample in op.samples():
        if sample.error is not None:
            with pytest.raises(sample.error) as expected:
                sample_function(op, sample)(*sample.inputs)
            with pytest.raises(sample.error) as found:
                sample_function(op, sample)(*tensors(sample.inputs))
            assert str(found.value) == str(expected.value)


@pytest.mark.parametrize("name", [name for name, op in OPERATORS.items() if op.gradient or op.decompose])
def test_autograd_matches_the_gradient_rule(name):
    op, rng = OPERATORS[name], np.random.default_rng(0)
    for sample in good_samples(op)[: 2 if name.endswith(("_training", "_backward")) else None]:
        if not sample.smooth or any(is_half(x.dtype) for x in sample.inputs):
            continue
        function = sample_function(op, sample)
        results, pullback = of.vjp(function, *sample.inputs)
        noise = [rng.standard_normal((*y.shape, 2)).view(complex)[..., 0] for y in results]
        cotangents = [
            (g if y.dtype.kind == "c" else g.real).astype(y.dtype) if is_inexact(y.dtype) else None
            for g, y in zip(noise, results, strict=True)
        ]
        inputs = [x.requires_grad_(x.is_floating_point() or x.is_complex()) for x in tensors(sample.inputs)]
        pairs = [(y, g) for y, g in zip(function(*inputs), cotangents, strict=True) if y.requires_grad]
        if pairs:
            torch.autograd.backward([y for y, _ in pairs], tensors([np.conj(g) for _, g in pairs]))
        for x, expected in zip(inputs, pullback(cotangents), strict=True):
            if expected is not None:
                assert_matches(np.conj(to_host(torch.zeros_like(x) if x.grad is None else x.grad)), expected)


def test_an_operator_of_your_own_may_share_a_name_with_ours():
    double = of.Operator("sin", lambda x: x, lambda x: x * 2, decompose=lambda x: x + x)
    x = torch.ones(2, requires_grad=True)
    y = double(x)
    assert y.tolist() == torch.autograd.grad(y.sum(), x)[0].tolist() == [2, 2]
    assert of.Operator("sin", lambda x: x, lambda x: x * 2)(torch.ones(2)).tolist() == [2, 2]
