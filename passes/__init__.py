"""Passes from HLO to HLO, and buffer assignment."""
