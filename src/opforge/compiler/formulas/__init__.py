"""Functions of PyTorch and JAX that no loop body holds, written in operators that one may hold.

Each takes any leading axes, of any size, and only broadcasts over them, so that the compiler may tile them.
"""
