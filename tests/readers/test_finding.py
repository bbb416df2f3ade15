"""`of.load` finds a model however its files are named or were saved, and says what is wrong otherwise."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import opforge as of
from opforge.readers.formats import load_model

DATA = Path(__file__).parents[1] / "data"
FILES = [
    DATA / "models" / name
    for name in (
        "legacy_bigru_tagger/model.pdmodel",
        "pir_bigru_tagger/model.json",
        "onnx_bigru/model.onnx",
        "mindir_revseq_cross_reshape/model.mindir",
    )
]
PIR = FILES[1]
each_format = pytest.mark.parametrize("file", FILES, ids=lambda file: file.suffix)


def contents(graph):
    constants = [x.constant.tobytes() for node in graph.nodes for x in node.inputs if x.constant is not None]
    return [value.name for value in (*graph.inputs, *graph.outputs)], [node.op for node in graph.nodes], constants


def copy_of(file, folder):
    return shutil.copytree(file.parent, folder / "model") / file.name


@each_format
def test_odd_paths_load_like_clean_ones(file, tmp_path):
    folder = tmp_path / "模型 [v1.2] é"
    folder.mkdir()
    for part in file.parent.glob("model.*"):
        shutil.copy(part, folder / f"мой model.v2{part.suffix.upper()}")
    (folder / f"._model{file.suffix}").write_bytes(b"\0\5\26\7")
    expected = contents(of.load(file))
    for path in (folder, f"{folder}{os.sep}", folder / f"мой model.v2{file.suffix.upper()}"):
        assert contents(of.load(path)) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_that_an_editor_saved_again_loads(tmp_path, encoding):
    copy = copy_of(PIR, tmp_path)
    copy.write_text(json.dumps(json.loads(PIR.read_bytes()), indent=1) + "\n", encoding, newline="\r\n")
    assert contents(of.load(copy)) == contents(of.load(copy.parent)) == contents(of.load(PIR))


def test_links_into_a_download_cache_are_followed(tmp_path):
    original = DATA / "mindir/2.10/external"
    for number, file in enumerate(path for path in original.rglob("*") if path.is_file()):
        link = tmp_path / "snapshot" / file.relative_to(original)
        link.parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "blobs").mkdir(exist_ok=True)
        link.symlink_to(shutil.copy(file, tmp_path / "blobs" / str(number)))
    assert contents(of.load(tmp_path / "snapshot")) == contents(of.load(original))


def test_a_model_knows_its_files():
    assert {file.name for file in load_model(PIR.parent).files} == {"model.json", "model.pdiparams"}
    assert {file.name for file in load_model(DATA / "mindir/2.10/external").files} == {"model_graph.mindir", "data_0"}


@each_format
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
def test_a_truncated_file_is_named(file, share, tmp_path):
    copy = copy_of(file, tmp_path)
    os.truncate(copy, int(copy.stat().st_size * share))
    with pytest.raises(of.ModelError, match=rf"{file.name}: .*(truncated|empty)"):
        of.load(copy.parent)


@each_format
def test_a_file_of_another_format_is_refused(file, tmp_path):
    for other in FILES:
        if other != file:
            with pytest.raises(of.ModelError, match=f"renamed{other.suffix}"):
                of.load(shutil.copy(file, tmp_path / f"renamed{other.suffix}"))


def test_a_git_lfs_pointer_is_recognised(tmp_path):
    (tmp_path / "model.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1000\n")
    with pytest.raises(of.ModelError, match="git lfs pull"):
        of.load(tmp_path)


def test_paths_that_hold_no_single_model(tmp_path):
    def refused(path, reason):
        with pytest.raises(of.ModelError, match=reason) as caught:
            of.load(path)
        assert str(path) in str(caught.value)

    refused(tmp_path / "absent.onnx", "no such file")
    (tmp_path / "config.json").write_text("{}")
    refused(tmp_path, "holds no model")
    refused(PIR.with_suffix(".pdiparams"), "only weights")
    refused(PIR.with_name("io.npz"), "ONNX .*MindIR")
    os.mkfifo(tmp_path / "pipe.onnx")
    refused(tmp_path / "pipe.onnx", "not a regular file")
    refused(shutil.copy(PIR, tmp_path), "model.pdiparams is missing")
    shutil.copy(FILES[2], tmp_path)
    refused(tmp_path, "several models.*model.json, model.onnx")


@pytest.mark.parametrize("outputs", ["y", [1], [], ["y", "y"]])
def test_outputs_must_be_a_list_of_different_names(outputs):
    with pytest.raises((of.DTypeError, of.ArgumentError), match="outputs must be"):
        of.load(PIR, outputs=outputs)


def test_only_onnx_files_need_an_extra():
    script = "import sys; sys.modules['onnx'] = None; import opforge; [print(opforge.load(p)) for p in sys.argv[1:]]"
    arguments = [sys.executable, "-c", script, FILES[0], FILES[1], FILES[3], FILES[2]]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.stdout.count("graph(") == 3
    assert "pip install 'opforge[onnx]'" in result.stderr.splitlines()[-1]
