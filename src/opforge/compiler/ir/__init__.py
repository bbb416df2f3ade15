"""One tile's program as statements over buffers: its nodes, lowering to it, and a printer, verifier and evaluator."""
