"""Making a written file answer as its source does, where `--streaming` or `--float32` has changed how it is called.

An adapter takes what runs the file and gives what the check runs. It is sent to a `Worker`, so it holds no graph.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from opforge.checking.runtimes import Runner
from opforge.checking.samples import Sample
from opforge.core import dims
from opforge.core.dtypes import DType
from opforge.core.errors import ModelError
from opforge.core.graph import Graph
from opforge.core.types import Array, Shape
from opforge.transforms.narrowing import narrowed
from opforge.transforms.streaming import Chunked

Adapter = Callable[[Runner], Runner]

# Single steps come first, while a window still reaches back to the padding.
_FIRST_CHUNKS = (1, 1, 3, 2, 7, 1)


def adapted(load: Callable[[Path], Runner], adapters: Sequence[Adapter], path: Path) -> Runner:
    run = load(path)
    for adapter in adapters:
        run = adapter(run)
    return run


@dataclass(frozen=True)
class InFloat64:
    """`wide` says which of the source's outputs are float64."""

    wide: tuple[bool, ...]

    @classmethod
    def of(cls, graph: Graph) -> Self:
        return cls(tuple([y.dtype == np.float64 for y in graph.outputs]))

    def __call__(self, run: Runner) -> Runner:
        def widened(sample: Sample) -> list[Array]:
            with np.errstate(over="ignore"):
                results = run({name: x.astype(narrowed(x.dtype), copy=False) for name, x in sample.items()})
            pairs = itertools.zip_longest(results, self.wide[: len(results)])
            return [y.astype(np.float64) if is_wide and y.dtype == np.float32 else y for y, is_wide in pairs]

        return widened


@dataclass(frozen=True)
class InChunks:
    """Cuts each sample into chunks, of one `length` or of unequal ones, and joins their results.

    `sources` has, for each symbol, the input and the axis that give its size.
    """

    input_axes: dict[str, int]
    output_axes: tuple[int | None, ...]
    states: dict[str, tuple[DType, Shape | None]]
    sources: dict[str, tuple[str, int]]
    length: int | None

    @classmethod
    def of(cls, chunked: Chunked, length: int | None) -> Self:
        graph = chunked.graph
        states = graph.inputs[len(graph.inputs) - len(graph.outputs) + len(chunked.output_axes) :]
        sources = {name: (x.name, axis) for name, (x, axis) in graph.sources.items() if x.producer is None}
        return cls(
            chunked.input_axes, chunked.output_axes, {x.name: (x.dtype, x.shape) for x in states}, sources, length
        )

    def steps_of(self, sample: Sample) -> int:
        return min(int(sample[name].shape[axis]) for name, axis in self.input_axes.items())

    def __call__(self, run: Runner) -> Runner:
        def chained(sample: Sample) -> list[Array]:
            sizes = {name: sample[x].shape[axis] for name, (x, axis) in self.sources.items()}
            states = {
                name: np.zeros(dims.substitute(shape, sizes), dtype) for name, (dtype, shape) in self.states.items()
            }
            parts, count = [], len(self.output_axes)
            for places in _chunks(self.steps_of(sample), self.length):
                results = run(
                    sample | {x: sample[x].take(places, axis) for x, axis in self.input_axes.items()} | states
                )
                if len(results) != count + len(states):
                    raise ModelError(f"it returns {len(results)} outputs in place of {count + len(states)}")
                parts.append(results[:count])
                states = dict(zip(states, results[count:], strict=True))
            pairs = zip(zip(*parts, strict=True), self.output_axes, strict=True)
            return [chunks[-1] if axis is None else np.concatenate(chunks, axis) for chunks, axis in pairs]

        return chained


def _chunks(steps: int, length: int | None) -> Iterator[range]:
    unequal = itertools.chain(_FIRST_CHUNKS, (2**power + 1 for power in itertools.count(2)))
    lengths, start = itertools.repeat(length) if length else unequal, 0
    while start < steps:
        stop = min(start + next(lengths), steps)
        yield range(start, stop)
        start = stop
