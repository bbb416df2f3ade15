"""The example that trains transformers' Mamba."""

from pathlib import Path

import pytest

from examples import mamba
from tests.manual import run_page


def printed_losses(capsys, *arguments):
    mamba.main(arguments)
    _, *runs, verdict = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in runs] == ["fused", "plain"] and verdict.endswith("x as fast.")
    # Two times with their units end each line.
    return [[float(word) for word in line.split()[1:-4]] for line in runs]


def test_the_readmes_example_is_fused_with_no_warning():
    readme = Path(__file__).parents[2] / "README.md"
    assert "fuse(MambaForCausalLM" in readme.read_text("utf-8")
    run_page(readme, python="py")


def test_both_runs_learn_alike(capsys):
    fused, plain = printed_losses(capsys, "--updates", "5")
    assert len(plain) == 5 and plain[-1] < 0.8 * plain[0]
    assert fused == pytest.approx(plain, abs=2e-4)


def test_it_trains_on_the_file_that_it_is_given(tmp_path, capsys):
    (path := tmp_path / "text.txt").write_text("é" * (mamba.LENGTH // 2), encoding="utf-8")
    fused, plain = printed_losses(capsys, str(path), "--updates", "2")
    assert fused == pytest.approx(plain, abs=2e-4)
    assert fused != printed_losses(capsys, "--updates", "2")[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["absent.txt"], "cannot read"), (["short.txt"], "has 5 bytes"), (["--updates", "1"], "at least 2")],
)
def test_bad_arguments(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_bytes(b"short")
    with pytest.raises(SystemExit) as caught:
        mamba.main(arguments)
    assert caught.value.code and message in capsys.readouterr().err
