"""Operators on PyTorch tensors. `routes` chooses how a call runs; the other modules are the ways it can."""

from opforge.arrays.torch.buffers import constant, dtype_of, is_traced, to_host
from opforge.arrays.torch.calls import call, call_into, has_half_products
from opforge.arrays.torch.internals import count_writes
from opforge.arrays.torch.modes import hides_values, uncounted, unseen_by_jit
from opforge.arrays.torch.torchscript.sizes import as_size

HAS_CONTROL_FLOW = False

__all__ = [
    "HAS_CONTROL_FLOW",
    "as_size",
    "call",
    "call_into",
    "constant",
    "count_writes",
    "dtype_of",
    "has_half_products",
    "hides_values",
    "is_traced",
    "to_host",
    "uncounted",
    "unseen_by_jit",
]
