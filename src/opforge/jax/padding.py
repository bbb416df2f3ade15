"""Lengths and resets for a loop that runs as `lax.scan`, by the rules of every recurrent layer."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from opforge.arrays.jax import control
from opforge.arrays.jax.linear import Tensors
from opforge.core.errors import OpforgeError, ShapeError
from opforge.core.kinds import as_tensor, type_of
from opforge.core.types import Tensor, format_shape
from opforge.jax.programs import is_key
from opforge.ops.lengths import as_lengths, bounded_lengths
from opforge.ops.recurrent.signature import Named, check_marks
from opforge.ops.recurrent.stepping import Batch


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
    return {name: jnp.asarray(mark) for name, mark in marks.items()}


def run(step: Any, states: Tensors, xs: Tensors, marks: Named, reverse: bool, scan: Callable[..., Any]) -> Any:
    """`scan(step, states, xs)` on a padded batch."""
    outputs: list[Any] = []

    def on_words(slices: Tensors, carried: Tensors) -> tuple[Tensors, Tensors]:
        following, ys = step(_as_keys(carried, states), _as_keys(slices, xs))
        outputs[:] = map(jax.typeof, ys)
        return _as_words(ys), _as_words(following)

    def loop(masked: Any, carried: Tensors, inputs: Tensors, reverse: bool) -> Any:
        return control.scan(masked, carried, inputs, reverse, (), scan)

    x, *others = _as_words(xs)
    batch = Batch("scan", {"x": x, **marks}, 0, borrowing=True)
    ys, finals = batch.run_many(on_words, [batch.x, *map(batch.filled, others)], (*_as_words(states),), reverse, loop)
    return _as_keys(finals, states), _as_keys(ys, outputs)


def _as_words(arrays: Tensors) -> list[Tensor]:
    return [jax.random.key_data(x) if is_key(jax.typeof(x)) else jnp.asarray(x) for x in arrays]


def _as_keys(arrays: Tensors, models: Sequence[Any]) -> list[Tensor]:
    pairs = zip(arrays, models, strict=True)
    return [jax.random.wrap_key_data(x, dtype=model.dtype) if is_key(model) else x for x, model in pairs]
