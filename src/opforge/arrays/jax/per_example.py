"""A layer's backward pass over the rows of many examples, with the weights' gradients summed within each alone."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from opforge.arrays.jax import meshes
from opforge.arrays.jax.linear import Tensors
from opforge.compiler.staged.derived_cells import backward_with_steps, weight_gradients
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

    directions = []
    for d in range(len(cotangents[1])):
        found, met = backward_with_steps(cell, operands, cotangents, attrs, d)
        if cell.weights:
            of_example = functools.partial(_of_example, cell, [operands[name][d] for name in cell.weights])
            parts = jax.vmap(of_example)(real, *map(by_example, (x, *met)))
            found |= {name: part[:, None] for name, part in zip(cell.weights, parts, strict=True)}
        directions.append(found)
    joined = {
        name: jnp.concatenate([found[name] for found in directions], int(name in cell.weights))
        for name in directions[0]
        if name != "x"
    }
    joined["x"] = functools.reduce(jnp.add, [found["x"] for found in directions])
    return dict(zip(joined, meshes.varying_alike(list(joined.values()), [x]), strict=True))


def _of_example(cell: Cell, weights: Tensors, real: Tensor, *steps: Tensor) -> Tensors:
    """`steps` are `x`, the states and then the cotangents, each with a row for each step of the example."""
    # Padding takes the place of a real step, with no cotangent: a cell may make NaN from zeros.
    lender, given = jnp.argmax(real), 1 + cell.carries
    x, *met = (jnp.where(real, part, part[lender] if k < given else 0) for k, part in enumerate(steps))
    return [jnp.where(real.any(), gradient, 0) for gradient in weight_gradients(cell, weights, x, met)]
