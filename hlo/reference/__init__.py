"""The NumPy reference evaluator."""
