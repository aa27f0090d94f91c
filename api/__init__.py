"""An XLA-style HLO fusion compiler."""
