"""Triton source for a staged program. Nothing here imports Triton."""
