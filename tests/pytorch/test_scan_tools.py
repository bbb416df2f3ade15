"""`opforge.torch.scan` under PyTorch's compiler, exporter and transforms."""

import copy
import functools
import io

import pytest
import torch
from torch import nn
from torch.nn import functional as f
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opforge as of
from opforge.torch import Recurrent, scan
from tests.pytorch.scanning import assert_alike, plain_scan
from tests.pytorch.test_scan_steps import Fire, Memory

# Dynamo instantiates one itself.
pytestmark = pytest.mark.filterwarnings("ignore:.*autograd.function.Function.> should not be instantiated")


class Reader(nn.Module):
    """A matrix state, a row's constant, a number as a carry, and an autograd function if it `fires`."""

    def __init__(self, fires=True, use=None):
        super().__init__()
        self.keys, self.fires, self.use, self.scan = nn.Linear(3, 4), fires, use, scan

    def forward(self, x, memory, **marks):
        keys = self.keys(memory)

        def step(carry, x):
            query = self.keys(x) + carry["matrix"].sum(2)
            read = torch.bmm(torch.bmm(keys, query[:, :, None]).softmax(1).mT, memory)
            read = read + Fire.apply(read + x[:, None], 2.0) if self.fires else read
            matrix = 0.5 * carry["matrix"] + query.tanh()[:, :, None] * (read if self.use is None else self.use(read))
            return {"matrix": matrix, "total": carry["total"] + read.sum((1, 2))}, read[:, 0]

        start = {"matrix": x.new_zeros(x.shape[0], 4, 3) + self.keys.weight, "total": 0.0}
        carry, ys = self.scan(step, start, x, dim=1, **marks)
        return ys, carry["total"]


def plain(model):
    twin = copy.copy(model)
    twin.scan = plain_scan
    return twin


def inputs(rows=3, steps=5, places=6, dtype=torch.float32):
    return [torch.randn(rows, size, 3, dtype=dtype, requires_grad=True) for size in (steps, places)]


def assert_like_plain(run, model, *sizes):
    given = inputs(*sizes)
    assert_alike(run(*given), plain(model)(*given), [*given, *model.parameters()])


def operators_in(graph):
    return [node.args[0] for node in graph.nodes if "opforge" in str(node.target)]


@pytest.mark.parametrize(("backend", "dynamic"), [("aot_eager", None), ("aot_eager", True), ("inductor", False)])
def test_compiles_whole(backend, dynamic):
    torch.compiler.reset()
    model = Reader()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
    for sizes in [(3, 5, 6), (2, 7, 9)][: 1 + (dynamic is not False)]:
        assert_like_plain(compiled, model, *sizes)
    if dynamic is not False:
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_like_plain(compiled, model, 5, 8, 7)


@pytest.mark.parametrize("use", [None, lambda read: read.sort().values])
def test_compiles_with_lengths_and_resets_whether_it_is_fused_or_not(use):
    torch.compiler.reset()
    model, given = Reader(use=use), inputs()
    marks = {"lengths": torch.tensor([5, 0, 2]), "resets": torch.rand(3, 5) < 0.3, "reverse": True}
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with pytest.warns(UserWarning, match="is not fused.*sort") if use else torch.enable_grad():
        assert_alike(compiled(*given, **marks), model(*given, **marks), [*given, *model.parameters()])


def test_a_step_that_indexes_by_its_number_compiles_whole():
    torch.compiler.reset()

    def run(scan, x):
        return scan(lambda h, t: (h.sin() + x[:, t], h), x[:, 0], torch.arange(x.shape[1]))

    x, _ = inputs()
    assert_alike(torch.compile(run, backend="aot_eager", fullgraph=True)(scan, x), run(plain_scan, x), [x])


def test_compiled_draws_are_new_on_each_call():
    torch.compiler.reset()

    @functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    def run(x):
        return scan(lambda h, _: (h, f.dropout(h, 0.5)), x, None, length=20)[1]

    x = torch.ones(100, requires_grad=True)
    first, second = run(x), run(x)
    assert abs(first.mean() - 1) < 0.12 and not torch.equal(first, second) and not torch.equal(first[0], first[1])
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first.sum(0))


@pytest.mark.parametrize("strict", [False, True])
def test_exports_with_any_number_of_rows_steps_and_places(strict):
    model, (rows, steps, places) = Reader(), [torch.export.Dim(name) for name in ("rows", "steps", "places")]
    shapes = {0: rows, 1: steps}, {0: rows, 1: places}
    program = torch.export.export(model, tuple(inputs(2, 5, 6)), dynamic_shapes=shapes, strict=strict)
    assert operators_in(program.graph) == ["time_loop"]
    for sizes in ((4, 9, 2), (1, 1, 1)):
        given = inputs(*sizes)
        assert_alike(program.module()(*given), plain(model)(*given), given)


def test_exports_to_onnx():
    onnxruntime, free = pytest.importorskip("onnxruntime"), dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    model, given = Reader().eval(), [x.detach() for x in inputs(4, 9, 2)]
    program = torch.onnx.export(model, tuple(inputs(2, 5, 6)), dynamic_shapes=(free, free), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    found = session.run(None, {"x": given[0].numpy(), "memory": given[1].numpy()})
    assert_close(tuple(map(torch.from_numpy, found)), plain(model)(*given), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    model, given, found = Reader(), inputs(), []
    for run in (functools.partial(checkpoint, model, use_reentrant=use_reentrant), plain(model)):
        sum(y.sin().sum() for y in run(*given)).backward()
        found.append([x.grad for x in (*given, *model.parameters())])
        for x in (*given, *model.parameters()):
            x.grad = None
    assert_close(*found, rtol=1e-4, atol=1e-4)


def test_a_compiled_step_with_an_effect_is_right():
    torch.compiler.reset()
    log = []
    model = Reader(fires=False, use=lambda read: log.append(None) or read * len(log))
    given, compiled = inputs(steps=3), torch.compile(model, backend="aot_eager")
    with pytest.warns(UserWarning, match="is not fused"):
        found = compiled(*given)
    assert len(log) == 3
    log.clear()
    assert_close(found, plain(model)(*given))


def test_a_cell_with_a_matrix_state_is_compiled_and_exported():
    torch.compiler.reset()
    layer, x = Recurrent(Memory()), torch.randn(5, 2, 3).double()
    given = x, (x.new_ones(1, 2, 4, 3), torch.ones(1, 2).long()), torch.tensor([3, 1])
    program = torch.export.export(layer, given, dynamic_shapes=({0: torch.export.Dim("steps")}, (None, None), None))
    assert_close(program.module()(x[:3], *given[1:]), layer(x[:3], *given[1:]))
    assert_close(torch.compile(layer, backend="aot_eager", fullgraph=True)(*given), layer(*given))


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(compiled):
    torch.compiler.reset()
    model, given = Reader(fires=False), inputs()
    with torch.autocast("cpu", torch.bfloat16):
        found = (torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model)(*given)
    assert_close(found, plain(model)(*given), rtol=0.05, atol=0.05)
    assert torch.autograd.grad(found[0].sum(), model.keys.weight)[0].isfinite().all()


def test_second_derivatives():
    model, given = Reader().double(), inputs(2, 3, 2, torch.float64)

    def slopes(run):
        return torch.autograd.grad(run(*given)[0].sin().sum(), given, create_graph=True)

    assert_alike(slopes(model), slopes(plain(model)), [*given, *model.parameters()])


def test_function_transforms():
    model, (x, memory) = Reader(fires=False), [t.detach() for t in inputs()]

    def results(run):
        def loss(parameters, x):
            return torch.func.functional_call(run, parameters, (x, memory))[0].sin().sum()

        parameters, several = dict(run.named_parameters()), torch.stack([x, -x])
        return [
            torch.func.grad(loss, (0, 1))(parameters, x),
            torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, several),
            torch.func.vmap(run, (None, 0))(x, torch.stack([memory, 2 * memory])),
            torch.func.jvp(run, (x, memory), (x.cos(), memory.cos())),
            torch.func.jacrev(lambda memory: run(x, memory)[1])(memory),
        ]

    assert_close(results(model), results(plain(model)), rtol=1e-4, atol=1e-4)


def test_forward_mode_ignores_no_grad_as_the_plain_loop_does():
    def step(h, x):
        with torch.no_grad():
            scale = h.cumsum(0).cos()
        return h * scale + x, h

    x = torch.randn(4, 3)
    assert_close(*[torch.func.jvp(lambda x, run=run: run(step, x[0], x), (x,), (x,)) for run in (scan, plain_scan)])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_a_torchscript_trace_takes_any_number_of_steps_and_rows():
    model, given = Reader(fires=False), inputs(3, 8)
    assert_close(torch.jit.trace(model, inputs())(*given), plain(model)(*given), rtol=1e-4, atol=1e-5)

    def run(xs, scan=scan):
        def step(h, x):
            return 0.5 * h + x[:, :, None] * x[:, None], h.flatten(1).softmax(1)

        return scan(step, xs.new_zeros(xs.shape[1], 4, 4), xs)

    traced = torch.jit.trace(run, torch.randn(5, 3, 4))
    for xs in (torch.randn(2, 1, 4), torch.randn(7, 6, 4)):
        assert_close(traced(xs), run(xs, plain_scan))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_a_torchscript_trace_names_a_size_that_it_has_fixed():
    def run(xs, scan=scan):
        return scan(lambda h, x: (h + x.mean(0), h), torch.zeros_like(xs[0]), xs)

    traced, xs = torch.jit.trace(run, torch.randn(5, 3, 4)), torch.randn(7, 3, 4)
    assert_close(traced(xs), run(xs, plain_scan))
    with pytest.raises((RuntimeError, torch.jit.Error), match=r"shape \[3, 4\], but got \[2, 4\]; trace it again"):
        traced(xs[:, :2])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_torchscript_exporter_does_not_unroll_a_loop_that_it_cannot_script(monkeypatch):
    monkeypatch.delattr(torch.jit, "script", raising=False)
    with pytest.raises(of.ArgumentError, match="without dynamo=False"):
        torch.onnx.export(Reader(fires=False), tuple(inputs()), io.BytesIO(), dynamo=False)
