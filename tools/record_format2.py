"""How `tests/data/format2` was made: with opforge at commit da9f2d9, on PyTorch 2.11. It is never run again.

PYTHONPATH=RELEASE/src:. python tools/record_format2.py FOLDER
"""

import copy
import sys
from pathlib import Path

import numpy as np
import torch

from opforge.torch import quantize
from tests.data.format2 import models


def export(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...], path: Path) -> None:
    batch, time = torch.export.dims("batch", "time")
    program = torch.export.export(model, inputs, dynamic_shapes=({0: batch, 1: time}, {0: batch}, {0: batch, 1: time}))
    for node in program.graph.nodes:
        # It holds the paths of the machine that exported it.
        node.meta.pop("stack_trace", None)
    torch.export.save(program, path)


def batch_of(lengths: list[int]) -> tuple[torch.Tensor, ...]:
    x = torch.randn(len(lengths), max(lengths), 4)
    return x, torch.tensor(lengths), torch.rand(x.shape[:2]) < 0.15


def main(folder: Path) -> None:
    torch.manual_seed(0)
    cells, int8, traced = models.cells(), quantize(models.to_quantize()), models.for_fx()
    example, (x, lengths, resets) = batch_of([3, 2]), batch_of([9, 4, 0, 7, 1])
    export(cells, example, folder / "cells.pt2")
    export(int8, example, folder / "int8.pt2")
    torch.save(cells, folder / "cells.pt")
    torch.save(int8, folder / "int8.pt")
    torch.save(int8.state_dict(), folder / "int8_state.pt")
    torch.save(torch.fx.symbolic_trace(traced), folder / "fx.pt")

    outputs = cells(x.requires_grad_(), lengths, resets)
    gradients = torch.autograd.grad(sum(y.sin().sum() for y in outputs), [x, *cells.parameters()])
    with torch.no_grad():
        results = {
            "inputs": [x, lengths, resets],
            "cells": outputs,
            "gradients": gradients,
            "int8": int8(x, lengths, resets),
            "int8_in_float64": copy.deepcopy(int8).double()(x.double(), lengths, resets),
            "fx": traced(x, lengths, resets),
        }
    arrays = {f"{name}/{k}": y.detach().numpy() for name, ys in results.items() for k, y in enumerate(ys)}
    np.savez_compressed(folder / "results.npz", **arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
