"""What all kernels for Numba rest on. In any `source`, a factory returns `work(arrays, part, parts)` for one variant.

Nothing here checks bounds, allocates or raises: the planners are responsible for every size and stride. A `range`
needs a constant step, because Numba raises for a step of 0.
"""

# A kernel for Numba is named "module.factory", for a module in one of these folders of `kernels/cpu`.
SOURCES = ("movement/source", "products", "recurrent/source", "runtime/source")
