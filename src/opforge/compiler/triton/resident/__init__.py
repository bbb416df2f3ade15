"""Triton source for the resident schedule: one program runs all steps of a tile, with its state in registers."""
