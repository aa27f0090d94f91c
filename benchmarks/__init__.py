"""The comparison with XLA:CPU. Run it from the project's root, as `python -m benchmarks`."""
