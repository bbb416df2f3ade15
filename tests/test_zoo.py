"""`make zoo`, on the project's own small models and on a package made here."""

import hashlib
import zipfile

import numpy as np
import pytest

from benchmarks.zoo import __main__ as zoo
from benchmarks.zoo import fetching
from benchmarks.zoo.models import ROOT, Entry, entries
from tests.cli.conftest import LocalWorker


def test_each_model_is_here_or_has_a_source_and_a_hash(tmp_path):
    for entry in entries().values():
        assert len(entry.sha256) == 64 if entry.package or entry.hub else entry.location(tmp_path).exists()
        assert entry.recorded is None or (ROOT / entry.recorded).is_file()


@pytest.mark.parametrize(("error", "word", "status"), [(0, "ok", 0), (0.01, "WRONG", 1)])
def test_the_table_tells_right_from_wrong(tmp_path, monkeypatch, capsys, error, word, status):
    folder = "tests/data/models/pir_flip_cross"
    with np.load(ROOT / folder / "io.npz") as arrays:
        np.savez(tmp_path / "io.npz", **{key: x * (1 + error * ("/out/" in key)) for key, x in arrays.items()})
    monkeypatch.setattr(zoo, "entries", lambda: {"mine": Entry("mine", folder, recorded=str(tmp_path / "io.npz"))})
    monkeypatch.setattr(zoo, "Worker", LocalWorker)
    assert zoo.main(["--no-timing", "--cache", str(tmp_path)]) == status
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("mine "))
    assert row.split()[1:11:2] == [word] * 5


def test_a_download_lands_only_with_the_right_hash(tmp_path, monkeypatch):
    pytest.importorskip("pip")
    with zipfile.ZipFile(tmp_path / "weights-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("weights-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: weights\nVersion: 1\n")
        wheel.writestr("weights-1.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        for name in ("good", "changed"):
            wheel.writestr(f"weights/{name}.onnx", name)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    digest, cache = hashlib.sha256(b"good").hexdigest(), tmp_path / "cache"
    wanted = [Entry(name, f"weights/{name}.onnx", "weights==1", sha256=digest) for name in ("good", "changed")]
    assert list(fetching.fetch_all(wanted, cache)) == ["changed"]
    assert [path.name for path in cache.rglob("*")] == ["good", "good.onnx"]
