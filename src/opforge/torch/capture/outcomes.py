"""What a capture of a step starts from, and what it ends in."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from opforge.torch.capture.purpose import Purpose
from opforge.transforms.refusals import Unfusable

if TYPE_CHECKING:
    from opforge.torch.capture.translation import Translation

# Dynamo names a value by a Python expression, its source, in which `L` holds the arguments of the trace.
SIZES_SOURCE = "L['sizes']"
COUNTER_SOURCE = "L['target']._opforge_position"
READS_ITS_LIST = Unfusable("it reads a list that it adds to", "keep what it needs of that list in a variable")
TWO_NAMES = Unfusable("it reaches a list that it adds to under two names", "use one name for it")
ASKS_FOR_GRADIENTS = Unfusable("it asks whether a tensor needs a gradient", "ask that before the loop")
BY_NUMBER = Unfusable(
    "each step uses its number in a way of its own, such as to pick from a list or to set a size",
    "index only tensors by it, and keep each slice's size the same",
)


class Signature(NamedTuple):
    """All that a step is called with, except its target and the sizes that may change between calls.

    `adapter(target, layout)` gives the step as a function of flat tensors: one step of each of the `sequences`, then
    the states. That function returns the next states, the outputs, and the layout of the outputs.

    `inputs` has, for each input, its shape, its dtype, its device, and whether it wants a gradient. The shape leaves
    out the rows, and has None for any other size that may change.
    """

    adapter: Callable[[Any, Any], Any]
    layout: Any
    purpose: Purpose
    sequences: int
    inputs: tuple[tuple[Sequence[Any], torch.dtype, torch.device, bool], ...]
    has_gradient: bool
    is_inference: bool
    default_dtype: torch.dtype
    default_device: torch.device | None
    is_autocasting: bool = False
    # Dynamo has no guard on these.
    global_hooks: tuple[int, ...] = ()
    # Closures of one code object are told apart by what they call.
    callees: tuple[int, ...] = ()


class Captured(NamedTuple):
    """A step that may be fused. `found` holds this loop's leaves, then the values of its symbols.

    One that `assigns` sets attributes to the same values at every step, so it must also really run, once. `layout`
    is that of its outputs.
    """

    translation: "Translation"
    found: Sequence[Any]
    layout: Any
    assigns: bool = False

    @property
    def leaves(self) -> Sequence[torch.Tensor]:
        return self.found[: len(self.translation.step.leaves)]


class Refusal(NamedTuple):
    """A step that must run as written, and what a loop with lengths needs to know of it. None stands for unknown.

    A step that `holds_rows` reads a tensor with an entry for each row of the batch, so it cannot run on fewer rows. A
    step that `settles` may be fused once it has really run. If it only `fills` a cache, that run may be on any data. A
    refusal without a `reason` gives no warning.
    """

    reason: Unfusable | None
    mixes_rows: bool | None = None
    holds_rows: bool | None = None
    has_effects: bool | None = None
    settles: bool = False
    fills: bool = False
