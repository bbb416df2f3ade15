"""A frame's statements, with the loops and branches around them, and the weights that they read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opforge.compiler.ir.nodes import Buffer, Element, TileProgram
from opforge.core.types import Array


@dataclass(eq=False)
class Control:
    """`blocks` are lists of statements, or later of nests, and of further controls."""

    blocks: list[list[Any]]


@dataclass(eq=False)
class Loop(Control):
    """Its blocks run before the steps, on each, and after them. The second may index by `axis`."""

    axis: str
    steps: int


@dataclass(eq=False)
class Branch(Control):
    """The first block runs if the condition holds, and else the second."""

    condition: Element


def walk(items: Sequence[Any]) -> Iterator[Any]:
    for item in items:
        yield item
        for block in item.blocks if isinstance(item, Control) else ():
            yield from walk(block)


class Packing(NamedTuple):
    """How a buffer is filled from the graph's `constant`-th constant: as a strided view, in elements.

    With a `panel`, the last axis is cut into pieces of that width, which come one after the other.
    """

    constant: int
    offset: int
    shape: Sequence[int]
    strides: Sequence[int]
    panel: int = 0

    def of(self, constants: Sequence[Array]) -> Array:
        flat = constants[self.constant].reshape(-1)
        view = np.lib.stride_tricks.as_strided(
            flat[self.offset :], self.shape, [n * flat.itemsize for n in self.strides]
        )
        if not self.panel:
            return view
        padded = np.pad(view, [(0, 0)] * (view.ndim - 1) + [(0, -view.shape[-1] % self.panel)])
        return np.moveaxis(padded.reshape(*view.shape[:-1], -1, self.panel), -2, 0)


@dataclass
class FrameProgram(TileProgram):
    """`statements` also holds controls. The caller owns the `inputs` and `outputs`, which do not overlap."""

    inputs: list[Buffer] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)
    weights: dict[Buffer, Packing] = field(default_factory=dict)
