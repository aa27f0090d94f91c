"""Targets as plain data, and compile options."""
