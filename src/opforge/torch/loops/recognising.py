"""Telling a loop over time from one over layers, heads or stages, which runs as written with no warning."""

import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge.arrays.torch import internals
from opforge.compiler.loops import LARGE_PRODUCTS
from opforge.torch.capture.outcomes import BY_NUMBER
from opforge.torch.capture.rolled import NOTHING_VARIES
from opforge.torch.loops.deferred import Deferred
from opforge.torch.loops.iterables import Steps
from opforge.torch.loops.sites import Site
from opforge.transforms.refusals import Unfusable

# A loop that indexes no tensor is taken for one over time from so many steps.
_FEWEST_UNINDEXED = 8
# A loop of up to so many steps may be one over layers or stages.
_SHORT = 32
_CONTAINERS = (torch.nn.ModuleList, torch.nn.ParameterList, torch.nn.Sequential, list, tuple)
FOREIGN = Unfusable(
    "its items are known only one by one", "run over a range, tensors, or a zip of those, in the for statement itself"
)
UNEVEN = Unfusable("its items differ in shape or dtype", "pad them to one shape")


class Signs(NamedTuple):
    """What is known of a loop that may be over time. `picks` says that it indexes a list or a dict by its number."""

    count: Any
    indexes_tensors: bool
    picks: bool

    def is_part_of(self, outer: "Signs") -> bool:
        """Whether it is better unrolled in the step of the loop around it."""
        is_short = isinstance(self.count, int) and self.count <= _SHORT
        return is_short and not (self.indexes_tensors and self.count > internals.hint_of(outer.count))

    def deserves_warning(self, reason: Unfusable, steps: int, carries: bool) -> bool:
        # A loop that carries no state may be a map, such as one over experts or over the rows of a batch.
        is_map = not carries and (steps < _FEWEST_UNINDEXED or "depends on the data" in reason.cause)
        if reason is FOREIGN or is_map:
            return reason is FOREIGN and steps >= _FEWEST_UNINDEXED
        is_by_number = reason.cause == BY_NUMBER.cause and (self.picks or not self.indexes_tensors)
        is_over_layers = (self.picks and steps < _FEWEST_UNINDEXED) or (is_by_number and steps <= _SHORT)
        if is_over_layers or reason.cause in (NOTHING_VARIES.cause, UNEVEN.cause):
            return False
        if reason.cause == LARGE_PRODUCTS.cause:
            return self.indexes_tensors and carries and steps > _SHORT
        return self.indexes_tensors or steps >= _FEWEST_UNINDEXED


def signs_of(site: Site, scope: Any, items: Steps) -> Signs | None:
    """None for a loop that is not over time."""
    indexed = [_resolved(scope, names) for names in site.subscripted]
    firsts = [x[0] for x in indexed if isinstance(x, _CONTAINERS) and len(x)]
    if site.picks_attributes or any(callable(x) or isinstance(x, torch.nn.Parameter) for x in firsts):
        return None
    is_plain = all(isinstance(x, int | float | str) for x in firsts)
    indexes_tensors = (
        items.has_tensors or not is_plain or any(isinstance(x, Tensor | Deferred | Steps) for x in indexed)
    )
    may_count = not isinstance(items.count, int) or items.count >= _FEWEST_UNINDEXED or site.reads_its_number
    if not indexes_tensors and (site.has_no_tensors or not may_count):
        return None
    return Signs(items.count, indexes_tensors, any(isinstance(x, list | tuple | dict) for x in indexed))


def signs_of_foreign(site: Site, scope: Any, item: Any) -> Signs | None:
    """For a loop that is not over `Steps`. To count, it must carry a tensor, and index by an int or zip tensors."""
    indexed = [_resolved(scope, names) for names in site.subscripted]
    parts = item if type(item) is tuple else (item,)
    counts = any(isinstance(x, numbers.Integral) for x in parts) and any(
        isinstance(x, Tensor | Deferred) for x in indexed
    )
    zips = site.zips and any(type(x) is Tensor and internals.is_view(x) for x in parts)
    is_over_layers = any(map(callable, parts)) or any(isinstance(x, _CONTAINERS[:3]) for x in indexed)
    carries = any(isinstance(getattr(scope, name), Tensor | tuple) for name in site.usage.carried)
    return Signs(0, True, False) if (counts or zips) and carries and not is_over_layers else None


def _resolved(scope: Any, names: tuple[str, ...]) -> Any:
    """The value of a dotted name in the scope, or None. No property is run to find it."""
    value = scope
    for name in names:
        own = getattr(value, "__dict__", {})
        tables = own, own.get("_modules", ()), own.get("_parameters", ()), own.get("_buffers", ())
        value = next((table[name] for table in tables if name in table), None)
    return value
