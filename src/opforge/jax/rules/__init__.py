"""JAX's primitives in opforge's operators. A rule takes a `Site` and the inputs, which are traced or NumPy arrays."""
