"""Reading an image at positions that are themselves data."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from opforge import ops
from opforge.core import dims, dtypes
from opforge.core.conditions import require_at_least, require_equal
from opforge.core.dispatch import apply
from opforge.core.errors import ArgumentError, DTypeError, ShapeError
from opforge.core.kinds import dtype_of
from opforge.core.operator import Operator, Sample, register
from opforge.core.types import Tensor, TensorType, require_rank
from opforge.ops.operands import widened_tensor
from opforge.ops.reshape import with_shape
from opforge.ops.resizing import MODES, Sampler, real_size
from opforge.ops.sampling import strided, values

PADDINGS = ("zeros", "border", "reflection")
# Where the neighbours of a position lie, from the element below it.
_OFFSETS = {"linear": (0, 1), "cubic": (-1, 0, 1, 2)}
# A result may read so many elements. Each takes nodes of its own.
_MOST_NEIGHBOURS = 256

# Along one axis: the positions of an element that is read, as whole floats, and its weight or None.
Neighbour = tuple[Tensor, Tensor | None]


def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str = "linear", padding: str = "zeros", align_corners: bool = False
) -> Tensor:
    """`x` [N, C, *spatial] read at each point of `grid` [N, *points, len(spatial)], to give [N, C, *points].

    As in ONNX and PyTorch, a point's coordinates start with the last axis, and run from -1 to 1: between the centres
    of the outer elements with `align_corners`, and else between their edges. `mode` is "nearest", "linear" or "cubic".
    Outside, `padding` reads "zeros", the "border", or the "reflection" of `x`. Interpolated integers are truncated.

    >>> import numpy as np
    >>> grid_sample(np.array([[[2.0, 4.0]]]), np.array([[[-1.0], [0.0], [0.5]]]))
    array([[[1., 3., 4.]]])
    """
    for name, choice, allowed in (("mode", mode, MODES), ("padding", padding, PADDINGS)):
        if not isinstance(choice, str) or choice not in allowed:
            raise ArgumentError(f"grid_sample: {name} must be one of {allowed}, got {choice!r}")
    return apply(GRID_SAMPLE, (x, grid), {"mode": mode, "padding": padding, "align_corners": bool(align_corners)})


def _infer(x: TensorType, grid: TensorType, *, mode: str, padding: str, align_corners: bool) -> TensorType:
    dtypes.require_dtype("grid", grid.dtype, dtypes.FLOAT)
    if mode != "nearest":
        dtypes.require_dtype(f"x, for mode={mode!r},", x.dtype, dtypes.REAL)
    shape = grid.shape if x.shape is None else x.shape
    if shape is None:
        return TensorType(x.dtype, None)
    if len(shape) < 3:
        raise ShapeError(f"x and grid must have rank 3 or more, got rank {len(shape)}")
    rows, channels, *spatial = require_rank("x", x, len(shape))
    count, *points, coordinates = require_rank("grid", grid, len(shape))
    require_equal(coordinates, len(spatial), f"the last size of grid must be {len(spatial)}, one for each axis")
    if len(_OFFSETS.get(mode, "1")) ** len(spatial) > _MOST_NEIGHBOURS:
        raise ShapeError(f"mode={mode!r} would read over {_MOST_NEIGHBOURS} elements for each point at this rank")
    rows = require_equal(rows, count, lambda: f"x has {rows} rows, but grid has {count}")
    for size in spatial:
        require_at_least(size, 1, "an empty axis has nothing to sample")
    return TensorType(x.dtype, (rows, channels, *points))


def grid_positions(x: Tensor, grid: Tensor, align_corners: bool) -> list[Tensor]:
    """For each spatial axis of `x`, where the points lie along it, in elements."""
    spatial, positions = x.shape[2:], []
    for axis, size in enumerate(spatial):
        shifted = ops.add(ops.gather(widened_tensor(grid), len(spatial) - 1 - axis, -1), 1)
        count = real_size(size, shifted)
        positions.append(shifted / 2 * (count - 1) if align_corners else (shifted * count - 1) / 2)
    return positions


def brought_inside(positions: Tensor, size: Any, padding: str, align_corners: bool) -> Tensor:
    """The positions within an axis that stand for these, unless the padding is zeros."""
    if padding == "zeros":
        return positions
    last = real_size(size - 1, positions)
    if padding == "reflection":
        edge, span = (0, ops.maximum(last, 1)) if align_corners else (0.5, last + 1)
        shifted = positions + edge
        positions = ops.abs(shifted - ops.round(shifted / (span * 2)) * (span * 2)) - edge
    return ops.minimum(ops.maximum(positions, 0), last)


def weighted_sum(x: Tensor, neighbours: Sequence[Sequence[Neighbour]]) -> Tensor:
    """[N, C, *points], from the neighbours along each spatial axis. One outside its axis reads 0."""
    (rows, channels, *spatial), first = x.shape, neighbours[0][0][0]
    total = dims.product((rows, *spatial))
    table = with_shape(ops.moveaxis(x, 1, -1), (total, channels))
    table = ops.concat([table, ops.zeros((1, channels), dtype=dtype_of(x), like=table)])
    axes = [
        [(*_as_index(place, size), weight) for place, weight in own]
        for own, size in zip(neighbours, spatial, strict=True)
    ]
    row, result = ops.expand_dims(ops.arange(rows, like=first), range(1, first.ndim)), None
    for corner in itertools.product(*axes):
        flat, is_inside, share = row, None, None
        for size, (index, inside, weight) in zip(spatial, corner, strict=True):
            flat = ops.add(ops.multiply(flat, size), index)
            is_inside = inside if is_inside is None else ops.logical_and(is_inside, inside)
            share = weight if share is None else share * weight
        term = ops.gather(table, ops.where(is_inside, flat, total))
        term = term if share is None else term * ops.expand_dims(ops.astype(share, dtype_of(x)), -1)
        result = term if result is None else result + term
    return ops.moveaxis(result, -1, 1)


def _as_index(place: Tensor, size: Any) -> tuple[Tensor, Tensor]:
    """An index that is always safe, and whether it is the real one. That of NaN is not."""
    inside = ops.logical_and(place >= 0, place < real_size(size, place))
    return ops.astype(ops.where(inside, place, 0), "int64"), inside


def _decompose(x: Tensor, grid: Tensor, *, mode: str, padding: str, align_corners: bool) -> Tensor:
    if x.shape is None or grid.shape is None:
        return NotImplemented
    sampler, neighbours = Sampler(mode, "", cubic_a=-0.75, exclude_outside=False, antialias=False), []
    for size, positions in zip(x.shape[2:], grid_positions(x, grid, align_corners), strict=True):
        if padding != "reflection":
            # Further out nothing changes, and an infinite position would have NaN for its weights.
            positions = ops.minimum(ops.maximum(positions, -3), real_size(size + 2, positions))
        own: list[Neighbour] = [(ops.round(positions), None)]
        if mode != "nearest":
            below = ops.floor(positions)
            own = [(below + i, sampler.weights(_distance(positions - below, i))) for i in _OFFSETS[mode]]
        neighbours.append([(brought_inside(place, size, padding, align_corners), weight) for place, weight in own])
    return ops.astype(weighted_sum(sampler.widened(x), neighbours), dtype_of(x))


def _distance(fraction: Tensor, offset: int) -> Tensor:
    return fraction - offset if offset <= 0 else offset - fraction


def _samples() -> Iterator[Sample]:
    x, grid = values(2, 3, 4, 5), values(2, 3, 2, 2, seed=1, low=-1.5, high=1.5)
    yield Sample(strided(x), grid)
    yield Sample(x, grid, padding="border", align_corners=True)
    yield Sample(x, grid, padding="reflection")
    yield Sample(values(2, 1, 5), values(2, 4, 1), mode="cubic", padding="reflection", align_corners=True)
    yield Sample(values(2, 3, 4, 5, dtype="int32"), grid, mode="nearest")
    yield Sample(values(0, 3, 4, 5), values(0, 3, 2, 2))
    yield Sample(x, values(2, 3, 2, 3), error=ShapeError, match="last size of grid must be 2")
    yield Sample(x, values(1, 3, 2, 2), error=ShapeError, match="x has 2 rows")
    yield Sample(values(2, 3, 0, 5), grid, error=ShapeError, match="empty axis")
    yield Sample(x, values(2, 3, 2, 2, dtype="int32"), error=DTypeError, match="floating-point")
    yield Sample(x, grid, padding="wrap", error=ArgumentError, match="padding must be")


GRID_SAMPLE = register(
    Operator(
        "grid_sample",
        _infer,
        _decompose,
        inputs=("x", "grid"),
        decompose=_decompose,
        samples=_samples,
        function=grid_sample,
    )
)
