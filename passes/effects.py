"""Which instructions do more than give a value, and so may be neither merged, moved nor dropped."""

from __future__ import annotations

from ..hlo.attrs import Raw
from ..hlo.ir import Instruction

CONTROL_FLOW = frozenset({"while", "conditional"})
_ALWAYS = frozenset(
    {"infeed", "outfeed", "send", "send-done", "recv", "recv-done", "rng", "rng-get-and-update-state"}
)
_THROUGH_CALLEES = CONTROL_FLOW | {"map", "scan"}
_POSSIBLY = _ALWAYS | _THROUGH_CALLEES | {"custom-call"}


def has_effects(node: Instruction) -> bool:
    """For an instruction whose callees have had their calls inlined."""
    if node.opcode not in _POSSIBLY:
        return False
    if node.opcode == "custom-call":
        return is_set(node, "custom_call_has_side_effect")
    return node.opcode in _ALWAYS or any(
        has_effects(inner) for callee in node.callees() for inner in callee.instructions
    )


def is_set(node: Instruction, flag: str) -> bool:
    """Reads a boolean attribute that the parser may have kept as written."""
    value = node.attrs.get(flag)
    return value.text.lower() == "true" if isinstance(value, Raw) else bool(value)
