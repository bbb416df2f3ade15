"""How a nest becomes loops: which axis fills the vectors, and how far each axis is unrolled.

The choice is the cheapest under a rough model of a core, which also compares the tilings of a sweep.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from opforge.compiler.ir.nodes import (
    SMALL_BUFFER,
    Apply,
    Axes,
    Element,
    Expression,
    Nest,
    Number,
    Phase,
    axes_of,
    parts,
)
from opforge.compiler.vectors.functions import COSTS
from opforge.ops.loops.bodies import usual_size

# The most instructions in a nest that is written without loops, which lets its small buffers live in registers, and the
# most in the body of a loop.
_STRAIGHT, _BODY = 192, 160
# A function of so many instructions is computed for several vectors at once.
_LONG, INTERLEAVED = 10, 4
_FACTORS = (1, 2, 3, 4, 6, 8, 12)
# The cycles until an addition's result is ready, and those for adding up the lanes of a vector.
_LATENCY, _ACROSS_LANES = 4, 3
# A buffer of more than `_NEAR_BYTES` is read from the second-level cache, at this many bytes in a cycle.
_NEAR_BYTES, _FAR_BYTES_PER_CYCLE = 32 << 10, 12
# What a longer body costs in compile time, as a share of the cycles for each instruction.
_LENGTH_COST, _RARE_LENGTH_COST = 0.001, 0.01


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

    def loops(self, axes: Axes) -> set[str]:
        """The axes that one pass through the body does not cover."""
        return {axis for axis, size in axes if not isinstance(size, int) or size > self.stride(axis)}

    def stride(self, axis: str) -> int:
        return self.unrolls[axis] * (self.width if axis == self.vector else 1)


def blocking(nest: Nest, machine: Machine, without_vectors: Collection[str] = ()) -> Blocking:
    first = nest.statements[0]
    fixed = {first.serial, *without_vectors, *(axes_of(first.target.shift) if first.target.shift else ())}
    found = {x: axes_of(x) for s in nest.statements for x in (*parts(s.value), s.target)}
    options = [
        _Model(nest, found, machine, axis)
        for axis in (*[axis for axis, _ in nest.axes[::-1] if axis not in fixed], None)
    ]
    floor = min(option.at_least for option in options)
    best = min([_best(option) for option in options if option.at_least < 3 * floor], key=lambda own: own.cycles)
    far = {x.buffer for x in found if isinstance(x, Element) and is_far(x)}
    return best._replace(cycles=max(best.cycles, sum(usual_size(x.nbytes) for x in far) / _FAR_BYTES_PER_CYCLE))


def is_far(x: Element) -> bool:
    """Whether the element's buffer is too large to stay in the first-level cache."""
    return x.shift is None and x.buffer.slots is None and usual_size(x.buffer.nbytes) > _NEAR_BYTES


def is_long(x: Expression) -> bool:
    """Whether it is a function whose instructions form a long chain, such as `exp`."""
    return isinstance(x, Apply) and COSTS.get(x.op, 1) >= _LONG and not isinstance(x.operands[-1], Number)


def is_every_other(x: Element, axis: str | None) -> bool:
    """Whether a vector along this axis is a shuffle of two loads."""
    return x.shift is None and x.at.stride(axis or "") == 2


def transposing_axis(element: Element, nest: Nest) -> str | None:
    """The axis along which an element that a vector would have to gather lies side by side."""
    is_free = element.shift is None and element.buffer.itemsize >= 4
    is_free &= all(statement.target.buffer is not element.buffer for statement in nest.statements)
    return next((axis for axis, _ in nest.axes if element.at.stride(axis) == 1), None) if is_free else None


class _Model:
    """Instructions are counted by the axes that they depend on, since unrolling any other axis reuses their results."""

    def __init__(
        self, nest: Nest, found: dict[Expression, frozenset[str]], machine: Machine, vector: str | None
    ) -> None:
        self.nest, self.machine, self.vector = nest, machine, vector
        self.sizes = {axis: usual_size(size) for axis, size in nest.axes}
        self.known = {axis for axis, size in nest.axes if isinstance(size, int)}
        lanes = machine.vector_bytes // (8 if any(x.dtype == "float64" for x in found) else 4)
        self.width = 1 if vector is None else min(lanes, self.sizes[vector]) if vector in self.known else lanes
        self.arithmetic, self.loads, self.stores = (dict[frozenset[str], float]() for _ in range(3))
        # Gathers that four indices of another axis would turn into a transposition.
        self.transposable: list[tuple[frozenset[str], str]] = []
        self.sums = Counter((found[s.target], s.reduced) for s in nest.statements if s.reduced)
        targets = {s.target: s for s in nest.statements}
        for x, axes in found.items():
            if isinstance(x, Apply):
                # Recent cores add and multiply on separate units, so each costs half in a nest without sums.
                cost = 0.5 if x.op in ("add", "subtract", "multiply") and not self.sums else COSTS.get(x.op, 1)
                self.arithmetic[axes] = self.arithmetic.get(axes, 0) + cost
            elif isinstance(x, Element) and x.buffer not in nest.private and not (x in targets and targets[x].reduced):
                is_scattered = x.at.stride(vector or "") not in (0, 1) or (x.shift and vector in axes_of(x.shift))
                if x not in targets and is_every_other(x, vector):
                    self.loads[axes] = self.loads.get(axes, 0) + 3
                elif is_scattered and self.width % 4 == 0 and (beside := transposing_axis(x, nest)):
                    self.transposable.append((axes, beside))
                else:
                    counts = self.stores if x in targets else self.loads
                    counts[axes] = counts.get(axes, 0) + (2 * self.width if is_scattered else 1)
        self.long = [(axes, COSTS[x.op]) for x, axes in found.items() if isinstance(x, Apply) and is_long(x)]
        self.whole = {axis: math.ceil(size / self._width(axis)) for axis, size in self.sizes.items()}
        self.is_small = all(usual_size(x.buffer.size) <= SMALL_BUFFER for x in targets)
        self.at_least = max(self._instructions(self.whole), 1)
        # All that the choice depends on. Many nests of a step are alike in it.
        tables = [frozenset(own.items()) for own in (self.arithmetic, self.loads, self.stores, self.sums)]
        self._key = (
            nest.axes,
            nest.phase,
            machine,
            vector,
            self.width,
            self.is_small,
            *tables,
            *self.transposable,
            *self.long,
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Model) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def best(self) -> Blocking:
        whole = self.whole
        if len(self.known) == len(whole) and self.at_least <= (_STRAIGHT if self.is_small else _STRAIGHT // 8):
            return self._with(whole)
        # Without a sum to keep in registers, only the innermost axes gain from unrolling.
        free = sorted(whole, key=lambda axis: (axis != self.vector, -list(whole).index(axis)))
        if self.sums and len(free) > 4:
            # Prefer the axes of the results: unrolling one lets a load serve several sums.
            free.sort(key=lambda axis: axis != self.vector and all(axis in reduced for _, reduced in self.sums))
        free = free[: 4 if self.sums else 2]
        factors = [
            [f for f in (_FACTORS if self.sums else (1, 2, 4)) if f < whole[axis]] + [whole[axis]] * (whole[axis] <= 12)
            for axis in free
        ]
        options = [
            dict.fromkeys(whole, 1) | dict(zip(free, chosen, strict=True))
            for chosen in itertools.product(*factors)
            if math.prod(chosen) <= self.machine.registers
        ]
        if self.sums:
            # An axis that every sum reduces gains no reuse from unrolling, so a few factors will do.
            summed = frozenset.intersection(*[reduced for _, reduced in self.sums]) - {self.vector}
            options = [own for own in options if _copies(summed, own) in (1, 2, 4, _copies(summed, whole))]
        options = [own for own in options if self._instructions(own) <= _BODY] or options[:1]
        return min(map(self._with, options), key=lambda option: option.cycles)

    def _width(self, axis: str) -> int:
        return self.width if axis == self.vector else 1

    def _count(self, instructions: dict[frozenset[str], float], unrolls: dict[str, int]) -> float:
        return sum([count * _copies(axes, unrolls) for axes, count in instructions.items()])

    def _loads(self, unrolls: dict[str, int]) -> float:
        turned = [(2 * self.width if unrolls[by] % 4 else 3) * _copies(axes, unrolls) for axes, by in self.transposable]
        return self._count(self.loads, unrolls) + sum(turned)

    def _instructions(self, unrolls: dict[str, int]) -> float:
        arithmetic = self._count(self.arithmetic, unrolls) or math.prod(unrolls.values())
        return arithmetic + self._count(self.stores, unrolls) + self._loads(unrolls) / 2

    def _with(self, unrolls: dict[str, int]) -> Blocking:
        passes = {axis: size / (unrolls[axis] * self._width(axis)) for axis, size in self.sizes.items()}
        loops = [axis for axis in passes if axis not in self.known or passes[axis] > 1]
        # In a product, the vectors of one operand stay in the cache while the other passes by.
        loops.sort(
            key=lambda axis: axis != self.vector or any(axis in reduced for _, reduced in self.sums) or not self.sums
        )
        loops.sort(key=lambda axis: sum(count for (_, reduced), count in self.sums.items() if axis in reduced))
        # A remainder runs less well than a full block, and is a further copy of the body.
        copies = math.prod(
            1.5 for a in loops if (passes[a] % 1 if a in self.known else unrolls[a] * self._width(a) > 1)
        )
        passes = {axis: max((count + math.ceil(count)) / 2, 1) for axis, count in passes.items()}
        stores, loads = self._count(self.stores, unrolls), self._loads(unrolls)
        body = max(self._count(self.arithmetic, unrolls) / 2, (loads + stores) / 2, stores) + (loads + stores) / 16
        body += sum(n * _copies(axes, unrolls) / 2 / min(_copies(axes, unrolls), INTERLEAVED) for axes, n in self.long)
        held, finishing = 0, 0.0
        for (kept, reduced), statements in self.sums.items():
            inner = list(itertools.takewhile(reduced.__contains__, loops[::-1]))
            count, terms = _copies(kept, unrolls), _copies(reduced, unrolls)
            held += statements * count * rotations(count, terms) if inner else 0
            times = math.prod(passes[axis] for axis in loops if axis not in inner)
            shared = 0.5 if count % 4 == 0 else 1
            finishing += statements * times * count * (1 + _ACROSS_LANES * shared * (self.vector in reduced))
            body = max(body, terms * _LATENCY / rotations(count, terms)) if inner else body
            # LLVM gives a sum a new register for each term, and then spills.
            held += count if inner and terms > rotations(count, terms) and not self.long else 0
        reused = [_copies(axes, unrolls) for axes in self.loads if _copies(axes, unrolls) < math.prod(unrolls.values())]
        spilled = max(held + min(reused, default=0) + 2 - self.machine.registers, 0)
        cycles = (body + spilled + 0.5 * bool(loops)) * math.prod(passes[axis] for axis in loops) + finishing
        is_rare = self.nest.phase in (Phase.ONCE, Phase.START, Phase.END)
        length = copies * (self._instructions(unrolls) + 10) * bool(loops)
        cycles *= 1 + length * (_RARE_LENGTH_COST if is_rare else _LENGTH_COST)
        order = (*[axis for axis in unrolls if axis not in loops], *loops)
        return Blocking(self.vector, self.width, unrolls, order, cycles)


_best = functools.lru_cache(maxsize=512)(_Model.best)


def _copies(axes: frozenset[str], unrolls: dict[str, int]) -> int:
    return math.prod([unrolls.get(axis, 1) for axis in axes])


def rotations(sums: int, terms: int) -> int:
    """How many registers take turns at each of so many sums, so that no addition waits for the one before."""
    return max(min(terms, 2 * _LATENCY // sums), 1)
