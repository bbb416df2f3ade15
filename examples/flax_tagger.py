"""Train a bidirectional part-of-speech tagger in Flax, with opforge's recurrent layer or with `nnx.RNN`.

The file is UTF-8 text with a word, a tab and its tag on each line, and a blank line after each sentence. Without one,
it trains on made-up sentences whose tags depend on the words around them. From one seed, both layers give the same
losses. It needs `pip install '.[flax]'` in a clone.
"""

import argparse
import random
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import track

from opforge import MissingExtraError

try:
    from opforge.flax import GRU, LSTM
except MissingExtraError as error:
    sys.exit(f"flax_tagger: {error}")

import jax
import jax.numpy as jnp
import optax
from flax import nnx

# The reader lies beside this file, however this file is run.
sys.path.append(str(Path(__file__).parent))
from tagged_text import Encoded, FileError, Sentence, Vocabulary, read_sentences

# Words [B, T], tags [B, T] and lengths [B].
Batch = tuple[np.ndarray, np.ndarray, np.ndarray]

SIZE = 128
BATCH_SIZE = 32
SHORTEST_BATCH = 16
CELLS = {"gru": (nnx.GRUCell, GRU), "lstm": (nnx.OptimizedLSTMCell, LSTM)}


class Tagger(nnx.Module):
    def __init__(self, words: int, tags: int, cell: str, layer: str, rngs: nnx.Rngs) -> None:
        self.embedding, self.layer = nnx.Embed(words, SIZE, rngs=rngs), layer
        their_cell, our_layer = CELLS[cell]
        cells = [their_cell(SIZE, SIZE, rngs=rngs) for _ in range(2)]
        self.rnn = our_layer.from_cells(*cells) if layer == "opforge" else nnx.Bidirectional(*map(nnx.RNN, cells))
        self.scores = nnx.Linear(2 * SIZE, tags, rngs=rngs)

    def __call__(self, words: jax.Array, lengths: jax.Array) -> jax.Array:
        x = self.embedding(words)
        y = self.rnn(x, lengths=lengths)[0] if self.layer == "opforge" else self.rnn(x, seq_lengths=lengths)
        return self.scores(y)


def made_up_sentences(count: int, seed: int) -> list[Sentence]:
    """Each of the six words can be a noun or a verb."""
    generator, words = random.Random(seed), ["watch", "fish", "train", "duck", "book", "park"]

    def phrase() -> Sentence:
        adjectives = [(generator.choice(["old", "red", "quiet"]), "ADJ") for _ in range(generator.randrange(3))]
        nouns = [(generator.choice(words), "NOUN") for _ in range(generator.randint(1, 2))]
        return [(generator.choice(["the", "a"]), "DET"), *adjectives, *nouns]

    return [[*phrase(), (generator.choice(words), "VERB"), *phrase(), (".", "PUNCT")] for _ in range(count)]


def make_batches(sentences: Sequence[Encoded], generator: np.random.Generator | None = None) -> list[Batch]:
    """JAX compiles anew for each shape, so a batch is filled with empty rows, and padded to a power of two."""
    order = np.arange(len(sentences)) if generator is None else generator.permutation(len(sentences))
    batches = []
    for first in range(0, len(order), BATCH_SIZE):
        chosen = [sentences[number] for number in order[first : first + BATCH_SIZE]]
        steps = max(SHORTEST_BATCH, 1 << (max(map(len, chosen)) - 1).bit_length())
        pairs, lengths = np.zeros((BATCH_SIZE, steps, 2), np.int32), np.zeros(BATCH_SIZE, np.int32)
        for row, sentence in enumerate(chosen):
            pairs[row, : len(sentence)], lengths[row] = sentence, len(sentence)
        batches.append((pairs[..., 0], pairs[..., 1], lengths))
    return batches


def total_of_real_steps(per_step: jax.Array, lengths: jax.Array) -> jax.Array:
    return jnp.sum(per_step, where=jnp.arange(per_step.shape[1]) < lengths[:, None])


@nnx.jit
def train_step(model: Tagger, optimizer: nnx.Optimizer, batch: Batch) -> jax.Array:
    words, tags, lengths = batch

    def loss_of(model: Tagger) -> jax.Array:
        losses = optax.softmax_cross_entropy_with_integer_labels(model(words, lengths), tags)
        return total_of_real_steps(losses, lengths) / lengths.sum()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def count_right(model: Tagger, batch: Batch) -> jax.Array:
    words, tags, lengths = batch
    return total_of_real_steps(model(words, lengths).argmax(2) == tags, lengths)


def accuracy(model: Tagger, batches: Sequence[Batch]) -> float:
    return sum(int(count_right(model, batch)) for batch in batches) / sum(int(batch[2].sum()) for batch in batches)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="flax_tagger", description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", help="the tagged sentences to train on")
    parser.add_argument("--test", type=Path, metavar="FILE", help="tagged sentences to measure accuracy on")
    parser.add_argument("--layer", choices=("opforge", "flax"), default="opforge", help="whose recurrent layer")
    parser.add_argument("--cell", choices=list(CELLS), default="gru")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)
    if arguments.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {arguments.epochs}")
    if not 0 <= arguments.seed < 2**32:
        parser.error(f"--seed must be in [0, 2**32), got {arguments.seed}")
    if arguments.test and not arguments.file:
        parser.error("--test needs a file to train on")
    return arguments


def run(arguments: argparse.Namespace) -> None:
    if arguments.file is None:
        sentences, tested = made_up_sentences(320, seed=0), made_up_sentences(64, seed=1)
    else:
        sentences, tested = read_sentences(arguments.file), read_sentences(arguments.test) if arguments.test else []
    vocabulary = Vocabulary(sentences)
    encoded, held_out = list(map(vocabulary.numbers, sentences)), make_batches(list(map(vocabulary.numbers, tested)))
    print(f"{len(sentences)} sentences, {sum(map(len, sentences))} words, {len(vocabulary.tags)} tags")

    sizes = len(vocabulary.words) + 1, len(vocabulary.tags)
    model = Tagger(*sizes, arguments.cell, arguments.layer, nnx.Rngs(jax.random.key(np.uint32(arguments.seed))))
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
    generator, console = np.random.default_rng(arguments.seed), Console(stderr=True)
    for epoch in range(1, arguments.epochs + 1):
        start = time.perf_counter()
        batches = track(make_batches(encoded, generator), f"epoch {epoch}", console=console, transient=True)
        loss = np.mean([float(train_step(model, optimizer, batch)) for batch in batches])
        report = f"epoch {epoch}: loss {loss:.4f} in {time.perf_counter() - start:.2f} s"
        report += ", with compiling" if epoch == 1 else ""
        print(report + (f", test accuracy {accuracy(model, held_out):.1%}" if held_out else ""), flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    try:
        run(parse_arguments(argv))
    except FileError as error:
        sys.exit(f"flax_tagger: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
