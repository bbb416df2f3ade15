"""CPU kernels: Python source compiled by Numba."""
