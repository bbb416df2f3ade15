"""`time_loop` under PyTorch's exporters, tracers and transforms, against the same steps in a Python loop."""

import io
import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import opforge as of
from opforge import ops
from opforge.arrays.torch import attributes
from opforge.compiler.formulas import convolution, draws, indexing, linalg
from opforge.core import dims
from opforge.core.replay import replay
from opforge.core.subgraphs import Subgraph
from opforge.ops.annotating import checked, with_gradient
from opforge.ops.loops import LoopBody, time_loop
from opforge.ops.loops.timed import TIME_LOOP
from opforge.ops.recurrent.cell import DESCRIPTION_VERSION
from opforge.ops.sampling import values

DYNAMIC = torch.export.Dim.DYNAMIC
TABLE = values(5000, 3, dtype="float32")


def floats(*shape):
    return of.TensorType("float32", shape)


def spike(x):
    backward = Subgraph(of.trace(lambda x, cotangent: cotangent / (1 + x * x), floats("B", 3), floats("B", 3)))
    return with_gradient([ops.astype(x > 0, "float32")], [x], [x], backward)[0]


def step(states, slices, constants):
    """Some of everything: matrices, integers and bools, the formulas, a large constant, and merged axes."""
    (memory, choice, has_fired), (x, key), (w,) = states, slices, constants
    x = x + ops.take(TABLE, choice * 1000, 0) + draws.normal(key, x.shape, "float32") / 8
    memory = 0.5 * memory + x[:, :, None] * ops.tanh(x @ w)[:, None]
    square = memory @ memory.mT + np.eye(3, dtype="float32")
    solved, is_regular = linalg.solve(square, x[:, :, None])
    y = checked(solved[:, :, 0], is_regular[:, None], "it is singular") + linalg.slogdet(square)[1][:, None] / 8
    y = y + convolution.conv1d(memory, w[None], padding=1)[:, 0] / 8 + spike(y)
    y = ops.sin(y.reshape(x.shape[0] * 3)).reshape(x.shape)
    choice = ops.argmax(y, 1)
    best = indexing.pick(y, choice[:, None], 1)[:, 0]
    return memory, choice, has_fired | (best > 0.9), y, best > 0.5


BODY = LoopBody.trace(
    step,
    [floats("B", 3, 3), of.TensorType("int64", ("B",)), of.TensorType("bool", ("B",))],
    [floats("B", 3), of.TensorType("int32", (2,))],
    [floats(3, 3)],
)


class Model(torch.nn.Module):
    def __init__(self, reverse=False):
        super().__init__()
        self.w, self.reverse = torch.nn.Parameter(torch.from_numpy(values(3, 3, dtype="float32"))), reverse

    def start(self, memory):
        return memory, memory[:, 0].argmax(1), memory[:, 0, 0] > 1

    def forward(self, memory, x, keys):
        return tuple(time_loop(BODY, [*self.start(memory), x, keys, self.w], axes=(1, 0, 1, 0), reverse=self.reverse))

    def plain(self, memory, x, keys):
        states, ys, flags = self.start(memory), torch.zeros_like(x), torch.zeros(len(keys), len(x), dtype=torch.bool)
        for t in range(len(keys))[:: -1 if self.reverse else 1]:
            *states, ys[:, t], flags[t] = replay(BODY.graph, [*states, x[:, t], keys[t], self.w])
        return *states, ys, flags


NAMES, SHAPES = ("memory", "x", "keys"), ({0: DYNAMIC}, {0: DYNAMIC, 1: DYNAMIC}, {0: DYNAMIC})
OTHER_SIZES = [(5, 7), (1, 1), (2, 0), (0, 2)]


def inputs(rows, steps):
    torch.manual_seed(0)
    keys = torch.randint(-(2**31), 2**31, (steps, 2), dtype=torch.int32)
    return torch.randn(rows, 3, 3), torch.randn(rows, steps, 3), keys


def close(found, expected):
    assert_close(tuple(found), tuple(expected), atol=1e-4, rtol=1e-4)


def gradient(function, model, *tensors):
    return torch.autograd.grad(function(*tensors)[3].square().sum(), model.w)


def run_file(path, tensors):
    feed = {name: x.numpy() for name, x in zip(NAMES, tensors, strict=False)}
    return map(torch.from_numpy, onnxruntime.InferenceSession(path).run(None, feed))


def test_an_exported_program_runs_and_trains_in_a_new_process(tmp_path):
    model, tensors = Model(), inputs(5, 7)
    torch.export.save(torch.export.export(model, inputs(4, 6), dynamic_shapes=SHAPES), tmp_path / "model.pt2")
    torch.save((tensors, model.plain(*tensors), gradient(model.plain, model, *tensors)), tmp_path / "call.pt")
    script = """
import torch, opforge.torch
model, (tensors, results, gradient) = torch.export.load("model.pt2").module(), torch.load("call.pt")
found = model(*tensors)
torch.testing.assert_close(found, results, atol=1e-4, rtol=1e-4)
torch.testing.assert_close(torch.autograd.grad(found[3].square().sum(), model.w), gradient, atol=1e-4, rtol=1e-4)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_stored_sizes_may_be_any_expression():
    a, b = dims.symbol("a"), dims.symbol("?0")
    sizes = (3 * a * b - 1, (a + 2) // 3 * b, a // b, dims.minimum(a, b - 4), dims.broadcast(a, b + 1) + a)
    assert attributes.from_text(*attributes.as_text(TIME_LOOP, {"sizes": sizes})) == {"sizes": sizes}


def test_a_body_of_a_later_version_is_refused():
    text, _ = attributes.as_text(TIME_LOOP, {"body": BODY})
    assert attributes.from_text(text, ()) == {"body": BODY}
    later = json.dumps({"body": {**json.loads(text)["body"], "version": DESCRIPTION_VERSION + 1}})
    with pytest.raises(of.ModelError, match=f"loop body of version {DESCRIPTION_VERSION + 1}, .* upgrade opforge"):
        attributes.from_text(later, ())


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.thorough(but_every=2)
def test_an_onnx_file_is_right_at_other_sizes(reverse, tmp_path):
    model, path = Model(reverse).eval(), tmp_path / "model.onnx"
    torch.onnx.export(model, inputs(4, 6), path, dynamic_shapes=SHAPES, verbose=False)
    onnx.checker.check_model(path, full_check=True)
    for sizes in OTHER_SIZES:
        close(run_file(path, inputs(*sizes)), model.plain(*inputs(*sizes)))


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("reverse", [False, True])
def test_a_trace_keeps_the_loop(reverse):
    model, file = Model(reverse), io.BytesIO()
    with torch.no_grad():
        torch.jit.save(torch.jit.trace(model, inputs(4, 6), check_trace=False), file)
    program = torch.jit.load(io.BytesIO(file.getvalue()))
    for sizes in OTHER_SIZES:
        close(program(*inputs(*sizes)), model.plain(*inputs(*sizes)))
    program = torch.jit.trace(model, inputs(4, 6), check_trace=False)
    close(gradient(program, model, *inputs(2, 3)), gradient(model.plain, model, *inputs(2, 3)))


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_old_onnx_exporter_keeps_the_loop(tmp_path):
    body = LoopBody.trace(
        lambda h, x, w: (new := ops.tanh(h[0] @ w[0] + x[0][:, None]), ops.sum(new, 1)),
        *([floats(*shape)] for shape in (("B", 3, 3), ("B", 3), (3, 3))),
    )

    class Small(Model):
        def forward(self, memory, x):
            return tuple(time_loop(body, [memory, x, self.w], axes=(1, 1)))

    model, path, axes = Small(), tmp_path / "model.onnx", {"memory": {0: "B"}, "x": {0: "B", 1: "T"}}
    torch.onnx.export(model, inputs(4, 6)[:2], path, input_names=list(axes), dynamic_axes=axes, dynamo=False)
    for sizes in OTHER_SIZES:
        close(run_file(path, inputs(*sizes)[:2]), model(*inputs(*sizes)[:2]))


def test_vmap_of_the_gradient():
    model, (memory, x, keys) = Model(), inputs(4, 3)

    def loss(w, memory, x):
        return torch.func.functional_call(model, {"w": w}, (memory[None], x[None], keys))[3].square().sum()

    found = torch.vmap(torch.func.grad(loss), (None, 0, 0))(model.w, memory, x)
    close(found, [gradient(model.plain, model, m[None], row[None], keys)[0] for m, row in zip(memory, x, strict=True)])


def test_forward_mode_agrees_with_the_gradient():
    model, tensors, tangent = Model(), inputs(2, 3), torch.randn(3, 3)

    def loss(w):
        return torch.func.functional_call(model, {"w": w}, tensors)[3].square().sum()

    expected = (gradient(model.plain, model, *tensors)[0] * tangent).sum()
    close(torch.func.jvp(loss, (model.w,), (tangent,))[1:], [expected])


def test_on_the_meta_device():
    model, tensors = Model().to("meta"), [x.to("meta") for x in inputs(2, 4)]
    assert [tuple(y.shape) for y in model(*tensors)] == [(2, 3, 3), (2,), (2,), (2, 4, 3), (4, 2)]
    assert gradient(model, model, *tensors)[0].is_meta


def test_products_are_counted():
    model, tensors = Model(), inputs(2, 4)

    def counted(function):
        with FlopCounterMode(display=False) as counter:
            function(*tensors)
        return counter.get_total_flops()

    assert counted(model) == counted(model.plain) > 0
    assert counted(lambda *tensors: gradient(model, model, *tensors)) == 3 * counted(model)
