"""CPU kernels.

A planner reduces a call to a fixed form and launches machine code. A loop's own code is LLVM IR from `compiler`. Shared
code is compiled by Numba from `products` and each folder's `source`, which are imported only when the cache lacks it.
"""
