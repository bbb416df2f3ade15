"""Passes on the graph of a step: its core operators, its independent axes, and what moves out of the loop."""
