"""Compiling, caching and launching kernels: machine code, threads and memory."""
