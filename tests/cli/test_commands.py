"""Each command, as a user would call it."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import opforge as of
from opforge import api
from opforge.core.operator import registry
from tests.backends.routes import CORE
from tests.readers.mindir_files import MindIR

MODELS = Path(__file__).parents[1] / "data" / "models"
TAGGER, CROSS, ONNX_GRU = (MODELS / name for name in ("pir_bigru_tagger", "mindir_revseq_cross_reshape", "onnx_bigru"))
ONE_OF_EACH = [MODELS / "legacy_bigru_tagger", TAGGER, ONNX_GRU, CROSS]


def recorded(folder, role):
    with np.load(folder / "io.npz") as arrays:
        return {key.split("/", 2)[2]: arrays[key] for key in arrays if key.startswith(f"0/{role}/")}


def save_inputs(folder, path="in.npz", **changes):
    np.savez(path, **recorded(folder, "in") | changes)
    return path


def assert_recorded(folder, outputs):
    for output, expected in zip(outputs, recorded(folder, "out").values(), strict=True):
        np.testing.assert_allclose(output, expected, atol=1e-4)


def tanh_model(name="x", shape=(-1, 2)):
    file = MindIR()
    return file.save(Path(), file.node("Tanh", file.input(name, shape), name="y"))


def test_inspect(opforge):
    report = opforge("inspect", CROSS, "--shape", "a=B,T,_", "--json").json
    assert report["format"] == "MindIR"
    assert report["inputs"][0] == {"name": "a", "dtype": "float32", "shape": ["B", "T", 3]}
    assert report["outputs"] == [{"name": "output_0", "dtype": "float32", "shape": ["B", "3*T"]}]
    assert report["operators"]["cross"] == 1
    assert all(answer == {"installed": True, "unsupported": []} for answer in report["backends"].values())
    assert "float32[B, 3*T]" in opforge("inspect", CROSS, "--shape", "a=B,T,_").out


def only_native(folder):
    """Neither runtime has `erf` in float64."""
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.DOUBLE, [2]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Erf", ["x"], ["y"])], "erf", [x], [y])
    onnx.save(onnx.helper.make_model(graph), folder / "erf.onnx")
    return folder / "erf.onnx"


def test_inspect_says_what_a_backend_cannot_run(opforge, tmp_path):
    lines = opforge("inspect", only_native(tmp_path)).out.splitlines()
    assert [line.split()[0] for line in lines if "cannot run" in line and line[0] != " "] == ["openvino", "onnxruntime"]


@pytest.mark.parametrize(("folder", "backend"), list(zip(ONE_OF_EACH, [*api.BACKENDS, "native"], strict=True)))
def test_run(opforge, folder, backend):
    report = opforge("run", folder, "-i", save_inputs(folder), "-o", "out.npz", "--backend", backend, "--json").json
    with np.load("out.npz") as outputs:
        assert list(outputs) == [value.name for value in of.load(folder).outputs]
        assert [each["max"] for each in report["outputs"]] == [array.max() for array in outputs.values()]
        assert_recorded(folder, outputs.values())


def test_run_takes_npy_files_by_name_or_by_file_name(opforge):
    a, b, lengths = recorded(CROSS, "in").values()
    np.save("lr=0.1.npy", a), np.save("b.npy", np.asfortranarray(b).astype(">f4")), np.savez("n.npz", lengths)
    assert opforge("run", CROSS, "-i", "a=lr=0.1.npy", "-i", "b.npy", "-i", "lengths=n.npz", "-o", "o.npz").status == 0
    with np.load("o.npz") as outputs:
        assert_recorded(CROSS, outputs.values())


def test_run_refuses_bad_inputs_and_writes_nothing(opforge):
    def run(*inputs):
        return opforge("run", CROSS, "-o", "out.npz", *[f"--input={each}" for each in inputs])

    np.save("other.npy", np.ones(3))
    Path("cut.npz").write_bytes(Path(save_inputs(CROSS)).read_bytes()[:300])
    run().assert_fails("--input", "lengths: int32")
    run("absent.npz").assert_fails("absent.npz", "No such file")
    run("cut.npz").assert_fails("cut.npz")
    run("other.npy").assert_fails("say which of ['a', 'b', 'lengths']")
    run("c=other.npy").assert_fails("inputs are ['a', 'b', 'lengths']")
    run("a=other.npy").assert_fails("missing ['b', 'lengths']")
    run("in.npz", "a=other.npy").assert_fails("['a'] more than once")
    run(save_inputs(CROSS, lengths=np.array([1, 9, 1], np.int32))).assert_fails("row 1")
    run(save_inputs(CROSS, a=np.ones((3, 5, 3)))).assert_fails("'a' must be float32", "float64")
    assert not Path("out.npz").exists()


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_nothing_is_unpickled(opforge):
    np.save("objects.npy", np.array([Trap()]))
    np.savez("objects.npz", x=np.array([Trap()]))
    Path("pickle.npy").write_bytes(pickle.dumps(Trap()))
    for name in ("objects.npy", "objects.npz", "pickle.npy"):
        opforge("run", tanh_model(), "-i", name).assert_fails(name)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("extension", [".onnx", ".xml"])
@pytest.mark.parametrize("folder", ONE_OF_EACH, ids=lambda path: path.name)
def test_convert_checks_on_generated_inputs(opforge, folder, extension):
    report = opforge("convert", folder, f"m{extension}", "--json").json
    assert sorted(report["files"]) == sorted(os.listdir())
    check = report["check"]
    assert check["checked"] and check["generated"] and check["samples"] == 4 and check["largest_difference"] < 1e-4


@pytest.mark.parametrize(("name", "result"), [("ppocr_v5_rec_pir", "m.xml"), ("silero_vad_onnx", "m.onnx")])
def test_convert_checks_real_models(opforge, external_data, name, result):
    check = opforge("convert", external_data / "models/real" / name, result, "--json").json["check"]
    # OpenVINO runs attention in bfloat16 where the processor has it, whatever the file asks for.
    is_rounded = result == "m.xml" and "BF16" in CORE.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    assert check["checked"] or (is_rounded and "In float32 it agrees" in check["reason"])


def test_convert_fixes_and_names_dims_and_checks_on_given_inputs(opforge):
    shapes = ["--shape", "a=3,steps,_", "--shape", "b=3,steps,3", "--shape", "lengths=3"]
    result = opforge("convert", CROSS, "m.onnx", *shapes, "-i", save_inputs(CROSS), "-i", "in.npz")
    assert "Checked in ONNX Runtime on 2 given samples: the largest difference" in result.out
    session = onnxruntime.InferenceSession("m.onnx")
    assert [each.shape for each in session.get_inputs()] == [[3, "steps", 3], [3, "steps", 3], [3]]
    assert_recorded(CROSS, session.run(None, recorded(CROSS, "in")))


def test_convert_chooses_outputs(opforge):
    assert opforge("convert", CROSS, "m.onnx", "--select", "CNode_28:1").status == 0
    graph = onnx.load("m.onnx").graph
    assert ([each.name for each in graph.input], graph.output[0].name) == (["a", "lengths"], "CNode_28:1")


@pytest.mark.parametrize("name", ["мой файл [1].ONNX", "мой файл [1].v2.XML"])
def test_convert_writes_odd_names(opforge, name):
    assert opforge("convert", CROSS, name, "--json").json["check"]["checked"]
    assert name in os.listdir()


@pytest.mark.parametrize(
    ("shapes", "reason"),
    [
        (["z=1"], "inputs are"),
        (["a=1,2"], "rank 3"),
        (["a=1,2,4"], "fixes axis 2 at 3"),
        (["a=1,2*T,3"], "'2*T'"),
        (["a=1,2,3", "a=2,2,3"], "cannot be both"),
        (["a=1,2,3", "lengths=2"], "cannot take"),
    ],
)
def test_impossible_shapes_are_refused(opforge, shapes, reason):
    opforge("convert", CROSS, "m.onnx", *[f"--shape={shape}" for shape in shapes]).assert_fails(reason)
    assert not os.listdir()


@pytest.mark.parametrize("name", ["m.onnx", "m.xml"])
@pytest.mark.parametrize(
    ("wrong", "reason"),
    [(lambda x: of.ops.tanh(x) + 0.01, "off by 0.01"), (lambda x: x[:1], "in place of"), (lambda x: x / 0, "NaN")],
)
def test_a_file_that_fails_its_check_does_not_land(opforge, monkeypatch, name, wrong, reason):
    model, save = tanh_model(), api.save
    monkeypatch.setattr(api, "save", lambda graph, path: save(of.trace(wrong, graph.inputs[0].type), path))
    Path(name).write_text("an earlier result")
    opforge("convert", model, name).assert_fails(reason, "nothing was written")
    assert sorted(os.listdir()) == [name, "model.mindir"] and Path(name).read_text() == "an earlier result"
    assert (opforge("convert", model, name, "--tolerance", 0.02).status == 0) == reason.startswith("off")
    assert "Not checked" in opforge("convert", model, name, "--no-check").out


def test_convert_says_when_it_could_not_check(opforge, monkeypatch):
    result = opforge("convert", tanh_model(shape=(2**20, 2**10)), "huge.onnx")
    assert result.status == 0 and "Could not check it: cannot generate inputs" in result.out
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    check = opforge("convert", CROSS, "m.onnx", "--json").json["check"]
    assert not check["checked"] and "pip install 'opforge[onnxruntime]'" in check["reason"]
    onnx.checker.check_model("m.onnx", full_check=True)


def test_no_input_is_written_over(opforge):
    onnx.save(
        onnx.load(ONNX_GRU / "model.onnx"), "a.onnx", save_as_external_data=True, location="b.bin", size_threshold=0
    )
    os.link("a.onnx", "linked.onnx")
    save_inputs(ONNX_GRU)
    before = {file: file.read_bytes() for file in Path().iterdir()}
    for destination in ("a.onnx", Path.cwd() / "a.onnx", "linked.onnx", "b.xml"):
        opforge("convert", "a.onnx", destination).assert_fails("is one of this command's inputs")
    opforge("run", "a.onnx", "-i", "in.npz", "-o", "./in.npz").assert_fails("is one of this command's inputs")
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


def test_failures_are_one_line(opforge, tmp_path_factory):
    os.truncate(shutil.copy(CROSS / "model.mindir", "cut.mindir"), 500)
    opforge("inspect", "cut.mindir").assert_fails("cut.mindir", "truncated")
    opforge("bench", "absent").assert_fails("absent: no such file")
    opforge("convert", CROSS, "m.pt").assert_fails(".onnx", ".xml")
    opforge("convert", CROSS, "absent/m.onnx").assert_fails("absent/m.onnx: No such file")
    opforge("convert", only_native(tmp_path_factory.mktemp("source")), "m.xml").assert_fails("float64")
    opforge("run", CROSS, "--backend", "tpu").assert_fails("tpu", "opforge run --help", status=2)
    opforge("frobnicate").assert_fails("frobnicate", status=2)
    assert os.listdir() == ["cut.mindir"]


@pytest.mark.parametrize("terminal", ["", "1"])
def test_names_stay_text(opforge, monkeypatch, terminal):
    monkeypatch.setenv("FORCE_COLOR", terminal)
    monkeypatch.setenv("COLUMNS", "200")
    model = tanh_model("[/bold]:smile:\x1b[2J\n").rename("[red]m[blue].mindir")
    for arguments in (["inspect", model], ["run", model], ["bench", model, "-b", "native", "--seconds", 0]):
        result = opforge(*arguments)
        assert r"[/bold]:smile:\x1b[2J\n" in result.out + result.err and "\x1b[2J" not in result.out + result.err
    assert "[red]m[blue].mindir" in opforge("inspect", model).out


def test_an_output_may_have_any_name(opforge):
    np.save("x.npy", np.array([[0, np.nan]], np.float32))
    for name in ("file", "allow_pickle"):
        file = MindIR()
        model = file.save(Path(), file.node("Neg", file.input("x", [1, 2]), name=name))
        assert opforge("run", model, "-i", "x.npy", "--select", name, "-o", "o.npz", "--json").json["file"] == "o.npz"
        with np.load("o.npz") as outputs:
            assert list(outputs) == [name]


def test_bench(opforge):
    report = opforge("bench", CROSS, "--shape", "a=5,6,3", "--seconds", 0.01, "--json").json
    assert report["inputs"] == {"a": [5, 6, 3], "b": [5, 6, 3], "lengths": [5]}
    assert list(report["backends"]) == list(api.BACKENDS)
    for result in report["backends"].values():
        assert 0 < result["fastest_seconds"] <= result["median_seconds"] and result["largest_difference"] < 1e-5


def test_bench_skips_a_backend_that_cannot_run_the_model(opforge, tmp_path):
    result = opforge("bench", only_native(tmp_path), "--seconds", 0)
    assert result.status == 0 and "native" in result.out and "Skipped openvino" in result.out


def test_ops(opforge):
    table = opforge("ops", "--json").json
    assert table.keys() == registry.keys()
    assert table["cross"] == {
        "native": "kernel",
        "gradient": "direct",
        "openvino": "decomposed",
        "onnxruntime": "decomposed",
    }
    assert table["sum_to_shape"]["openvino"] == table["greater"]["gradient"] == "no"
    assert "reverse_sequence" in opforge("ops").out
    for format, name in (("paddle", "reshape2"), ("onnx", "GRU"), ("mindir", "Cross")):
        assert name in opforge("ops", "--format", format).out.split()


def test_warmup_runs_every_task(opforge, monkeypatch):
    done = []
    tasks = [(label, lambda label=label: done.append(label)) for label in ("first", "second")]
    monkeypatch.setattr("opforge.kernels.cpu.warmup.tasks", lambda: tasks)
    assert opforge("warmup").status == 0
    assert done == ["first", "second"]


def test_warmup_succeeds_only_if_the_kernels_are_stored(opforge, monkeypatch):
    monkeypatch.setattr("opforge.kernels.cpu.warmup.variants", lambda: [("cross.cross", "float32", None, False)])
    of.cross(np.ones(3, np.float32), np.ones(3, np.float32))  # A kernel in memory serves no other process.
    Path("file").touch()
    monkeypatch.setenv("OPFORGE_CACHE_DIR", "file/cache")
    opforge("warmup").assert_fails("cannot store kernels in file", "OPFORGE_CACHE_DIR")
    monkeypatch.setenv("OPFORGE_CACHE_DIR", "cache")
    assert opforge("warmup").status == 0
    (stored,) = Path("cache").glob("cross.*")
    stored.write_bytes(b"damaged")
    assert opforge("warmup").status == 0
    assert stored.stat().st_size > 100


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=os.environ | environment
    )


def test_help_loads_nothing_heavy():
    result = python("-X", "importtime", "-m", "opforge", "--help")
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "convert" in result.stdout and "typer" in loaded
    assert not loaded & {"google", "jax", "numba", "onnx", "onnxruntime", "openvino", "torch"}
