"""Compiled implementations of operators."""
