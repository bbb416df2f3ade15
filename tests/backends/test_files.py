"""Saved files keep names, and are written whole or not at all."""

import json
import os
import subprocess
import sys

import onnx
import onnxruntime
import pytest

import opforge as of
from opforge.backends.onnx import writer
from opforge.core.files import writing
from opforge.core.tracing import Trace
from opforge.ops.sampling import values
from opforge.testing import assert_matches
from tests.backends.routes import CORE


def named_graph(inputs=("value_0", "a, <b> & é"), outputs=("Add_1", "again", "copy", "flat")):
    with Trace() as trace:
        x = trace.input(inputs[0], of.TensorType("float32", ("batch", "time", 2)))
        trace.input(inputs[1], of.TensorType("int32", (None,)))
        y = x + 1
        return trace.finish([y, y, x, of.reshape(y, (-1, 2))], outputs)


def test_onnx_keeps_names(tmp_path):
    graph = named_graph()
    of.save(graph, tmp_path / "мой model.ONNX")
    model = onnx.load(tmp_path / "мой model.ONNX", format="protobuf")
    onnx.checker.check_model(model, full_check=True)
    declared = [*model.graph.input, *model.graph.output]
    assert [value.name for value in declared] == [value.name for value in (*graph.inputs, *graph.outputs)]
    shapes = [[dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in declared]
    assert shapes == [["batch", "time", 2], [0], *[["batch", "time", 2]] * 3, ["batch*time", 2]]


def test_openvino_ir_keeps_names(tmp_path):
    graph = named_graph()
    of.save(graph, tmp_path / "мой model.XML")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["мой model.XML", "мой model.bin"]
    model = CORE.read_model((tmp_path / "мой model.XML").read_bytes(), (tmp_path / "мой model.bin").read_bytes())
    names = [port.get_names() for port in (*model.inputs, *model.outputs)]
    assert names == [{value.name} for value in (*graph.inputs, *graph.outputs)]
    assert str(model.input(0).partial_shape) == "[?,?,2]"
    assert json.loads(model.get_rt_info(["opforge", "inputs"]).astype(str)) == [["batch", "time", 2], [None]]


@pytest.mark.parametrize(("backend", "file"), [("onnxruntime", "m.onnx"), ("openvino", "m.xml")])
def test_names_that_a_file_cannot_hold(backend, file, tmp_path):
    for graph in (named_graph(inputs=("again", "n")), named_graph(inputs=("x", "")), named_graph(inputs=("x", "a\0"))):
        with pytest.raises(of.ModelError, match="the name"):
            of.save(graph, tmp_path / file)
        assert not list(tmp_path.iterdir())
        assert len(of.compile(graph, backend)(values(1, 2, 2), [1])) == 4
    of.save(named_graph(inputs=("copy", "n")), tmp_path / file)


def test_weights_past_the_limit_become_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_INLINE_BYTES", 5000)
    a, b, x = values(30, 31), values(31, 32), values(2, 30)
    graph = of.trace(lambda x: of.reshape(x @ a @ b, (-1,)), of.TensorType("float32", ("N", 30)))
    of.save(graph, path := tmp_path / "m.onnx")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert path.stat().st_size < a.nbytes
    onnx.checker.check_model(path, full_check=True)
    expected = [(x @ a @ b).reshape(-1)]
    assert_matches(onnxruntime.InferenceSession(path).run(None, {"x": x}), expected)
    assert_matches(of.compile(of.load(path))(x), expected)
    assert_matches(of.compile(graph, "onnxruntime")(x), expected)


def test_lowering_needs_no_runtime_and_a_missing_one_names_its_extra():
    script = """
import sys
sys.modules.update(onnx=None, onnxruntime=None, openvino=None)
import opforge as of
from opforge.backends import onnx, openvino
graph = of.trace(lambda x: x + 1, of.TensorType("float32", (2,)))
assert onnx.unsupported(graph) == openvino.unsupported(graph) == []
for call, target in [(of.save, "m.onnx"), (of.save, "m.xml"), (of.compile, "onnxruntime"), (of.compile, "openvino")]:
    try:
        call(graph, target)
    except ImportError as error:
        print(str(error).split()[-1])
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.split() == [f"'opforge[{extra}]'" for extra in ("onnx", "openvino", "onnxruntime", "openvino")]


def contents(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


def write_pair(path, text):
    with writing(path) as draft:
        draft.write_text(text)
        draft.with_suffix(".bin").write_text(text)
        if not text:
            raise KeyboardInterrupt


def test_writing_replaces_all_files_or_none(tmp_path, monkeypatch):
    path, replace = tmp_path / "m.xml", os.replace
    write_pair(path, "first")
    write_pair(path, "old")
    with pytest.raises(KeyboardInterrupt):
        write_pair(path, "")
    assert contents(tmp_path) == {"m.xml": "old", "m.bin": "old"}

    def failing(source, destination):
        if destination == path:
            raise PermissionError
        replace(source, destination)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(PermissionError):
        write_pair(path, "new")
    assert contents(tmp_path) == {"m.xml": "old", "m.bin": "old"}


def test_writing_names_a_bad_destination(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing.m\.xml"):
        write_pair(tmp_path / "missing" / "m.xml", "text")
    (tmp_path / "m.bin").mkdir()
    with pytest.raises(IsADirectoryError, match=r"m\.bin"):
        write_pair(tmp_path / "m.xml", "text")
    assert [file.name for file in tmp_path.iterdir()] == ["m.bin"]
