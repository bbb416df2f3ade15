"""Our branches and loops as JAX's own, which it differentiates and batches by itself."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from opforge.arrays.jax.meshes import varying_alike
from opforge.arrays.places import Place
from opforge.arrays.primitives import PRIMITIVES, Primitive
from opforge.core.errors import ShapeError
from opforge.core.graph import Graph
from opforge.core.replay import replay
from opforge.core.types import Tensor
from opforge.ops.control import branch_operands
from opforge.ops.loops import scan_operands, while_operands

# A number of rows that no other axis is likely to have.
_ROWS = 104_729
# Primitives that work along an axis and keep it, and the parameter that names it.
_ALONG = {"sort": "dimension", "rev": "dimensions"}
_ALONG |= dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis")


def _run(graph: Graph, *inputs: Tensor) -> tuple[Tensor, ...]:
    return tuple(map(jnp.asarray, replay(graph, inputs)))


def _branch(graph: Graph, own: Sequence[Tensor], operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return _varying_as(_run(graph, *own), operands)


def _cond(place: Place, predicate: Tensor, *operands: Tensor, if_true: Graph, if_false: Graph) -> Any:
    if not isinstance(predicate, jax.core.Tracer):
        return PRIMITIVES["cond"](place, predicate, *operands, if_true=if_true, if_false=if_false)
    pairs = zip((if_true, if_false), branch_operands(operands, if_true), strict=True)
    branches = [functools.partial(_branch, graph, own, (predicate, *operands)) for graph, own in pairs]
    first, second = ([y.shape for y in jax.eval_shape(branch)] for branch in branches)
    if first != second:
        raise ShapeError(f"cond: JAX traces only branches that return the same shapes, got {first} and {second}")
    return lax.cond(predicate.reshape(()), *branches)


def _scan(place: Place, *operands: Tensor, body: Graph, carries: int, sequences: int, reverse: bool) -> Any:
    carried, xs, closed = scan_operands(operands, carries, sequences)

    def step(carried: Sequence[Tensor], slices: Sequence[Tensor]) -> tuple[Any, Any]:
        results = _run(body, *carried, *slices, *closed)
        return results[:carries], results[carries:]

    carried, ys = scan(step, carried, xs, reverse, closed)
    return *carried, *ys


def scan(
    step: Any,
    carried: Sequence[Tensor],
    xs: Sequence[Tensor],
    reverse: bool,
    closed: Sequence[Tensor],
    run: Any = lax.scan,
) -> Any:
    """`lax.scan`, or `run` in its place, of a function of flat arrays that also reads `closed`."""
    operands = (*carried, *xs, *closed)

    def alike(carried: Sequence[Tensor], slices: Sequence[Tensor]) -> tuple[Any, Any]:
        carried, ys = step(carried, slices)
        return _varying_as(carried, operands), ys

    return run(alike, _varying_as(carried, operands), tuple(xs), reverse=reverse)


def is_staging() -> bool:
    """Whether JAX is building a program, as under `jit`. A new array is a tracer just then."""
    return isinstance(jnp.zeros(()), jax.core.Tracer)


def works_across_rows(function: Any, arrays: Sequence[Tensor]) -> bool:
    """Whether the function of these arrays drops their first axis or works along it, as a batch statistic does."""

    def has_rows(variables: Any) -> bool:
        return any(_ROWS in getattr(variable.aval, "shape", ()) for variable in variables)

    def crosses(equation: Any) -> bool:
        if not has_rows(equation.invars):
            return False
        axes = np.atleast_1d(equation.params[_ALONG[name]]) if (name := equation.primitive.name) in _ALONG else ()
        is_along = any(equation.invars[0].aval.shape[axis] == _ROWS for axis in axes)
        return is_along or not has_rows(equation.outvars)

    def drops_rows(jaxpr: Any) -> bool:
        inner = [getattr(part, "jaxpr", part) for equation in jaxpr.eqns for part in equation.params.values()]
        return any(map(crosses, jaxpr.eqns)) or any(drops_rows(part) for part in inner if hasattr(part, "eqns"))

    try:
        traced = jax.make_jaxpr(function)(*[jax.ShapeDtypeStruct((_ROWS, *x.shape[1:]), x.dtype) for x in arrays])
    except (TypeError, ValueError):
        # It reads an array with an entry for each row, and so takes no other number of rows.
        return False
    return drops_rows(traced.jaxpr)


def _while_loop(place: Place, *operands: Tensor, condition: Graph, body: Graph) -> Any:
    carried, for_condition, for_body = while_operands(operands, condition, body)
    return lax.while_loop(
        lambda carried: _run(condition, *carried, *for_condition)[0].reshape(()),
        lambda carried: _varying_as(_run(body, *carried, *for_body), operands),
        _varying_as(carried, operands),
    )


def _varying_as(arrays: Sequence[Tensor], operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Under `shard_map` a carry's two ends, or two branches, must vary over the same mesh axes."""
    return tuple(varying_alike(arrays, operands))


CONTROL: dict[str, Primitive] = {"cond": _cond, "scan": _scan, "while_loop": _while_loop}
