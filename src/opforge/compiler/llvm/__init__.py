"""Writing LLVM IR. The text holds only names and numbers of our own making."""
