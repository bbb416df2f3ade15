"""Recognising a `scan`, as exporters write it, as a loop that the compiler takes."""
