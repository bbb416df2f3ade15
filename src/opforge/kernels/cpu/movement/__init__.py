"""Kernels that stream through arrays of any strides: reversals and cross products."""
