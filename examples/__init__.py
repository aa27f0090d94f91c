"""JAX programs and their HLO. Run the scripts from the project's root, as `python -m examples.NAME`."""
