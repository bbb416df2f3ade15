"""Paddle's operators as functions over ours, by family. Importing a family enters it in the tables."""

from opforge.readers.paddle.operators import (  # noqa: F401
    activations,
    arithmetic,
    arrays,
    convolution,
    creation,
    decoding,
    grids,
    indexing,
    losses,
    normalization,
    pixels,
    pooling,
    ragged_recurrent,
    recurrent,
    reductions,
    resizing,
    selection,
    sequences,
    shapes,
)
