"""Prints kernels and programs as LLVM IR."""
