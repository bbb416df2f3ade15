"""After `convert`, what worked with `torch.nn`'s layers still works, and gives the same answer."""

import copy
import io
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opforge as of
import opforge.torch
from opforge.arrays.torch import internals
from opforge.torch import Recurrent, convert, revert


class Net(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.rnn = getattr(nn, name)(3, 4, 2, batch_first=True, dtype=torch.float64)

    def forward(self, x):
        self.rnn.flatten_parameters()
        y, state = self.rnn(x)
        return y + (state[0] if isinstance(self.rnn, nn.LSTM) else state)[-1].unsqueeze(1)


def trained(model, x):
    """The output after a step of training."""
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    optimizer.zero_grad()
    model(x).sin().sum().backward()
    optimizer.step()
    return model(x)


def initialisers(model, x):
    for module in model.modules():
        if isinstance(module, nn.GRU | nn.LSTM | nn.RNN):
            nn.init.orthogonal_(module.all_weights[0][1])
    return model(x)


def weight_norm(model, x):
    parametrizations.weight_norm(model.rnn, "weight_hh_l0")
    y = trained(copy.deepcopy(model), x)
    parametrize.remove_parametrizations(model.rnn, "weight_hh_l0")
    return y, model(x)


def pruning(model, x):
    prune.l1_unstructured(model.rnn, "weight_ih_l1", 0.5)
    y = trained(model, x)
    prune.remove(model.rnn, "weight_ih_l1")
    return y, pickle.loads(pickle.dumps(model))(x)


def weight_drop(model, x):
    model.raw = model.rnn._parameters.pop("weight_hh_l0")
    model.rnn.register_forward_pre_hook(lambda rnn, _: setattr(rnn, "weight_hh_l0", nn.functional.dropout(model.raw)))
    return trained(model, x)


def hooks(model, x):
    seen = []
    model.rnn.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 2,))
    model.rnn.register_forward_hook(lambda _, inputs, result: (result[0] + 1, result[1]))
    model.rnn.weight_hh_l1.register_hook(seen.append)
    return trained(model, x), seen


def tied_and_frozen(model, x):
    model.rnn.weight_hh_l1 = model.rnn.weight_hh_l0
    model.rnn.bias_ih_l0.requires_grad_(False)
    return trained(model, x)


def loading_into_a_meta_model(model, x):
    state = copy.deepcopy(model.state_dict())
    model.to("meta").load_state_dict(state, assign=True)
    return model(x)


def averaging(model, x):
    average = torch.optim.swa_utils.AveragedModel(model)
    average.update_parameters(model)
    trained(model, x)
    average.update_parameters(model)
    return average(x)


def truncated_backpropagation(model, x):
    state = None
    for part in x.split(2, 1):
        y, state = model.rnn(part, state)
        y.sum().backward()
        state = tuple(s.detach() for s in state) if isinstance(state, tuple) else state.detach()
    return [parameter.grad for parameter in model.parameters()]


def checkpointing(model, x):
    x = x.requires_grad_()
    sum(checkpoint(model, x, use_reentrant=reentrant).sin().sum() for reentrant in (False, True)).backward()
    return x.grad, model.rnn.weight_hh_l0.grad


def two_backward_passes(model, x):
    y = model(x)
    return [torch.autograd.grad(part.sum(), model.rnn.weight_ih_l0, retain_graph=True) for part in y]


def meta_learning(model, x):
    def loss(parameters):
        return torch.func.functional_call(model, parameters, x).sin().sum()

    def after_a_step(parameters):
        return loss({name: parameters[name] - g for name, g in torch.func.grad(loss)(parameters).items()})

    return torch.func.grad(after_a_step)(dict(model.named_parameters()))


def jacobians(model, x):
    return torch.func.jacrev(model)(x[:1, :2]), torch.func.jvp(model, (x,), (x.cos(),))


def functionalizing(model, x):
    return torch.func.functionalize(model)(x)


def tracing_to_aten(model, x):
    return make_fx(model)(x)(x.cos())


def expanded_weights(model, x):
    # PyTorch 2.11 gives an LSTM's states a further axis here, so they cannot be added to the output.
    y, state = call_for_per_sample_grads(model.rnn, batch_size=len(x))(x)
    (y.sum() + state[0].sum()).backward()
    return [parameter.grad_sample for parameter in model.parameters()]


def complex_numbers(model, x):
    with warnings.catch_warnings(action="ignore"):
        return model.to(torch.complex128)(x * 1j)


def reusing_buffers(model, x):
    y = model(x).detach()
    model.rnn.weight_hh_l0.untyped_storage().resize_(0)
    return y, x.resize_(9, 4, 3).shape


def packing(model, x):
    y, state = model.rnn(input=pack_sequence([x[0, :2], x[1]], enforce_sorted=False), hx=None)
    return tuple(y), state


def helpers_of_the_class(model, x):
    model.rnn.check_input(x, None)
    return model.rnn.get_expected_hidden_size(x, None), len(repr(model))


USES = [
    trained,
    initialisers,
    weight_norm,
    pruning,
    weight_drop,
    hooks,
    tied_and_frozen,
    loading_into_a_meta_model,
    averaging,
    truncated_backpropagation,
    checkpointing,
    two_backward_passes,
    meta_learning,
    jacobians,
    functionalizing,
    tracing_to_aten,
    expanded_weights,
    complex_numbers,
    reusing_buffers,
    packing,
    helpers_of_the_class,
]


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
@pytest.mark.parametrize("use", USES, ids=lambda use: use.__name__)
def test_it_gives_the_same_answer(use, name):
    def outcome(prepare):
        torch.manual_seed(0)
        return use(prepare(Net(name)), torch.randn(2, 4, 3, dtype=torch.float64))

    assert_close(outcome(convert), outcome(lambda model: model))


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_the_compiler_sees_the_same_classes_and_still_refuses_torch_nn(name):
    torch.compiler.reset()
    model, x = Net(name), torch.randn(2, 4, 3, dtype=torch.float64)
    expected, compiled = model(x), torch.compile(model, backend="eager", fullgraph=True)
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(x)
    # PyTorch 2.16 gives its reason only where the layer is called, not for `flatten_parameters`.
    with pytest.raises(torch._dynamo.exc.Unsupported, match="RNN, GRU, or LSTM"):
        torch.compile(lambda x: model.rnn(x), backend="eager", fullgraph=True)(x)
    assert isinstance(convert(model).rnn, getattr(nn, name))
    assert_close(compiled(x), expected)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors is in prototype")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.parametrize("layers", [1, 2])
def test_nested_tensors_are_refused(layout, layers):
    layer, rows = opforge.torch.LSTM(4, 4, layers, batch_first=True), [torch.randn(n, 4) for n in (2, 3)]
    nested = torch.nested.nested_tensor(rows, layout=layout)
    x, h, c = torch.randn(2, 3, 4), torch.zeros(layers, 2, 4), torch.zeros(layers, 2, 4)
    for trains in (True, False):
        # After a few calls, the layer compares its arguments with the last ones.
        for _ in range(3):
            layer.requires_grad_(trains)(x, (h, c))
        with pytest.raises(of.DTypeError, match="input must be a padded tensor, with lengths=, got a nested"):
            layer(nested, (h, c))
        with pytest.raises(of.DTypeError, match="c0 must be dense, got a nested"):
            layer(x, (h, nested))


def test_lengths_under_functionalize():
    layer, x, lengths = opforge.torch.GRU(3, 4), torch.randn(5, 2, 3), torch.tensor([4, 1])
    assert_close(torch.func.functionalize(lambda x, n: layer(x, lengths=n + 1))(x, lengths), layer(x, lengths=[5, 2]))


def test_revert_restores_the_classes_and_keeps_the_rest():
    model, x = (
        nn.Sequential(Net("GRU"), nn.Linear(4, 3, dtype=torch.float64), Net("LSTM")),
        torch.randn(2, 4, 3).double(),
    )
    parametrizations.weight_norm(model[0].rnn, "weight_hh_l0")
    expected, parameters = model(x), [id(p) for p in model.parameters()]
    assert revert(convert(model)) is model
    assert [parametrize.type_before_parametrizations(model[k].rnn) for k in (0, 2)] == [nn.GRU, nn.LSTM]
    assert [id(p) for p in model.parameters()] == parameters
    assert_close(model(x), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quantize_per_tensor")
def test_a_reverted_model_is_for_tools_that_match_the_class():
    model = revert(convert(nn.Sequential(nn.LSTM(3, 4))))
    torch.save(model, saved := io.BytesIO())
    assert b"opforge" not in saved.getvalue()
    assert isinstance(torch.ao.quantization.quantize_dynamic(model)[0], torch.ao.nn.quantized.dynamic.LSTM)


def test_a_subclass_of_ours_runs_and_is_not_reverted():
    class Doubling(opforge.torch.GRU):
        def forward(self, x):
            return 2 * super().forward(x)[0]

    layer, x = Doubling(3, 4), torch.randn(5, 2, 3)
    with pytest.warns(UserWarning, match="Doubling is a subclass"):
        assert_close(revert(layer)(x), 2 * nn.GRU.forward(layer, x)[0])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(2, 2), "has no torch.nn.RNN, GRU or LSTM$"),
        (nn.ModuleDict({"decoder": nn.LSTMCell(2, 2)}), "over decoder, a LSTMCell, use opforge.torch.Recurrent"),
        (Recurrent(nn.GRUCell(2, 2)), "has no torch.nn.RNN, GRU or LSTM$"),
        (opforge.torch.GRU(2, 2), "opforge's already"),
    ],
)
def test_convert_warns_when_it_changes_nothing(model, message):
    with pytest.warns(UserWarning, match=message):
        convert(model)


def test_each_private_name_is_found():
    assert all(getattr(internals, name) is not None for name in internals._PLACES)


def test_a_missing_private_name_fails_only_the_call_that_needs_it(monkeypatch):
    monkeypatch.setitem(internals._PLACES, "moved", "torch._C:_moved")
    with pytest.raises(of.OpforgeError, match=r"needs torch\._C\._moved, which PyTorch"):
        internals.moved()


IMPORT = """
import sys, torch, opforge.torch
from opforge.arrays.torch import internals

assert not internals._PLACES.keys() & vars(internals).keys()
assert not {"torch._dynamo", "torch.utils.flop_counter"} & sys.modules.keys()
import torch.utils.flop_counter as counter
assert torch.ops.opforge.apply in counter.flop_registry and type(counter.__loader__) is type(torch.__loader__)
"""


def test_the_import_binds_no_private_name_and_registers_late():
    subprocess.run([sys.executable, "-c", IMPORT], check=True)
