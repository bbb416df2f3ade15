"""A step that names its own place in each tensor, as a loop over sequences."""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

from opforge.torch.capture.step import AtenCall, Ref
from opforge.torch.capture.translation import Translation
from opforge.transforms.refusals import Unfusable

NOTHING_VARIES = Unfusable("it leaves no tensor that differs from step to step", "compute with tensors")


class Access(NamedTuple):
    """One entry of `base` along `axis`, or `width` of them. `start` is an expression in the step's symbols.

    It moves by `stride` from step to step. Without one it moves unevenly, or for a write it is all of `base`.
    """

    base: Ref
    axis: int
    start: str
    stride: int | None
    width: int | None


class Counting(NamedTuple):
    """A number that follows from the step's own."""

    text: str


class Source(enum.IntEnum):
    """Where a result comes from, and what stands beside it."""

    # A position among the fused loop's results.
    FINAL = enum.auto()
    STACKED = enum.auto()
    # One of the weights of `before_loop`.
    VALUE = enum.auto()
    # An expression, for the last step or for each.
    NUMBER = enum.auto()
    NUMBERS = enum.auto()
    CONSTANT = enum.auto()


class Rolled(NamedTuple):
    """The leaves of `before_loop`, and of the loop's own translation, start with the tensors in the loop's places.

    `sequences` and `states` say where the loop's inputs come from. None stands for one that no step reads. After the
    loop, `writes` go to the `written` leaves, and `results` has an entry for each leaf of the places' new values.

    The proof holds while the symbol `counter` is at most each of the `limits` and meets the `conditions`, which repeat
    after `period` steps. The written leaves must share no memory with other `used` ones. One that is `lent` is a state,
    and may share some if a step like the proved one has made it. One that `runs_first` always needs such a step.
    """

    before_loop: Translation
    sequences: tuple[Access | Counting | None, ...]
    states: tuple[Access | Ref | None, ...]
    writes: tuple[tuple[Access, tuple[Source, int]], ...]
    results: tuple[tuple[Source, Any], ...]
    reverse: bool
    written: frozenset[Ref]
    used: frozenset[Ref]
    lent: frozenset[Ref]
    # The positions of the tensors for which a number gives the same as a tensor that is filled with it.
    takes_numbers: frozenset[int]
    runs_first: bool
    calls: int
    # By their positions among the loop's results: those that are views of one entry of a tensor, with the calls that
    # make them from it, and the stacked ones that the loop itself goes on to use.
    views: Mapping[int, tuple[Access, tuple[AtenCall, ...]]]
    feeding: frozenset[int]
    # Whether the proof holds only for states that all need a gradient.
    asks_for_gradients: bool = False
    counter: str = ""
    # The symbol of each Python float that changes, with what each step multiplies it by and adds to it.
    floats: tuple[tuple[str, str, str], ...] = ()
    limits: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()
    period: int = 1
    # For each place: the layout of its new value, those of the items that a step adds to it, and what it keeps.
    layouts: tuple[tuple[Any, Any, Any], ...] = ()
