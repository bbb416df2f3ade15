"""What a capture of a step starts from, and what it ends in."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from opforge.transforms.refusals import Unfusable

if TYPE_CHECKING:
    from opforge.torch.capture.translation import Translation


class Signature(NamedTuple):
    """All that a step is called with, but for its target and the number of rows.

    `adapter(target, layout)` gives the step as a function of flat tensors: one step of each of the `sequences`, then
    the states. `inputs` has the shape of one row of each, its dtype, its device, and whether it wants a gradient.
    """

    adapter: Callable[[Any, Any], Callable[..., Sequence[Any]]]
    layout: Any
    sequences: int
    inputs: tuple[tuple[Sequence[int], torch.dtype, torch.device, bool], ...]
    has_gradient: bool
    is_inference: bool
    default_dtype: torch.dtype
    default_device: torch.device | None
    is_autocasting: bool = False
    # Dynamo has no guard on these.
    global_hooks: tuple[int, ...] = ()


class Captured(NamedTuple):
    """A step that may be fused. `found` holds this loop's leaves, then the values of its symbols.

    One that `assigns` sets attributes to the same values at every step, so it must also really run, once.
    """

    translation: "Translation"
    found: Sequence[Any]
    assigns: bool = False

    @property
    def leaves(self) -> Sequence[torch.Tensor]:
        return self.found[: len(self.translation.step.leaves)]


class Refusal(NamedTuple):
    """A step that must run as written, and what a loop with lengths needs to know of it. None stands for unknown.

    A step that `holds_rows` reads a tensor with an entry for each row of the batch, so it cannot run on fewer rows. One
    that `settles` may be fused once it has really run, which may be on any data if it only `fills` a cache. A refusal
    without a reason deserves no warning.
    """

    reason: Unfusable | None
    mixes_rows: bool | None = None
    holds_rows: bool | None = None
    has_effects: bool | None = None
    settles: bool = False
    fills: bool = False
