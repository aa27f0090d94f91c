"""HLO: its types, ops, text form, verifier, index maps and reference evaluator."""
