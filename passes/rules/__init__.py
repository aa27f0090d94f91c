"""Algebraic rewrite rules."""
