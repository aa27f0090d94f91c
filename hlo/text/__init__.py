"""The HLO parser and printer."""
