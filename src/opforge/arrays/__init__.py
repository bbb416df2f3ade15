"""Adapters for array libraries other than NumPy. Each module has the functions of `core.kinds.Kind`."""
