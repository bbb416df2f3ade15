"""A graph of known shapes as one compiled function, with its packed weights.

Finding the loops takes longer than compiling them, so the cache is keyed by the graph and not by the emitted text. It
holds how the weights are packed, and none of their values.
"""

import functools
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opforge.compiler.frames.lowering import constants_of, fingerprint, lower
from opforge.compiler.frames.program import Packing
from opforge.compiler.frames.rewriting import in_frame_operators
from opforge.compiler.frames.schedule import schedule
from opforge.compiler.llvm.frame import frame_text
from opforge.compiler.schedule.blocking import Machine
from opforge.core import first_use
from opforge.core.graph import Graph
from opforge.core.types import Array
from opforge.kernels.cpu.resident import machine
from opforge.kernels.cpu.runtime import cache, launch, memory
from opforge.kernels.cpu.runtime.linking import compile_ir
from opforge.kernels.sweep_calls import error_for, known


class Layout(NamedTuple):
    """What a frame's code needs beside it. A fault in the arena's first word is one of the `problems`, from 1 on."""

    arena_bytes: int
    weight_bytes: int
    packings: Sequence[tuple[int, Packing]]
    problems: Sequence[str | None]

    def weights(self, graph: Graph) -> Array:
        constants, packed = list(constants_of(graph).values()), memory.aligned_bytes(self.weight_bytes, np.zeros)
        for offset, packing in self.packings:
            data = Packing(*packing).of(constants)
            packed[offset : offset + data.nbytes].view(data.dtype).reshape(data.shape)[...] = data
        return packed


def written(graph: Graph, machine: Machine, attributes: str) -> tuple[str, Layout]:
    """The LLVM IR of a graph from `in_frame_operators`."""
    found = schedule(lower(graph, machine), machine)
    packings = [(offset, found.program.weights[buffer]) for buffer, offset in found.weights.items()]
    return frame_text(found, attributes), Layout(
        found.arena_bytes, found.weight_bytes, packings, found.program.problems
    )


class Frame:
    """Raises `Unfusable`. Calls share nothing that they change, so they may run on several threads."""

    def __init__(self, graph: Graph) -> None:
        graph = in_frame_operators(graph)
        self._run, self.layout = _compiled(graph)
        self._weights = self.layout.weights(graph)
        self.allocators = [memory.allocator(known(y.type), y.dtype, in_model=True) for y in graph.outputs]
        # Arenas that no call is using, each with a view of its fault.
        self._idle = [self._arena()]

    def __call__(self, *inputs: Array) -> tuple[Array, ...]:
        outputs = [allocate() for allocate in self.allocators]
        self.fill([*[x if x.flags.c_contiguous else np.ascontiguousarray(x) for x in inputs], *outputs])
        return tuple(outputs)

    def fill(self, arrays: Sequence[Array]) -> None:
        """These are the inputs and then the outputs, contiguous and of the graph's types."""
        try:
            arena = self._idle.pop()
        except IndexError:
            arena = self._arena()
        self._run((self._weights, arena[0], *arrays))
        fault = arena[1][0]
        self._idle.append(arena)
        if fault:
            raise error_for(self.layout.problems[fault - 1])

    def __deepcopy__(self, memo: dict[int, object]) -> "Frame":
        return self

    def _arena(self) -> tuple[Array, memoryview]:
        arena = memory.aligned_bytes(self.layout.arena_bytes)
        # Touching its pages now keeps that out of the first call.
        arena.fill(0)
        return arena, arena[:4].data.cast("i")


_layouts: dict[str, Layout] = {}


def _compiled(graph: Graph) -> tuple[launch.Serial, Layout]:
    key = fingerprint(graph)

    def compiled() -> bytes:
        text, layout = written(graph, machine(), '"tune-cpu"="generic"')
        # NumPy keeps denormals, and a program's results must not depend on which of the two runs a node.
        return json.dumps(layout).encode() + b"\n" + first_use.run(cache.COMPILING, compile_ir, text, False)

    def code() -> bytes:
        header, _, code = cache.kept("frame", (key, machine(), _compiler()), compiled).partition(b"\n")
        _layouts[key] = Layout(*json.loads(header))
        return code

    return launch.loaded(("frame", key, machine()), code).serial, _layouts[key]


@functools.cache
def _compiler() -> str:
    folders = [(f"compiler/{name}", ("",)) for name in ("frames", "ir", "llvm", "schedule", "vectors")]
    return cache.digest_of_sources([*folders, ("kernels/cpu", ("frames.",))])
