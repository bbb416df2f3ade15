"""LLVM IR on vectors: the builder, shuffles, and every elementwise function with its cost."""
