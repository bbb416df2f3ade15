"""A *frame* is a graph of known shapes as one function: the work of a streaming model for one chunk of its signal."""
