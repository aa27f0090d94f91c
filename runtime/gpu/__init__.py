"""Builds GPU binaries, with no GPU, CUDA install or C compiler."""
