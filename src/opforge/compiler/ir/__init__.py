"""One tile's program as statements over buffers: its nodes, lowering to it, a printer and a verifier."""
