"""Prints a kernel as Triton source. No text of the user's reaches it.

Operands always have one type, so Triton's promotion never decides anything. A bare literal is an int32 or
a float32, as Triton takes it; every other constant states its type.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from ...hlo.dtypes import BF16, F32, F64, PRED, S32, U8, DType, unsigned
from ..bodies.formats import smallest_normal
from ..kernel.ir import Block, For, If, Kernel, Statement, Store, Value

_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "rem": "%", "and": "&", "or": "|", "xor": "^"},
    **{"shl": "<<", "shr": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
_FUNCTIONS = {
    **{op: op for op in ("abs", "floor", "ceil", "fma")},
    **{"min": "minimum", "max": "maximum", "select": "where"},
}
#: A value that is used once is written where it is used, if it takes no more characters than this.
_INLINED_LENGTH = 44
_INDENT = "    "


def type_name(dtype: DType) -> str:
    if dtype is PRED or dtype is BF16:
        return "tl.int1" if dtype is PRED else "tl.bfloat16"
    return f"tl.{'float' if dtype.is_float else 'int' if dtype.is_signed else 'uint'}{dtype.bits}"


def signature(kernel: Kernel) -> dict[str, str]:
    """The parameters' types, as `triton.compile` takes them. A pred is a byte in memory."""
    prefixes = {"f": "fp", "s": "i"}
    names = {x.name: (U8 if x.dtype is PRED else x.dtype).name for x in kernel.parameters}
    return {x: f"*{prefixes.get(name[0], name[0])}{name[1:]}" for x, name in names.items()}


def print_triton(kernel: Kernel, name: str) -> str:
    printer = _Printer(kernel)
    printer.block(kernel.body)
    shapes = ", ".join(f"{x.name}: {x.dtype}[{x.size}]" for x in kernel.parameters)
    return "\n".join(
        [
            "import triton",
            "import triton.language as tl",
            "",
            "",
            "@triton.jit",
            f"def {name}({', '.join(x.name for x in kernel.parameters)}):",
            f"{_INDENT}# {shapes}",
            f"{_INDENT}program = tl.program_id(0)  # of {kernel.tasks}",
            *printer.lines,
            "",
        ]
    )


def _number(value: Value) -> str | None:
    """A Python literal that Triton turns into exactly this constant, if there is one."""
    number = value.constant
    assert number is not None
    if not value.dtype.is_float:
        return str(bool(number) if value.dtype is PRED else number)
    if not value.attr:
        return "0.0"
    if value.dtype not in (F32, F64) or not smallest_normal(value.dtype) <= abs(number) < math.inf:
        return None
    if value.dtype is F64:
        return repr(number)
    short = float(str(np.float32(number)))
    is_exact = np.float32(short) == number and smallest_normal(F32) < abs(short) < float(np.finfo("f").max)
    return repr(short if is_exact else number)


def _constant(value: Value, shape: tuple[int, ...] = ()) -> str:
    if (number := _number(value)) is not None:
        return f"tl.full({shape}, {number}, {type_name(value.dtype)})"
    bits = f"tl.full({shape}, {value.attr:#x}, {type_name(unsigned(value.dtype.bits))})"
    return f"{bits}.to({type_name(value.dtype)}, bitcast=True)"


def _statements(block: Block) -> Iterator[Statement]:
    for statement in block.statements:
        yield statement
        if isinstance(statement, For | If):
            yield from _statements(statement.body)


def _operands(statement: Statement) -> Sequence[Value]:
    if isinstance(statement, Value):
        return statement.args
    if isinstance(statement, Store):
        return statement.offset, statement.value, *([] if statement.mask is None else [statement.mask])
    if isinstance(statement, For):
        return statement.start, statement.stop, *statement.initial, *statement.updated
    assert isinstance(statement, If), f"Triton kernels have no {type(statement).__name__}"
    return statement.condition, *statement.taken, *statement.otherwise


def _live_users(kernel: Kernel) -> dict[Statement, list[Statement]]:
    """The statements that some store depends on, each with its users."""
    statements = list(_statements(kernel.body))
    nests = [x for x in statements if isinstance(x, For | If)]
    definers = {result: nest for nest in nests for result in nest.results}
    pending: list[Statement] = [x for x in statements if isinstance(x, Store)]
    pending += [nest for nest in nests if any(isinstance(x, Store) for x in _statements(nest.body))]
    users: dict[Statement, list[Statement]] = {x: [] for x in pending}
    while pending:
        user = pending.pop()
        for needed in [definers[user]] if user in definers else _operands(user):
            if needed not in users:
                pending.append(needed)
            users.setdefault(needed, []).append(user)
    return users


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self.lines: list[str] = []
        self._users = _live_users(kernel)
        #: A name, or the expression of a value that is written where it is used.
        self._texts: dict[Value, str] = {kernel.task: "program"}
        #: The values whose text needs parentheses as an operand.
        self._infix: set[Value] = set()
        self._serials, self._depth = Counter[str](), 1
        # An output may overwrite an operand of another output, whose elements other threads may hold.
        self._needs_barrier = sum(isinstance(x, Store) for x in self._users) > 1

    def _line(self, text: str) -> None:
        self.lines.append(_INDENT * self._depth + text)

    def _fresh(self, stem: str) -> str:
        self._serials[stem] += 1
        return f"{stem}{self._serials[stem] - 1}"

    def _typed(self, value: Value) -> str:
        return _constant(value) if value.op == "const" else self._texts[value]

    def _text(self, value: Value) -> str:
        is_plain = value.op == "const" and value.dtype in (S32, F32)
        return (is_plain and _number(value)) or self._typed(value)

    def _operand(self, value: Value, typed: bool = False) -> str:
        text = self._typed(value) if typed else self._text(value)
        return f"({text})" if value in self._infix else text

    def block(self, block: Block) -> None:
        for statement in block.statements:
            if statement not in self._users:
                continue
            if isinstance(statement, Value):
                self._define(statement)
            elif isinstance(statement, Store):
                self._store(statement)
            elif isinstance(statement, For):
                self._for(statement)
            elif isinstance(statement, If):
                self._if(statement)

    def _define(self, value: Value) -> None:
        (text, is_infix), (user, *others) = self._expression(value), self._users[value]
        stem = "x" if value.op in ("load", "gather") else "r" if value.op == "arange" else "v"
        is_local = isinstance(user, Value) and user.block is value.block and user.op != "dot"
        if stem == "v" and is_local and not others and len(text) <= _INLINED_LENGTH:
            self._texts[value] = text
            if is_infix:
                self._infix.add(value)
        else:
            self._texts[value] = self._fresh(stem)
            self._line(f"{self._texts[value]} = {text}")

    def _expression(self, value: Value) -> tuple[str, bool]:
        """The text, and whether its outermost operator is infix."""
        op, args, dtype = value.op, value.args, value.dtype
        if op in _OPERATORS or (op == "div" and dtype is not F32):
            symbol = _OPERATORS.get(op) or ("/" if dtype.is_float else "//")
            # Python would compute on two literals itself, and in its own types.
            left = self._operand(args[0], typed=args[1].op == "const" or op in ("shl", "shr"))
            return f"{left} {symbol} {self._operand(args[1])}", True
        if op in ("load", "gather"):
            offset, *masks = args
            mask = f", mask={self._text(masks[0])}, other=0" if masks else ""
            load = f"tl.load({value.attr.name} + {self._operand(offset)}{mask})"
            return (f"{load} != 0", True) if dtype is PRED else (load, False)
        if op == "any":
            return f"tl.max({self._operand(args[0])}.to(tl.int32)) != 0", True
        if op in ("cast", "bitcast") and dtype is PRED:
            return f"({self._operand(args[0], typed=True)} & 1) != 0", True
        return self._call(value), False

    def _call(self, value: Value) -> str:
        op, args, dtype = value.op, value.args, value.dtype
        if op == "arange":
            axes = ", ".join(":" if size > 1 else "None" for size in value.shape)
            return f"tl.arange(0, {max(value.shape)})" + (f"[{axes}]" if len(value.shape) > 1 else "")
        if op in ("cast", "bitcast"):
            x = args[0]
            how = ", bitcast=True" if op == "bitcast" and (dtype.is_float or x.dtype.is_float) else ""
            return f"{self._operand(x, typed=True)}.to({type_name(dtype)}{how})"
        if op == "pin":
            return self._operand(args[0], typed=True)
        if op == "splat":
            if args[0].op == "const":
                return _constant(args[0], value.shape)
            return f"tl.broadcast_to({self._texts[args[0]]}, {value.shape})"
        listed = ", ".join(map(self._text, args))
        if op == "dot":
            precision = f', input_precision="{value.attr}"' if args[0].dtype is F32 else ""
            return f"tl.dot({listed}{precision}, out_dtype={type_name(dtype)})"
        if op in ("div", "sqrt"):  # In f32, the plain ones are approximate.
            return f"tl.{op}{'_rn' * (dtype is F32)}({listed})"
        return f"tl.{_FUNCTIONS[op]}({listed})"

    def _store(self, store: Store) -> None:
        if self._needs_barrier:
            self._line("tl.debug_barrier()")
            self._needs_barrier = False
        value = self._typed(store.value) + (".to(tl.uint8)" if store.value.dtype is PRED else "")
        mask = "" if store.mask is None else f", mask={self._text(store.mask)}"
        self._line(f"tl.store({store.buffer.name} + {self._text(store.offset)}, {value}{mask})")

    def _assign(self, names: Sequence[str], values: Sequence[Value]) -> None:
        if names:
            self._line(f"{', '.join(names)} = {', '.join(map(self._typed, values))}")

    def _nested(self, header: str, body: Block, names: Sequence[str], last: Sequence[Value]) -> None:
        self._line(header)
        self._depth += 1
        self.block(body)
        self._assign(names, last)
        self._depth -= 1

    def _for(self, loop: For) -> None:
        names = [self._fresh("carry") for _ in loop.carried]
        self._assign(names, loop.initial)
        self._texts.update(zip(itertools.chain(loop.carried, loop.results), names * 2, strict=True))
        self._texts[loop.counter] = counter = self._fresh("i")
        header = f"for {counter} in range({self._text(loop.start)}, {self._text(loop.stop)}):"
        self._nested(header, loop.body, names, loop.updated)

    def _if(self, branch: If) -> None:
        names = [self._fresh("chosen") for _ in branch.results]
        self._assign(names, branch.otherwise)
        self._texts.update(zip(branch.results, names, strict=True))
        self._nested(f"if {self._typed(branch.condition)}:", branch.body, names, branch.taken)
