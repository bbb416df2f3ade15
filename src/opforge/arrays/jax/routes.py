"""Choosing how an operator that is not a plain primitive runs: on the host, or as JAX's own operations."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from opforge.arrays.jax import devices
from opforge.arrays.jax.native import TABLE
from opforge.arrays.places import Place, find_lengths, host_only
from opforge.arrays.primitives import find_primitive
from opforge.core import first_use, plans
from opforge.core.dispatch import apply
from opforge.core.errors import TracingError
from opforge.core.kinds import type_of
from opforge.core.operator import Attrs, Operator, exact_key
from opforge.core.types import Array, Tensor, TensorType
from opforge.ops.cross import CROSS
from opforge.ops.lengths import clamp
from opforge.ops.recurrent.layer import LayerOperator, has_role
from opforge.ops.reverse import REVERSE
from opforge.ops.reverse_sequence import REVERSE_SEQUENCE


class Threshold(NamedTuple):
    """The size of result, in bytes, from which the CPU kernel runs."""

    eager: float
    traced: float


# A kernel costs a call back into Python, and XLA cannot fuse it with its neighbours. The `jax_steps` benchmark times
# both routes. Other operators that have a kernel always use it.
KERNEL_FROM = {
    REVERSE: Threshold(math.inf, math.inf),
    REVERSE_SEQUENCE: Threshold(2**18, 2**20),
    CROSS: Threshold(2**20, 2**20),
}

Items = tuple[tuple[str, Any], ...]


class _ExactItems(Items):
    """Attributes that `jax.jit` does not take for others that are merely equal, such as 2 for 2.0."""

    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return bool(exact_key(self) == exact_key(other))


class Route(NamedTuple):
    run: Callable[..., Any]
    # Whether the gradient comes from the operator's rule. If not, JAX differentiates what `run` does.
    needs_rule: bool


def choose(
    op: Operator, inputs: Sequence[Tensor], attrs: Attrs, outputs: Sequence[TensorType], kernel: bool | None
) -> Route:
    traced = not all(map(devices.is_concrete, inputs))
    if kernel is None:
        kernel = op.kernel is not None and _wants_kernel(op, outputs[0], traced) and not devices.spread_out(inputs)
    if kernel and devices.on_cpu(inputs):
        # XLA needs every size beforehand, that of the reserve too.
        attrs = {**attrs, "padded": True} if has_role(op, "training") else attrs
        run = _on_host if traced or isinstance(op, LayerOperator) or op in KERNEL_FROM else _now_on_host
        return Route(functools.partial(run, op, _items(op, attrs)), needs_rule=True)
    # JAX keeps what a scan needs for its gradient. Our rule would run the scan again, having no reserve to read.
    needs_rule = not isinstance(op, LayerOperator) and (op.gradient is not None or op.decompose is None)
    # Another decomposition may read values or check lengths, which compiling it as a whole would hide.
    run = _compiled if isinstance(op, LayerOperator) or op in KERNEL_FROM else _composed
    return Route(functools.partial(run, op, _items(op, attrs)), needs_rule)


def _items(op: Operator, attrs: Attrs) -> Items:
    return tuple(attrs.items()) if op.built_in else _ExactItems(attrs.items())


def _wants_kernel(op: Operator, result: TensorType, traced: bool) -> bool:
    if has_role(op, "training") and (jax.debug_nans.value or jax.debug_infs.value):
        # JAX would inspect the reserve, whose unused part holds whatever was in memory.
        return False
    if op in KERNEL_FROM:
        return math.prod(map(int, result.shape or ())) * result.dtype.itemsize >= KERNEL_FROM[op][traced]
    return not traced or op.gradient is not None or op.decompose is None


def _composed(op: Operator, items: Items, *inputs: Tensor) -> Any:
    if isinstance(op, LayerOperator):
        return op.by_steps(*inputs, **dict(items))
    primitive = find_primitive(TABLE, op)
    if primitive is not None:
        return primitive(devices.place_of(*inputs), *inputs, **dict(items))
    result = NotImplemented if op.decompose is None else op.decompose(*inputs, **dict(items))
    if result is not NotImplemented:
        return result
    if not devices.on_cpu(inputs):
        raise host_only(op, " and ".join(sorted(set(map(devices.platform_of, inputs)))))
    return (_now_on_host if all(map(devices.is_concrete, inputs)) else _on_host)(op, items, *inputs)


_compiled = jax.jit(_composed, static_argnums=(0, 1))


def _now_on_host(op: Operator, items: Items, *inputs: Tensor) -> Any:
    """With no compilation in between, errors keep their type and sizes may depend on the data."""
    place = devices.place_of(*inputs)
    return op.pack([place.constant(y) for y in op.unpack(apply(op, [np.asarray(x) for x in inputs], dict(items)))])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_host(op: Operator, items: Items, *inputs: Tensor) -> Any:
    """The kernel or the reference, called by XLA on its own buffers."""
    attrs, place, operands = dict(items), devices.place_of(), list(inputs)
    types = op.output_types([type_of(x) for x in inputs], attrs)
    if not all(t.shape is not None and all(isinstance(size, int) for size in t.shape) for t in types):
        raise TracingError(f"{op.label}: JAX cannot trace it, because its sizes depend on the data: {list(types)}")
    if (use := find_lengths(op, inputs, attrs)) is not None:
        position, steps = use
        operands[position] = clamp(inputs[position], steps=steps, owner=op.label).astype(inputs[position].dtype)
    write = _writer(op, attrs, place, all(place.stored(t.dtype) == t.dtype for t in types))

    def callback(context: Any, outputs: Sequence[Any], *buffers: Any) -> None:
        write([np.asarray(buffer) for buffer in buffers], [np.asarray(buffer) for buffer in outputs])

    results = [jax.ShapeDtypeStruct(t.shape, place.stored(t.dtype)) for t in types]  # type: ignore[no-untyped-call]
    return op.pack(buffer_callback(callback, results, vmap_method="sequential")(*operands))


def _writer(op: Operator, attrs: Attrs, place: Place, same_dtypes: bool) -> Callable[[list[Array], list[Array]], Any]:
    """A function that stores the results for some inputs in given arrays, directly where a kernel can."""
    if isinstance(op, LayerOperator):
        run_into = first_use.module("opforge.kernels.cpu.recurrent").run_into
        return lambda inputs, outputs: run_into(op, inputs, attrs, outputs)
    if same_dtypes and not op.multiple:
        return lambda inputs, outputs: plans.run_into(op, inputs, attrs, outputs[0])

    def copy(inputs: list[Array], outputs: list[Array]) -> None:
        for out, result in zip(outputs, op.unpack(apply(op, inputs, attrs)), strict=True):
            np.copyto(out, place.fitted(result))

    return copy
