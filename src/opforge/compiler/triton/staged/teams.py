"""Sharing the units of a step between a team of workers, and finding where they must wait for each other.

Every stage deals its units out in the same way, so a worker that reads just the range that it wrote needs no other.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opforge.compiler.staged.blocks import REDUCING
from opforge.compiler.staged.memory import ALIGNMENT, Place, Spot
from opforge.compiler.staged.stages import Loop, Product, Stage, loops_of

_SWAPPED = {Place.STATE: Place.NEXT, Place.NEXT: Place.STATE}


class Segments(NamedTuple):
    """Runs of stages with a barrier between them. `ends_in_barrier` says whether the next step must wait too."""

    runs: list[list[Stage]]
    ends_in_barrier: bool


class _Access(NamedTuple):
    """In a `dealt` access each worker touches its own share of the range, and else all of it."""

    place: Place
    first: int
    last: int
    writes: bool
    dealt: bool

    def conflicts(self, other: "_Access") -> bool:
        if self.place != other.place or not (self.writes or other.writes):
            return False
        is_private = self.dealt and other.dealt and (self.first, self.last) == (other.first, other.last)
        return self.first < other.last and other.first < self.last and not is_private


def segments(stages: Sequence[Stage]) -> Segments:
    runs: list[list[Stage]] = [[]]
    for stage in itertools.chain(*(_by_readers(stage, stages) for stage in stages)):
        if _conflict(_accesses(runs[-1]), _accesses([stage])):
            runs.append([])
        runs[-1].append(stage)
    # The next step has lines of its own for records and gradients, and swaps the two tables of states.
    following = [
        access._replace(place=_SWAPPED.get(access.place, access.place))
        for access in _accesses(runs[0])
        if access.place not in (Place.RECORD, Place.GRADIENTS)
    ]
    return Segments(runs, _conflict(_accesses(runs[-1]), following))


def _by_readers(stage: Stage, stages: Sequence[Stage]) -> Iterator[Stage]:
    """A product split into the parts that loops read, such as gates, so that its units are dealt as theirs are."""
    if isinstance(stage, Loop):
        yield stage
        return
    reads = [(spot, loop.width) for loop in loops_of(stages) for spot in loop.loads.values()]
    own = [(spot.within, width) for spot, width in reads if spot.slot is stage.result.slot and not stage.result.is_next]
    cuts = sorted({0, stage.matrix.shape[1], *[cut for first, width in own for cut in (first, first + width)]})
    for first, last in itertools.pairwise(cuts):
        start = None if stage.start is None else stage.start.moved(first)
        yield Product(stage.operand, stage.matrix.part(1, first, last - first), start, stage.result.moved(first))


def _accesses(stages: Sequence[Stage]) -> list[_Access]:
    found = []

    def add(spot: Spot, width: int, writes: bool, dealt: bool = True) -> None:
        found.append(_Access(spot.place, spot.offset, spot.offset + width, writes, dealt))

    for stage in stages:
        if isinstance(stage, Product):
            add(stage.operand, stage.matrix.shape[0], False, dealt=False)
            add(stage.result, stage.matrix.shape[1], True)
            continue
        stores = [(block, store.spot, True) for block, own in stage.stores.items() for store in own if not store.adds]
        for block, spot, writes in (*[(block, spot, False) for block, spot in stage.loads.items()], *stores):
            # A reduction's slot holds a share from each worker. Every worker computes the other numbers per row itself.
            add(spot, block.width or ALIGNMENT, writes, dealt=block.op not in REDUCING)
    return found


def _conflict(earlier: Sequence[_Access], later: Sequence[_Access]) -> bool:
    return any(a.conflicts(b) for a in earlier for b in later)
