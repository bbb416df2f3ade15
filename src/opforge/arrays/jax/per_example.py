"""A layer's backward pass over the rows of many examples, with the weights' gradients summed within each alone."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from opforge.arrays.jax import meshes
from opforge.arrays.jax.linear import Tensors
from opforge.compiler.staged.derived_cells import backward_by_example, weight_gradients
from opforge.core.operator import Attrs
from opforge.core.types import Tensor
from opforge.ops.lengths import bad_as_full
from opforge.ops.recurrent.cell import Cell
from opforge.ops.recurrent.layer import Layer
from opforge.ops.recurrent.signature import Named


def gradients_by_example(layer: Layer, operands: Named, cotangents: Tensors, attrs: Attrs, size: Any) -> Named:
    """The gradients of `x` and the states are laid out as those are. The weights' have a leading axis of examples."""
    cell, x, seq_axis = layer.cell(operands, attrs), operands["x"], attrs["seq_axis"]
    rows, steps = x.shape[1 - seq_axis], x.shape[seq_axis]
    lengths = bad_as_full(operands["lengths"], steps=steps, owner=layer.name) if "lengths" in operands else steps
    real = jnp.broadcast_to(jnp.arange(steps) < jnp.expand_dims(lengths, -1), (rows, steps)).reshape(size, -1, 1)

    def by_example(sequence: Tensor) -> Tensor:
        return jnp.moveaxis(sequence, seq_axis, 1).reshape(*real.shape[:2], sequence.shape[2])

    def mapped(weights: Tensors, sequences: Tensors) -> Any:
        return jax.vmap(functools.partial(_of_example, cell, weights))(real, *map(by_example, sequences))

    found = backward_by_example(cell, operands, cotangents, attrs, mapped, jnp.concatenate)
    return dict(zip(found, meshes.varying_alike(list(found.values()), [x]), strict=True))


def _of_example(cell: Cell, weights: Tensors, real: Tensor, *steps: Tensor) -> Tensors:
    """`steps` are `x`, the states and then the cotangents, each with a row for each step of the example."""
    # Padding takes the place of a real step, with no cotangent: a cell may make NaN from zeros.
    lender, given = jnp.argmax(real), 1 + cell.carries
    x, *met = (jnp.where(real, part, part[lender] if k < given else 0) for k, part in enumerate(steps))
    return [jnp.where(real.any(), gradient, 0) for gradient in weight_gradients(cell, weights, x, met)]
