"""A module's usual call on a card, which goes straight to the kernels."""

import copy

import pytest
import torch

import opforge.torch
from opforge.compiler.triton.staged.tiles import Tile

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore:.* encountered in :RuntimeWarning")]
LENGTHS = [3, 1, 2]


@pytest.fixture
def tuned(card, monkeypatch):
    """As after a layer's first call. The operators' route must not be needed."""
    tile = Tile(16, 32, 1, 4, resident=True)
    monkeypatch.setattr("opforge.kernels.gpu.cell_routes.known", lambda call, training: tile)
    monkeypatch.setattr("opforge.kernels.gpu.cell_routes.choose", lambda *_, **__: pytest.fail("not direct"))
    return card


def outcome(run, x, states, parameters):
    y, finals = run(x, states)
    results = [y, *(finals if isinstance(finals, tuple) else [finals])]
    leaves = [x, *(states if isinstance(states, tuple) else [] if states is None else [states]), *parameters]
    return [*results, *torch.autograd.grad(sum(own.float().sin().sum() for own in results), leaves)]


def packed(layer):
    def run(x, states):
        rnn, first = torch.nn.utils.rnn, layer.batch_first
        y, finals = layer(rnn.pack_padded_sequence(x, LENGTHS, first, enforce_sorted=False), states)
        return rnn.pad_packed_sequence(y, first)[0], finals

    return run


def twins(name, device, **options):
    ours, theirs = (getattr(library, name)(5, 6, device=device, **options) for library in (opforge.torch, torch.nn))
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("name", "options", "has_states", "make_lengths"),
    [
        ("GRU", {"bidirectional": True, "batch_first": True}, False, list),
        ("GRU", {"bias": False, "num_layers": 2}, True, torch.tensor),
        ("LSTM", {"bidirectional": True, "proj_size": 4}, True, lambda x: torch.tensor(x, dtype=torch.int32)),
        ("RNN", {"nonlinearity": "relu"}, False, list),
    ],
)
def test_layers_agree_with_pytorch(name, options, has_states, make_lengths, tuned):
    ours, theirs = twins(name, tuned, **options)
    x, states = torch.randn(3, 3, 5, device=tuned, requires_grad=True), None
    if has_states:
        states = torch.utils._pytree.tree_map(lambda own: own.detach().requires_grad_(), theirs(x)[1])
    found = outcome(lambda x, states: ours(x, states, make_lengths(LENGTHS)), x, states, [*ours.parameters()])
    torch.testing.assert_close(found, outcome(packed(theirs), x, states, [*theirs.parameters()]), rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(ours(x, states, LENGTHS)[0], found[0])


@pytest.mark.parametrize("how", ["float16", "autocast"])
def test_half_precision_needs_no_casts(how, tuned, launches):
    ours, theirs = twins("LSTM", tuned, bidirectional=True)
    x = torch.randn(3, 3, 5, device=tuned, requires_grad=True)
    expected = outcome(packed(theirs), x, None, [*theirs.parameters()])
    if how == "float16":
        ours, x = ours.half(), x.detach().half().requires_grad_()
    with torch.autocast(tuned.type, torch.float16, enabled=how == "autocast"):
        found = outcome(lambda x, _: ours(x, None, LENGTHS), x, None, [*ours.parameters()])
    assert {own.dtype for own in found} == {x.dtype}
    torch.testing.assert_close(found, expected, rtol=2e-2, atol=2e-2, check_dtype=False)
    assert sum(map(len, launches.values())) <= 9


def test_a_cell_of_ones_own(tuned):
    cell = torch.nn.GRUCell(5, 6)
    on_host, layer = opforge.torch.Recurrent(cell), opforge.torch.Recurrent(copy.deepcopy(cell)).to(tuned)
    x = torch.randn(3, 3, 5, requires_grad=True)

    def plain(x, h):
        ys = [h := on_host.cell(now, h) for now in x]
        return torch.stack(ys), h[None]

    expected = outcome(plain, x, None, [*cell.parameters()])
    for _ in range(3):
        found = outcome(layer, x.detach().to(tuned).requires_grad_(), None, [*layer.parameters()])
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_device=False)


def test_lengths_may_be_refilled_before_the_backward_pass(tuned):
    layer, x = opforge.torch.GRU(5, 6, device=tuned), torch.randn(3, 3, 5, device=tuned, requires_grad=True)
    lengths = torch.tensor(LENGTHS, device=tuned)
    y = layer(x, None, lengths)[0]
    lengths.fill_(3)
    torch.testing.assert_close(*[torch.autograd.grad(y.sum(), x) for y in (y, layer(x, None, LENGTHS)[0])])


def test_mistakes_get_the_operators_errors(tuned):
    layer, x = opforge.torch.GRU(5, 6, device=tuned), torch.randn(3, 3, 5, device=tuned)
    for arguments in ((x[..., :4],), (x, x[:1]), (x, None, [1, 2]), (x, None, [1, 2, 4]), (x.double(),)):
        with pytest.raises((opforge.OpforgeError, RuntimeError, ValueError), match=r"(?i)gru|input|hidden"):
            layer(*arguments)
