"""`torch.compile`, `torch.export` and the custom operator behind them."""

import functools
import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import opforge as of
import opforge.torch
from opforge.arrays.torch import constant
from opforge.core.operator import registry
from opforge.testing.checks import sample_function


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Encoder(torch.nn.Module):
    def __init__(self, cell="GRU", **options):
        super().__init__()
        self.layer = getattr(opforge.torch, cell)(3, 3, batch_first=True, bidirectional=True, **options)
        self.flip = opforge.torch.ReverseSequence()
        self.axis = torch.nn.Parameter(torch.randn(3))

    def forward(self, x, lengths):
        y, states = self.layer(of.cross(self.flip(x, lengths), self.axis), lengths=lengths)
        flat = of.reshape(of.reverse(y, -1), (x.shape[0] * x.shape[1], -1))
        return flat, states if isinstance(states, torch.Tensor) else states[1]


def batch(rows, steps):
    lengths = torch.randint(steps + 1, (rows,))
    lengths[0] = 0
    return torch.randn(rows, steps, 3), lengths


def with_gradients(run, model, *inputs):
    outputs = run(*inputs)
    return outputs, torch.autograd.grad(sum(y.sin().sum() for y in outputs), list(model.parameters()))


MODELS = [("GRU", {"num_layers": 2}), ("LSTM", {"proj_size": 2})]


@pytest.mark.parametrize(("cell", "options"), MODELS, ids=str)
def test_one_dynamic_graph_serves_every_size(cell, options):
    model = Encoder(cell, **options)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(*batch(5, 7))
    with torch.compiler.set_stance("fail_on_recompile"):
        for inputs in (batch(2, 2), batch(3, 3), batch(6, 2), batch(4, 9)):
            assert_close(with_gradients(compiled, model, *inputs), with_gradients(model, model, *inputs))


def test_length_values_neither_recompile_nor_escape_their_check():
    model, backend = Encoder(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for _ in range(3):
        inputs = batch(4, 6)
        assert_close(compiled(*inputs), model(*inputs))
    assert backend.frame_count == 1
    with pytest.raises(of.LengthError, match="row 2"):
        compiled(inputs[0], torch.tensor([1, 1, 7, 1]))


@pytest.mark.parametrize("kind", [list, np.array])
def test_lengths_may_be_plain_data(kind):
    backend, x = CompileCounterWithBackend("aot_eager"), torch.randn(3, 6)
    compiled = torch.compile(of.reverse_sequence, backend=backend, fullgraph=True)
    for lengths in ([2, 3, 4], [5, 6, 2], [3, 2, 6], [4, 4, 4]):
        assert_close(compiled(x, kind(lengths)), of.reverse_sequence(x, lengths))
    assert backend.frame_count <= 2


def test_primitives_take_sizes_and_numbers():
    def function(x, scale):
        rows, steps = x.shape
        mask = of.ops.less(of.ops.arange(steps, like=x), of.ops.subtract(of.ops.full((rows, 1), steps, like=x), 1))
        y = of.ops.softmax(of.ops.where(mask, of.ops.multiply(x, scale), -9.0))
        y = of.ops.pad(of.ops.slice(y, 1, None, axis=1), ((0, 0), (rows, 0)))
        return of.ops.divide(of.ops.take(y, [0, -1]), steps), of.ops.astype(of.ops.shape_of(y), np.int32)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(torch.randn(4, 7), 0.5)
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in (torch.randn(5, 4), torch.randn(6, 6)):
            assert_close(compiled(x, 0.5), function(x, 0.5))
    assert_close(compiled(x, 2.0), function(x, 2.0))


def test_out_and_cond_and_shape_tensors():
    def function(x, lengths, shape):
        of.reverse_sequence(x, lengths, out=x)
        (y,) = of.ops.cond(x.sum() > 0, lambda: x, lambda: of.ops.negative(x))
        return of.reshape(y, shape)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for sign, shape in ((1, [0, 2, -1]), (-1, [4, 1, 2])):
        ours, theirs = (sign * torch.arange(8.0).reshape(2, 4) for _ in range(2))
        others = torch.tensor([3, 2]), torch.tensor(shape)
        assert_close((compiled(ours, *others), ours), (function(theirs, *others), theirs))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_sizes_that_depend_on_data(fullgraph):
    def function(x, shape):
        return of.reshape(x, shape), of.reshape(x, (shape[0], -1, 1))

    compiled, x = torch.compile(function, backend="aot_eager", fullgraph=fullgraph), torch.randn(3, 4)
    for shape in (torch.tensor([2, -1]), torch.tensor([0, 4])):
        assert_close(compiled(x, shape), function(x, shape))


def test_numpy_calls_stay_numpy_calls():
    program = of.compile(of.trace(lambda x: x + 1, of.TensorType("float64", ("N",))))

    def function(x):
        table = of.reverse(np.arange(3.0), 0)
        return x + 1, table, of.reverse([1, 2], 0), of.ops.zeros((2,)), program(table)[0]

    backend = CompileCounterWithBackend("eager")
    _, *arrays = torch.compile(function, backend=backend)(torch.ones(2))
    assert {type(array) for array in arrays} == {np.ndarray}
    assert [array.tolist() for array in arrays] == [[2, 1, 0], [2, 1], [0, 0], [3, 2, 1]]
    # The caller's `arange` and `x + 1`, and nothing from inside opforge.
    assert backend.op_count == 2


def test_operators_are_compiled_one_by_one_or_passed_as_arguments():
    x, calling = torch.rand(3), torch.compile(lambda op, x: op(x), backend="eager", fullgraph=True)
    # More than Dynamo compiles for one code object.
    for name in ("sin", "cos", "tan", "exp", "log", "sqrt", "square", "floor", "ceil"):
        assert_close(torch.compile(getattr(of.ops, name), backend="eager", fullgraph=True)(x), getattr(torch, name)(x))
    assert_close((calling(of.ops.sin, x), calling(of.ops.cos, x)), (x.sin(), x.cos()))


def test_a_wrapper_of_an_operator_is_not_passed_over():
    @functools.wraps(of.reverse)
    def doubled(x):
        return 2 * of.reverse(x, 0)

    x = torch.randn(3)
    for function in (doubled, lambda x: doubled(x)):
        assert_close(torch.compile(function, backend="eager", fullgraph=True)(x), 2 * x.flip(0))


# PyTorch hides this warning of its own from users, but not from a filter that makes it an error.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_packed_input_and_backward_work_across_graph_breaks():
    layer = opforge.torch.GRU(3, 4)

    def step(x):
        y, _ = layer(torch.nn.utils.rnn.pack_padded_sequence(x, [5, 3]))
        return torch.autograd.grad(y.data.sum(), layer.weight_hh_l0)

    x = torch.randn(5, 2, 3)
    assert_close(torch.compile(step, backend="eager")(x), step(x))


def test_function_transforms_compile():
    def loss(x, lengths):
        return (of.reverse_sequence(x, lengths) * x).sum()

    function, (x, lengths) = torch.vmap(torch.func.grad(loss), (2, None)), batch(4, 5)
    assert_close(torch.compile(function, backend="aot_eager", fullgraph=True)(x, lengths), function(x, lengths))


@pytest.mark.parametrize(
    "name", [name for name in registry if name not in ("cond", "loop", "size_carrier", "while_loop")]
)
def test_every_operator_traces_with_symbolic_sizes(name):
    op = registry[name]
    sample = next(sample for sample in op.samples() if sample.error is None)
    if not sample.inputs:
        function = lambda like: [op.function(**sample.keywords, like=like)]  # noqa: E731
        inputs = [torch.ones(())]
    else:
        function, inputs = sample_function(op, sample), [constant(x, None) for x in sample.inputs]
    graph = make_fx(lambda *tensors: function(*tensors), tracing_mode="symbolic")(*inputs)
    assert_close(graph(*inputs), function(*inputs), equal_nan=True)


# PyTorch 2.11 warns of its own way of loading any model's weights.
@pytest.mark.filterwarnings("ignore:The given buffer is not writable:UserWarning:torch.export.pt2_archive._package")
@pytest.mark.parametrize(("cell", "options", "strict"), [(*model, False) for model in MODELS] + [("GRU", {}, True)])
def test_export_with_dynamic_batch_and_time(cell, options, strict):
    model, (rows, steps) = Encoder(cell, **options), torch.export.dims("rows", "steps")
    shapes = {0: rows, 1: steps}, {0: rows}
    saved = io.BytesIO()
    torch.export.save(torch.export.export(model, batch(4, 5), dynamic_shapes=shapes, strict=strict), saved)
    saved.seek(0)
    loaded = torch.export.load(saved).module()
    for inputs in (batch(1, 1), batch(3, 3), batch(7, 2)):
        assert_close(loaded(*inputs), model(*inputs))
    found, expected = (with_gradients(module, module, *inputs)[1] for module in (loaded, model))
    by_name = [dict(zip(dict(m.named_parameters()), g, strict=True)) for m, g in ((loaded, found), (model, expected))]
    assert_close(*by_name)


# The `opcheck` of PyTorch 2.16 warns so for any operator, its own included.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_opcheck_accepts_each_step_of_training():
    model, calls = Encoder("LSTM"), []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if function is torch.ops.opforge.apply.default:
                calls.append(arguments)
            return function(*arguments, **(keywords or {}))

    x, lengths = batch(3, 2)
    with Recorder():
        with_gradients(model, model, x.requires_grad_(), lengths)
    steps = {arguments[0]: arguments for arguments in calls}
    assert set(steps) == {"reverse", "reverse_sequence", "cross", "lstm", "lstm_backward"}
    for name, (_, inputs, attrs, sizes, saves) in steps.items():
        tensors = [x.detach().requires_grad_(x.is_floating_point() and name != "lstm_backward") for x in inputs]
        torch.library.opcheck(torch.ops.opforge.apply, (name, tensors, attrs, sizes, saves))


FIRST_CALL = """
{imports}

def function(x, lengths, w_ih, w_hh):
    y, h = gru(reverse_sequence(x, lengths), lengths, w_ih, w_hh)
    return y

inputs = torch.randn(2, 4, 3), torch.tensor([4, 1]), torch.randn(2, 6, 3, requires_grad=True), torch.randn(2, 6, 2)
results = [run(*inputs) for run in (torch.compile(function, backend="{backend}", fullgraph=True), function)]
torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), inputs[2])) for y in results])
"""
OURS = "from opforge import gru, reverse_sequence"


@pytest.mark.parametrize(
    ("imports", "backend"), [(f"{OURS}; import torch", "inductor"), (f"import torch._dynamo; {OURS}", "eager")]
)
def test_the_first_call_may_be_inside_the_compiler(imports, backend):
    subprocess.run([sys.executable, "-c", FIRST_CALL.format(imports=imports, backend=backend)], check=True)
