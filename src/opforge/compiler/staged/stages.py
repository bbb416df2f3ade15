"""Cutting a pass into stages: products, and loops over units. A stage needs nothing but the stages before it.

Within a stage every unit of every row is independent, reductions apart, so a driver may give it any range of rows and
any range of units. The ends of stages are the only barriers.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from opforge.compiler.staged.blocks import REDUCING, Block, Buffer, Builder, Item, Matrix, offsets
from opforge.compiler.staged.memory import Place, Slot, Spot, Use
from opforge.compiler.staged.saving import cost_of

# A value that a later loop needs is computed again there up to this cost, and else passed through memory.
_CHEAP = 8


class Store(NamedTuple):
    """`exact` forbids writing whole vectors past the block's end. `adds` accumulates over rows and steps."""

    spot: Spot
    exact: bool = False
    only_training: bool = False
    adds: bool = False


@dataclass(eq=False, slots=True)
class Loop:
    """`blocks` are in order of evaluation. Those in `loads` are read, and the others computed."""

    width: int
    blocks: list[Block]
    loads: dict[Block, Spot] = field(default_factory=dict)
    stores: dict[Block, list[Store]] = field(default_factory=lambda: defaultdict(list))


class Product(NamedTuple):
    """`result = start + operand @ matrix`."""

    operand: Spot
    matrix: Matrix
    start: Spot | None
    result: Spot


Stage: TypeAlias = Loop | Product
# A pass has two phases, and a stage's level counts the barriers before it within its phase.
Stamp: TypeAlias = tuple[int, int]


class Pass:
    """The stages that produce `roots`, in two phases. One runs step by step, and the other on chunks of steps.

    `floors` holds the items that belong to the second phase even if they could run sooner. Slots that the `chunked`
    phase touches go to `lasting`. `given` holds the slots of buffers that the driver fills, and `saved` the spots of
    blocks that the forward pass has kept.
    """

    def __init__(
        self, builder: Builder, *, chunked: int, lasting: Place, given: Mapping[Item, Slot], saved: Mapping[Block, Spot]
    ) -> None:
        self.builder, self.chunked, self.lasting, self.saved = builder, chunked, lasting, saved
        self.slots = dict(given)
        self.phases: tuple[list[Stage], list[Stage]] = ([], [])
        # The loop that first has each block in registers.
        self.homes: dict[Block, Loop] = {}
        self.times: dict[Loop, int] = {}
        # Copies of states, for where the state itself is gone.
        self.copies: dict[Buffer, Buffer] = {}
        self._kept: set[Block] = set()
        # Products that the backward pass writes straight into a state's cotangent.
        self._direct: dict[Buffer, Spot] = {}

    def schedule(
        self,
        roots: Sequence[Item],
        floors: Set[Item],
        targets: Mapping[Buffer, Slot],
        sums: Mapping[Block, Slot],
        only_training: Set[Buffer],
    ) -> None:
        """`targets` are the joins that become the next states, and `sums` the blocks to accumulate."""
        items = self.builder.needed_by([*roots, *sums], self.saved)
        stamps, families = self._stamps(items, floors), _families(items, self.saved)
        readers = Counter([*roots, *sums, *[arg for item in items if item not in self.saved for arg in item.args]])
        products: dict[Stamp, list[Buffer]] = defaultdict(list)
        outputs: dict[Stamp, dict[Block, list[tuple[Block, Store | None]]]] = defaultdict(lambda: defaultdict(list))

        def output(stamp: Stamp, source: Block, block: Block, store: Store | None) -> None:
            outputs[stamp][families[source]].append((block, store))

        for item in items:
            if isinstance(item, Block):
                if item.op in REDUCING and item not in self.saved:
                    output(stamps[item.args[0]], item.args[0], item, None)
            elif item.kind == "product":
                products[stamps[item]].append(item)
            elif item in targets and self.chunked and _is_one_product(item, readers):
                self._direct[item.args[0].buffer] = targets[item].at(0, item.width, is_next=True)
            elif item.kind == "join":
                for block, offset in zip(item.args, offsets(item.args), strict=False):
                    stamp = max(stamps[block], (int(item in floors), 0))
                    slot = targets[item] if item in targets else self.slot(item, stamp[0])
                    spot = slot.at(offset, block.units, is_next=item in targets)
                    output(stamp, block, block, Store(spot, offset + block.units < item.width, item in only_training))
        for block, slot in sums.items():
            output(stamps[block], block, block, Store(slot.at(0, block.units), adds=True))
        loadable = {item for item in items if isinstance(item, Block) and (item.op == "view" or item in self.saved)}
        costs = dict.fromkeys(loadable, 1)
        for stamp in sorted({*products, *outputs}):
            for buffer in products[stamp]:
                self._add_product(buffer, stamp[0])
            for family, group in outputs[stamp].items():
                self._add_loop(family.units, group, stamp[0], loadable, costs)

    def slot(self, item: Item, phase: int) -> Slot:
        if item not in self.slots:
            self.slots[item] = Slot(Place.TEMPORARY)
        if phase == self.chunked and self.slots[item].place == Place.TEMPORARY:
            self.slots[item].place = self.lasting
        return self.slots[item]

    def read(self, block: Block, phase: int, time: float = math.inf) -> Spot:
        """Where a view, or a block that an earlier loop computed, is to be found."""
        if block in self.saved:
            return self.saved[block]
        if block.op != "view":
            return self.keep(block, phase, only_training=False)
        buffer = self.copies.get(block.buffer, block.buffer) if phase == self.chunked else block.buffer
        slot = self.slot(buffer, phase)
        slot.uses.append(Use(time, block.detail, block.detail + block.units))
        return slot.at(block.detail, block.units)

    def keep(self, block: Block, phase: int, *, only_training: bool) -> Spot:
        """Have the block's first loop store it."""
        loop = self.homes[block]
        self.slot(block, phase)
        spot = self.slot(block, int(loop in self.phases[1])).at(0, block.width or 1)
        if block not in self._kept:
            self._kept.add(block)
            loop.stores[block].append(Store(spot, only_training=only_training))
        return spot

    def _stamps(self, items: Iterable[Item], floors: Set[Item]) -> dict[Item, Stamp]:
        """When each item can first be read. At each stamp the products come before the loops."""
        stamps: dict[Item, Stamp] = {}
        for item in items:
            phase, level = max(
                [(int(item in floors), 0), *map(stamps.__getitem__, () if item in self.saved else item.args)]
            )
            is_loop_result = item.kind == "join" if isinstance(item, Buffer) else item.op in REDUCING
            stamps[item] = phase, level + (is_loop_result and item not in self.saved)
        return stamps

    def _add_product(self, buffer: Buffer, phase: int) -> None:
        assert buffer.matrix is not None
        time = sum(map(len, self.phases))
        start = None if buffer.bias is None else self.read(buffer.bias, phase, time)
        result = self._direct.get(buffer) or self.slot(buffer, phase).at(0, buffer.width)
        self.phases[phase].append(Product(self.read(buffer.args[0], phase, time), buffer.matrix, start, result))

    def _add_loop(
        self,
        width: int,
        outputs: Sequence[tuple[Block, Store | None]],
        phase: int,
        loadable: set[Block],
        costs: dict[Block, int],
    ) -> None:
        loop = Loop(width, _depth_first([block for block, _ in outputs], loadable))
        self.times[loop] = time = sum(map(len, self.phases))
        self.phases[phase].append(loop)
        for block in loop.blocks:
            self.homes.setdefault(block, loop)
            if block in loadable:
                loop.loads[block] = self.read(block, phase, time)
            elif block not in costs:
                costs[block] = cost_of(block) + sum(costs[arg] for arg in block.args if arg.width)
                if block.op not in ("number", "spread") and (block.width is None or costs[block] > _CHEAP):
                    loadable.add(block)
                    costs[block] = 1
        for block, store in outputs:
            if store is not None:
                loop.stores[block].append(store)


def _is_one_product(join: Buffer, readers: Mapping[Item, int]) -> bool:
    """Whether the join is the whole of a product that nothing else reads."""
    if len(join.args) != 1 or (view := join.args[0]).op != "view" or view.buffer.kind != "product":
        return False
    return view.width == view.buffer.width and readers[view] == readers[view.buffer] == 1


def _depth_first(roots: Sequence[Block], loaded: Set[Block]) -> list[Block]:
    """The roots and what they are made from, each as late as possible, which keeps few values in registers."""
    done: dict[Block, None] = {}
    pending = list(reversed(roots))
    while pending:
        missing = [arg for arg in (() if pending[-1] in loaded else pending[-1].args) if arg not in done]
        if missing:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)


def _families(items: Sequence[Item], loaded: Mapping[Block, Spot]) -> dict[Block, Block]:
    """For each block, the first of those that arithmetic ties to its width.

    Only these share a loop. Widths that merely happen to be equal would make the source depend on sizes.
    """
    blocks = [item for item in items if isinstance(item, Block) and item.width]
    neighbours: dict[Block, list[Block]] = defaultdict(list)
    for block in blocks:
        for arg in () if block.op == "view" or block in loaded else block.args:
            if arg.width:
                neighbours[block].append(arg)
                neighbours[arg].append(block)
    families: dict[Block, Block] = {}
    for first in blocks:
        pending = [first]
        while pending:
            if (block := pending.pop()) not in families:
                families[block] = first
                pending += neighbours[block]
    return families


def loops_of(*phases: Sequence[object]) -> list[Loop]:
    return [stage for stage in itertools.chain(*phases) if isinstance(stage, Loop)]
