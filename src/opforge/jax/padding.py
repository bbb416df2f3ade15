"""Lengths and resets for a loop that runs as `lax.scan`, by the rules of every recurrent layer."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from opforge.arrays.jax import control, meshes
from opforge.arrays.jax.linear import Tensors
from opforge.core.errors import OpforgeError, ShapeError, TracingError
from opforge.core.kinds import as_tensor, type_of
from opforge.core.types import Tensor, format_shape
from opforge.jax.programs import is_key
from opforge.ops.lengths import as_lengths, bounded_lengths
from opforge.ops.recurrent.signature import Named, check_marks
from opforge.ops.recurrent.stepping import Batch, is_longest, select
from opforge.transforms.refusals import Unfusable

MIXES_ROWS = Unfusable(
    "it works across the rows of the batch, of which some may have ended", "compute each row by itself"
)
_MOST_COUNTS = 64


def checked(lengths: Any, resets: Any, steps: Any, avals: Sequence[Any]) -> Named:
    """The marks that are given, as arrays. `avals` are those of each carry, x and y of a step."""
    given = {"lengths": as_lengths("scan", lengths), "resets": resets}
    marks = {name: as_tensor(mark) for name, mark in given.items() if mark is not None}
    if not marks:
        return marks
    if not avals or any(not aval.shape or aval.shape[0] != avals[0].shape[0] for aval in avals):
        shapes = ", ".join(format_shape(aval.shape) for aval in avals)
        raise ShapeError(
            f"scan: with lengths or resets, rows must be the first axis of each carry, x and y; got {shapes}"
        )
    try:
        check_marks({name: type_of(mark) for name, mark in marks.items()}, (steps, avals[0].shape[0]), 0)
    except OpforgeError as error:
        raise type(error)(f"scan: {error}") from None
    if "lengths" in marks and not isinstance(marks["lengths"], jax.core.Tracer):
        bounded_lengths("scan", marks["lengths"], steps, None)
    return {name: mark if isinstance(mark, jax.Array) else np.asarray(mark) for name, mark in marks.items()}


def run(
    step: Any, states: Tensors, xs: Tensors, marks: Named, reverse: bool, scan: Any, with_live: bool = False
) -> tuple[Tensors, Tensors]:
    """`scan(step, states, xs)` on a padded batch. `with_live` adds a last slice, which marks the live rows.

    As in a fused loop, a padded step repeats its row's first real step, so that it makes no NaN of its own.
    """
    outputs: list[Any] = []

    def on_words(slices: Tensors, carried: Tensors) -> tuple[Tensors, Tensors]:
        given = [*carried, *slices[: len(xs)]]
        if firsts:
            given = [select(slices[-1], x, first) for x, first in zip(given, firsts, strict=True)]
        given = _as_keys(given, [*states, *xs])
        following, ys = step(given[: len(states)], [*given[len(states) :], *[slices[-1]] * with_live])
        outputs[:] = map(jax.typeof, ys)
        return _as_words(ys), _as_words(following)

    def loop(masked: Any, carried: Tensors, inputs: Tensors, reverse: bool) -> Any:
        return control.scan(masked, carried, inputs, reverse, (), scan)

    carried, sequences = _as_words(states), _as_words(xs)
    batch = Batch("scan", {"x": sequences[0], **jax.tree.map(jnp.asarray, dict(marks))}, 0, borrowing=False)
    firsts = [] if batch.real is None else _first_inputs(batch, carried, sequences, reverse)
    ys, finals = batch.run_many(on_words, [*sequences, *[batch.real] * bool(firsts)], (*carried,), reverse, loop)
    return _as_keys(finals, states), _as_keys(ys, outputs)


def _first_inputs(batch: Batch, states: Tensors, xs: Tensors, reverse: bool) -> Tensors:
    """What each row's first real step is given. A row with no steps takes that of the longest."""
    real: Any = batch.real
    is_first, lengths = real & ~jnp.pad(real[1:], [(0, 1), (0, 0)]) if reverse else real[:1], real.sum(0)
    if batch.resets is not None and not reverse:
        states = [select(~batch.resets[0], state, None) for state in states]
    slices = [_only(is_first, x if reverse else x[:1]) for x in xs]
    return [lax.stop_gradient(_lent(x, lengths)) for x in (*states, *slices)]


def lent_constants(constants: Tensors, axes: Mapping[int, int], lengths: Tensor) -> Tensors:
    """A row with no steps takes the longest row's constants too. `axes` is as `rows.row_axes` gives it."""
    found, lengths = list(constants), jnp.asarray(lengths)
    for position, axis in axes.items():
        # Under `shard_map`, a constant that is the same on all devices must stay so.
        if meshes.varying_axes(jax.typeof(lengths)) <= meshes.varying_axes(jax.typeof(found[position])):
            (words,) = _as_words([found[position]])
            lent = jnp.moveaxis(_lent(jnp.moveaxis(words, axis, 0), lengths), 0, axis)
            (found[position],) = _as_keys([lent], [found[position]])
    return found


def _lent(x: Tensor, lengths: Tensor) -> Tensor:
    longest = _only(is_longest(lengths, lengths.shape[0], lengths), x)
    return select(lengths > 0, x, lax.stop_gradient(longest))


def _only(is_chosen: Tensor, x: Tensor) -> Tensor:
    """The chosen entry along the first axis. It is found by a sum, since that axis may be split over devices."""
    return select(is_chosen, x, None).sum(0, dtype=x.dtype)


def run_on_live_rows(
    step: Any, states: Tensors, xs: Tensors, marks: Named, reverse: bool, results: Sequence[Any]
) -> Tensors:
    """For a step that works across rows. It is traced once for each number of rows that may be live."""
    lengths, rows = marks["lengths"], marks["lengths"].shape[0]
    if not isinstance(lengths, jax.core.Tracer):
        counts = sorted({int((np.asarray(lengths) >= length).sum()) for length in np.asarray(lengths)})
    else:
        counts = list(range(1, rows + 1)) if isinstance(rows, int) else []
    if not 0 < len(counts) <= _MOST_COUNTS:
        raise _cannot_hide_padding(f"it would have to be traced for over {_MOST_COUNTS} numbers of rows")

    def on_first(count: int, order: Tensor, carried: Tensors, slices: Tensors) -> Tensors:
        try:
            found = step(*jax.tree.map(lambda x: x[order[:count]], (carried, slices)))
        except (TypeError, ValueError) as error:
            raise _cannot_hide_padding(f"it fails on {count} of the {rows} rows") from error
        places = jnp.minimum(jnp.argsort(order), count - 1)
        return [jnp.asarray(y, aval.dtype)[places] for y, aval in zip(found, results, strict=True)]

    def on_live(carried: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        # Each branch would otherwise keep residuals for all the others.
        branches = [jax.checkpoint(functools.partial(on_first, count), prevent_cse=False) for count in counts]
        which = (jnp.asarray(counts) < slices[-1].sum()).sum()
        found = lax.switch(which, branches, jnp.argsort(~slices[-1]), carried, slices[:-1])
        return found[: len(states)], found[len(states) :]

    finals, ys = run(on_live, states, xs, marks, reverse, lax.scan, with_live=True)
    return [*finals, *ys]


def _cannot_hide_padding(problem: str) -> TracingError:
    return TracingError(
        f"scan: the step works across the rows of the batch, and cannot be given only those that have not ended, "
        f"because {problem}; pass no lengths, and mask the padded rows in the step"
    )


def _as_words(arrays: Tensors) -> list[Tensor]:
    return [jax.random.key_data(x) if is_key(jax.typeof(x)) else jnp.asarray(x) for x in arrays]


def _as_keys(arrays: Tensors, models: Sequence[Any]) -> list[Tensor]:
    pairs = zip(arrays, models, strict=True)
    return [jax.random.wrap_key_data(x, dtype=model.dtype) if is_key(model) else x for x, model in pairs]
