"""Lengths and resets, as masks in the body.

    h = f(h, x)
 -> given = where(reset, 0, h); new = f(where(real, given, h_first), where(real, x, x_first)); h = where(real, new, h)

A padded step still runs, and its result is dropped. A NaN made there would reach the weights' gradients all the same.
So it repeats its row's first real step, and a row with no steps repeats that of the longest row.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from opforge import ops
from opforge.compiler.analysis.axes import Place, shape_of
from opforge.compiler.analysis.independence import axis_at
from opforge.compiler.analysis.sweeps import Sweep, forward_sweep
from opforge.core import dims
from opforge.core.conditions import require_equal
from opforge.core.dims import Size
from opforge.core.errors import DTypeError, ShapeError
from opforge.core.graph import Value
from opforge.core.kinds import dtype_of
from opforge.core.replay import bind_sizes, replay
from opforge.core.types import Tensor, TensorType, format_shape
from opforge.ops.gathering import beside
from opforge.ops.lengths import bounded_lengths
from opforge.ops.loops import LoopBody
from opforge.ops.recurrent.stepping import select
from opforge.transforms.refusals import Unfusable

_MIXES_ROWS = Unfusable(
    "it works across the rows of the batch, so it must be given only those that have not ended",
    "compute each row by itself, or leave out lengths",
)


class Masked(NamedTuple):
    """`body` has the masks as its last sequences, and with lengths the first step's inputs as its last constants.

    `places` says where the rows lie in each sequence and constant that has them, by its position among the operands.
    """

    body: LoopBody
    source: LoopBody
    places: dict[int, Place]

    def operands(
        self, owner: str, given: Sequence[Tensor], axes: Sequence[int], reverse: bool, lengths: Tensor, resets: Tensor
    ) -> tuple[list[Tensor], list[int]]:
        source = self.source
        states, sequences, constants = source.grouped(given)
        xs = [ops.moveaxis(x, axis, 0) for x, axis in zip(sequences, axes, strict=False)]
        sizes = bind_sizes(
            source.graph, [x.shape for x in states] + [x.shape[1:] for x in xs] + [x.shape for x in constants]
        )
        like, steps, rows = xs[0], xs[0].shape[0], dims.substitute(_rows_of(source), sizes)
        masks, firsts = list[Tensor](), list[Tensor]()
        if lengths is not None:
            lengths = bounded_lengths(owner, lengths, steps, like)
            require_equal(lengths.shape[0], rows, f"{owner}: lengths has {lengths.shape[0]} entries for {rows} rows")
            masks.append(ops.less(ops.expand_dims(ops.arange(steps, like=like), 1), lengths))
        if resets is not None:
            resets = _checked_resets(owner, beside(resets, like), steps, rows)
            resets = ops.logical_and(resets, masks[0]) if masks else resets
            masks.append(ops.logical_not(ops.slice(ops.pad(resets, [(0, 1), (0, 0)]), 1, None) if reverse else resets))
        if lengths is not None:
            longest = ops.argmax(ops.pad(lengths, [(0, 1)]), 0)
            lenders = ops.where(ops.greater(lengths, 0), ops.arange(rows, like=like), longest)
            xs = [x for position, x in enumerate(xs, source.states) if position in self.places]
            firsts = [
                ops.stop_gradient(ops.take(x, lenders, 0)) for x in _first_inputs(states, xs, masks, lengths, reverse)
            ]
            constants = [
                _lent(x, lenders, lengths, self.places[position], sizes) if position in self.places else x
                for position, x in enumerate(constants, len(given) - len(constants))
            ]
        all_axes = [*axes[: source.sequences], *[0] * len(masks), *axes[source.sequences :]]
        return [*states, *sequences, *masks, *constants, *firsts], all_axes


@functools.lru_cache(maxsize=256)
def masked(body: LoopBody, has_lengths: bool, has_resets: bool) -> Masked:
    """Raises `Unfusable` where lengths meet a step that mixes rows. A sequence without rows is the same for all."""
    rows, places = _rows_of(body), dict[int, Place]()
    if has_lengths and rows == 1:
        slices = enumerate(body.grouped(body.graph.inputs)[1], body.states)
        places = {position: Place(0) for position, x in slices if shape_of(x)[:1] == (1,)}
    elif has_lengths and rows != 0:
        sweep, mask = forward_sweep(_with_masks(body, (), True, False), False, None), body.states + body.sequences
        operands = {port.position: port.value for port in sweep.ports if port.group == "operand"}
        if (axis := axis_at(sweep, operands[mask], 0)) is None or axis.sums:
            raise _MIXES_ROWS
        found = {i - (i > mask): axis.places[x] for i, x in operands.items() if x in axis.places and i != mask}
        places = {i: place for i, place in found.items() if body.states <= i < len(body.graph.inputs)}
        for position, x in [(i, x) for i, x in operands.items() if body.states <= i < mask]:
            if places[position] != Place(0) if position in places else _hides_rows(sweep, x, rows):
                raise _MIXES_ROWS
    own = [position - body.states for position in sorted(places) if position < body.states + body.sequences]
    return Masked(_with_masks(body, own, has_lengths, has_resets), body, places)


def _hides_rows(sweep: Sweep, x: Value, rows: Size) -> bool:
    """Whether a sequence may have rows although its first axis was not traced to them.

    A random key has none, even in a batch of two: it is two integers, read one by one.
    """
    is_key = shape_of(x) == (2,) and x.dtype.kind in "iu" and axis_at(sweep, x, 0) is None
    return shape_of(x)[:1] == (rows,) and not is_key


def _rows_of(body: LoopBody) -> Size:
    shapes = [shape_of(y) for y in body.graph.outputs]
    if not shapes or () in shapes or len({shape[0] for shape in shapes}) > 1:
        found = ", ".join(map(format_shape, shapes))
        raise Unfusable(f"its states and outputs, {found}, do not all start with the rows", "put the rows first")
    return shapes[0][0]


def _with_masks(body: LoopBody, padded: Sequence[int], has_lengths: bool, has_resets: bool) -> LoopBody:
    """`padded` are the positions of the sequences that have rows."""
    states, slices, constants = ([x.type for x in group] for group in body.grouped(body.graph.inputs))

    def step(before: Sequence[Tensor], xs: Sequence[Tensor], others: Sequence[Tensor]) -> Sequence[Tensor]:
        given = [select(xs[-1], state, None) for state in before] if has_resets else before
        if not has_lengths:
            return replay(body.graph, [*given, *xs[: len(slices)], *others])
        real, firsts = xs[len(slices)], iter(others[len(constants) :])
        given = [select(real, state, next(firsts)) for state in given]
        given += [select(real, x, next(firsts)) if i in padded else x for i, x in enumerate(xs[: len(slices)])]
        results = replay(body.graph, [*given, *others[: len(constants)]])
        return [select(real, new, old) for new, old in itertools.zip_longest(results, before)]

    masks = [TensorType(bool, (_rows_of(body),))] * (has_lengths + has_resets)
    firsts = [*states, *[slices[i] for i in padded]] if has_lengths else []
    return LoopBody.trace(step, states, [*slices, *masks], [*constants, *firsts])


def _first_inputs(
    states: Sequence[Tensor], xs: Sequence[Tensor], masks: Sequence[Tensor], lengths: Tensor, reverse: bool
) -> list[Tensor]:
    """What each row's first real step is given."""
    if reverse:
        is_first = ops.equal(ops.expand_dims(ops.arange(masks[0].shape[0], like=lengths), 1), ops.subtract(lengths, 1))
        return [*states, *[_only_step(is_first, x) for x in xs]]
    is_first, *goes_on = (ops.slice(mask, 0, 1) for mask in masks)
    given = [select(_only_step(is_first, goes_on[0]), x, None) if goes_on else x for x in states]
    return [*given, *[_only_step(is_first, ops.slice(x, 0, 1)) for x in xs]]


def _checked_resets(owner: str, resets: Tensor, steps: Size, rows: Size) -> Tensor:
    if dtype_of(resets).kind != "b":
        raise DTypeError(f"{owner}: resets must be bool, got {dtype_of(resets)}")
    problem = f"{owner}: resets must have an entry for each step and row, got {format_shape(resets.shape)}"
    if len(resets.shape) != 2:
        raise ShapeError(problem)
    for have, want in zip(resets.shape, (steps, rows), strict=True):
        require_equal(have, want, problem)
    return resets


def _only_step(is_chosen: Tensor, x: Tensor) -> Tensor:
    """Each row's chosen step, or zeros. It is found by a sum, since there may be no step to take."""
    chosen = select(is_chosen, x, None)
    return ops.any(chosen, 0) if dtype_of(x).kind == "b" else ops.sum(chosen, 0, dtype=dtype_of(x))


def _lent(x: Tensor, lenders: Tensor, lengths: Tensor, place: Place, sizes: dict[str, Size]) -> Tensor:
    """A constant in which each row with no steps has the entries of its lender, the row whose step it repeats.

    No gradient flows back through those entries.
    """
    shape, count, dim, inner = tuple(x.shape), lenders.shape[0], place.dim, dims.substitute(place.inner, sizes)
    x = ops.reshape(
        x, (*shape[:dim], shape[dim] // dims.maximum(count * inner, 1), count, inner, *shape[dim + 1 :]), allowzero=True
    )
    has_steps = ops.reshape(ops.greater(lengths, 0), (count, *[1] * (len(shape) - dim)), allowzero=True)
    return ops.reshape(ops.where(has_steps, x, ops.stop_gradient(ops.take(x, lenders, dim + 1))), shape, allowzero=True)
