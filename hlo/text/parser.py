"""Parses HLO text.

Each instruction is first tried as a plain line, the way XLA prints them: one regular expression splits it,
and its shape, literal and attributes are looked up by their text. Anything else goes to the general parser,
which fills those caches and is the only one to report errors.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from ..attrs import Raw
from ..errors import ParseError, Source, Span, VerifyError
from ..ir import Computation, Instruction, Module
from ..ops import OPS, is_known
from ..shape import Shape, TupleShape
from ..verify.inference import infer_shape
from ..verify.requirements import compatible
from .attributes import CALLEE_LISTS, CALLEES, read_order, read_raw, read_value
from .literals import Literal, read_literal
from .scanner import BLANK, DIGITS, MAX_NESTING, NAME, STRING, Scanner, did_you_mean
from .shapes import PLAIN_ARRAY, SHAPE_START, ShapeReader

_END_OF_WORD = r"(?![A-Za-z0-9_.\-])"
_HEADER = re.compile(rf"HloModule{_END_OF_WORD}")
_ENTRY = re.compile(rf"ENTRY{_END_OF_WORD}")
_ROOT = re.compile(rf"ROOT{_END_OF_WORD}(?!{BLANK}=)")
_BARE_INSTRUCTION = re.compile(rf"(?:ROOT\s++)?%?{NAME}{BLANK}=")
_DEBUG_TABLES = re.compile(
    rf"(?:\s*+(?:FileNames|FunctionNames|FileLocations|StackFrames){_END_OF_WORD}(?!\s*[({{])"
    rf"(?:{BLANK}[0-9]++\s*+(?:{STRING}|\{{[^{{}}]*+\}}))*+)++"
)
_OPCODE = re.compile(NAME)
_NESTED_OPCODE = re.compile(rf"{NAME}{BLANK}\(")
_ATTRIBUTE = re.compile(rf",{BLANK}({NAME}){BLANK}=")
_TUPLE_INDEX = re.compile(rf"#({DIGITS})")
#: The attributes are bounded so that a module on one line still takes linear time.
_PLAIN_LINE = re.compile(
    rf"\s*+(ROOT )?+(%?({NAME})) = ({PLAIN_ARRAY}|\([^()\n]*+\)) ([a-z0-9\-]++)\(([^()\n]*+)\)"
    r"([^\r\n]{0,4000}+)(?=\r?\n\s*+[%A-Za-z_}])"
)
_PLAIN_METADATA = re.compile(rf"""\{{(?:[\w =]++|{STRING})*+\}}""")
_INDEX_COMMENT = re.compile(r"/\*index=[0-9]+\*/")
_MLIR = re.compile(r"\bfunc\.func\b|\b(?:stablehlo|mhlo)\.[a-z]|^module\b[^\n=]*\{|\AML\W?R", re.MULTILINE)
_BINARY = re.compile(r"[\x00-\x08\x0e-\x1a]")
#: Shapes within a shape that is inferred: `tuple(t, t)`, repeated, doubles them with every line.
_MAX_INFERRED_PARTS = 10_000


def parse_module(text: str, path: str = "<text>") -> Module:
    """Raises ParseError; or VerifyError, for shapes that cannot be inferred or are written two ways."""
    scanner = Scanner(Source(path, text))
    try:
        return _Parser(scanner).module()
    except ParseError as error:
        if _BINARY.search(text, 0, 1000):
            raise ParseError("this is binary data, not HLO text", Span(scanner.source, 0)) from None
        if _MLIR.search(text) and "HloModule" not in text and "ENTRY" not in text:
            hint = 'in JAX, `lowered.as_text("hlo")` gives HLO'
            raise ParseError("this is StableHLO or other MLIR, not HLO text", error.span, hint) from None
        raise


@dataclass(slots=True)
class _Body:
    """A computation that is being read."""

    depth: int
    instructions: list[Instruction] = field(default_factory=list)
    scope: dict[str, Instruction] = field(default_factory=dict)
    root: Instruction | None = None


class _Parser:
    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._shapes = ShapeReader(scanner)
        self._computations: list[Computation] = []
        self._callees: dict[str, Computation] = {}
        self._known_attributes: dict[tuple[str, str], dict[str, Any]] = {}
        self._known_literals: dict[tuple[str, str], Literal] = {}

    def module(self) -> Module:
        scanner = self._scanner
        if scanner.at_end():
            raise scanner.error("the text is empty: it holds no HLO module", 0)
        name, attrs = None, {}
        if scanner.match(_HEADER):
            name, _ = scanner.name("the module's name")
            scanner.accept(":")
            attrs = self._raw_attributes()
        tables = scanner.match(_DEBUG_TABLES)
        entry = self._bare_instructions() if scanner.peek(_BARE_INSTRUCTION) else self._all_computations()
        computations = tuple(self._computations)
        return Module(name or f"module_{entry.name}", entry, computations, attrs, tables[0] if tables else "")

    def _bare_instructions(self) -> Computation:
        body = _Body(depth=0)
        while not self._scanner.at_end():
            self._instruction(body)
        return self._finish("main", body, {})

    def _all_computations(self) -> Computation:
        scanner, entry = self._scanner, None
        while not (self._computations and scanner.at_end()):
            if header := scanner.peek(_HEADER):
                hint = "give one module at a time"
                raise scanner.error("a second module starts here", header.start(), len(header[0]), hint)
            keyword = scanner.match(_ENTRY)
            if keyword and entry:
                raise scanner.error(f"%{entry.name} is already the ENTRY", keyword.start(), len(keyword[0]))
            computation = self._computation()
            entry = computation if keyword else entry
        return entry or self._computations[-1]

    def _computation(self) -> Computation:
        scanner = self._scanner
        name, span = scanner.name("a computation's name")
        if name in self._callees:
            raise ParseError(f"there is already a computation %{name}", span)
        result = None
        if scanner.sees("("):
            scanner.items("(", self._declared_parameter)
            scanner.expect("->")
            result = self._shapes.read()
        body = self._body(depth=0)
        computation = self._callees[name] = self._finish(name, body, self._raw_attributes())
        root = computation.root
        if result is not None and not compatible(result, root.shape):
            raise VerifyError(f"%{name} is said to give {result}, but %{root.name} gives {root.shape}", span)
        return computation

    def _declared_parameter(self) -> Shape:
        self._scanner.name("a parameter's name")
        self._scanner.expect(":")
        return self._shapes.read()

    def _body(self, depth: int) -> _Body:
        scanner, body = self._scanner, _Body(depth)
        scanner.check_nesting(depth)
        scanner.expect("{", "to start a computation")
        while True:
            line = self._plain_lines(body)
            if body.instructions and scanner.accept("}"):
                return body
            computation_count = len(self._computations)
            node = self._instruction(body)
            has_inline_body = len(self._computations) > computation_count
            if line and scanner.pos == line.end() and not has_inline_body:
                self._remember(line, node)

    def _finish(self, name: str, body: _Body, attrs: dict[str, Raw]) -> Computation:
        parameters = [node for node in body.instructions if node.opcode == "parameter"]
        parameters.sort(key=lambda node: node.attrs["number"])
        root = body.root or body.instructions[-1]
        self._computations.append(Computation(name, tuple(body.instructions), tuple(parameters), root, attrs))
        return self._computations[-1]

    def _plain_lines(self, body: _Body) -> re.Match[str] | None:
        """Reads lines while all their parts are known; gives the one that stopped it, if that is plain."""
        scanner, scope = self._scanner, body.scope
        text, source, shapes, known = scanner.text, scanner.source, self._shapes.known, self._known_attributes
        while line := _PLAIN_LINE.match(text, scanner.pos):
            is_root, written_name, name, shape_text, opcode, inside, tail = line.groups()
            if name in scope or (is_root and body.root):
                break
            head, has_metadata, metadata = tail.partition(", metadata=")
            try:
                shape, attrs, operands = shapes[shape_text], known[opcode, head].copy(), ()
                if opcode == "constant":
                    attrs["literal"] = self._known_literals[shape_text, inside]
                elif opcode == "parameter":
                    if not (inside.isascii() and inside.isdigit() and len(inside) < 10):
                        break
                    attrs["number"] = int(inside)
                elif inside:
                    names = _INDEX_COMMENT.sub("", inside) if "/" in inside else inside
                    operands = tuple([scope[operand.removeprefix("%")] for operand in names.split(", ")])
            except KeyError:
                break
            if has_metadata:
                if not _PLAIN_METADATA.fullmatch(metadata):
                    break
                attrs["metadata"] = Raw(metadata)
            span = Span(source, line.start(2), len(written_name))
            node = scope[name] = Instruction(name, opcode, shape, operands, attrs, span)
            body.instructions.append(node)
            if is_root:
                body.root = node
            scanner.pos = line.end()
        return line

    def _remember(self, line: re.Match[str], node: Instruction) -> None:
        """Files the parts of a plain line, which the general parser has just read as `node`."""
        shape_text, opcode, inside, tail = line.group(4, 5, 6, 7)
        head, has_metadata, metadata = tail.partition(", metadata=")
        if opcode != node.opcode or (has_metadata and node.attrs.get("metadata") != Raw(metadata)):
            return
        self._shapes.known[shape_text] = node.shape
        if opcode == "constant":
            self._known_literals[shape_text, inside] = node.attrs["literal"]
        attrs = dict(node.attrs)
        if has_metadata:
            del attrs["metadata"]
        self._known_attributes[opcode, head] = attrs

    def _instruction(self, body: _Body) -> Instruction:
        scanner = self._scanner
        keyword = scanner.match(_ROOT)
        if keyword and body.root:
            raise scanner.error(f"%{body.root.name} is already the ROOT", keyword.start(), len(keyword[0]))
        name, span = scanner.name("an instruction or '}'" if body.instructions else "an instruction")
        scanner.expect("=", f"after the name %{name}")
        if name in body.scope:
            raise ParseError(f"this computation already has an instruction %{name}", span)
        shape = self._shapes.read() if scanner.peek(SHAPE_START) else None
        node = body.scope[name] = self._operation(body, shape, (name, span), body.depth)
        if keyword:
            body.root = node
        return node

    def _operation(
        self, body: _Body, shape: Shape | None, named: tuple[str, Span] | None, depth: int
    ) -> Instruction:
        """From the opcode on. `named` is None for an instruction that is nested in another's operands."""
        scanner = self._scanner
        scanner.check_nesting(depth)
        word = scanner.require(_OPCODE, "an opcode" if shape else "a shape or an opcode")
        opcode, opcode_span = word[0], scanner.span_from(word.start())
        if scanner.at_end():
            raise scanner.expected("the rest of the instruction")
        if not is_known(opcode):
            raise ParseError(f"unknown opcode '{opcode}'", opcode_span, did_you_mean(opcode, OPS))
        operands, attrs = (), {}
        if opcode in ("constant", "parameter"):
            if shape is None:
                raise ParseError(f"a {opcode} needs a shape before its opcode", opcode_span)
            scanner.expect("(")
            attrs = {"literal": read_literal(scanner, shape)} if opcode == "constant" else {}
            attrs = attrs or {"number": scanner.integer()}
            scanner.expect(")")
        else:
            operands = scanner.items("(", lambda: self._operand(body, depth))
        self._attributes(opcode, attrs, depth)
        if named and scanner.accept(","):
            scanner.name("an attribute")
            raise scanner.expected("'=' after the attribute's name")
        name, span = named or (f"{opcode}.{len(body.instructions)}", opcode_span)
        if shape is None:
            shape = _infer(name, opcode, operands, attrs, span)
        body.instructions.append(Instruction(name, opcode, shape, operands, attrs, span))
        return body.instructions[-1]

    def _operand(self, body: _Body, depth: int) -> Instruction:
        scanner = self._scanner
        written = self._shapes.read() if scanner.peek(SHAPE_START) else None
        if scanner.peek(_NESTED_OPCODE):
            return self._operation(body, written, None, depth + 1)
        name, span = scanner.name("an operand")
        if (node := body.scope.get(name)) is None:
            if scanner.at_end():
                raise scanner.expected("the rest of the instruction")
            hint = did_you_mean(name, body.scope)
            raise ParseError(f"no instruction %{name} is defined above, in this computation", span, hint)
        while index := scanner.match(_TUPLE_INDEX):
            name, attrs = f"{name}_{index[1]}", {"index": int(index[1])}
            shape = _infer(name, "get-tuple-element", (node,), attrs, span)
            node = Instruction(name, "get-tuple-element", shape, (node,), attrs, span)
            body.instructions.append(node)
        if written is not None and not compatible(written, node.shape):
            raise VerifyError(f"the operand %{name} is written as {written}, but it is {node.shape}", span)
        return node

    def _attribute_name(self, seen: dict[str, Any]) -> str | None:
        scanner, end = self._scanner, self._scanner.pos
        if not (attribute := scanner.match(_ATTRIBUTE)):
            scanner.pos = end
            return None
        if attribute[1] in seen:
            raise scanner.error(f"'{attribute[1]}' is given twice", attribute.start(1), len(attribute[1]))
        return attribute[1]

    def _raw_attributes(self) -> dict[str, Raw]:
        attrs: dict[str, Raw] = {}
        while name := self._attribute_name(attrs):
            attrs[name] = read_raw(self._scanner)
        return attrs

    def _attributes(self, opcode: str, attrs: dict[str, Any], depth: int) -> None:
        scanner = self._scanner
        while name := self._attribute_name(attrs):
            if name in CALLEES:
                attrs[name] = self._callee(name, depth)
            elif name in CALLEE_LISTS:
                attrs[name] = scanner.items("{", lambda: self._callee("branch", depth))
            elif name == "order" and opcode == "compare":
                if order := read_order(scanner):
                    attrs["type"] = order
            else:
                attrs[name] = read_value(scanner, opcode, name)

    def _callee(self, role: str, depth: int) -> Computation:
        if self._scanner.sees("{"):
            body = self._body(depth + 1)
            return self._finish(f"{role}.{len(self._computations)}", body, {})
        name, span = self._scanner.name("a computation's name")
        if name not in self._callees:
            hint = did_you_mean(name, self._callees) or "a computation must come before its callers"
            raise ParseError(f"no computation %{name} is defined above", span, hint)
        return self._callees[name]


def _infer(
    name: str, opcode: str, operands: tuple[Instruction, ...], attrs: dict[str, Any], span: Span
) -> Shape:
    try:
        shape = infer_shape(opcode, [operand.shape for operand in operands], attrs)
    except VerifyError as error:
        raise VerifyError(f"%{name}: {error.message}", span, error.hint) from None
    level, count = [shape], 0
    for _ in range(MAX_NESTING + 1):
        level = [part for outer in level if isinstance(outer, TupleShape) for part in outer.elements]
        if (count := count + len(level)) > _MAX_INFERRED_PARTS:
            break
        if not level:
            return shape
    raise ParseError(f"the shape of %{name} is too large or too deeply nested", span)
