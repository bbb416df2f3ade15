"""Train transformers' Mamba on the bytes of a text, under `fuse` and then as it was published.

Both runs start from the same random weights and see the same batches, so their losses agree up to rounding. Nothing is
downloaded. It needs `pip install '.[torch]' transformers` in a clone.
"""

import argparse
import copy
import os
import pydoc_data.topics
import sys
import time
from collections.abc import Sequence
from pathlib import Path

# Otherwise transformers may look for kernels on its hub.
os.environ.setdefault("HF_HUB_OFFLINE", "1")

try:
    import torch
    from transformers import MambaConfig, MambaForCausalLM, logging
except ImportError as error:
    sys.exit(f"mamba: {error}. In a clone, run: pip install '.[torch]' transformers")

from opforge.torch import fuse

ROWS, LENGTH, WIDTH = 4, 128, 128
MOST_BYTES = 16_000_000


def read_bytes(path: Path | None) -> bytes:
    if path is None:
        return "\n".join(pydoc_data.topics.topics.values()).encode()
    with path.open("rb") as file:
        return file.read(MOST_BYTES)


def train(model: torch.nn.Module, batches: torch.Tensor) -> tuple[list[float], list[float]]:
    """The loss and the seconds of each update."""
    optimizer, losses, seconds = torch.optim.AdamW(model.parameters(), 3e-3), [], []
    for tokens in batches:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    return losses, seconds


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a text file; by default, Python's help topics")
    parser.add_argument("--updates", type=int, default=30)
    arguments = parser.parse_args(argv)
    if arguments.updates < 2:
        parser.error(f"--updates must be at least 2, got {arguments.updates}")
    try:
        text = read_bytes(arguments.text)
    except OSError as error:
        parser.exit(1, f"cannot read {str(arguments.text)!r}: {error.strerror}\n")
    if len(text) < LENGTH:
        parser.exit(1, f"{str(arguments.text)!r} has {len(text)} bytes, and one sequence needs {LENGTH}\n")

    # Its advice to install GPU kernels would land in the middle of the table.
    logging.set_verbosity_error()
    torch.manual_seed(0)
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, LENGTH, 1)
    batches = windows[torch.randint(len(windows), (arguments.updates, ROWS))].long()
    plain = MambaForCausalLM(MambaConfig(vocab_size=256, hidden_size=WIDTH, num_hidden_layers=2))
    models = {"fused": fuse(copy.deepcopy(plain)), "plain": plain}

    shown = torch.linspace(0, arguments.updates - 1, min(arguments.updates, 5)).long().tolist()
    print(f"{'loss at update':14}" + "".join(f"{index + 1:8}" for index in shown) + "  first update  the others")
    totals = {}
    for name, model in models.items():
        losses, (first, *others) = train(model, batches)
        totals[name] = sum(others)
        columns = "".join(f"{losses[index]:8.4f}" for index in shown)
        print(f"{name:14}{columns}{first:12.2f} s{totals[name]:10.2f} s", flush=True)
    print(
        f"After the first update, which compiles the loop, fused ran {totals['plain'] / totals['fused']:.1f}x as fast."
    )


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
