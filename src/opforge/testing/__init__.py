"""Checks that hold for any operator, opforge's or your own."""

from opforge.testing.checks import check_op
from opforge.testing.comparison import assert_matches

__all__ = ["assert_matches", "check_op"]
