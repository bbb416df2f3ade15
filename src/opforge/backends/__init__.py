"""Ways to run and to save a graph."""
