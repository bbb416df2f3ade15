"""The public functions on the routes that a GPU takes: Triton kernels under autograd, and the vendor's layers."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import opforge as of
from opforge.ops.recurrent.built_in import GRU, LSTM
from opforge.ops.recurrent.cells import GRU_CELL, LSTM_CELL
from opforge.ops.recurrent.samples import random_operands
from opforge.ops.sampling import values
from opforge.testing import assert_matches
from opforge.testing.checks import reference_results, sample_function
from tests.gpu.cells import assert_near, problem, results_and_gradients

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def put(x, device):
    return torch.from_numpy(np.array(x, order="C")).to(device).requires_grad_(x.dtype.kind in "fc")


def get(tensors):
    return [x.detach().cpu().numpy() for x in tensors]


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **keywords: calls.append(args) or original(*args, **keywords))
    return calls


@pytest.mark.triton
@pytest.mark.parametrize(
    ("function", "shapes", "dtype", "launches"),
    [
        (lambda x: of.reverse(x, (0, 1)), [(2, 9)], "float64", 2),
        (lambda x: of.reverse_sequence(x, [2, 0, 3]), [(3, 3, 2)], "float64", 2),
        (of.cross, [(2, 3), (3,)], "complex128", 3),
    ],
    ids=["reverse", "reverse_sequence", "cross"],
)
def test_gradients_run_the_kernels(function, shapes, dtype, launches, triton_device, as_on_a_gpu, monkeypatch):
    from opforge.kernels.gpu import launch

    inputs = [put(values(*shape, dtype=dtype), triton_device) for shape in shapes]
    calls = count_calls(monkeypatch, launch, "run")
    y = function(*inputs)
    y.backward(torch.ones_like(y))
    assert len(calls) == launches
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_batched_grad=False)


@pytest.mark.parametrize("op", [GRU.forward, LSTM.forward], ids=lambda op: op.name)
def test_recurrent_samples_and_their_gradients(op, as_on_a_gpu):
    for sample in op.samples():
        if sample.error is None:
            function, expected = sample_function(op, sample), reference_results(op, sample)
            inputs = [put(x, as_on_a_gpu) for x in sample.inputs]
            results = function(*inputs)
            assert_matches(get(results), expected)
            if expected[0].size:
                seeds = [values(*y.shape, dtype=y.dtype) for y in expected]
                wanted = [x for x in inputs if x.requires_grad]
                found = torch.autograd.grad(results, wanted, [put(seed, as_on_a_gpu) for seed in seeds])
                assert_matches(get(found), [g for g in of.vjp(function, *sample.inputs)[1](seeds) if g is not None])


@pytest.mark.parametrize("cell", [GRU_CELL, LSTM_CELL], ids=lambda cell: cell.name)
def test_two_fused_layers_match_a_packed_one(cell, as_on_a_gpu, monkeypatch):
    operands = random_operands(cell, [40, 1, 17], steps=40)
    x, lengths, *weights = (put(operand, as_on_a_gpu) for operand in operands.present[:6])
    layer = getattr(torch.nn, cell.name.upper())(3, 5, batch_first=True, bidirectional=True, device=as_on_a_gpu)
    with torch.no_grad():
        for position, parameter in enumerate(layer.parameters()):
            parameter.copy_(weights[position % 4][position // 4])
    packed, states = layer(pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False))
    expected = [pad_packed_sequence(packed, batch_first=True)[0], *(states if cell is LSTM_CELL else [states])]
    calls = count_calls(monkeypatch, torch, cell.name)
    with torch.inference_mode():
        assert_matches(get(getattr(of, cell.name)(x, lengths, *weights)), get(expected))
    assert len(calls) == 2


def test_nan_in_the_state_of_an_empty_row_stays_there(as_on_a_gpu):
    operands = random_operands(LSTM_CELL, [3, 0])
    operands.h0[:, 1] = operands.c0[:, 1] = np.nan
    inputs = [put(x, as_on_a_gpu) for x in operands]
    y, h, c = of.lstm(*inputs)
    assert h[:, 1].isnan().all() and c[:, 1].isnan().all()
    (y.sum() + c[:, 0].sum()).backward()
    assert all(x.grad.isfinite().all() for x in inputs if x.requires_grad)


@needs_gpu
@pytest.mark.triton
def test_kernels_can_be_captured_in_a_cuda_graph(as_on_a_gpu):
    """Capture fails on any synchronisation, and records only what is launched on the capturing stream."""
    x, lengths = torch.randn(4, 70, 3, device="cuda"), torch.tensor([70, 0, 33, 1], device="cuda")

    def step():
        return of.cross(of.reverse_sequence(x, lengths), of.reverse(x, -1))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = step()
    x.normal_()
    lengths.copy_(lengths.flip(0))
    graph.replay()
    host, rows = get([x, lengths])
    assert_matches(get([y]), [of.cross(of.reverse_sequence(host, rows), of.reverse(host, -1))])


@pytest.mark.parametrize("bad", [5, -1, 2**32 + 2])
@pytest.mark.parametrize("name", ["gru", "projected lstm", "sLSTM"])
def test_a_bad_length_fails_an_assertion_in_an_unfused_layer(name, bad, as_on_a_gpu, failing_assertion):
    function, (_, resets), arrays = problem(name, [4, 2], 4, 3, 4)
    for marks in ((np.array([4, bad]), resets), (np.array([4, bad]), None)):
        with failing_assertion():
            results_and_gradients(function, marks, arrays, as_on_a_gpu)


@pytest.mark.triton
def test_lengths_are_checked_on_an_axis_without_steps(triton_device, as_on_a_gpu, failing_assertion):
    with failing_assertion():
        of.reverse_sequence(torch.zeros(2, 0), torch.tensor([0, 1]))


@pytest.mark.parametrize("name", ["gru", "projected lstm", "sLSTM"])
def test_a_device_without_assertions_gives_nan(name, as_on_a_gpu, monkeypatch):
    monkeypatch.setattr("opforge.arrays.torch.checks.check_host_values", lambda *arguments: None)
    for module in ("opforge.arrays.torch", "opforge.arrays.torch.modes"):
        monkeypatch.setattr(f"{module}.hides_values", lambda x: True)
    function, (lengths, _), arrays = problem(name, [4, 2], 4, 3, 4)
    found = results_and_gradients(function, (np.array([-1, 2]), None), arrays, as_on_a_gpu)
    expected = results_and_gradients(function, (lengths, None), arrays)
    # `y`, and the gradient of `x`.
    for position in (0, -len(arrays)):
        assert np.isnan(found[position][0]).all()
        assert_near([found[position][1]], [expected[position][1]])
