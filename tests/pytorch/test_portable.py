"""TorchScript, its ONNX exporter, OpenVINO's converter and `torch.fx`: PyTorch's own operators, at any size."""

import copy
import io
import pickle
import pickletools

import onnx
import onnxruntime
import openvino
import pytest
import torch
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import opforge as of
import opforge.torch
from opforge.arrays.torch import constant
from opforge.core.operator import registry
from opforge.testing.checks import sample_function
from opforge.torch import convert, revert
from tests.cells.checking import LENGTHS, assert_like_loop, problem
from tests.cells.modules import IndRNN

pytestmark = pytest.mark.filterwarnings(
    r"ignore:`torch\.jit\.\w*` is deprecated",
    # PyTorch's own filter for its modules, which pytest drops.
    "ignore::torch.jit.TracerWarning:torch",
    "ignore:LSTM with projections is not supported with oneDNN",
    "ignore:You are using the legacy TorchScript-based ONNX export",
    "ignore:The feature will be removed",
    "ignore:Exporting a model to ONNX with a batch_size other than 1",
    "ignore:Constant folding",
)

LAYERS = [
    ("GRU", {"batch_first": True, "bidirectional": True}),
    ("LSTM", {"num_layers": 2, "bidirectional": True}),
    ("RNN", {"nonlinearity": "relu", "bias": False}),
]
PROJECTED = ("LSTM", {"proj_size": 2, "batch_first": True})
# Lengths, and the size of their axis.
BATCHES = [([3, 0, 7, 1], 7), ([1], 1), ([0, 0], 3)]
EMPTY = [([], 4), ([0, 0], 0)]


class Plain(nn.Module):
    def __init__(self, name, options):
        super().__init__()
        self.rnn = getattr(nn, name)(3, 4, **options)
        count = self.rnn.num_layers * (1 + self.rnn.bidirectional)
        self.start = nn.Parameter(torch.randn(count, 1, 4))
        self.width, self.batch_axis = self.rnn.proj_size or 4, int(not self.rnn.batch_first)

    def forward(self, x, lengths):
        return flat(self.rnn(x))

    def inputs(self, lengths, steps):
        x = torch.randn(len(lengths), steps, 3).transpose(0, self.batch_axis).contiguous()
        return x, torch.tensor(lengths, dtype=torch.int64)


class Ragged(Plain):
    def forward(self, x, lengths):
        return flat(self.rnn(x, lengths=lengths))


class Packed(Plain):
    def forward(self, x, lengths):
        y, state = self.rnn(pack_padded_sequence(x, lengths, self.batch_axis == 0, enforce_sorted=False))
        return flat((pad_packed_sequence(y)[0], state))


class Marked(Plain):
    def forward(self, x, lengths):
        return flat(self.rnn(x, lengths=lengths, resets=x[:, :, 0] > 0.5))


def flat(result: tuple[Tensor, tuple[Tensor, Tensor] | Tensor]):
    y, state = result
    if isinstance(state, Tensor):
        return y, state
    return y, torch.cat([state[0], state[1]], 2)


def scripted(model, example):
    return reloaded(torch.jit.script(model))


def traced(model, example):
    return reloaded(torch.jit.trace(model, example))


def reloaded(program):
    kinds = str(program.inlined_graph)
    assert "opforge::" not in kinds and "PythonOp" not in kinds
    return torch.jit.load(io.BytesIO(program.save_to_buffer()))


class Reversed(Plain):
    def __init__(self, name, options):
        super().__init__(name, options)
        self.flip = opforge.torch.ReverseSequence(1 - self.batch_axis, self.batch_axis)

    def forward(self, x, lengths):
        return self.flip(x, lengths)


class BuiltIn(Plain):
    def __init__(self, name, options):
        super().__init__(name, options)
        convert(self.rnn)

    def forward(self, x, lengths):
        return self.rnn(x, lengths=lengths)[0]


class OwnCell(BuiltIn):
    def __init__(self, name, options):
        super().__init__(name, options)
        self.rnn = opforge.torch.Recurrent(nn.GRUCell(3, 4), batch_first=self.rnn.batch_first)


def symbolic(model, example):
    return torch.fx.symbolic_trace(model)


def converted(model, example):
    compiled = openvino.Core().compile_model(openvino.convert_model(model.eval(), example_input=example), "CPU")
    return lambda *inputs: compiled([x.numpy() for x in inputs])


def legacy_file(model, example):
    axes, file = {"x": {0: "rows", 1: "steps"}, "lengths": {0: "rows"}}, io.BytesIO()
    torch.onnx.export(model, example, file, dynamo=False, input_names=list(axes), dynamic_axes=axes)
    return file.getvalue()


def in_onnx_runtime(model, example):
    session = onnxruntime.InferenceSession(legacy_file(model, example))
    return lambda x, lengths: session.run(None, {"x": x.numpy(), "lengths": lengths.numpy()})


def in_openvino(model, example):
    core = openvino.Core()
    compiled = core.compile_model(core.read_model(legacy_file(model, example)), "CPU")
    return lambda *inputs: compiled([x.numpy() for x in inputs])


@pytest.mark.parametrize(
    ("make", "form"),
    [
        *[
            pytest.param(make, form, marks=pytest.mark.torchscript)
            for make in (scripted, traced, converted, in_onnx_runtime, in_openvino)
            for form in (BuiltIn, Reversed, *[OwnCell] * (make is traced))
        ],
        (symbolic, BuiltIn),
        (symbolic, Reversed),
    ],
)
def test_a_bad_length_is_an_error(make, form):
    model = form(*LAYERS[0])
    program = make(model, model.inputs([5, 2], 5))
    for bad in (5, -1, 2**32 + 2, 2 - 2**32):
        with pytest.raises(Exception, match=r"out of bounds|out of data bounds|non-existing"):
            program(*model.inputs([4, bad], 4))
        program(*model.inputs([4, 0], 4))


def with_gradient(run, x, lengths):
    outputs = run(x := x.clone().requires_grad_(), lengths)
    return outputs, torch.autograd.grad(sum(y.sin().sum() for y in outputs), x, materialize_grads=True)


@pytest.mark.torchscript
@pytest.mark.parametrize("make", [scripted, traced])
@pytest.mark.parametrize("form", [Plain, Packed])
@pytest.mark.parametrize(("name", "options"), LAYERS, ids=str)
def test_torchscript_gives_the_answers_of_torch_nn(name, options, form, make):
    theirs = form(name, options)
    ours = convert(copy.deepcopy(theirs))
    program = make(ours, ours.inputs([5, 2, 4], 5))
    assert type(ours.rnn) is getattr(opforge.torch, name)
    for batch in (([3, 7, 1, 1], 7), ([2], 2)):
        inputs = ours.inputs(*batch)
        assert_close(with_gradient(program, *inputs), with_gradient(theirs, *inputs))


@pytest.mark.torchscript
@pytest.mark.parametrize("make", [scripted, traced])
@pytest.mark.parametrize("form", [Ragged, Marked])
@pytest.mark.parametrize(("name", "options"), [*LAYERS[:2], PROJECTED], ids=str)
def test_torchscript_keeps_the_rules_for_lengths_and_resets(name, options, form, make):
    model = convert(form(name, options))
    program = make(model, model.inputs([1], 1))
    with torch.jit.optimized_execution(False):
        for batch in BATCHES + EMPTY:
            x, lengths = model.inputs(*batch)
            x.transpose(0, model.batch_axis)[torch.arange(batch[1]) >= lengths[:, None]] = torch.nan
            assert_close(with_gradient(program, x, lengths), with_gradient(model, x, lengths))


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(scripted, marks=pytest.mark.torchscript),
        pytest.param(traced, marks=pytest.mark.torchscript),
        lambda model, _: torch.fx.symbolic_trace(model),
    ],
)
def test_initial_states_and_the_reversal_modules(make):
    class Model(Plain):
        def __init__(self):
            super().__init__("LSTM", {"bidirectional": True})
            self.flip, self.mirror = opforge.torch.ReverseSequence(0, -2), opforge.torch.Reverse(-1)

        def forward(self, x, lengths):
            start = self.start.expand(-1, x.size(1), -1)
            y, state = self.rnn(self.mirror(self.flip(x, lengths)), (start, -start), lengths)
            return y, state[0], state[1]

    model = convert(Model())
    program = make(model, model.inputs([5, 2], 5))
    for batch in BATCHES:
        inputs = model.inputs(*batch)
        assert_close(program(*inputs), model(*inputs))


@pytest.mark.torchscript
def test_scripting_reads_the_present_weights_and_a_subclasss_forward():
    class Summing(opforge.torch.GRU):
        def forward(self, x):
            return x.sum()

    model, x = convert(Plain("GRU", {})), torch.randn(5, 2, 3)
    model.rnn._parameters["weight_hh_l0"] = nn.Parameter(torch.randn(12, 4))
    assert_close(torch.jit.script(model)(x, x), model(x, x))
    assert_close(torch.jit.script(nn.Sequential(Summing(3, 4)))(x), x.sum())


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_traced_step_function_is_a_loop():
    def step(x, h, weights):
        return (of.ops.tanh(x + h @ weights[0]),) * 2

    def run(x, weight):
        return of.recurrent(step, x, None, x[:, 0], (weight,))

    inputs = torch.randn(5, 6, 3), torch.randn(3, 3)
    assert_close(traced(run, (torch.randn(2, 4, 3), torch.randn(3, 3)))(*inputs), run(*inputs))


@pytest.mark.torchscript
def test_a_trace_checks_the_lengths_that_it_is_shown():
    model = convert(Ragged("GRU", {}))
    with pytest.raises(of.LengthError, match="row 1"):
        torch.jit.trace(model, model.inputs([2, 6], 5))


@pytest.mark.torchscript
def test_a_traced_cell_module_is_a_loop_over_any_number_of_steps():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = opforge.torch.Recurrent(nn.LSTMCell(3, 4), nn.LSTMCell(3, 4))

        def forward(self, x, lengths):
            return flat(self.rnn(x, lengths=lengths, resets=x[:, :, 0] > 0.5))

    model = Model()
    program = traced(model, (torch.randn(5, 2, 3), torch.tensor([5, 2])))
    for lengths, steps in BATCHES + EMPTY:
        inputs = torch.randn(steps, len(lengths), 3), torch.tensor(lengths, dtype=torch.int64)
        assert_close(with_gradient(program, *inputs), with_gradient(model, *inputs))


@pytest.mark.parametrize(
    ("form", "name", "options"),
    [(Plain, *LAYERS[1]), (Ragged, *LAYERS[0]), (Ragged, *LAYERS[1]), (Marked, *LAYERS[0])],
    ids=str,
)
def test_the_torchscript_exporter_writes_fused_nodes(form, name, options):
    model, file = convert(form(name, options)).eval(), io.BytesIO()
    axes = {"x": {0: "first", 1: "second"}, "lengths": {0: "rows"}}
    torch.onnx.export(model, model.inputs([5, 2], 5), file, dynamo=False, input_names=list(axes), dynamic_axes=axes)
    assert f'op_type: "{name}"' in str(onnx.load_from_string(file.getvalue()))
    session = onnxruntime.InferenceSession(file.getvalue())
    for batch in BATCHES + EMPTY:
        inputs = model.inputs(*batch)
        feed = {value.name: x.numpy() for value, x in zip(session.get_inputs(), inputs, strict=False)}
        assert_close(tuple(map(torch.from_numpy, session.run(None, feed))), model(*inputs))


def test_the_torchscript_exporter_refuses_a_cell_where_it_cannot_script_the_loop(monkeypatch):
    monkeypatch.delattr(torch.jit, "script", raising=False)
    layer, example = opforge.torch.Recurrent(nn.GRUCell(3, 4)), (torch.randn(5, 2, 3), torch.randn(1, 2, 4))
    with pytest.raises(of.ArgumentError, match="without dynamo=False"):
        torch.onnx.export(layer, example, io.BytesIO(), dynamo=False)


def from_the_module(model, example, folder):
    return openvino.convert_model(model, example_input=example)


def from_an_onnx_file(model, example, folder):
    dynamic = torch.export.Dim.DYNAMIC
    shapes = {0: dynamic, 1: dynamic}, {0: torch.export.Dim.AUTO}
    torch.onnx.export(model, example, folder / "model.onnx", dynamic_shapes=shapes)
    return openvino.convert_model(folder / "model.onnx")


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(from_the_module, marks=pytest.mark.torchscript),
        pytest.param(from_an_onnx_file, marks=pytest.mark.thorough),
    ],
)
@pytest.mark.parametrize(
    ("form", "name", "options"), [(Plain, *LAYERS[0]), *[(Ragged, *layer) for layer in LAYERS]], ids=str
)
def test_openvino_converts_the_model(form, name, options, make, tmp_path):
    model = convert(form(name, options)).eval()
    converted = make(model, model.inputs([5, 2], 5), tmp_path)
    compiled = openvino.Core().compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for batch in BATCHES:
        inputs = model.inputs(*batch)
        results = compiled([x.numpy() for x in inputs[: len(compiled.inputs)]]).to_tuple()
        assert_close(tuple(map(torch.from_numpy, results)), model(*inputs))


class Outputs(nn.Module):
    def __init__(self, name, options, ragged):
        super().__init__()
        self.inner, self.ragged = nn.ModuleDict({"rnn": getattr(nn, name)(3, 4, **options)}), ragged

    def forward(self, x, lengths):
        return self.inner["rnn"](x, lengths=lengths) if self.ragged else self.inner["rnn"](x)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(("name", "options"), [("LSTM", {"num_layers": 2, "dropout": 0.5}), LAYERS[0]], ids=str)
def test_an_fx_graph_loads_without_opforge(name, options, ragged):
    model = convert(Outputs(name, options, ragged))
    stored = pickle.dumps(torch.fx.symbolic_trace(model))
    assert not any("opforge" in str(argument) for _, argument, _ in pickletools.genops(stored))
    assert type(model.inner["rnn"]) is getattr(opforge.torch, name)
    graph, inputs = pickle.loads(stored), (torch.randn(4, 4, 3), torch.tensor([4, 0, 2, 1]))
    assert graph.state_dict().keys() == model.state_dict().keys()
    assert_close(graph.eval()(*inputs), model.eval()(*inputs))
    assert torch.equal(graph.train()(*inputs)[0], graph(*inputs)[0]) == ("dropout" not in options)


class Passing(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x, hx=None, lengths=None, resets=None):
        return self.rnn(x, hx, lengths, resets)


@pytest.mark.parametrize("hooked", [False, True])
def test_fx_takes_resets(hooked):
    layer, x, lengths = opforge.torch.GRU(3, 4, bidirectional=True), torch.randn(7, 3, 3), torch.tensor([3, 0, 7])
    inputs = x, torch.randn(2, 3, 4), lengths, x[..., 0] > 0
    model = Passing(layer)
    if hooked:
        layer.register_forward_hook(lambda layer, inputs, result: result[0] * 2)
    assert_close(torch.fx.symbolic_trace(model)(*inputs), model(*inputs))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("make", [lambda: opforge.torch.LSTM(3, 4), lambda: opforge.torch.Recurrent(nn.LSTMCell(3, 4))])
def test_an_fx_graph_takes_any_of_the_optional_arguments(make, nested):
    model, x = Passing(make()) if nested else make(), torch.randn(5, 2, 3)
    graph = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model)))
    for others in ((), (tuple(torch.randn(2, 1, 2, 4)),), (None, torch.tensor([5, 2]), x[..., 0] > 0)):
        assert_close(graph(x, *others), model(x, *others))


def test_fx_passes_on_a_state_that_may_be_none():
    class Model(Plain):
        def forward(self, x, hx=None):
            return self.rnn(x, hx)

    theirs, x = Model("LSTM", {}), torch.randn(5, 2, 3)
    assert_close(torch.fx.symbolic_trace(convert(copy.deepcopy(theirs)))(x), theirs(x))


@pytest.mark.torchscript
def test_a_cell_module_is_scripted_by_tracing_it_first():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = opforge.torch.Recurrent(nn.GRUCell(3, 4))

        def forward(self, x, h):
            return self.rnn(x, h)

    model, inputs = Model(), (torch.randn(7, 3, 3), torch.randn(1, 3, 4))
    expected = model(*inputs)
    with pytest.raises(of.ArgumentError, match=r"replace it by torch\.jit\.trace"):
        torch.jit.script(model)
    model.rnn = torch.jit.trace(model.rnn, (torch.randn(5, 2, 3), torch.randn(1, 2, 4)))
    assert_close(scripted(model, None)(*inputs), expected)


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_scripted_cells_run_and_a_layer_of_ones_own_cells_is_traced():
    layer, x, h, resets = problem(IndRNN)
    scripted = opforge.torch.Recurrent(*map(torch.jit.script, (layer.cell, layer.reverse_cell)), batch_first=True)
    # TorchScript optimises a module after its first calls.
    with pytest.warns(UserWarning, match="it is TorchScript.*unscripted"):
        for _ in range(4):
            assert_like_loop(layer, x, h, LENGTHS, resets, scripted)
    traced = torch.jit.trace(layer, (x[:1], h[:, :1]))
    assert_close(traced(x[:, :4].nan_to_num(), h), layer(x[:, :4].nan_to_num(), h))


@pytest.mark.torchscript
def test_a_reverted_model_keeps_nothing_from_being_scripted():
    model = nn.Sequential(nn.LSTM(3, 4))
    for change in (convert, revert):
        torch.jit.script(change(model))
    assert b"opforge" not in pickle.dumps(model)


def test_fx_runs_each_hook_once():
    model, x = Outputs("GRU", {}, False), torch.randn(4, 2, 3)
    prune.l1_unstructured(model.inner["rnn"], "weight_hh_l0", 0.5)
    model.inner["rnn"].register_forward_hook(lambda layer, inputs, result: result[0] * 2)
    expected = model(x, None)
    assert_close(torch.fx.symbolic_trace(convert(model))(x, None), expected)


SIZED = {
    "reshape with 0": lambda x: of.reshape(x, (0, -1)),
    "reshape by sizes": lambda x: of.reshape(x, (x.shape[1] * x.shape[0], -1)),
    "reshape by a tensor": lambda x: of.reshape(x, of.reverse(of.ops.shape_of(x), 0)),
    "reverse_sequence": lambda x: of.reverse_sequence(x, (x[:, :, 0] > 0).sum(1)),
    "cross": lambda x: of.cross(of.reverse(x, 1), x[0]),
    "arange": lambda x: of.ops.arange(x.shape[1], like=x),
    "zeros": lambda x: of.ops.zeros(x.shape[:2], like=x),
    "slice": lambda x: of.ops.slice(x, 1, x.shape[0], axis=1),
    "slice backwards": lambda x: of.ops.slice(x, None, None, -2, axis=1),
    "pad": lambda x: of.ops.pad(x, ((0, 0), (x.shape[0], 1), (0, 0))),
    "broadcast_to": lambda x: of.ops.broadcast_to(x[:, :1], x.shape),
    "take": lambda x: of.ops.take(x, torch.ones(2, dtype=torch.int64) * -1, axis=1),
    "mean": lambda x: of.ops.mean(x, 1),
}


@pytest.mark.torchscript
@pytest.mark.parametrize("name", SIZED)
def test_a_trace_fixes_no_size(name):
    program, x = torch.jit.trace(SIZED[name], torch.randn(2, 6, 3)), torch.randn(5, 3, 3)
    assert "opforge::" not in str(program.graph)
    assert_close(program(x), SIZED[name](x))


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "name", sorted(name for name in registry if not name.endswith(("_backward", "_training", "loop")))
)
def test_a_traced_operator_takes_more_rows(name):
    op = registry[name]
    sample = next(sample for sample in op.samples() if sample.error is None)
    if not sample.inputs:
        return
    function, inputs = sample_function(op, sample), [constant(x, None) for x in sample.inputs]
    program = torch.jit.trace(lambda *tensors: tuple(function(*tensors)), inputs, check_trace=False)
    assert_close(program(*inputs), tuple(function(*inputs)), equal_nan=True)
    more = [torch.cat([x, x]) if x.ndim and x.shape[:1] == inputs[0].shape[:1] else x for x in inputs]
    try:
        expected = tuple(function(*more))
    except of.OpforgeError:
        return
    assert_close(program(*more), expected, equal_nan=True)
