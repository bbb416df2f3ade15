"""`inspect` on models that cannot be converted, and the names that it gives for --select."""

import json
from pathlib import Path

import pytest

from opforge.readers.paddle.table import TABLES
from tests.cli.test_check import source
from tests.cli.test_commands import MODELS, ONE_OF_EACH
from tests.readers.mindir_files import MindIR


def refused(opforge, model):
    result = opforge("inspect", model, "--json")
    assert result.status == 1 and "unsupported" in result.err
    report = json.loads(result.out)
    assert opforge("inspect", model, "--select", list(report["values"])[-1]).status == 0
    return report


def test_onnx(opforge):
    model = source("(float[T] features) => (float[T] y) { logits = Relu(features) z = my.Magic(logits) y = Neg(z) }")
    report = refused(opforge, model)
    assert report["inputs"] == [{"name": "features", "dtype": "float32", "shape": ["T"]}]
    assert report["operators"] == {"Neg": 1, "Relu": 1, "my.Magic": 1}
    assert (report["unsupported"], report["values"]) == (["my.Magic"], {"logits": "Relu"})
    lines = [line.split() for line in opforge("inspect", model).out.splitlines()]
    for row in (["output", "y", "float32[T]"], ["my.Magic", "1", "unsupported"], ["logits", "Relu"]):
        assert row in lines


def test_a_long_list_of_values_is_cut_to_the_last(opforge):
    chain = " ".join(f"v{step + 1} = Neg(v{step})" for step in range(100))
    model = source(f"(float[T] v0) => (float[T] y) {{ {chain} y = my.Magic(v100) }}")
    short, full = opforge("inspect", model).out, opforge("inspect", model, "--values").out
    assert "v100" in short and "v50" not in short and "--values" in short and "v50" in full


@pytest.mark.parametrize(("name", "operator"), [("legacy_bigru_tagger", "rnn"), ("pir_bigru_tagger", "rnn")])
def test_paddle(opforge, monkeypatch, name, operator):
    for table in TABLES.values():
        monkeypatch.delitem(table, operator)
    report = refused(opforge, MODELS / name)
    assert report["unsupported"] == [operator] and len(report["inputs"]) == 2


def test_mindir(opforge):
    file = MindIR()
    model = file.save(Path(), file.node("Magic", file.node("Tanh", file.input("x", [-1]), name="t"), name="y"))
    report = refused(opforge, model)
    assert (report["inputs"][0]["name"], report["unsupported"], report["values"]) == ("x", ["Magic"], {"t": "Tanh"})


@pytest.mark.parametrize("folder", ONE_OF_EACH, ids=lambda path: path.name)
def test_values_of_a_model_that_loads(opforge, folder):
    values = opforge("inspect", folder, "--values", "--json").json["values"]
    name = next(
        name for name, operator in values.items() if operator.lower() in ("matmul_v2", "matmul", "gru", "cross")
    )
    assert opforge("inspect", folder, "--select", name, "--json").json["outputs"][0]["name"] == name


def test_a_long_formula_is_shortened_except_in_json(opforge):
    pool = "MaxPool<kernel_shape=[3], strides=[2], ceil_mode=1>"
    body = f"a = {pool}(x) b = Slice(a, one, last, two) c = {pool}(b) y = Slice(c, one, last, two) z = Neg(y)"
    signature = "(float[B,2,samples] x) => (float[?,?,?] y, float[?,?,?] z)"
    model = source(f"{signature} {{ {body} }}", one=[1], last=[-1], two=[2])
    lines = opforge("inspect", model).out.splitlines()
    assert sum(line.split()[2:] == ["float32[B,", "2,", "f1(samples)]"] for line in lines) == 2
    assert len(opforge("inspect", model, "--json").json["outputs"][0]["shape"][2]) > 24
