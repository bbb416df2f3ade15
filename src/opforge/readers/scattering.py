"""Storing updates at coordinates that may repeat, where those for one place are combined in their order."""

from collections.abc import Callable
from typing import Any, TypeAlias

from opforge import ops
from opforge.core import dims
from opforge.core.errors import ModelError
from opforge.core.types import Tensor, known_shape
from opforge.ops.gathering import SCATTER_ND, flatten_coordinates
from opforge.ops.reshape import with_shape

Combine: TypeAlias = Callable[[Tensor, Tensor], Tensor]


def scatter_combined(
    x: Tensor, indices: Tensor, updates: Tensor, combine: Combine | None, include_self: bool = True
) -> Tensor:
    """As `scatter_nd`, but a place gets `combine` of its updates, and of its old value with `include_self`.

    `combine` is associative. Without one, a place gets its last update.
    """
    SCATTER_ND.output_types([x.type, indices.type, updates.type], {})
    *points, depth = known_shape("indices", indices)
    if not isinstance(depth, int):
        raise ModelError(f"the last size of indices must be known, got {indices.type}")
    count, rest = dims.product(points), known_shape("data", x)[depth:]
    indices, updates = with_shape(indices, (count, depth)), with_shape(updates, (count, *rest))
    # In this order the updates of a place are a run of neighbours.
    places, order = ops.top_k(flatten_coordinates(x, indices)[1], count, largest=False)
    indices, updates = ops.gather(indices, order), ops.gather(updates, order)
    first, last = _ends_of_runs(places)
    totals = ops.gather(updates if combine is None else _running(combine, updates, first), last)
    if combine is not None and include_self:
        totals = combine(ops.gather_nd(x, indices), totals)
    # All updates of a place are now the same, so it does not matter which one a backend stores.
    return ops.scatter_nd(x, indices, totals)


def _ends_of_runs(places: Tensor) -> tuple[Tensor, Tensor]:
    """For each element, the positions of the first and the last of the equal elements around it."""
    before = ops.gather(places, ops.maximum(ops.arange(places.shape[0], like=places) - 1, 0))
    runs = ops.cumulative_sum(ops.astype(places != before, "int64"), 0)
    lengths = ops.scatter_add(ops.zeros_like(runs), runs, ops.ones_like(runs))
    ends = ops.cumulative_sum(lengths, 0)
    return ops.gather(ends - lengths, runs), ops.gather(ends - 1, runs)


def _running(combine: Combine, x: Tensor, first: Tensor) -> Tensor:
    """Each element combined with those before it in its run. Every round doubles how many that covers."""
    positions = ops.arange(x.shape[0], like=x)
    depths = positions - first

    def double(carry: Any) -> Any:
        x, reach = carry
        joined = combine(ops.gather(x, ops.maximum(positions - reach, 0)), x)
        return ops.where(ops.expand_dims(depths >= reach, range(1, x.ndim)), joined, x), reach * 2

    return ops.while_loop(lambda carry: ops.any(depths >= carry[1]), double, (x, 1))[0]
