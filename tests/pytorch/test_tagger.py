"""`examples/tagger.py`."""

import re

import pytest
import torch
from torch.testing import assert_close

from examples import tagger

TEXT = 'The\tDET\ndog\tNOUN\nruns\tVERB\n\nThe\tDET\n"\tPUNCT\nNew York\tPROPN\ndog\tNOUN\n\n'


def losses(capsys, *arguments):
    tagger.main([str(argument) for argument in arguments])
    return [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]


@pytest.fixture
def corpus(tmp_path):
    path = tmp_path / "tagged text.tsv"
    path.write_text(TEXT * 20, encoding="utf-8")
    return path


@pytest.mark.parametrize("layers", [("opforge", "torch"), ("layer-norm", "layer-norm-loop")])
def test_both_layers_give_the_same_falling_losses(layers, corpus, capsys):
    ours, theirs = (losses(capsys, corpus, "--epochs", 3, "--layer", layer) for layer in layers)
    assert len(ours) == 3
    assert ours[2] < ours[1] < ours[0]
    assert ours == pytest.approx(theirs, abs=2e-4)


def test_it_learns_real_text(external_data, capsys):
    folder = external_data / "data" / "ewt"
    tagger.main([str(folder / "dev.tsv"), "--test", str(folder / "test.tsv"), "--epochs", "2"])
    assert float(re.findall(r"accuracy (\S+)%", capsys.readouterr().out)[-1]) > 70


def test_the_exported_model_takes_other_shapes(tmp_path):
    model, path = tagger.Tagger(9, 4), tmp_path / "model.pt2"
    tagger.export(model, path)
    inputs = torch.randint(9, (3, 6)), torch.tensor([6, 0, 2])
    assert_close(torch.export.load(path).module()(*inputs), model(*inputs))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.rstrip(),
        re.sub(r"[^\t\n]+", r'"\g<0>"', TEXT.replace('"', '""')),
        "\n\n" + TEXT.replace("\n\n", "\n\t\n \n"),
        TEXT.replace("\t", " \t "),
    ],
)
def test_other_ways_of_saving_a_file(text, corpus):
    expected = tagger.read_sentences(corpus)[:2]
    corpus.write_bytes(text.encode())
    assert tagger.read_sentences(corpus) == expected


def test_a_file_without_tabs_is_split_at_spaces(corpus):
    corpus.write_text("The DET\ndog  NOUN\n")
    assert tagger.read_sentences(corpus) == [[("The", "DET"), ("dog", "NOUN")]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"\n\n", "no sentences"),
        (b"The\tDET\ndog\n", "line 2: expected a word, a tab and a tag, got 'dog'"),
        (b"Tagged sentences\n\nThe\tDET\n", "line 1: expected a word, a tab and a tag, got 'Tagged sentences'"),
        (b"The\tDET\nNew York\t\n", "line 2"),
        (b"X\ta\nX\tb\nX\tc\n", "put the word first"),
        (b"1\tThe\tDET\n", "line 1"),
        (TEXT.encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_files(content, message, tmp_path):
    if content is not None:
        (tmp_path / "bad.tsv").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        tagger.main([str(tmp_path / "bad.tsv")])
