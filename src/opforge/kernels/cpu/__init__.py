"""CPU kernels.

The planners here (`reverse`, `cross`, `recurrent`) reduce a call to a fixed form and launch machine code. That code is
compiled by Numba from the Python in `source`, which is imported only when the disk cache lacks a kernel.
"""
