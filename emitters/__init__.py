"""Turns fusions into kernels."""
