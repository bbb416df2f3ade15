"""A layer's small inference call that is like its last one, as a decoder's steps are.

Such a call may take only a few microseconds, so this builds no key and finds no plan. It compares the module's settings
and the tensors' layouts with those of the last call, and launches.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.arrays.torch import internals
from opforge.core import first_use
from opforge.core.plans import PlanCache

# In elements of `y`. A longer call would gain nothing, and its plan reuses the memory of its results.
_LARGEST = 1 << 16
_settings = operator.itemgetter("mode", "bias", "bidirectional", "proj_size")
_threads = torch.get_num_threads

# By the `id` of a module plus the index of its layer. An entry checks all that it assumes, so any module may find it.
_latest = PlanCache()
find = _latest.get


def remember(module: Any, index: int, plan: Any, tensors: Sequence[Tensor]) -> None:
    """Let the layer's next call repeat this one, which has no lengths or resets. `plan` is a `direct._Plan`."""
    if plan.repeat is None and math.prod(plan.shapes[0]) <= _LARGEST:
        plan.repeat = _repeat(_settings(vars(module)), index, plan, tensors)
    if (key := id(module) + index) in _latest:
        _latest[key] = plan.repeat
    else:
        _latest.keep(key, plan.repeat)


@functools.cache
def _addresses() -> Callable[..., tuple[int, ...] | None]:
    """A function from plain tensors to their addresses. It gives None if a storage has been freed, as FSDP does."""
    if read := internals.reader_of_addresses():
        return first_use.module("opforge.kernels.cpu.runtime.bindings").addresses(read)  # type: ignore[no-any-return]
    return lambda *tensors: None


def _repeat(settings: tuple[Any, ...], own_index: int, plan: Any, tensors: Sequence[Tensor]) -> Callable[..., Any]:
    suits, requires_grad = internals.likeness_test(tensors), any(x.requires_grad for x in tensors)
    held_in, launch, own_axis = plan.form.held_in, plan.inference.__call__, plan.attrs["seq_axis"]
    absent, results = len(plan.absent), [torch.empty(shape, dtype=plan.dtype, device="meta") for shape in plan.shapes]
    new_y, new_h, *new_c = map(internals.host_allocator, results)
    addresses_of = _addresses()
    in_dispatch_mode, in_forward_mode = internals.in_dispatch_mode, internals.in_forward_mode

    def repeat(module: Any, index: int, x: Any, states: Sequence[Any], seq_axis: int) -> Any:
        """`y` and the list of final states, or None for a call that differs."""
        attributes = module.__dict__
        if index != own_index or seq_axis != own_axis or _settings(attributes) != settings:
            return None
        # `suits` notices autocast, `torch.func` and the tracer of TorchScript.
        if (weights := held_in(attributes)) is None or in_dispatch_mode() or in_forward_mode():
            return None
        if not absent:
            if getattr(states[0], "is_nested", True) or getattr(states[-1], "is_nested", True):
                return None
            given = (*states, *weights)
        elif states[0] is None and states[-1] is None:
            # The kernel reads no state that is absent, so any address will do.
            given, states = weights, (x,) * absent
        else:
            return None
        if getattr(x, "is_nested", True) or not suits(x, *given) or (requires_grad and torch.is_grad_enabled()):
            return None
        y, finals = new_y(), [new_h(), new_c[0]()] if new_c else [new_h()]
        if (addresses := addresses_of(x, y, *states, *finals, *weights)) is None:
            return None
        launch(_threads(), None, None, addresses)
        return y, finals

    return repeat
