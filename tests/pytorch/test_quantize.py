"""`quantize`, against the float model and PyTorch's own dynamic quantisation."""

import copy
import io
import operator
import warnings

import pytest
import torch
from torch import nn

import opforge as of
from examples import tagger
from opforge.kernels.cpu import recurrent_script
from opforge.torch import LSTM, Recurrent, convert, quantize


def error(actual, expected):
    return (actual - expected).square().mean().sqrt().item()


def saved(item):
    file = io.BytesIO()
    torch.save(item, file)
    return file.getvalue()


def loaded(data):
    return torch.load(io.BytesIO(data), weights_only=False)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def int8_weights(monkeypatch):
    """How many weights each pass that was planned takes in int8."""
    counts, compiled = [], recurrent_script.compiled

    def spy(cell, options):
        counts.append(len(options.int8))
        return compiled(cell, options)

    monkeypatch.setattr("opforge.kernels.cpu.recurrent_passes.compiled", spy)
    return counts


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(
    ("rows", "steps", "features", "hidden", "options"),
    [(1, 1, 64, 96, {}), (1, 30, 37, 100, {}), (9, 20, 128, 64, {"bidirectional": True, "num_layers": 2})],
)
def test_the_error_is_below_that_of_quantize_dynamic(kind, rows, steps, features, hidden, options):
    model, x = nn.ModuleList([kind(features, hidden, **options)]), torch.randn(steps, rows, features)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        theirs = torch.ao.quantization.quantize_dynamic(model, {kind})[0](x)[0]
        expected = model[0](x)[0]
        assert 0 < error(quantize(model)[0](x)[0], expected) <= error(theirs, expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.RNN(11, 20, nonlinearity="relu", bias=False, batch_first=True, bidirectional=True),
        lambda: nn.LSTM(11, 20, 2, proj_size=7, batch_first=True),
        lambda: nn.GRU(11, 20, batch_first=True, dtype=torch.float64),
        lambda: nn.GRU(11, 20, batch_first=True, dtype=torch.bfloat16),
    ],
)
def test_lengths_and_resets_follow_the_float_layer(make):
    layer = convert(make())
    x, marks = (
        torch.randn(4, 9, 11).to(layer.weight_hh_l0.dtype),
        {"lengths": [9, 0, 3, 8], "resets": torch.rand(4, 9) < 0.2},
    )
    x[2, 3:] = torch.nan
    expected = layer(x, **marks)
    actual = quantize(layer)(x, **marks)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.04)
    assert not actual[0][2, 3:].any()


def test_weights_take_a_quarter_and_survive_saving():
    def make():
        return nn.LSTM(256, 256, bidirectional=True)

    layer, x = make(), torch.randn(3, 2, 256)
    before = len(saved(layer.state_dict())), len(saved(layer))
    assert isinstance(quantize(layer), nn.LSTM) and isinstance(layer, LSTM)
    assert len(saved(layer.state_dict())) < 0.26 * before[0] and len(saved(layer.to("cpu"))) < 0.26 * before[1]
    other = quantize(make())
    other.load_state_dict(torch.load(io.BytesIO(saved(layer.state_dict()))))
    for twin in (other, loaded(saved(layer)), copy.deepcopy(layer)):
        torch.testing.assert_close(twin(x), layer(x), rtol=0, atol=0)


class SplitCell(nn.Module):
    """Its matrices are used transposed, as they lie, in parts, and elementwise."""

    def __init__(self):
        super().__init__()
        self.gates = nn.Linear(13 + 24, 24)
        self.plain, self.halves, self.table = (nn.Parameter(torch.randn(*s) / 5) for s in [(24, 24), (48, 13), (2, 24)])

    def forward(self, x, h):
        first, second = self.halves.chunk(2)
        z = torch.sigmoid(self.gates(torch.cat([x, h], 1)) + x @ first.T + self.table[0])
        return z * h + (1 - z) * torch.tanh(h @ self.plain + x @ second.T + self.table[1])


@pytest.mark.parametrize("steps", [1, 12])
@pytest.mark.parametrize(("make", "matrices"), [(SplitCell, 4), (lambda: nn.GRUCell(13, 24), 2)])
def test_cells_of_recurrent_layers(make, matrices, steps, int8_weights):
    layer, x, h = Recurrent(make(), make()), torch.randn(steps, 3, 13), torch.randn(2, 3, 24)
    with torch.no_grad():
        expected = layer(x, h, [steps, 1, 0])
        actual = quantize(layer)(x, h, [steps, 1, 0])
        assert int8_weights[-1] == matrices
        torch.testing.assert_close(actual, expected, rtol=0, atol=0.04)
        torch.testing.assert_close(loaded(saved(layer))(x, h, [steps, 1, 0]), actual, rtol=0, atol=0)
        torch.testing.assert_close(layer.cell(x[0], h[0])[0], expected[0][0, 0, :24], rtol=0, atol=0.04)


@pytest.mark.parametrize("make", [lambda: nn.GRU(4, 6), lambda: Recurrent(nn.GRUCell(4, 6))])
def test_a_gradient_is_refused_only_when_it_is_asked_for(make):
    y, _ = quantize(make())(torch.randn(5, 2, 4, requires_grad=True))
    with pytest.raises(of.OpforgeError, match="int8 weights is for inference"):
        y.sum().backward()


@pytest.mark.parametrize("make", [lambda: nn.LSTM(8, 16, bidirectional=True), lambda: Recurrent(nn.GRUCell(8, 16))])
def test_compiled_and_exported(make):
    layer, x = quantize(make()), torch.randn(5, 3, 8)
    with torch.no_grad():
        expected = layer(x)
        torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), expected)
        torch.testing.assert_close(torch.export.export(layer, (x,)).module()(x), expected)


def test_a_model_that_is_refused_stays_whole():
    model = nn.ModuleList(
        [nn.GRU(3, 4), nn.GRU(3, 4), nn.utils.parametrizations.weight_norm(nn.GRU(3, 4), "weight_hh_l0")]
    )
    with pytest.raises(of.ArgumentError, match="2 computes its weights"):
        quantize(model)
    model[1].weight_ih_l0.data[0, 0] = torch.inf
    with pytest.raises(of.ArgumentError, match="weight_ih_l0 of 1 holds NaN or infinity"):
        quantize(model)
    assert type(model[0]) is nn.GRU
    with pytest.warns(UserWarning, match="no recurrent layer"):
        quantize(nn.Linear(3, 4))


@pytest.mark.parametrize("tool", [pytest.param("jit.script", marks=pytest.mark.torchscript), "fx.symbolic_trace"])
def test_tools_that_need_pytorchs_own_operators_are_refused(tool):
    model = nn.Sequential(quantize(nn.GRU(3, 4)))
    with warnings.catch_warnings(action="ignore"), pytest.raises(of.ArgumentError, match="int8 weights"):
        operator.attrgetter(tool)(torch)(model)


def test_the_treebank_tagger_loses_under_a_tenth_of_a_point(external_data):
    train, test = (tagger.read_sentences(external_data / f"data/ewt/{name}.tsv") for name in ("dev", "test"))
    vocabulary = tagger.Vocabulary(train)
    model = tagger.Tagger(len(vocabulary.words) + 1, len(vocabulary.tags))
    optimizer, batches = tagger.make_optimizer(model), tagger.make_batches(vocabulary.encode(test))
    for _ in range(3):
        tagger.train_epoch(model, optimizer, tagger.make_batches(vocabulary.encode(train), shuffle=True))
    before = tagger.accuracy(model, batches)
    assert before > 0.7 and tagger.accuracy(quantize(model), batches) > before - 0.001
