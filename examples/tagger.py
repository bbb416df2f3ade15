"""Train a bidirectional part-of-speech tagger: a GRU, opforge's or PyTorch's, or a layer-norm LSTM, fused or as a loop.

The file is UTF-8 text with a word, a tab and its tag on each line, and a blank line after each sentence. From one seed,
both ways of running a cell give the same losses. It needs `pip install '.[torch]'` in a clone, or `'.[torch-onnx]'` to
export ONNX.
"""

import argparse
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from opforge import MissingExtraError
from opforge.core.extras import import_extra
from opforge.core.files import writing

try:
    from opforge.torch import GRU, Recurrent
except MissingExtraError as error:
    sys.exit(f"tagger: {error}")

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

# The reader lies beside this file, however this file is run.
sys.path.append(str(Path(__file__).parent))
from tagged_text import UNKNOWN_WORD, FileError, Sentence, read_sentences
from tagged_text import Vocabulary as Numbering

# Words [B, T], tags [B, T] and lengths [B].
Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
State = tuple[torch.Tensor, ...]

PADDING_TAG = -100  # what cross_entropy ignores
SIZE = 128
BATCH_SIZE = 32


class LayerNormLSTM(torch.nn.Module):
    """A cell in plain PyTorch, which knows nothing of opforge."""

    def __init__(self, features: int, hidden: int) -> None:
        super().__init__()
        self.from_input = torch.nn.Linear(features, 4 * hidden, bias=False)
        self.from_state = torch.nn.Linear(hidden, 4 * hidden, bias=False)
        self.input_norm, self.state_norm = torch.nn.LayerNorm(4 * hidden), torch.nn.LayerNorm(4 * hidden)
        self.output_norm = torch.nn.LayerNorm(hidden)

    def forward(self, x: torch.Tensor, state: State) -> State:
        h, c = state
        gates = self.input_norm(self.from_input(x)) + self.state_norm(self.from_state(h))
        enter, forget, new, output = gates.chunk(4, 1)
        c = forget.sigmoid() * c + enter.sigmoid() * new.tanh()
        return output.sigmoid() * self.output_norm(c).tanh(), c


def plain_loop(layer: Recurrent, x: torch.Tensor, hx: State, lengths: torch.Tensor) -> torch.Tensor:
    """What a bidirectional, batch-first layer computes, as it is written without opforge."""
    steps, directions = list(enumerate(x.unbind(1))), []
    for d, cell in enumerate((layer.cell, layer.reverse_cell)):
        state, outputs = tuple([part[d] for part in hx]), []
        for t, x_t in reversed(steps) if d else steps:
            real, new = (t < lengths)[:, None], cell(x_t, state)
            state = tuple([torch.where(real, a, b) for a, b in zip(new, state, strict=True)])
            outputs.append(new[0] * real)
        directions.append(torch.stack(outputs[::-1] if d else outputs, 1))
    return torch.cat(directions, 2)


class Tagger(torch.nn.Module):
    def __init__(self, words: int, tags: int, layer: str = "opforge") -> None:
        super().__init__()
        self.embedding, self.layer = torch.nn.Embedding(words, SIZE), layer
        if layer.startswith("layer-norm"):
            self.cells = Recurrent(LayerNormLSTM(SIZE, SIZE), LayerNormLSTM(SIZE, SIZE), batch_first=True)
        else:
            self.gru = (GRU if layer == "opforge" else torch.nn.GRU)(SIZE, SIZE, batch_first=True, bidirectional=True)
        self.scores = torch.nn.Linear(2 * SIZE, tags)

    def forward(self, words: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        x = self.embedding(words)
        if self.layer == "opforge":
            y, _ = self.gru(x, lengths=lengths)
        elif self.layer == "torch":
            y, _ = self.gru(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
            y, _ = pad_packed_sequence(y, batch_first=True)
        else:
            hx = (x.new_zeros(2, x.shape[0], SIZE),) * 2
            y = self.cells(x, hx, lengths)[0] if self.layer == "layer-norm" else plain_loop(self.cells, x, hx, lengths)
        return self.scores(y)


class Vocabulary(Numbering):
    def encode(self, sentences: Sequence[Sentence]) -> list[torch.Tensor]:
        """Each sentence as [T, 2]: a word and its tag per step."""
        return [torch.tensor(self.numbers(sentence)) for sentence in sentences]


def make_batches(sentences: Sequence[torch.Tensor], shuffle: bool = False) -> list[Batch]:
    batches = []
    for numbers in (torch.randperm if shuffle else torch.arange)(len(sentences)).split(BATCH_SIZE):
        chosen = [sentences[number] for number in numbers.tolist()]
        words, tags = pad_sequence(chosen, batch_first=True, padding_value=PADDING_TAG).unbind(2)
        batches.append((words.clamp(min=UNKNOWN_WORD), tags, torch.tensor([len(sentence) for sentence in chosen])))
    return batches


def make_optimizer(model: Tagger) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)


def train_epoch(model: Tagger, optimizer: torch.optim.Optimizer, batches: Iterable[Batch]) -> float:
    """Take a step on each batch, and return the mean of their losses."""
    losses = []
    for words, tags, lengths in batches:
        loss = torch.nn.functional.cross_entropy(model(words, lengths).flatten(0, 1), tags.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return sum(losses) / len(losses)


@torch.inference_mode()
def accuracy(model: Tagger, batches: Sequence[Batch]) -> float:
    right = sum(int((model(words, lengths).argmax(2) == tags).sum()) for words, tags, lengths in batches)
    return right / sum(int(lengths.sum()) for _, _, lengths in batches)


def export(model: Tagger, path: Path) -> None:
    """Write a file that takes any batch size and any length."""
    example = torch.zeros(2, 3, dtype=torch.int64), torch.tensor([3, 1])
    batch, length = torch.export.dims("batch", "length")
    with writing(path) as target:
        if path.suffix.lower() == ".onnx":
            shapes = {0: batch, 1: length}, {0: torch.export.Dim.DYNAMIC}
            options = {"output_names": ["scores"], "external_data": False, "verbose": False}
            torch.onnx.export(model.eval(), example, target, dynamic_shapes=shapes, **options)
        else:
            program = torch.export.export(model.eval(), example, dynamic_shapes=({0: batch, 1: length}, {0: batch}))
            with target.open("wb") as stream:
                torch.export.save(program, stream)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tagger", description=__doc__)
    parser.add_argument("file", type=Path, help="the tagged sentences to train on")
    parser.add_argument("--test", type=Path, metavar="FILE", help="tagged sentences to measure accuracy on")
    layers = ("opforge", "torch", "layer-norm", "layer-norm-loop")
    parser.add_argument("--layer", choices=layers, default="opforge", help="whose GRU, or how to run the other cell")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--export", type=Path, metavar="FILE", help="where to save the model: .onnx or .pt2")
    arguments = parser.parse_args(argv)
    if arguments.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {arguments.epochs}")
    if not 0 <= arguments.seed < 2**64:
        parser.error(f"--seed must be in [0, 2**64), got {arguments.seed}")
    if arguments.export is not None:
        if arguments.layer in ("torch", "layer-norm-loop"):
            parser.error(
                "--export needs one of opforge's layers: PyTorch cannot export packing, or a loop of any length"
            )
        if arguments.layer == "layer-norm" and arguments.export.suffix.lower() == ".onnx":
            parser.error("--export: ONNX has no node for this cell; use .pt2")
        if arguments.export.suffix.lower() not in (".onnx", ".pt2"):
            parser.error(f"--export must end in .onnx or .pt2, got {arguments.export}")
        if not arguments.export.parent.is_dir():
            parser.error(f"--export: the folder {arguments.export.parent} does not exist")
    return arguments


def run(arguments: argparse.Namespace) -> None:
    if arguments.export is not None and arguments.export.suffix.lower() == ".onnx":
        import_extra("onnxscript", "torch-onnx", "exporting to ONNX")
    sentences = read_sentences(arguments.file)
    vocabulary = Vocabulary(sentences)
    encoded = vocabulary.encode(sentences)
    held_out = make_batches(vocabulary.encode(read_sentences(arguments.test))) if arguments.test else []
    print(f"{len(sentences)} sentences, {sum(map(len, sentences))} words, {len(vocabulary.tags)} tags")

    # Imported here, so that the cell and its loop need nothing but PyTorch.
    from rich.console import Console
    from rich.progress import track

    torch.manual_seed(arguments.seed)
    model = Tagger(len(vocabulary.words) + 1, len(vocabulary.tags), arguments.layer)
    optimizer, console = make_optimizer(model), Console(stderr=True)
    with console.status("preparing the layer, which compiles its kernels on first use"):
        words, _, lengths = make_batches(encoded[:BATCH_SIZE])[0]
        model(words, lengths).sum().backward()
    for epoch in range(1, arguments.epochs + 1):
        start = time.perf_counter()
        batches = track(make_batches(encoded, shuffle=True), f"epoch {epoch}", console=console, transient=True)
        report = f"epoch {epoch}: loss {train_epoch(model, optimizer, batches):.4f}"
        report += f" in {time.perf_counter() - start:.2f} s"
        print(report + (f", test accuracy {accuracy(model, held_out):.1%}" if held_out else ""), flush=True)
    if arguments.export is not None:
        with console.status("exporting"):
            export(model, arguments.export)
        print(f"wrote {arguments.export}")


def main(argv: Sequence[str] | None = None) -> None:
    try:
        run(parse_arguments(argv))
    except (FileError, MissingExtraError, OSError) as error:
        sys.exit(f"tagger: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
