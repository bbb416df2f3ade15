"""Where a kernel's values are: in registers if a program already holds them, and else in memory.

Every buffer has a place in the program's workspace. A *view* is the part of a buffer that one block touches. A view
that was written or loaded stays under a name, so a later read of the same view costs nothing, and a buffer that is
never loaded is never stored either. In a loop over steps, what does not change is loaded before the loop, and what does
is loaded a step ahead.
"""

import contextlib
import math
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from opforge.compiler.ir.nodes import STEP, Buffer, Index
from opforge.compiler.triton.resident.arrays import Array
from opforge.compiler.triton.resident.lines import Lines, Side, arranged
from opforge.compiler.triton.text import BARRIER
from opforge.core.dims import Size

# The registers of a thread that may hold what all steps read, and what the next one does.
_CONSTANT_REGISTERS, _REGISTERS_AHEAD = 48, 24
AHEAD = "ahead"


class View(NamedTuple):
    """The terms of `base` are the variables of loops. `strides` has a stride for each side, in no order."""

    buffer: Buffer
    base: Index
    strides: frozenset[tuple[Side, Size]]


class _Held(NamedTuple):
    name: str
    order: tuple[tuple[Side, Size], ...]


class StepLoop:
    """Lines for `before` the loop and for the `top` of each step. The loop writes none but the `written` buffers."""

    def __init__(self, written: Collection[Buffer]) -> None:
        self.written, self.before, self.top = written, list[str](), list[str]()
        self.room = {False: _CONSTANT_REGISTERS, True: _REGISTERS_AHEAD}


class Memory:
    """Only the `stored` buffers, and arrays, are written to memory. `loaded` fills with those that have to be."""

    def __init__(self, lines: Lines, threads: int, stored: Collection[Buffer]) -> None:
        self.lines, self.threads, self.stored, self.loaded = lines, threads, stored, set[Buffer]()
        self._names, self._held = dict[View, _Held](), ChainMap[View, _Held]()
        self._reads, self._writes = set[Buffer](), set[Buffer]()
        self._steps: tuple[StepLoop, dict[View, _Held]] | None = None

    def read(self, buffer: Buffer, base: Index, strides: Mapping[str, Size], sides: Mapping[str, Side]) -> str:
        """The value, with the dimensions of `sides`."""
        pairs = _pairs(strides, sides)
        view = View(buffer, base, frozenset(pairs.values()))
        if len(view.strides) < len(pairs):
            # Two axes walk the buffer alike, as those of a window do.
            return self.gather(buffer, base, strides, sides)
        if view not in self._held:
            self._load(view, self._named(view, tuple(pairs.values())))
        name, order = self._held[view]
        axes = {pair: axis for axis, pair in pairs.items()}
        return self.lines.named(arranged(name, [axes[pair] for pair in order], list(sides)))

    def gather(
        self, buffer: Buffer, base: Index, strides: Mapping[str, Size], sides: Mapping[str, Side], shift: str = ""
    ) -> str:
        """A load that is not kept. `strides` names every axis along which `shift` varies."""
        self._access(buffer, writes=False)
        return self.lines.named(self._load_text(buffer, base, _all_pairs(strides, sides), shift))

    def write(
        self, buffer: Buffer, base: Index, strides: Mapping[str, Size], sides: Mapping[str, Side], value: str
    ) -> None:
        pairs = _pairs(strides, sides)
        view, axes = View(buffer, base, frozenset(pairs.values())), {pair: axis for axis, pair in pairs.items()}
        held = self._named(view, tuple(pairs.values()))
        whole = f"tl.broadcast_to({value}, {[side.width for side in sides.values()]})" if sides else value
        self.lines.add(f"{held.name} = {arranged(whole, list(sides), [axes[pair] for pair in held.order])}")
        self._forget(buffer, view)
        if view not in self._held:
            self._held[view] = held
        self._store(buffer, base, held.order, held.name, "")

    def scatter(
        self,
        buffer: Buffer,
        base: Index,
        strides: Mapping[str, Size],
        sides: Mapping[str, Side],
        value: str,
        shift: str,
    ) -> None:
        self._forget(buffer, None)
        self._store(buffer, base, _all_pairs(strides, sides), value, shift)

    def view_of(self, buffer: Buffer, base: Index, strides: Mapping[str, Size], sides: Mapping[str, Side]) -> View:
        return View(buffer, base, frozenset(_pairs(strides, sides).values()))

    @contextlib.contextmanager
    def loop(self, writes: Sequence[tuple[Buffer, View | None]], steps: StepLoop | None = None) -> Iterator[None]:
        """Around the body of a loop. A value stays in registers through it only if every write is to its own view."""
        for buffer, view in writes:
            self._forget(buffer, view)
        # What came before the loop is settled here, so that no turn has to wait for it again.
        pending, self._reads, self._writes = (self._reads, self._writes), set(), set()
        outer, self._held = self._steps, self._held.new_child()
        self._steps = (steps, self._held.maps[0]) if steps else outer  # type: ignore[assignment]
        yield
        self._steps, self._held = outer, self._held.parents
        self._reads, self._writes = self._reads | pending[0], self._writes | pending[1]

    def settle(self, buffers: Collection[Buffer] | None = None) -> None:
        """A barrier, if any of these buffers has been touched since the last one."""
        touched = self._reads | self._writes
        if touched and (buffers is None or any(x in touched and x in self.stored for x in buffers)):
            self.lines.add(BARRIER)
            self._reads, self._writes = set(), set()

    def _named(self, view: View, order: tuple[tuple[Side, Size], ...]) -> _Held:
        """Triton lets no name change its shape across a loop, so each view has a name of its own."""
        return self._names.setdefault(view, _Held(f"{view.buffer.name}_{len(self._names)}", order))

    def _forget(self, buffer: Buffer, kept: View | None) -> None:
        for scope in self._held.maps:
            for view in [view for view in scope if view.buffer is buffer and view != kept]:
                del scope[view]

    def _load(self, view: View, held: _Held) -> None:
        buffer, variables = view.buffer, {variable for variable, _ in view.base.terms}
        text = self._load_text(buffer, view.base, held.order, "")
        is_whole = not any(side.start for side, _ in held.order) and variables <= {STEP}
        if self._steps is not None and is_whole and buffer not in self._steps[0].written:
            (loop, scope), varies = self._steps, bool(variables)
            registers = math.ceil(math.prod(side.width for side, _ in held.order) / self.threads)
            if registers <= loop.room[varies]:
                loop.room[varies] -= registers
                scope[view], first = held, f"{held.name}_{AHEAD}" if varies else held.name
                self._access(buffer, writes=False)
                loop.before.append(f"{first} = {text}")
                if varies:
                    ahead = self._load_text(buffer, view.base.renamed({STEP: AHEAD}), held.order, "")
                    loop.top += [f"{held.name} = {first}", f"{first} = {ahead}"]
                return
        self._access(buffer, writes=False)
        self.lines.add(f"{held.name} = {text}")
        self._held[view] = held

    def _access(self, buffer: Buffer, writes: bool) -> None:
        """Triton deals a block out to threads as it likes, so any two accesses to a buffer may be by different ones."""
        if isinstance(buffer, Array):
            return
        if buffer in self._writes or (writes and buffer in self._reads):
            self.settle()
        (self._writes if writes else self._reads).add(buffer)
        self.loaded |= set() if writes else {buffer}

    def _load_text(self, buffer: Buffer, base: Index, order: Sequence[tuple[Side, Size | None]], shift: str) -> str:
        address, masks = self.lines.address(buffer.name, base, order, shift)
        if isinstance(buffer, Array) and buffer.port.group == "cotangent":
            # The tiles' shares of a gradient are added up, so only one of them may count this.
            masks += [f"(tile{position} == 0)" for position in buffer.lacks]
        return f"tl.load({address}, {' & '.join(masks)}, 0)" if masks else f"tl.load({address})"

    def _store(
        self, buffer: Buffer, base: Index, order: Sequence[tuple[Side, Size | None]], value: str, shift: str
    ) -> None:
        if buffer not in self.stored and not isinstance(buffer, Array):
            return
        self._access(buffer, writes=True)
        address, masks = self.lines.address(buffer.name, base, order, shift)
        if isinstance(buffer, Array) and not buffer.has_shares:
            masks += [f"(tile{position} == 0)" for position in buffer.lacks]
        elif isinstance(buffer, Array) and 0 in buffer.lacks:
            value = f"{value} + tl.load({address}, {' & '.join([*masks, 'adds'])}, 0)"
        self.lines.add(f"tl.store({', '.join([address, value, *[' & '.join(masks)] * bool(masks)])})")


def _pairs(strides: Mapping[str, Size], sides: Mapping[str, Side]) -> dict[str, tuple[Side, Size]]:
    return {axis: (side, strides[axis]) for axis, side in sides.items() if axis in strides}


def _all_pairs(strides: Mapping[str, Size], sides: Mapping[str, Side]) -> list[tuple[Side, Size | None]]:
    return [(side, strides.get(axis)) for axis, side in sides.items()]
