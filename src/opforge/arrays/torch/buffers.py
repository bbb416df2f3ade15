"""Tensors as NumPy arrays and back, sharing memory."""

import functools
from typing import Any

import numpy as np
import torch

from opforge.arrays.places import not_on_host
from opforge.arrays.torch import internals, modes
from opforge.core import dtypes
from opforge.core.dtypes import DType
from opforge.core.errors import DTypeError, TracingError
from opforge.core.types import Array, Tensor, TensorType

_NAMES: dict[torch.dtype, str] = {getattr(torch, name): name for name in dtypes.ALL}


def dtype_of(x: Tensor) -> DType:
    return numpy_dtype(x.dtype)


def numpy_dtype(dtype: torch.dtype) -> DType:
    if dtype not in _found:
        _found[dtype] = dtypes.as_dtype(_NAMES.get(dtype, str(dtype)))
    return _found[dtype]


# Filled on use, because bfloat16 costs an import.
_found: dict[torch.dtype, DType] = {}


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtypes.name_of(dtype))
    return found


def type_of(x: torch.Tensor) -> TensorType:
    if x.is_nested or x.layout != torch.strided:
        raise DTypeError(f"tensors must be dense, got a {'nested' if x.is_nested else x.layout} tensor")
    return TensorType(dtype_of(x), x.shape)


def device_of(like: Tensor) -> torch.device:
    """The device of a tensor. A symbolic size, which may stand in for one, belongs to the host."""
    return like.device if isinstance(like, torch.Tensor) else torch.device("cpu")


def constant(data: Array, like: Tensor) -> torch.Tensor:
    """A copy of `data` on the device of `like`."""
    dtype, device = torch_dtype(dtypes.as_dtype(data.dtype)), device_of(like)
    if data.ndim == 0 and dtype != torch.uint64:
        # A fill needs no transfer, and is a plain number to a compiler.
        return torch.full((), data.item(), dtype=dtype, device=device)
    wide = np.float32 if dtype == torch.bfloat16 else data.dtype.newbyteorder("=")
    return torch.from_numpy(np.array(data, wide, order="C")).to(device, dtype)


def host_tensor(x: Tensor) -> torch.Tensor:
    """A copy of an array, or a symbolic size, as a CPU tensor."""
    return constant(x, None) if isinstance(x, np.ndarray) else torch.full((), x, dtype=torch.int64, device="cpu")


def is_traced(x: torch.Tensor) -> bool:
    return modes.readable(x) is None or internals.jit_state() is not None


def to_host(x: Tensor) -> Array:
    if not isinstance(x, torch.Tensor):
        raise TracingError(f"the size {x} is symbolic, so it cannot be used as data")
    data = modes.readable(x)
    if data is None:
        raise TracingError("this needs the values of a tensor that is being traced or batched, or has none")
    if not data.is_cpu:
        raise not_on_host("a tensor", x.device)
    type_of(data)
    # Under a transform or a tracer, even a plain tensor would be wrapped by the calls that take the view.
    with internals.without_functorch(), internals.without_dispatch():
        return view_of(data)


class _Memory:
    """What NumPy makes an array from. The array keeps it, and so the tensor, alive."""

    __slots__ = ("__array_interface__", "tensor")
    __array_interface__: dict[str, Any]
    tensor: torch.Tensor


@functools.cache
def _type_string(dtype: torch.dtype) -> str:
    return numpy_dtype(dtype).str


def view_of(x: torch.Tensor) -> Array:
    """A plain CPU tensor as an array, for the length of a call. Only a lazily conjugated or negated one is copied.

    `Tensor.numpy` would forbid resizing the storage for good, which is how FSDP frees weights.
    """
    if x.is_conj() or x.is_neg():
        x = x.detach().resolve_conj().resolve_neg()
    if x.dtype is torch.bfloat16:
        return view_of(x.detach().view(torch.int16)).view(dtype_of(x))
    typestr, address = _type_string(x.dtype), x.data_ptr()
    if not address:
        # It is empty, or autograd's stand-in for zeros.
        return x.detach().clone().numpy()
    strides = None if x.is_contiguous() else tuple([stride * x.itemsize for stride in x.stride()])
    memory = _Memory()
    memory.tensor = x
    memory.__array_interface__ = {
        "version": 3,
        "data": (address, False),
        "shape": x.shape,
        "strides": strides,
        "typestr": typestr,
    }
    return np.asarray(memory)


def adopt(array: Array) -> torch.Tensor:
    """A result of ours as a tensor, copied only where PyTorch cannot describe its memory."""
    if not array.flags.carray:
        array = np.array(array, order="C")
    if array.itemsize == 2 and dtypes.name_of(array.dtype) == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
