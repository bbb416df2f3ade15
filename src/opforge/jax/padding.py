"""Lengths and resets for a loop that runs as `lax.scan`, by the rules of every recurrent layer."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from opforge.arrays.jax import control
from opforge.arrays.jax.linear import Tensors
from opforge.core.errors import OpforgeError, ShapeError, TracingError
from opforge.core.kinds import as_tensor, type_of
from opforge.core.types import Tensor, format_shape
from opforge.jax.programs import is_key
from opforge.ops.lengths import as_lengths, bounded_lengths
from opforge.ops.recurrent.signature import Named, check_marks
from opforge.ops.recurrent.stepping import Batch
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
    """`scan(step, states, xs)` on a padded batch. `with_live` adds a last slice, which marks the live rows."""
    outputs: list[Any] = []

    def on_words(slices: Tensors, carried: Tensors) -> tuple[Tensors, Tensors]:
        following, ys = step(_as_keys(carried, states), [*_as_keys(slices[: len(xs)], xs), *slices[len(xs) :]])
        outputs[:] = map(jax.typeof, ys)
        return _as_words(ys), _as_words(following)

    def loop(masked: Any, carried: Tensors, inputs: Tensors, reverse: bool) -> Any:
        return control.scan(masked, carried, inputs, reverse, (), scan)

    x, *others = _as_words(xs)
    batch = Batch("scan", {"x": x, **jax.tree.map(jnp.asarray, dict(marks))}, 0, borrowing=True)
    sequences = [batch.x, *map(batch.filled, others), *[batch.real] * with_live]
    ys, finals = batch.run_many(on_words, sequences, (*_as_words(states),), reverse, loop)
    return _as_keys(finals, states), _as_keys(ys, outputs)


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
