"""Prints HLO as text that both our parser and XLA's read back as the same program."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

from ..attrs import Raw
from ..dtypes import DTYPES
from ..ir import Computation, Instruction, Module
from ..shape import Shape, TupleShape
from .attributes import print_attribute
from .literals import print_literal
from .scanner import NAME

Named = TypeVar("Named", Instruction, Computation)

_NAME = re.compile(NAME)
_ILLEGAL_CHARACTER = re.compile(r"[^A-Za-z0-9_.\-]")
#: A module's name has no `%` to tell it from these.
_KEYWORDS = frozenset({"HloModule", "ENTRY", "ROOT", "true", "false", "inf", "nan"})
#: The attribute that is written between the parentheses.
_INLINE_ATTRIBUTES = {"parameter": "number", "constant": "literal"}


def print_module(module: Module) -> str:
    printer = _Printer(_unique_names(module.computations))
    name = f"{module.name}_" if module.name in _KEYWORDS else _legal(module.name)
    blocks = [f"HloModule {name}{_raw_attributes(module.attrs)}"]
    if module.debug_tables:
        blocks.append(module.debug_tables)
    for computation in module.computations:
        blocks.append(("ENTRY " if computation is module.entry else "") + printer.computation(computation))
    return "\n\n".join(blocks) + "\n"


def _legal(name: str) -> str:
    """XLA refuses type names, odd characters and a leading `__`."""
    if not _NAME.fullmatch(name):
        name = _ILLEGAL_CHARACTER.sub("_", name)
        name = name if _NAME.match(name) else f"_{name}"
    if name.startswith("__") and not name.startswith("__xla_"):
        return f"a{name[1:]}"
    return f"{name}_" if name in DTYPES else name


def _unique_names(items: Iterable[Named]) -> dict[Named, str]:
    """The first holder of a name keeps it; the others get a suffix that no one has."""
    names = {item: _legal(item.name) for item in items}
    taken = set(names.values())
    if len(taken) == len(names):
        return names
    last_suffix: dict[str, int] = {}
    for item, name in names.items():
        if name not in last_suffix:
            last_suffix[name] = 0
            continue
        while names[item] in taken:
            last_suffix[name] += 1
            names[item] = f"{name}.{last_suffix[name]}"
        taken.add(names[item])
    return names


def _raw_attributes(attrs: Mapping[str, Raw]) -> str:
    return "".join(f", {name}={value.text}" for name, value in attrs.items())


class _Printer:
    def __init__(self, callee_names: Mapping[Computation, str]) -> None:
        self._callee_names = callee_names
        #: By identity, since equal shapes may differ in layout. What is printed keeps them alive.
        self._shape_texts: dict[int, str] = {}

    def computation(self, computation: Computation) -> str:
        names = _unique_names(computation.instructions)
        lines = [f"%{self._callee_names.get(computation, computation.name)} {{"]
        printed: dict[str, str] = {}
        for node in computation.instructions:
            prefix = "  ROOT " if node is computation.root else "  "
            lines.append(prefix + self.instruction(node, names, printed))
            printed.setdefault(node.name, names[node])
        lines.append("}" + _raw_attributes(computation.attrs))
        return "\n".join(lines)

    def instruction(
        self, node: Instruction, names: Mapping[Instruction, str], printed: Mapping[str, str]
    ) -> str:
        """`printed` holds the new names of the instructions above this one, by their old names."""
        if node.opcode == "constant":
            inside = print_literal(node.attrs["literal"], node.shape)
        elif node.opcode == "parameter":
            inside = str(node.attrs["number"])
        else:
            inside = ", ".join([f"%{names[operand]}" for operand in node.operands])
        parts = [f"%{names[node]} = {self._shape(node.shape)} {node.opcode}({inside})"]
        for name, value in node.attrs.items():
            if name == "control-predecessors":
                # They are held by name, and a pass may have removed or moved what they name.
                if kept := [f"%{printed[old]}" for old in _NAME.findall(value.text) if old in printed]:
                    parts.append(f"{name}={{{', '.join(kept)}}}")
            elif name != _INLINE_ATTRIBUTES.get(node.opcode):
                parts.append(print_attribute(name, value, self._callee_names))
        return ", ".join(parts)

    def _shape(self, shape: Shape) -> str:
        if (text := self._shape_texts.get(id(shape))) is None:
            if isinstance(shape, TupleShape):
                text = f"({', '.join(map(self._shape, shape.elements))})"
            else:
                text = str(shape).replace("]{}", "]")  # XLA does not read a scalar's empty layout.
            self._shape_texts[id(shape)] = text
        return text
