"""The result of `rolling`: how the tensors of a `for` statement reach its fused loop, and where the results go."""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

from opforge.torch.capture.step import AtenCall, Ref
from opforge.torch.capture.translation import Translation
from opforge.transforms.refusals import Unfusable

NOTHING_VARIES = Unfusable("it leaves no tensor that differs from step to step", "compute with tensors")


class Access(NamedTuple):
    """What a step reads or writes of `base`: one entry along `axis`, or `width` entries.

    `start` is an expression in the step's symbols, and moves by `stride` from step to step. A read without a stride
    moves unevenly. A write without a stride replaces all of `base`.
    """

    base: Ref
    axis: int
    start: str
    stride: int | None
    width: int | None


class Counting(NamedTuple):
    """A sequence of numbers. `text` is an expression in the step's number."""

    text: str


class Source(enum.IntEnum):
    """Where a result comes from. A source is always paired with a value, whose meaning is given here."""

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
    """A step of a `for` statement, as a loop over sequences.

    `before_loop` computes what the fused loop reads. Its leaves, like those of the loop's own translation, start with
    the tensors in the loop's places. `sequences` and `states` say where the loop's inputs come from; None stands for an
    input that no step reads. After the loop, `writes` go to the `written` leaves, and `results` has an entry for each
    leaf of the places' new values.

    The proof holds while the symbol `counter` is at most each of the `limits` and meets the `conditions`, which repeat
    after `period` steps.

    A written leaf must share no memory with another `used` leaf. The exception is a state in `lent`, which may share
    memory if a real step like the proved one has left it so. With `runs_first`, such a real step must always come
    first.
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
    # Both go by position among the loop's results. `views` has each result that is a view of one entry of a tensor,
    # with the calls that make the view. `feeding` has the results that the loop itself goes on to use.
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
