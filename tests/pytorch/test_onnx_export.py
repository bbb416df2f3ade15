"""`torch.onnx.export`, checked on ONNX Runtime and OpenVINO."""

import onnx
import onnxruntime
import openvino
import pytest
import torch
from torch.testing import assert_close

import opforge as of
import opforge.torch


class Model(torch.nn.Module):
    def __init__(self, cell, ragged=True, **options):
        super().__init__()
        self.layer, self.ragged = getattr(opforge.torch, cell)(3, 4, **options), ragged
        self.seq_axis = int(self.layer.batch_first)
        self.flip = opforge.torch.ReverseSequence(self.seq_axis, 1 - self.seq_axis)
        count = self.layer.num_layers * (1 + self.layer.bidirectional)
        self.start, self.axis = torch.nn.Parameter(torch.randn(count, 1, 4)), torch.nn.Parameter(torch.randn(3))

    def forward(self, x, lengths):
        x = of.cross(of.reverse(self.flip(x, lengths), -1), self.axis)
        start = self.start.expand(-1, lengths.shape[0], -1)
        hx = start if self.layer.mode != "LSTM" else (start[..., : self.layer.proj_size or 4], -start)
        y, states = self.layer(x, hx, lengths if self.ragged else None)
        return y, *(states if isinstance(states, tuple) else [states])

    def inputs(self, lengths, steps):
        shape = (len(lengths), steps) if self.seq_axis else (steps, len(lengths))
        return torch.randn(*shape, 3), torch.tensor(lengths, dtype=torch.int64)


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("GRU", {"bidirectional": True, "batch_first": True}),
        ("LSTM", {"bidirectional": True, "proj_size": 2}),
        ("RNN", {"bidirectional": True, "nonlinearity": "relu"}),
        ("LSTM", {"ragged": False, "num_layers": 2, "bias": False}),
    ],
    ids=str,
)
@pytest.mark.thorough(but_every=3)
def test_the_file_is_right_on_new_shapes_and_ragged_rows(cell, options, tmp_path):
    model, path, dynamic = Model(cell, **options).eval(), tmp_path / "model.onnx", torch.export.Dim.DYNAMIC
    shapes = {0: dynamic, 1: dynamic}, {0: dynamic}
    torch.onnx.export(model, model.inputs([5, 2], 5), path, dynamic_shapes=shapes, verbose=False)
    onnx.checker.check_model(path, full_check=True)
    assert {cell, "ReverseSequence"} <= {node.op_type for node in onnx.load(path).graph.node}
    session = onnxruntime.InferenceSession(path)
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for lengths, steps in (([3, 0, 7, 1], 7), ([1], 1), ([0, 0, 2], 3), ([], 4), ([0, 0], 0), ([], 0)):
        x, lengths = model.inputs(lengths, steps)
        feed, expected = {"x": x.numpy(), "lengths": lengths.numpy()}, model(x, lengths)
        for results in (session.run(None, feed), compiled(feed).to_tuple()):
            assert_close(tuple(map(torch.from_numpy, results)), expected)


class Encoder(torch.nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form = form
        self.layer = opforge.torch.Recurrent(torch.nn.GRUCell(3, 4)) if form == "cell" else opforge.torch.GRU(3, 4)

    def forward(self, x, lengths):
        if self.form == "tokens":
            return of.reverse_sequence(x.argmax(2), lengths, seq_axis=0, batch_axis=1)
        return self.layer(x, lengths=lengths)[1]


@pytest.mark.parametrize("form", ["layer", "cell", "tokens"])
@pytest.mark.thorough(but_every=2)
def test_a_bad_length_fails_a_call_of_the_file(form, tmp_path):
    path, dynamic, x = tmp_path / "model.onnx", torch.export.Dim.DYNAMIC, torch.randn(5, 2, 3)
    shapes = {0: dynamic, 1: dynamic}, {0: dynamic}
    torch.onnx.export(Encoder(form).eval(), (x, torch.tensor([5, 2])), path, dynamic_shapes=shapes, verbose=False)
    assert [node.op_type for node in onnx.load(path).graph.node].count("ReverseSequence") == 1
    session, compiled = onnxruntime.InferenceSession(path), openvino.Core().compile_model(path, "CPU")
    for bad, steps in ((6, 5), (-1, 5), (2**32 + 2, 5), (1, 0)):
        for run in (lambda feed: session.run(None, feed), compiled):
            with pytest.raises(Exception, match="ReverseSequence"):
                run({"x": x[:steps].numpy(), "lengths": torch.tensor([0, bad]).numpy()})
