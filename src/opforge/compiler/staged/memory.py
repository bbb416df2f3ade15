"""Where a cell's values lie. Each place is a table with one line per row, and a slot is a range of its columns."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

# Slots start on a multiple of this many elements, and may be read and written in whole vectors of up to as many.
ALIGNMENT = 32


class Place(enum.IntEnum):
    RECORD = 0  # a line for each real step of each row, which training keeps
    GRADIENTS = 1  # a line for each step of a chunk of the backward pass
    TEMPORARY = 2  # lives within one step
    STATE = 3  # the states that a step reads, or in the backward pass their cotangents
    NEXT = 4  # those that it writes, laid out alike
    VECTORS = 5  # one line for all rows: weights used elementwise, and numbers
    SUMS = 6  # one line for all rows: the weights' gradients


# The first words of a frame, which is what a CPU driver tells a loop: the loop's number, the address of its table,
# and whether to save for training. From `FRAME_PLACES` on come each place's address and pitch.
FRAME_LOOP, FRAME_TABLE, FRAME_TRAINING, FRAME_PLACES = range(4)


class Use(NamedTuple):
    """A read of some columns, and the position of the stage that makes it."""

    time: float
    first: int
    last: int


@dataclass(eq=False, slots=True)
class Slot:
    place: Place
    size: int = 0
    start: int = 0
    uses: list[Use] = field(default_factory=list)
    # A slot may take over columns of another that nothing reads any more.
    host: Spot | None = None

    def at(self, offset: int, width: int, *, is_next: bool = False) -> Spot:
        self.size = max(self.size, offset + round_up(width, ALIGNMENT))
        return Spot(self, offset, is_next)


class Spot(NamedTuple):
    slot: Slot
    within: int
    is_next: bool = False

    @property
    def place(self) -> Place:
        return Place.NEXT if self.is_next else self.slot.place

    @property
    def offset(self) -> int:
        """From the start of the line, once slots have been laid out."""
        return self.within + (self.slot.start if self.slot.host is None else self.slot.host.offset)

    def moved(self, by: int) -> Spot:
        return self._replace(within=self.within + by)


def lay_out(slots: Iterable[Slot]) -> dict[Place, int]:
    """Give each slot its start, and return the elements in a line of each place."""
    sizes = dict.fromkeys(Place, 0)
    for slot in slots:
        if slot.host is None:
            slot.start = sizes[slot.place]
            sizes[slot.place] += round_up(slot.size, ALIGNMENT)
    return sizes | {Place.NEXT: sizes[Place.STATE]}


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
