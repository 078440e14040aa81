"""Write machine code through LLVM, with no knowledge of graphs or models."""
