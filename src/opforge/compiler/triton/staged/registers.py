"""Keeping a step's values in a GPU's registers. A step is a chain of waits, and each trip through memory is one more.

The writer of Triton source describes a step as if all values passed through tables. Here a load of what the program
already holds becomes a name, states are carried from step to step, and lines of the sequences are fetched a step ahead.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from opforge.compiler.triton.text import BARRIER, indented

# The tables with a line for each step.
PER_STEP = ("x", "record", "gradients", "sums", "y", "dy")


class Range(NamedTuple):
    """Columns of a table. `units` names the tile in which a program holds its share of them, if one tile does."""

    table: str
    first: int
    width: int
    units: str = ""

    def overlaps(self, other: "Range") -> bool:
        is_apart = self.first + self.width <= other.first or other.first + other.width <= self.first
        return self.table == other.table and not is_apart


class Load(NamedTuple):
    """`text(when)` takes the suffix of the names that belong to another step. `size` counts its units."""

    name: str
    source: Range
    text: Callable[[str], str]
    size: int


class Store(NamedTuple):
    target: Range
    value: str
    text: str


class Code(NamedTuple):
    lines: Sequence[str]
    reads: Sequence[Range] = ()
    writes: Sequence[Range] = ()


Event: TypeAlias = Load | Store | Code


class Step(NamedTuple):
    """The lines before the loop over steps, those of each segment, and those that end a step.

    `now` has the tables that a step touches in its own line, and `ahead` those that it fetches for the next step.
    """

    before: list[str]
    segments: list[list[str]]
    after: list[str]
    now: set[str]
    ahead: set[str]


def in_registers(segments: Sequence[Sequence[Event]], *, lasting: bool, backward: bool, room: int) -> Step:
    """Unless values are `lasting`, none outlives its segment. At most `room` units of a row are fetched ahead."""
    step, held, written = Step([], [], [], set(), set()), dict[Range, str](), list[Range]()
    forwarded = []
    for events in segments:
        held = held if lasting else {}
        forwarded.append(list(_forwarded(events, held)))
    for events in forwarded if lasting else ():
        for position, event in enumerate(events):
            written += _writes(event)
            if not isinstance(event, Load) or any(map(event.source.overlaps, written)):
                continue
            name, source = event.name, event.source
            first = f"{name}_held = {event.text('_first')}"
            if source.table == "state" and (following := held.get(source._replace(table="next"))):
                step.after.append(f"{name}_held = tl.where(live, {following}, {name}_held)")
                lines = [f"{name} = {name}_held" if backward else f"{name} = tl.where(kept, {name}_held, 0.0)"]
            elif source.table in PER_STEP and event.size <= room:
                room -= event.size
                step.ahead.add(source.table)
                lines = [f"{name} = {name}_held", f"{name}_held = {event.text('_ahead')}"]
            else:
                continue
            step.before.append(first)
            events[position] = Code(lines)
    read = [source for events in forwarded for event in events for source in _reads(event)]

    def is_needed(event: Event) -> bool:
        return (
            not isinstance(event, Store) or event.target.table != "temporary" or any(map(event.target.overlaps, read))
        )

    step.now.update(own.table for events in forwarded for event in events for own in (*_reads(event), *_writes(event)))
    step.segments.extend(list(_with_barriers([*filter(is_needed, events)])) for events in forwarded)
    return step


def as_one(head: str, events: Sequence[Event]) -> Code:
    """A loop over tiles, whose values do not outlast a turn."""
    reads, writes = ([found for event in events for found in of(event)] for of in (_reads, _writes))
    return Code([head, *indented(_with_barriers(events))], reads, writes)


def _forwarded(events: Sequence[Event], held: dict[Range, str]) -> Iterator[Event]:
    for event in events:
        for stale in [known for known in held if any(map(known.overlaps, _writes(event)))]:
            del held[stale]
        if isinstance(event, Load) and event.source in held:
            yield Code([f"{event.name} = {held[event.source]}"])
            continue
        if isinstance(event, Load) and event.source.units:
            held[event.source] = event.name
        elif isinstance(event, Store) and event.target.units:
            held[event.target] = event.value
        yield event


def _with_barriers(events: Sequence[Event]) -> Iterator[str]:
    """Triton deals a tile out to threads as it likes, so any two accesses to a range may be by different ones."""
    reads, writes = list[Range](), list[Range]()
    for event in events:
        pairs = [(_reads(event), writes), (_writes(event), [*reads, *writes])]
        if any(new.overlaps(old) for news, olds in pairs for new in news for old in olds):
            reads, writes = [], []
            yield BARRIER
        reads += _reads(event)
        writes += _writes(event)
        yield from _lines(event)


def _lines(event: Event) -> Sequence[str]:
    if isinstance(event, Load):
        return [f"{event.name} = {event.text('')}"]
    return [event.text] if isinstance(event, Store) else event.lines


def _reads(event: Event) -> Sequence[Range]:
    return [event.source] if isinstance(event, Load) else event.reads if isinstance(event, Code) else ()


def _writes(event: Event) -> Sequence[Range]:
    return [event.target] if isinstance(event, Store) else event.writes if isinstance(event, Code) else ()
