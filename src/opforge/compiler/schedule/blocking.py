"""How a nest becomes loops: which axis fills the vectors, and how far each axis is unrolled.

The choice is the cheapest under a rough model of a core, which also compares the tilings of a sweep.
"""

import itertools
import math
from collections import Counter
from typing import NamedTuple

from opforge.compiler.ir.nodes import Apply, Element, axes_of, parts
from opforge.compiler.llvm.functions import COSTS
from opforge.compiler.schedule.fusion import Nest
from opforge.ops.loops.bodies import usual_size

# A nest of up to this many instructions has no loops, and so its small buffers live in registers.
_STRAIGHT = 256
_FACTORS = (1, 2, 3, 4, 6, 8, 12)
# In cycles: an addition's result, and adding up the lanes of a vector.
_LATENCY, _ACROSS_LANES = 4, 3


class Machine(NamedTuple):
    vector_bytes: int
    registers: int


class Blocking(NamedTuple):
    """One pass through the body covers `unrolls[axis]` indices, or for the `vector` axis so many times `width`.

    `order` has the outermost axis first.
    """

    vector: str | None
    width: int
    unrolls: dict[str, int]
    order: tuple[str, ...]
    cycles: float

    def stride(self, axis: str) -> int:
        return self.unrolls[axis] * (self.width if axis == self.vector else 1)


def blocking(nest: Nest, machine: Machine) -> Blocking:
    first = nest.statements[0]
    fixed = {first.serial, *(axes_of(first.target.shift) if first.target.shift else ())}
    options = [_Model(nest, machine, axis).best() for axis, _ in nest.axes[::-1] if axis not in fixed]
    return min([*options, _Model(nest, machine, None).best()], key=lambda option: option.cycles)


class _Model:
    """Instructions are counted by the axes that they depend on, since unrolling any other axis reuses their results."""

    def __init__(self, nest: Nest, machine: Machine, vector: str | None) -> None:
        self.nest, self.machine, self.vector = nest, machine, vector
        self.sizes = {axis: usual_size(size) for axis, size in nest.axes}
        self.known = {axis for axis, size in nest.axes if isinstance(size, int)}
        found = list(dict.fromkeys(x for s in nest.statements for x in (*parts(s.value), s.target)))
        itemsize = max([{"float64": 8}.get(x.dtype, 4) for x in found])
        self.width = min(machine.vector_bytes // itemsize, self.sizes[vector]) if vector else 1
        if vector not in self.known and vector:
            self.width = machine.vector_bytes // itemsize
        self.arithmetic, self.loads, self.stores = (Counter[frozenset[str]]() for _ in range(3))
        self.sums = [(axes_of(s.target), s.reduced) for s in nest.statements if s.reduced]
        targets = {s.target: s for s in nest.statements}
        for x in found:
            if isinstance(x, Apply):
                self.arithmetic[axes_of(x)] += COSTS.get(x.op, 1)  # type: ignore[assignment]
            elif isinstance(x, Element) and x.buffer not in nest.private and not (x in targets and targets[x].reduced):
                (self.stores if x in targets else self.loads)[axes_of(x)] += self._accesses(x)

    def _accesses(self, x: Element) -> int:
        is_scattered = x.at.stride(self.vector or "") not in (0, 1) or (x.shift and self.vector in axes_of(x.shift))
        return 2 * self.width if is_scattered else 1

    def best(self) -> Blocking:
        whole = {axis: math.ceil(size / self._width(axis)) for axis, size in self.sizes.items()}
        if len(self.known) == len(whole) and self._instructions(whole) <= _STRAIGHT:
            return self._with(whole)
        # Without a sum to keep in registers, only the innermost axes gain from unrolling.
        free = sorted(whole, key=lambda axis: (axis != self.vector, -list(whole).index(axis)))[: 4 if self.sums else 2]
        factors = [
            [f for f in (_FACTORS if self.sums else (1, 2, 4)) if f < whole[axis]] + [whole[axis]] * (whole[axis] <= 12)
            for axis in free
        ]
        options = [
            dict.fromkeys(whole, 1) | dict(zip(free, chosen, strict=True))
            for chosen in itertools.product(*factors)
            if math.prod(chosen) <= self.machine.registers
        ]
        options = [own for own in options if self._instructions(own) <= _STRAIGHT] or options[:1]
        return min(map(self._with, options), key=lambda option: option.cycles)

    def _width(self, axis: str) -> int:
        return self.width if axis == self.vector else 1

    def _count(self, instructions: Counter[frozenset[str]], unrolls: dict[str, int]) -> float:
        return sum(count * _copies(axes, unrolls) for axes, count in instructions.items())

    def _instructions(self, unrolls: dict[str, int]) -> float:
        return self._count(self.arithmetic + self.stores, unrolls) or math.prod(unrolls.values())

    def _with(self, unrolls: dict[str, int]) -> Blocking:
        passes = {axis: size / (unrolls[axis] * self._width(axis)) for axis, size in self.sizes.items()}
        loops = [axis for axis in passes if axis not in self.known or passes[axis] > 1]
        loops.sort(key=lambda axis: sum(axis in reduced for _, reduced in self.sums))
        ragged = [axis for axis in loops if axis not in self.known or passes[axis] % 1]
        # A remainder runs less well than a full block, and makes the code longer.
        passes = {axis: max((count + math.ceil(count)) / 2, 1) for axis, count in passes.items()}
        stores, loads = self._count(self.stores, unrolls), self._count(self.loads, unrolls)
        body = max(self._count(self.arithmetic, unrolls) / 2, (loads + stores) / 2, stores) + (loads + stores) / 16
        held, finishing = 0, 0.0
        for kept, reduced in self.sums:
            inner = list(itertools.takewhile(reduced.__contains__, loops[::-1]))
            count = _copies(kept, unrolls)
            held += count if inner else 0
            times = math.prod(passes[axis] for axis in loops if axis not in inner)
            finishing += times * count * (1 + _ACROSS_LANES * (self.vector in reduced))
            terms = _copies(reduced, unrolls)
            body = max(body, terms * _LATENCY / rotations(count, terms)) if inner else body
        reused = [_copies(axes, unrolls) for axes in self.loads if _copies(axes, unrolls) < math.prod(unrolls.values())]
        spilled = max(held + min(reused, default=0) + 1 - self.machine.registers, 0)
        cycles = (body + spilled + 0.5 * bool(loops)) * math.prod(passes[axis] for axis in loops) + finishing
        cycles *= 1 + 0.02 * len(ragged) + 0.0003 * self._instructions(unrolls) * bool(loops)
        order = (*[axis for axis in unrolls if axis not in loops], *loops)
        return Blocking(self.vector, self.width, unrolls, order, cycles)


def _copies(axes: frozenset[str], unrolls: dict[str, int]) -> int:
    return math.prod([unrolls.get(axis, 1) for axis in axes])


def rotations(sums: int, terms: int) -> int:
    """How many registers take turns at each of so many sums, so that no addition waits for the one before."""
    return max(min(terms, 2 * _LATENCY // sums), 1)
