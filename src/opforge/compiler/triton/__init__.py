"""Triton source for both schedules. Nothing here imports Triton."""
