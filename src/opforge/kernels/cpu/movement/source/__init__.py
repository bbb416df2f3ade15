"""The kernels of this folder, for Numba."""
