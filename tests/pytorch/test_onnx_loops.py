"""Cells of a user's own, resets and `scan`, through `torch.onnx.export` with dynamic sizes."""

import onnx
import onnxruntime
import openvino
import pytest
import torch
from torch.testing import assert_close

import opforge as of
import opforge.torch
from benchmarks.loop_workloads import WORKLOADS


class NormCell(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gates, self.norm = torch.nn.Linear(7, 8), torch.nn.LayerNorm(8)

    def forward(self, x, h):
        gate, new = self.norm(self.gates(torch.cat([x, h], 1))).chunk(2, 1)
        return h + gate.sigmoid() * (new.tanh() - h)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = opforge.torch.Recurrent(NormCell(), NormCell(), batch_first=True)

    def forward(self, x, h, lengths):
        return self.layer(x, h, lengths, resets=x[:, :, 0] > 0.5)


def inputs(lengths, steps):
    return torch.randn(len(lengths), steps, 3), torch.randn(2, len(lengths), 4), torch.tensor(lengths, dtype=torch.long)


def test_the_file_is_right_at_other_sizes(tmp_path):
    model, path, dynamic = Model().eval(), tmp_path / "model.onnx", torch.export.Dim.DYNAMIC
    shapes = {0: dynamic, 1: dynamic}, {1: dynamic}, {0: dynamic}
    torch.onnx.export(model, inputs([5, 2, 3], 5), path, dynamic_shapes=shapes, verbose=False)
    onnx.checker.check_model(path, full_check=True)
    scans = [node for node in onnx.load(path).graph.node if node.op_type == "Scan"]
    bodies = [[node.op_type for node in onnx.helper.get_node_attr_value(scan, "body").node] for scan in scans]
    assert [(body.count("MatMul"), body.count("Transpose"), body.count("Concat")) for body in bodies] == [(1, 0, 0)] * 2
    assert sum("cell" in node.attrs for node in of.compile(of.load(path)).graph.nodes) == 2
    session = onnxruntime.InferenceSession(path)
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for lengths, steps in (([3, 0, 7, 1], 7), ([1], 1), ([0, 0], 0), ([], 2)):
        tensors = inputs(lengths, steps)
        feed, expected = (
            {name: x.numpy() for name, x in zip(("x", "h", "lengths"), tensors, strict=True)},
            model(*tensors),
        )
        for results in (session.run(None, feed), compiled(feed).to_tuple()):
            assert_close(tuple(map(torch.from_numpy, results)), expected)


@pytest.mark.parametrize("ragged", [True, False])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.thorough(but_every=3)
def test_empty_axes_where_input_and_state_have_one_width(ragged, batch_first, tmp_path):
    """ONNX Runtime shares a buffer between values that are declared to have the same shape."""
    layer, path = opforge.torch.Recurrent(torch.nn.RNNCell(4, 4), batch_first=batch_first).eval(), tmp_path / "m.onnx"

    def feed(rows, steps):
        x = torch.randn((rows, steps, 4) if batch_first else (steps, rows, 4))
        tensors = {"input": x, "hx": torch.randn(1, rows, 4)}
        return tensors | {"lengths": torch.arange(rows).clamp(max=steps)} if ragged else tensors

    dynamic = torch.export.Dim.DYNAMIC
    shapes = ({0: dynamic, 1: dynamic}, {1: dynamic}, {0: dynamic})[: 2 + ragged]
    torch.onnx.export(layer, tuple(feed(3, 5).values()), path, dynamic_shapes=shapes, verbose=False)
    session = onnxruntime.InferenceSession(path)
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for sizes in ((3, 0), (1, 0), (0, 0), (0, 2), (2, 1)):
        tensors = feed(*sizes)
        arrays = {name: x.numpy() for name, x in tensors.items()}
        for results in (session.run(None, arrays), compiled(arrays).to_tuple()):
            assert_close(tuple(map(torch.from_numpy, results)), layer(**tensors))


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


@pytest.mark.parametrize("name", ["delta_rule", "kalman", "advantages", "attention_decoder"])
@pytest.mark.thorough(but_every=2)
def test_an_exported_scan_is_right_at_other_sizes_and_fuses_again(name, tmp_path):
    torch.manual_seed(0)
    example, other, path = WORKLOADS[name](T=7, B=5), WORKLOADS[name](T=11, B=3), tmp_path / "model.onnx"
    shapes = tuple(
        {axis: torch.export.Dim.DYNAMIC for axis in range(a.ndim) if a.shape[axis] != b.shape[axis]}
        for a, b in zip(example.arguments, other.arguments, strict=True)
    )
    arguments = tuple(x.detach() for x in example.arguments)
    torch.onnx.export(Calling(other.scanned).eval(), arguments, path, dynamic_shapes=(shapes,), verbose=False)
    session, program = onnxruntime.InferenceSession(path), of.compile(of.load(path))
    operators = {node.op for node in program.graph.walk()}
    assert "time_loop" in operators and "scan" not in operators
    feed = {info.name: x.detach().numpy() for info, x in zip(session.get_inputs(), other.arguments, strict=True)}
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for results in (session.run(None, feed), compiled(feed).to_tuple(), program(*feed.values())):
        assert_close(list(map(torch.from_numpy, results)), other.infer(other.plain), atol=1e-5, rtol=1e-4)


def test_unusual_steps_on_each_runtime(tmp_path):
    """States that swap or delay, no state, no sequence, a sequence that only an unused result reads, and lengths."""

    def function(x, a, b):
        def step(state, x):
            a, b, last, earlier = state
            return (b, a, x, last), a * earlier + x

        state, y = opforge.torch.scan(step, (a, b, a + 1, b + 1), x)
        marks = {"lengths": (x > -1).sum(0), "resets": x > 0.5}
        return (
            *state,
            opforge.torch.scan(lambda _, y: (None, y.sin() * a), None, y)[1],
            *opforge.torch.scan(lambda h, _: (h.cos(), h), a, None, length=x.shape[0]),
            opforge.torch.scan(lambda h, x: (h.cos(), h * x), b, x)[0],
            *opforge.torch.scan(lambda h, x: (h / 2 + x, h * x), a, x, reverse=True, **marks),
        )

    path, dynamic = tmp_path / "model.onnx", torch.export.Dim.DYNAMIC
    example, shapes = (
        (torch.randn(5, 3), torch.randn(3), torch.randn(3)),
        ({0: dynamic, 1: dynamic}, *[{0: dynamic}] * 2),
    )
    torch.onnx.export(Calling(function).eval(), example, path, dynamic_shapes=(shapes,), verbose=False)
    session, program = onnxruntime.InferenceSession(path), of.compile(of.load(path))
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for steps in (7, 1, 0):
        tensors = torch.randn(steps, 2), torch.randn(2), torch.randn(2)
        feed = {info.name: x.numpy() for info, x in zip(session.get_inputs(), tensors, strict=True)}
        for results in (session.run(None, feed), compiled(feed).to_tuple(), program(*feed.values())):
            assert_close(tuple(torch.from_numpy(y.copy()) for y in results), function(*tensors))
