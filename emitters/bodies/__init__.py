"""One body per elementwise op, in kernel IR primitives."""
