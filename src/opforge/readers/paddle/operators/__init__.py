"""Paddle's operators as functions over ours, by family. Importing a family enters it in the tables."""

from opforge.readers.paddle.operators import (  # noqa: F401
    activations,
    arithmetic,
    convolution,
    creation,
    indexing,
    losses,
    normalization,
    pooling,
    recurrent,
    reductions,
    resizing,
    shapes,
)
