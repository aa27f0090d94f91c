"""The Triton GEMM emitter."""
