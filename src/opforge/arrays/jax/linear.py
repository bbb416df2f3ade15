"""A primitive for a linear map that is given in both directions.

`jax.custom_vjp` rules out forward mode, and `jax.custom_jvp` has JAX derive the backward pass. A tangent computed by
this primitive has both: forward mode runs `push`, and reverse mode transposes it into `pull`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

from opforge.core.types import Tensor

Tensors = Sequence[Tensor]


@dataclass(frozen=True, eq=False)
class LinearMap:
    """`push(saved, tangents)` gives the outputs' tangents, and `pull(saved, cotangents)` the inputs' cotangents."""

    name: str
    push: Callable[[Tensors, Tensors], Tensors]
    pull: Callable[[Tensors, Tensors], Tensors]
    # JAX's types of what `push` returns.
    results: Sequence[Any]
    # Whether `pull` takes None for a cotangent that is known to be 0.
    takes_none: bool = False

    def __call__(self, saved: Tensors, tangents: Tensors) -> Tensors:
        results: Tensors = _primitive.bind(*saved, *tangents, map=self, saved=len(saved))
        return results

    def __repr__(self) -> str:
        return self.name


def partial_jvp(function: Callable[..., Tensors], primals: Tensors, tangents: Sequence[Tensor | None]) -> Any:
    """`jax.jvp`, where a tangent of None holds its input still."""
    moving = [position for position, tangent in enumerate(tangents) if tangent is not None]

    def of_moving(*arrays: Tensor) -> list[Tensor]:
        moved = dict(zip(moving, arrays, strict=True))
        return list(function(*[moved.get(position, x) for position, x in enumerate(primals)]))

    return jax.jvp(of_moving, [primals[position] for position in moving], [tangents[position] for position in moving])


def partial_vjp(
    function: Callable[..., Tensors], operands: Tensors, moving: Sequence[bool], given: Sequence[bool]
) -> Any:
    """The pullback from the `given` results to the `moving` operands, and all results."""

    def of_moving(*arrays: Tensor) -> Any:
        results = list(function(*replaced(operands, moving, arrays)))
        return picked(results, given), results

    return jax.vjp(of_moving, *picked(operands, moving), has_aux=True)[1:]


def picked(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def replaced(items: Sequence[Any], flags: Sequence[bool], others: Sequence[Any]) -> list[Any]:
    rest = iter(others)
    return [next(rest) if flag else item for item, flag in zip(items, flags, strict=True)]


def without_zeros(tangents: Sequence[Any]) -> list[Tensor | None]:
    """None for each tangent that is known to be 0, as that of an integer is."""
    zeros = (ad.Zero, jax.custom_derivatives.SymbolicZero)
    return [None if isinstance(t, zeros) or jax.typeof(t).dtype == jax.dtypes.float0 else t for t in tangents]


def _push(*operands: Tensor, map: LinearMap, saved: int) -> list[Tensor]:
    arrays = [jnp.asarray(x) for x in operands]
    return list(map.push(arrays[:saved], arrays[saved:]))


def _transpose(cotangents: Sequence[Any], *operands: Any, map: LinearMap, saved: int) -> list[Tensor | None]:
    if all(isinstance(g, ad.Zero) for g in cotangents):
        return [None] * len(operands)
    seeds = [
        None if map.takes_none and isinstance(g, ad.Zero) else jnp.asarray(ad.instantiate_zeros(g)) for g in cotangents
    ]
    parts = map.pull([jnp.asarray(x) for x in operands[:saved]], seeds)
    pairs = zip(parts, operands[saved:], strict=True)
    return [*[None] * saved, *[part if ad.is_undefined_primal(x) else None for part, x in pairs]]


def _jvp(primals: Tensors, tangents: Sequence[Any], **params: Any) -> Any:
    return partial_jvp(lambda *operands: _push(*operands, **params), primals, without_zeros(tangents))


def _batch(operands: Tensors, axes: Sequence[int | None], *, map: LinearMap, saved: int) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    # A shared tangent is repeated, so that JAX sums its cotangents.
    tangents = [batching.bdim_at_front(x, axis, size) for x, axis in zip(operands[saved:], axes[saved:], strict=True)]

    def mapped(function: Callable[[Tensors, Tensors], Tensors]) -> Callable[[Tensors, Tensors], Tensors]:
        return jax.vmap(function, (list(axes[:saved]), 0))

    results = [unmapped_aval(size, 0, aval) for aval in map.results]
    batched = LinearMap(map.name, mapped(map.push), mapped(map.pull), results, map.takes_none)
    return batched(operands[:saved], tangents), [0] * len(results)


_primitive = Primitive("opforge_tangent")
_primitive.multiple_results = True
_primitive.def_impl(_push)
_primitive.def_abstract_eval(lambda *avals, map, saved: list(map.results))
mlir.register_lowering(_primitive, mlir.lower_fun(_push))
ad.primitive_transposes[_primitive] = _transpose
ad.primitive_jvps[_primitive] = _jvp
batching.primitive_batchers[_primitive] = _batch
