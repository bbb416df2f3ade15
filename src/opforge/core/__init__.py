"""Types, symbolic dims, the operator record, graphs, tracing and dispatch."""
