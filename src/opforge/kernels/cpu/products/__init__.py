"""Matrix products for Numba: register tiles, packed panels, dot products and int8."""
