"""What a step is captured for."""

from typing import NamedTuple


class Purpose(NamedTuple):
    """What a step is captured for: a flat `Cell`, the body of a general loop, or whichever suits it.

    If it `has_rows`, they are the first axis of each input, and one must not affect another. The states at the
    positions in `numbers` were given as Python numbers. They have no axes, until the step gives them its own type.
    A step that `is_written` is the body of a `for` statement, which `written` proves.
    """

    as_cell: bool
    as_body: bool
    has_rows: bool
    numbers: tuple[int, ...] = ()
    is_written: bool = False
