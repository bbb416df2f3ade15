"""A problem's layer from `opforge.torch`, called as `torch.nn`'s is."""

from typing import Any

import torch

from benchmarks.harness import Contender
from benchmarks.problems import Problem, time_major
from benchmarks.recurrent_peers import torch_layer
from opforge.torch import convert, quantize


def drop_in(problem: Problem, training: bool = False, int8: bool = False) -> Contender:
    """For full rows. Its results compare with those of `torch_peers`."""
    layer = (quantize if int8 else convert)(torch_layer(problem, range(problem.directions)))
    x, dy = torch.from_numpy(time_major(problem.x)).requires_grad_(training), torch.from_numpy(time_major(problem.dy))
    if not training:
        # ONNX Runtime has no mode to enter, and a server enters PyTorch's once.
        layer.requires_grad_(False)
        return Contender(lambda: layer(x), lambda results: results[0].transpose(0, 1))
    wrt = [x, *layer.parameters()]

    def as_ours(found: Any) -> Any:
        return [found[0].transpose(0, 1), *(torch.stack(found[1 + i :: 4]) for i in range(4))]

    return Contender(lambda: torch.autograd.grad(layer(x)[0], wrt, dy), as_ours)
