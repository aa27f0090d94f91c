"""Builds kernels into binaries, loads them and runs them."""
