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
from opforge.kernels.cpu.recurrent import instructions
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
    counts, compiled = [], instructions.compiled

    def spy(cell, options):
        counts.append(len(options.int8))
        return compiled(cell, options)

    monkeypatch.setattr("opforge.kernels.cpu.recurrent.passes.compiled", spy)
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


@pytest.mark.parametrize("make", [lambda: nn.GRU(4, 6), lambda: Recurrent(nn.GRUCell(4, 6))])
def test_compiled_with_gradients_on_only_the_backward_pass_is_refused(make):
    layer, x = quantize(make()), torch.randn(5, 2, 4, requires_grad=True)
    y = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)[0]
    torch.testing.assert_close(y, layer(x)[0])
    with pytest.raises(of.OpforgeError, match="int8 weights is for inference"):
        y.sum().backward()


@pytest.mark.torchscript
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_traced_layer_takes_other_sizes(kind):
    layer, x = quantize(kind(4, 6, bidirectional=True)), torch.randn(7, 3, 4)
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(layer, torch.randn(5, 2, 4), check_trace=False)
    torch.testing.assert_close(traced(x), layer(x), rtol=0, atol=0.01)


class BareCell(nn.Module):
    """One matrix lies as [outputs, inputs] and is cut along its inputs. The other lies as [inputs, outputs]."""

    def __init__(self):
        super().__init__()
        self.joined, self.plain = (nn.Parameter((torch.rand(*s) - 0.5) / 3) for s in [(32, 64), (32, 32)])

    def forward(self, x, h):
        of_x, of_h = self.joined.chunk(2, 1)
        return torch.tanh(x @ of_x.T + h @ of_h.T + h @ self.plain)


WITH_A_LARGE_FEATURE = {
    "gru": (lambda: nn.GRU(32, 32), ["weight_ih_l0"]),
    "both directions": (lambda: nn.LSTM(32, 32, 2, bidirectional=True), ["weight_ih_l0", "weight_ih_l0_reverse"]),
    "projected": (lambda: LSTM(32, 32, proj_size=9, bias=False), ["weight_ih_l0"]),
    "their cell": (lambda: Recurrent(nn.GRUCell(32, 32)), ["cell.weight_ih"]),
    "own cell": (lambda: Recurrent(BareCell()), ["cell.joined"]),
}


def with_a_large_feature(name, size=1000, steps=30):
    (make, matrices), x = WITH_A_LARGE_FEATURE[name], torch.randn(steps, 4, 32)
    layer = make().requires_grad_(False)
    x[..., 3] = size
    for matrix in matrices:
        layer.get_parameter(matrix)[:, 3] /= size
    return layer, (x, torch.zeros(1, 4, 32)) if name == "own cell" else (x,)


@pytest.mark.parametrize(("size", "steps"), [(1000, 30), (1000, 1), (100, 30), (1e9, 30)])
@pytest.mark.parametrize("name", WITH_A_LARGE_FEATURE)
def test_a_large_feature_with_tiny_weights(name, size, steps):
    layer, inputs = with_a_large_feature(name, size, steps)
    expected = layer(*inputs)
    torch.testing.assert_close(quantize(layer)(*inputs), expected, rtol=0, atol=0.04)
    scaled = [key.removesuffix("_column_scales") for key in layer.state_dict() if key.endswith("_column_scales")]
    assert scaled == WITH_A_LARGE_FEATURE[name][1]


def test_column_scales_of_the_wrong_size_are_refused():
    layer, inputs = with_a_large_feature("gru")
    quantize(layer)(*inputs)
    layer.weight_ih_l0_column_scales = torch.ones(1, 5)
    with pytest.raises(of.ShapeError, match="column scales"):
        layer(*inputs)


def test_tiny_weights_in_one_direction_and_beside_a_dead_unit():
    layer, x = nn.GRU(32, 32, bidirectional=True).requires_grad_(False), torch.randn(30, 4, 32)
    x[..., 3], layer.weight_ih_l0[:, 3] = 1000, 0
    layer.weight_ih_l0_reverse[:, 3] /= 1000
    layer.weight_ih_l0_reverse[5] = 1e-6
    expected = layer(x)
    torch.testing.assert_close(quantize(layer)(x), expected, rtol=0, atol=0.04)


@pytest.mark.parametrize("name", ["gru", "own cell"])
def test_column_scales_are_saved_compiled_and_exported(name, int8_weights):
    layer, inputs = with_a_large_feature(name, steps=17)
    expected, other = quantize(layer)(*inputs), quantize(WITH_A_LARGE_FEATURE[name][0]())
    assert int8_weights[-1] == (2 if name == "gru" else 3)
    without, before = copy.deepcopy(other.state_dict()), other(*inputs)
    other.load_state_dict(layer.state_dict())
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for twin in (other, loaded(saved(layer)), compiled, torch.export.export(layer, inputs).module()):
        torch.testing.assert_close(twin(*inputs), expected)
    layer.load_state_dict(without)
    torch.testing.assert_close(layer(*inputs), before)
    wide = other.double()(*[tensor.double() for tensor in inputs])
    torch.testing.assert_close(wide, expected, rtol=0, atol=0.04, check_dtype=False)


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


class Cell(nn.Module):
    """`step(cell, x, state)`, with a bare parameter for each shape, and the modules as they are."""

    def __init__(self, step, **parts):
        super().__init__()
        self.step = step
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(torch.rand(part) / 4) if isinstance(part, tuple) else part)

    def forward(self, x, state):
        return self.step(self, x, state)


def rounded_in(layer):
    return {key.removeprefix("cell.").removesuffix("_int8") for key in layer.state_dict() if key.endswith("_int8")}


def joined_lstm(cell, x, state):
    enter, forget, new, out = cell.gates(torch.cat([x, state[0]], 1)).chunk(4, 1)
    c = forget.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
    return out.sigmoid() * c.tanh() * cell.table[1], c


def outer_state(cell, x, h):
    return (h.view(-1, 4, 2) * torch.exp(-cell.table) + (x @ cell.w)[:, :, None]).flatten(1)


# The step, its parts, and those that are matrices. `x` has 5 features, and each state 8.
USES = {
    "decays": (lambda c, x, h: h * c.table[0] + x @ c.w * c.table[1], {"table": (2, 8), "w": (5, 8)}, {"w"}),
    "table": (outer_state, {"table": (4, 2), "w": (5, 4)}, {"w"}),
    "square": (lambda c, x, h: (h[:, None] * c.mask).sum(2).tanh() + x @ c.w, {"mask": (8, 8), "w": (5, 8)}, {"w"}),
    "mask": (lambda c, x, h: h @ (c.u * c.mask) + x @ c.w, {"u": (8, 8), "mask": (8, 8), "w": (5, 8)}, {"w"}),
    "both ways": (lambda c, x, h: (h @ c.u).tanh() * c.u[0] + x @ c.w, {"u": (8, 8), "w": (5, 8)}, {"w"}),
    "linear as a table": (
        lambda c, x, h: h * c.table.weight[0] + c.w(x),
        {"table": nn.Linear(8, 2), "w": nn.Linear(5, 8)},
        {"w.weight"},
    ),
    "joined": (
        lambda c, x, h: (torch.cat([x, h], 1) @ torch.cat([c.w, c.u])).tanh(),
        {"w": (5, 8), "u": (8, 8)},
        {"w", "u"},
    ),
    "constant rows": (lambda c, x, h: h / 2 + x @ c.w + torch.ones_like(x) @ c.w, {"w": (5, 8)}, {"w"}),
    "read twice": (lambda c, x, h: (x @ c.w[:5] + h @ c.w[5:]).tanh(), {"w": (13, 8)}, {"w"}),
    "two states": (joined_lstm, {"gates": nn.Linear(13, 32), "table": (2, 8)}, {"gates.weight"}),
    "dropout": (
        lambda c, x, h: c.inner(c.drop(x), h),
        {"inner": nn.GRUCell(5, 8), "drop": nn.Dropout()},
        {"inner.weight_ih", "inner.weight_hh"},
    ),
}


@pytest.mark.parametrize("name", USES)
def test_only_what_a_cell_multiplies_by_is_rounded(name):
    step, parts, matrices = USES[name]
    # A class of its own has had no calls to take the widths from.
    layer = Recurrent(type("Fresh", (Cell,), {})(step, **copy.deepcopy(parts)))
    exact, x, h = copy.deepcopy(layer).eval(), torch.randn(20, 3, 5), torch.randn(1, 3, 8)
    assert rounded_in(quantize(layer)) == matrices and all(module.training for module in layer.modules())
    hx = (h, h) if name == "two states" else h
    torch.testing.assert_close(layer.eval()(x, hx), exact(x, hx), rtol=0, atol=0.04)


def test_a_parameter_that_another_cell_reads_elementwise_stays():
    shared = nn.Linear(8, 8)
    first = Cell(lambda c, x, h: c.u(h) + x @ c.w, u=shared, w=(5, 8))
    second = Cell(lambda c, x, h: c.u.weight[0] * h + x @ c.w, u=shared, w=(5, 8))
    assert rounded_in(quantize(Recurrent(first, second))) == {"w", "reverse_cell.w"}


def test_widths_that_cannot_be_guessed_are_taken_from_an_earlier_call():
    def step(cell, x, state):
        return (x @ cell.w).tanh() + state[1][:, :8], torch.cat([state[1][:, :6], x], 1)

    layer = Recurrent(type("Fresh", (Cell,), {})(step, w=(5, 8)))
    with pytest.warns(UserWarning, match="left cell in floats, .* call it once"):
        assert not rounded_in(quantize(layer))
    layer(torch.randn(4, 2, 5), (torch.zeros(1, 2, 8), torch.zeros(1, 2, 11)))
    assert rounded_in(quantize(copy.deepcopy(layer))) == rounded_in(quantize(layer)) == {"w"}


def test_a_cell_that_keeps_its_last_input_is_rounded():
    cell = type("Fresh", (Cell,), {})(lambda c, x, s: (s[0] @ c.u + (x - s[1]) @ c.w, x), u=(8, 8), w=(5, 8))
    assert rounded_in(quantize(Recurrent(cell))) == {"u", "w"}


def test_a_cell_is_not_run_and_stays_in_floats_if_it_cannot_be_captured(capfd):
    calls = []
    layer = Recurrent(Cell(lambda c, x, h: calls.append(x) or h * c.table[0] + x @ c.w, table=(2, 3), w=(3, 3)))
    with pytest.warns(UserWarning, match="left cell in floats"):
        quantize(layer)
    assert not calls and not rounded_in(layer) and capfd.readouterr() == ("", "")


def through(matrices, x, h):
    for matrix in matrices:
        h = torch.tanh(h @ matrix + x) if matrix.dim() == 2 else h + matrix
    return h


LOOPS = {
    "parameters": lambda c, x, h: through(c.parameters(), x, h),
    "named_parameters": lambda c, x, h: through([p for name, p in c.named_parameters() if name != "v"], x, h),
    "by position": lambda c, x, h: through([c.u, next(c.parameters())], x, h),
    "dtype": lambda c, x, h: through([c.u, c.v], x.to(next(c.parameters()).dtype), h),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_cell_that_needs_its_matrices_among_its_parameters_keeps_them(name):
    layer, x, h = Recurrent(Cell(LOOPS[name], u=(8, 8), v=(8, 8))), torch.randn(6, 3, 8), torch.randn(1, 3, 8)
    expected, keys = layer(x, h), list(layer.state_dict())
    with pytest.warns(UserWarning, match="finds its matrices among its parameters"):
        quantize(layer)
    torch.testing.assert_close(layer(x, h), expected, rtol=0, atol=0)
    assert list(layer.state_dict()) == keys and type(layer.cell) is Cell


def through_containers(cell, x, h):
    x = x.to(next(cell.parameters()).dtype)
    return through(cell.named.values(), x, through(cell.listed, x, h))


def test_lists_and_dicts_of_parameters_are_rounded():
    listed = nn.ParameterList([torch.randn(8, 8) / 4, torch.randn(8), torch.randn(8, 8) / 4])
    named = nn.ParameterDict({"last": nn.Parameter(torch.randn(8, 8) / 4)})
    layer = Recurrent(Cell(through_containers, listed=listed, named=named))
    x, h = torch.randn(6, 3, 8), torch.randn(1, 3, 8)
    expected, step = layer(x, h), layer.cell(x[0], h[0])
    assert rounded_in(quantize(layer)) == {"listed.0", "listed.2", "named.last"}
    for twin in (layer, loaded(saved(layer))):
        torch.testing.assert_close((twin(x, h), twin.cell(x[0], h[0])), (expected, step), rtol=0, atol=0.04)


@pytest.mark.parametrize("other", ["decays", "none"])
def test_a_state_dict_loads_where_other_parameters_were_rounded(other):
    steps = {
        "products": lambda c, x, h: x @ c.u + h @ c.v,
        "decays": lambda c, x, h: x @ c.u + h * c.v[0],
        "none": lambda c, x, h: x * c.u[0] + h * c.v[0],
    }
    with warnings.catch_warnings(action="ignore"):
        first, second = (quantize(Recurrent(Cell(steps[name], u=(4, 4), v=(4, 4)))) for name in ("products", other))
    second.load_state_dict(first.state_dict())
    assert isinstance(second.cell.v, nn.Parameter) and torch.equal(second.cell.v, first.cell.v)
    second.cell.v.data.neg_()
    first.load_state_dict(second.state_dict())
    assert rounded_in(first) == {"u", "v"}
    torch.testing.assert_close(first.cell.v, second.cell.v)


def test_the_treebank_tagger_loses_under_a_tenth_of_a_point(external_data):
    train, test = (tagger.read_sentences(external_data / f"data/ewt/{name}.tsv") for name in ("dev", "test"))
    vocabulary = tagger.Vocabulary(train)
    model = tagger.Tagger(len(vocabulary.words) + 1, len(vocabulary.tags))
    optimizer, batches = tagger.make_optimizer(model), tagger.make_batches(vocabulary.encode(test))
    for _ in range(3):
        tagger.train_epoch(model, optimizer, tagger.make_batches(vocabulary.encode(train), shuffle=True))
    before = tagger.accuracy(model, batches)
    assert before > 0.7 and tagger.accuracy(quantize(model), batches) > before - 0.001
