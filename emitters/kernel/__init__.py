"""The kernel IR and its builder."""
