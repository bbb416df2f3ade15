"""What a loop needs under `torch.export`, so that its number of steps stays free."""

import copy
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from opforge.arrays.torch import internals
from opforge.torch.capture import selecting
from opforge.torch.loops.deferred import Deferred
from opforge.torch.loops.places import Snapshot, merged
from opforge.torch.loops.sites import Site


class SymbolicWrites(torch.overrides.TorchFunctionMode):
    """Up to PyTorch 2.13, `out[t] = y` fixes a symbolic `t`."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is Tensor.__setitem__:
            x, index, value = arguments
            if any(isinstance(item, torch.SymInt) for item in (index if isinstance(index, tuple) else (index,))):
                return selecting.set_item(x, index, value)
        return function(*arguments, **keywords or {})


def rehearse(site: Site, scope: Any, count: Any) -> dict[Any, Any]:
    """Find the places by a step that is not recorded, and then undone. Fake tensors have no data to restore.

    Returns the type of each tensor that it left in a variable, as for `Site.types`.
    """
    variables = dict(vars(scope))
    vars(scope).update({name: copy.copy(x) for name, x in variables.items() if isinstance(x, Deferred)})
    snapshot = Snapshot(scope, site.usage.given, 0, scope._opforge_items)
    try:
        # As in the trace, since these checks branch on the data.
        unchecked = mock.patch.object(torch.distributions.Distribution, internals.CHECKS_OF_DISTRIBUTIONS, False)
        with internals.without_recording(), internals.unguarded(count), unchecked, SymbolicWrites():
            site.step(scope, scope._opforge_items.at(0))
        site.places = merged(site.places or (), snapshot.changes(site.usage), site.usage)
        found = {place: getattr(scope, place.path[0][1]) for place in site.places if len(place.path) == 1}
        return {place: (x.shape, x.dtype, x.device) for place, x in found.items() if isinstance(x, Tensor)}
    finally:
        snapshot.restore()
        vars(scope).update(variables)
