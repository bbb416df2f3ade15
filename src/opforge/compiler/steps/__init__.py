"""`recurrent`: from a step function on any array library to a cell, or to a plain loop if it is not fused."""
