"""Triton source for the staged schedule: products on tensor cores, by teams of programs."""
