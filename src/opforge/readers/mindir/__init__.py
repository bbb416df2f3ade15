"""MindSpore's `.mindir` files, read without MindSpore."""

from opforge.readers.mindir.operators import OPERATORS
from opforge.readers.mindir.program import read

__all__ = ["OPERATORS", "read"]
