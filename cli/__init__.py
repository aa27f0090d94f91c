"""The hlofuse command."""
