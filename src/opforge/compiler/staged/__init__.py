"""The staged schedule: from a cell's graph to products and loops that a driver runs, forward and backward.

`hoisting` makes a cell of a step, `lowering` turns its graph into `blocks`, `adjoint` derives the backward pass,
`saving` chooses what that reads from the forward pass, and `stages` cuts both passes. The result is a `program`.
"""
