"""Operators as PyTorch's own calls, which it differentiates, batches and compiles by itself.

Each entry is given inputs that inference has accepted, and `result`, the type of the first output.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opforge.arrays.torch import windows
from opforge.arrays.torch.buffers import torch_dtype
from opforge.arrays.torch.modes import widened
from opforge.core.operator import Attrs, Operator, Trait
from opforge.ops.cross import CROSS
from opforge.ops.loops import loop_by_replay, scan_by_replay, while_by_replay
from opforge.ops.random import RANDOM_NORMAL, RANDOM_UNIFORM
from opforge.ops.slicing import slice_span

Axes = tuple[int, ...] | None

# PyTorch stores these but computes little with them. int64 has the same bits, modulo their width.
_WIDE_UNSIGNED = frozenset({torch.uint16, torch.uint32, torch.uint64})
_VIEWS = frozenset({"reshape", "expand_dims", "squeeze", "transpose", "broadcast_to", "split", "astype", "identity"})


def covers(op: Operator) -> bool:
    return op.key in TABLE


def run(op: Operator, tensors: Sequence[Tensor], attrs: Attrs, result: Any, device: torch.device) -> Any:
    """The operator's result, or NotImplemented where PyTorch has no faithful call for it."""
    function = TABLE[op.name]
    if not tensors:
        return function(result=result, device=device, **attrs)
    unsigned = [x.dtype for x in tensors if x.dtype in _WIDE_UNSIGNED]
    if not unsigned or op.name in _VIEWS or op.multiple:
        return function(*tensors, result=result, **attrs)
    if torch.uint64 in unsigned and Trait.READS_SIGN in op.traits:
        return NotImplemented
    signed = [x.to(torch.int64) if x.dtype in _WIDE_UNSIGNED else x for x in tensors]
    return function(*signed, result=result, **attrs).to(torch_dtype(result.dtype))


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *tensors, result: function(*tensors)


def _dividing(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """An integer divided by 0 gives 0, as in NumPy, where PyTorch raises or gives what the device does."""

    def divide(a: Tensor, b: Tensor, result: Any) -> Tensor:
        if a.is_floating_point():
            return function(a, b)
        return torch.where(b == 0, 0, function(a, torch.where(b == 0, 1, b)))

    return divide


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode="floor")


def _sign(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x.detach(), x.sign()) if x.is_floating_point() else x.sign()


def _astype(x: Tensor, result: Any, dtype: Any) -> Tensor:
    target = torch_dtype(dtype)
    if x.is_complex() and not target.is_complex:
        x = x != 0 if target == torch.bool else x.real
    return x.to(target, copy=True)


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _reshape(x: Tensor, result: Any, **attrs: Any) -> Tensor:
    return x.reshape(result.shape)


def _expand_dims(x: Tensor, result: Any, axes: tuple[int, ...]) -> Tensor:
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(x: Tensor, result: Any, axes: Axes, keepdims: bool) -> Tensor:
        axes = tuple(range(x.ndim)) if axes is None else axes
        # To PyTorch, no axes means all of them.
        return reduce(x, axes, keepdims) if axes else _copy(x)

    return function


def _prod(x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    product = x.float() if x.dtype in (torch.float16, torch.bfloat16) else x
    for axis in sorted((axis % x.ndim for axis in axes), reverse=True):
        product = product.prod(axis, keepdims)
    return product.to(x.dtype)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.is_cpu or a.is_floating_point() or a.is_complex():
        return a @ b
    # Accelerators have no integer matrix product.
    if a.ndim == 1 or b.ndim == 1:
        return (a * b).sum(-1, dtype=a.dtype) if b.ndim == 1 else (a[:, None] * b).sum(-2, dtype=a.dtype)
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2, dtype=a.dtype)


def _top_k(x: Tensor, result: Any, k: Any, axis: int, largest: bool) -> tuple[Tensor, ...]:
    """`torch.topk` breaks ties in any way."""
    ordered = torch.sort(x, dim=axis, descending=largest, stable=True)
    return tuple([part if k is None else part.narrow(axis, 0, k).contiguous() for part in ordered])


def _random(op: Operator, draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Without a seed, PyTorch's own generator. With one, the numbers that NumPy arrays would get."""

    def function(like: Tensor, result: Any, shape: Any, dtype: Any, seed: int | None) -> Tensor:
        if seed is None:
            return draw(shape, dtype=torch_dtype(dtype), device=like.device)
        return torch.tensor(op.reference(like, shape=shape, dtype=dtype, seed=seed), device=like.device)

    return function


def _cross(a: Tensor, b: Tensor, result: Any, axis: int | None) -> Any:
    """The decomposition, listed here for the unsigned types. PyTorch's own call loses accuracy in half precision."""
    assert CROSS.decompose is not None
    return CROSS.decompose(a, b, axis=axis)


def _slice(x: Tensor, result: Any, start: Any, stop: Any, step: int, axis: int) -> Tensor:
    if step > 0:
        # PyTorch's bounds are 64 bits wide, and so are its strides.
        start, stop = (max(-(2**62), min(n, 2**62)) if type(n) is int else n for n in (start, stop))
        view: Tensor = torch.ops.aten.slice(x, axis, start, stop, min(step, 2**31))
        return view
    span: tuple[Any, Any] = slice_span(x.shape[axis], start, stop, step)
    first, count = span
    return x.index_select(axis, torch.arange(count, device=x.device) * step + first)


def _pad(x: Tensor, value: Tensor, result: Any, widths: Sequence[Sequence[int]]) -> Tensor:
    flat = windows.last_axis_first(widths)
    inside = functional.pad(torch.ones_like(x, dtype=torch.bool), flat)
    return torch.where(inside, functional.pad(x, flat), value)


def _positions(indices: Tensor, size: int) -> Tensor:
    flat = indices.reshape(-1).long()
    # Not `where`: in an exported file, OpenVINO would select through float32 and round large positions.
    return flat + (flat < 0).long() * size


def _take(x: Tensor, indices: Tensor, result: Any, axis: int) -> Tensor:
    return x.index_select(axis, _positions(indices, x.shape[axis])).reshape(result.shape)


def _scatter_add(x: Tensor, indices: Tensor, updates: Tensor, result: Any, axis: int) -> Tensor:
    axis %= x.ndim
    slices = updates.reshape(*x.shape[:axis], math.prod(indices.shape), *x.shape[axis + 1 :])
    # A bfloat16 total of ones would stop growing at 256.
    return widened(x).index_add(axis, _positions(indices, x.shape[axis]), widened(slices)).to(x.dtype)


def _coordinates(indices: Tensor) -> tuple[Tensor, ...]:
    """A vector of positions for each indexed axis."""
    return indices.reshape(math.prod(indices.shape[:-1]), indices.shape[-1]).long().unbind(1)


def _scattering_nd(accumulate: bool) -> Callable[..., Tensor]:
    def scatter(x: Tensor, indices: Tensor, updates: Tensor, result: Any) -> Tensor:
        slices = updates.reshape(math.prod(indices.shape[:-1]), *x.shape[indices.shape[-1] :])
        if accumulate:
            return widened(x).index_put(_coordinates(indices), widened(slices), True).to(x.dtype)
        return x.index_put(_coordinates(indices), slices)

    return scatter


def _from_dims(result: Any, device: torch.device, sizes: Sequence[Any], shape: Any, dtype: Any) -> Tensor:
    # `torch.tensor` would fix a symbolic size at its present value.
    entries = [torch.full((), size, dtype=torch.int64, device=device) for size in sizes]
    vector = torch.stack(entries) if entries else torch.empty(0, dtype=torch.int64, device=device)
    return vector.reshape(shape).to(torch_dtype(dtype))


_SAME_NAME = (
    "add subtract multiply divide pow maximum minimum negative abs floor ceil round exp log sqrt sin cos tanh erf "
    "sigmoid relu less less_equal greater greater_equal not_equal logical_and logical_or logical_xor logical_not "
    "isnan where acos acosh asin asinh atan atan2 atanh cosh expm1 log1p log2 log10 sinh tan bitwise_and bitwise_or "
    "bitwise_xor"
)

TABLE: dict[str, Callable[..., Any]] = {
    **{name: _plain(getattr(torch, name)) for name in _SAME_NAME.split()},
    "equal": _plain(torch.eq),
    "sign": _plain(_sign),
    "floor_divide": _dividing(_floor_divide),
    "remainder": _dividing(torch.remainder),
    "silu": _plain(functional.silu),
    "gelu": _plain(functional.gelu),
    "gelu_tanh": _plain(lambda x: functional.gelu(x, approximate="tanh")),
    "leaky_relu": lambda x, result, slope: functional.leaky_relu(x, slope),
    "mish": _plain(functional.mish),
    "bitwise_invert": _plain(torch.bitwise_not),
    "hard_swish": _plain(functional.hardswish),
    "softplus": _plain(lambda x: functional.softplus(x, threshold=40)),
    "softmax": lambda x, result, axis: x.softmax(axis),
    "log_softmax": lambda x, result, axis: x.log_softmax(axis),
    "matmul": _plain(_matmul),
    "astype": _astype,
    "identity": _plain(_copy),
    "stop_gradient": _plain(lambda x: _copy(x.detach())),
    "reverse": lambda x, result, axes: x.flip(axes).contiguous(),
    "cross": _cross,
    "reshape": _reshape,
    "expand_dims": _expand_dims,
    "squeeze": lambda x, result, axes: x.squeeze(axes),
    "transpose": lambda x, result, axes: x.permute(axes),
    "broadcast_to": lambda x, result, shape: x.expand(shape),
    "concat": lambda *tensors, result, axis: torch.cat(tensors, axis),
    "split": lambda x, result, sizes, axis: tuple(x.split(list(sizes), axis)),
    "slice": _slice,
    "pad": _pad,
    "take": _take,
    "scatter_add": _scatter_add,
    "gather_nd": lambda x, indices, result: x[_coordinates(indices)].reshape(result.shape),
    "scatter_add_nd": _scattering_nd(accumulate=True),
    "scatter_nd": _scattering_nd(accumulate=False),
    "full": lambda value, result, shape: _copy(value.expand(shape)),
    "fill_like": lambda x, value, result: _copy(value.expand(x.shape)),
    "conv": windows.conv,
    "conv_transpose": windows.conv_transpose,
    "max_pool": windows.max_pool,
    "avg_pool": windows.avg_pool,
    "layer_norm": lambda x, result, axis, epsilon: functional.layer_norm(x, x.shape[axis:], eps=epsilon),
    "sum": _reduction(lambda x, axes, keepdims: x.sum(axes, keepdims, dtype=x.dtype)),
    "mean": _reduction(torch.mean),
    "max": _reduction(torch.amax),
    "min": _reduction(torch.amin),
    "prod": _reduction(_prod),
    "argmax": lambda x, result, axes, keepdims: x.argmax(axes[0], keepdims),
    "argmin": lambda x, result, axes, keepdims: x.argmin(axes[0], keepdims),
    "random_uniform": _random(RANDOM_UNIFORM, torch.rand),
    "random_normal": _random(RANDOM_NORMAL, torch.randn),
    "top_k": _top_k,
    "nonzero": lambda x, result: torch.nonzero(x).T.contiguous(),
    "cumulative_sum": lambda x, result, axis: x.cumsum(axis, dtype=x.dtype),
    "arange": lambda result, device, count: torch.arange(count, device=device),
    "from_dims": _from_dims,
    "loop": lambda *operands, result, **attrs: loop_by_replay(*operands, **attrs),
    "scan": lambda *operands, result, **attrs: scan_by_replay(*operands, **attrs),
    "while_loop": lambda *operands, result, **attrs: while_by_replay(*operands, **attrs),
}
