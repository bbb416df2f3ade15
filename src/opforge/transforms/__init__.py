"""Passes from graph to graph, and gradients."""
