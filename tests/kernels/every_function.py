"""Every elementwise operator that a cell may hold, side by side."""

import numpy as np

from opforge import ops
from opforge.compiler.staged.hoisting import ELEMENTWISE
from opforge.core.operator import registry

NAMES = sorted(ELEMENTWISE - {"astype", "identity"})


def apply_all(a, b):
    def result(name):
        if name == "where":
            return ops.where(a > b, a, b)
        given = (a > 1, b < 0) if name.startswith("logical_") else (a, b)
        return ops.astype(getattr(ops, name)(*given[: len(registry[name].inputs)]), a.dtype)

    return ops.concat(list(map(result, NAMES)), 1)


def operands(dtype):
    """One row of each, with every pair of values."""
    sizes = np.array([0, 1e-12, 0.01, 0.3, 0.75, 0.999, 1, 1.001, 2, 2.5, 7, 40, np.inf])
    a, b = np.meshgrid([*sizes, *-sizes, np.nan], [2, -0.5, 3.25, 0, -3, np.nan])
    return a.astype(dtype).reshape(1, -1), b.astype(dtype).reshape(1, -1)
