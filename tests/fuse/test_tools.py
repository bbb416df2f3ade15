"""A fused model under PyTorch's other tools, and what `fuse` leaves unchanged."""

import copy
import gc
import inspect
import io
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from opforge.torch import Recurrent, explain, fuse, revert


class Mixer(nn.Module):
    """Producers, a matrix state that starts as None, a list, an output that is assigned, and a reversed loop."""

    def __init__(self, width=8):
        super().__init__()
        self.inner, self.rate = nn.Linear(width, 2 * width), nn.Parameter(torch.rand(width, 16))

    def forward(self, x, scale=1.0):
        dt, u = self.inner(x).sigmoid().chunk(2, -1)
        decay = torch.exp(-self.rate * dt[..., None])
        state, ys = None, []
        for t in range(x.size(1)):
            drive = u[:, t, :, None].expand(-1, -1, 16)
            state = drive if state is None else decay[:, t] * state + drive
            ys.append(state.mean(-1) * scale)
        ys = torch.stack(ys, 1)
        out, total = torch.zeros_like(ys), 0.0
        first = second = ys.new_zeros(ys.shape[0], ys.shape[2])
        for t in reversed(range(ys.shape[1])):
            total = 0.5 * total + (ys[:, t] if t == ys.shape[1] - 1 else ys[:, t + 1] + second)
            first, second = 0.1 * total, first
            out[:, t] = total
        return out


class Model(nn.Module):
    def __init__(self, checkpoints=None):
        super().__init__()
        self.layers, self.checkpoints = nn.ModuleList([Mixer(), Mixer()]), checkpoints

    def forward(self, x):
        for layer in self.layers:
            x = layer(x) if self.checkpoints is None else checkpoint(layer, x, use_reentrant=self.checkpoints)
        return x


def pair(*arguments):
    plain = Model(*arguments)
    return plain, fuse(copy.deepcopy(plain))


def trained(model, x, parameters=None):
    x = x.clone().requires_grad_()
    model.zero_grad()
    (y := model(x)).square().mean().backward()
    return y, x.grad, [own.grad for own in model.parameters()]


def calls_of(model, x, name=None):
    """Of Python's and PyTorch's functions, or of PyTorch's with this name."""
    names = []
    sys.setprofile(lambda frame, event, argument: names.append(argument.__name__ if event == "c_call" else event))
    try:
        model(x)
    finally:
        sys.setprofile(None)
    return len(names) if name is None else names.count(name)


def is_fused(model):
    model(x := torch.randn(2, 200, 8))
    return calls_of(model, x, "mean") < 10


def test_python_does_no_work_for_each_step():
    _, model = pair()
    short, long = torch.randn(2, 100, 8), torch.randn(2, 1100, 8)
    for x in (short, long, short, long):
        model(x)
    assert calls_of(model, long) <= calls_of(model, short) + 100


def test_a_large_producer_never_exists():
    _, model = pair()
    x = torch.randn(4, 512, 8)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profile:
        for _ in range(2):
            trained(model, x)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < x.nbytes * 16 / 4


def test_only_the_target_is_changed():
    plain, forward, call = Model(), Mixer.forward, nn.Module.__call__
    model, attributes = fuse(Model()), [dict(vars(module)) for module in plain.modules()]
    assert fuse(model) is model and isinstance(model, Model) and is_fused(model)
    assert repr(model) == repr(plain) and inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert "fused" in explain(fuse(lambda x: plain(x)), torch.randn(2, 9, 8))
    assert attributes == [dict(vars(module)) for module in plain.modules()] and type(plain) is Model
    assert (Mixer.forward, nn.Module.__call__) == (forward, call)


def test_copies_pickles_and_state_dicts():
    plain, model = pair()
    x = torch.randn(2, 9, 8)
    model(x)
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for twin in (
        copy.copy(model),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        torch.load(file, weights_only=False),
    ):
        assert is_fused(twin)
        assert_close(twin(x), plain(x))
    twin, other = copy.deepcopy(model), Model()
    twin.load_state_dict(other.state_dict())
    assert_close((twin(x), model(x)), (other(x), plain(x)))
    assert type(revert(twin)) is Model and is_fused(model)


def test_revert_under_a_parametrization():
    layer = fuse(Mixer())
    nn.utils.parametrize.register_parametrization(layer, "rate", nn.Softplus())
    x = torch.randn(2, 200, 8)
    y = layer(x)
    assert_close(revert(layer)(x), y)
    assert not is_fused(layer)


def test_methods_and_containers():
    plain, x = Model(), torch.randn(2, 9, 8)

    class Holder:
        @fuse
        def method(self, x):
            return plain(x)

        @fuse
        @staticmethod
        def static(x):
            return plain(x)

    layers = fuse(copy.deepcopy(plain.layers))
    for run in (fuse(plain.forward), Holder().method, Holder.static, lambda x: layers[1](layers[0](x))):
        assert_close(run(x), plain(x))
    assert type(layers[0]) is not Mixer


def test_edits_between_calls_are_seen():
    plain, model = pair()
    x = torch.randn(2, 9, 8)
    for scale in (1.0, 2.0, 3.0, 1.0):
        assert_close(model.layers[0](x, scale), fuse(plain.layers[0].forward)(x, scale=scale))
    assert_close(model.double()(x.double()), plain.double()(x.double()))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(is_reentrant):
    plain, model = pair(is_reentrant)
    for shape in ((2, 11, 8), (2, 11, 8), (5, 11, 8), (3, 14, 8)):
        x = torch.randn(shape)
        assert_close(trained(model, x), trained(plain, x))


def test_a_seed_gives_the_same_draws():
    @fuse
    def walk(x):
        h, ys = x[0], []
        for a in x:
            h = h + nn.functional.dropout(a)
            ys.append(h)
        return torch.stack(ys)

    def seeded(seed):
        torch.manual_seed(seed)
        return walk(torch.ones(50, 200))

    first = seeded(1)
    assert torch.equal(first, seeded(1)) and not torch.equal(first, seeded(2))
    assert abs(first[-1].mean() - 51) < 2 and abs(first[-1].std() - 50**0.5) < 1.5


def test_other_modes():
    plain, model = pair()
    x = torch.randn(3, 2, 9, 8)
    for _ in range(2):
        with torch.inference_mode():
            assert_close(model(x[0]), plain(x[0]))
        assert_close(torch.vmap(model)(x), torch.vmap(plain)(x))
        assert_close(*[torch.func.grad(lambda x, m=m: m(x).sum())(x[0]) for m in (model, plain)])
        assert_close(*[torch.func.jvp(m, (x[0],), (x[1],)) for m in (model, plain)])
        assert copy.deepcopy(model).to("meta")(x[0].to("meta")).shape == x[0].shape


def test_autocast_keeps_the_plain_loops_dtypes():
    def run(x, weight):
        h, total, ys = x[0], 0, []
        for a in x:
            h = torch.tanh(h @ weight)
            total = total + h * a
            ys.append(h)
        return torch.stack(ys), h, total

    given, fused = (torch.randn(9, 2, 4), 0.5 * torch.randn(4, 4)), fuse(run)
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(2):
            assert_close(fused(*given), run(*given), rtol=0.05, atol=0.05)
        assert ": fused" in explain(run, *given)


def test_second_derivatives():
    plain, model = (own.double() for own in pair())
    x = torch.randn(2, 6, 8, dtype=torch.float64, requires_grad=True)
    firsts = [torch.autograd.grad(own(x).square().sum(), x, create_graph=True)[0] for own in (model, plain)]
    assert_close(*[torch.autograd.grad(first.square().sum(), x) for first in firsts])


def test_a_mode_of_the_users_sees_every_call():
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            self.count += function is torch.ops.aten.mean.dim
            return function(*arguments, **keywords or {})

    with Counting() as mode, pytest.warns(UserWarning, match="must see every call"):
        fuse(Mixer())(torch.randn(2, 9, 8))
    assert mode.count == 9


def test_it_keeps_nothing_alive():
    model, x = fuse(Model()), torch.randn(2, 9, 8)
    model(x), model(x)
    references = [weakref.ref(own) for own in (model, x, *model.parameters())]
    del model, x
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_threads():
    plain, model = pair()
    inputs, results = [torch.randn(2, 20 + k, 8) for k in range(4)], {}
    threads = [
        threading.Thread(target=lambda k=k: results.update({k: [model(inputs[k]) for _ in range(5)]})) for k in range(4)
    ]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert_close(results, {k: [plain(x)] * 5 for k, x in enumerate(inputs)})


def test_inside_a_cell():
    class Cell(nn.Module):
        state_size = 4

        def forward(self, x, h):
            for _ in range(3):
                h = torch.tanh(h + x)
            return h

    x, h = torch.randn(9, 2, 4), torch.zeros(1, 2, 4)
    assert_close(fuse(Recurrent(fuse(Cell())))(x, h), Recurrent(Cell())(x, h))


# Dynamo hides this of its own, where warnings are no errors.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("options", [{}, {"dynamic": True}])
def test_compiling_does_not_unroll(options):
    (plain, model), sizes = pair(), []

    def backend(graph, inputs):
        sizes.append(len(graph.graph.nodes))
        return graph

    torch.compiler.reset()
    compiled = torch.compile(nn.Sequential(nn.Tanh(), model, nn.Tanh()), backend=backend, **options)
    for steps in (300, 400, 500, 600):
        x = torch.randn(2, steps, 8)
        assert_close(trained(compiled, x), trained(nn.Sequential(nn.Tanh(), plain, nn.Tanh()), x))
    assert sum(sizes) < 300


def test_one_whole_graph_is_right_and_warns():
    (plain, model), x = pair(), torch.randn(2, 5, 8)
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="is not fused.*fullgraph"):
        assert_close(trained(torch.compile(model, backend="eager", fullgraph=True), x), trained(plain, x))


FREE = {"x": {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}}


@pytest.mark.parametrize("free", [None, FREE, {"x": {0: torch.export.Dim("B"), 1: torch.export.Dim("T")}}])
@pytest.mark.thorough(but_every=2)
def test_export_keeps_the_loops_rolled(free):
    plain, model = pair()
    program = torch.export.export(model, (torch.randn(3, 300, 8),), dynamic_shapes=free)
    assert len(program.graph.nodes) < 400
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(file).module()
    for shape in ((3, 300, 8), (2, 7, 8), (5, 2, 8), (4, 3, 8))[: 4 if free else 1]:
        x = torch.randn(shape)
        assert_close(loaded(x), plain(x))


def test_onnx_has_a_free_length():
    import onnxruntime

    plain, model = pair()
    program = torch.onnx.export(model.eval(), (torch.randn(3, 30, 8),), dynamic_shapes=FREE, dynamo=True, verbose=False)
    assert [node.op_type for node in program.model.graph].count("Scan") == 4
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for shape in ((2, 70, 8), (1, 2, 8), (2, 1, 8)):
        x = torch.randn(shape)
        np.testing.assert_allclose(session.run(None, {"x": x.numpy()})[0], plain(x).detach(), rtol=1e-4, atol=1e-5)
