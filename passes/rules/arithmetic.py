"""Elementwise identities. There is no fast-math: `x + 0.0` and `x * 0.0` stay.

    y = f32[4] divide(x, broadcast(8))   ->   y = f32[4] multiply(x, broadcast(0.125))

As in XLA, an op that is removed no longer flushes a denormal or quietens a NaN.
"""

from __future__ import annotations

import math

import ml_dtypes

from ...hlo.dtypes import BF16, F16, F32, F64, PRED, DType
from ...hlo.ir import Instruction
from ...hlo.reducers import MONOIDS
from ..builder import Builder, RuleSet
from ..patterns import identity_of, uniform_value

RULES = RuleSet()

_IEEE_FLOATS = (F16, BF16, F32, F64)
_SHIFTS = ("shift-left", "shift-right-logical", "shift-right-arithmetic")
#: The op whose identity absorbs the other operand: x * 0 is 0 as x + 0 is x.
_ABSORBED_BY_IDENTITY_OF = {
    "multiply": "add",
    "and": "or",
    "or": "and",
    "maximum": "minimum",
    "minimum": "maximum",
}


def _is_exact(dtype: DType) -> bool:
    return dtype.is_integer or dtype is PRED


def _is_negative(value: float) -> bool:
    return math.copysign(1, value) < 0


@RULES.on(*MONOIDS)
def identity_or_absorbing_operand(node: Instruction, b: Builder) -> Instruction | None:
    """x * 1, max(x, -inf), x + -0.0 and the like -> x; all pass a NaN on. Only integers absorb.

    x + 0.0 stays, since it turns -0.0 into +0.0.
    """
    opcode, dtype = node.opcode, node.dtype
    for x, other in (node.operands, node.operands[::-1]):
        if (value := uniform_value(other)) is None:
            continue
        if value == identity_of(opcode, dtype):
            if not (opcode == "add" and dtype.is_float) or _is_negative(value):
                return x
        elif _is_exact(dtype) and value == identity_of(_ABSORBED_BY_IDENTITY_OF.get(opcode, ""), dtype):
            return other
    return None


@RULES.on("subtract", *_SHIFTS)
def by_zero(node: Instruction, b: Builder) -> Instruction | None:
    """x - 0 and shifts by 0 -> x. -0.0 - +0.0 is -0.0, but -0.0 - -0.0 is not."""
    value = uniform_value(node.operands[1])
    return node.operands[0] if value is not None and value == 0 and not _is_negative(value) else None


@RULES.on("and", "or", "maximum", "minimum", "xor", "subtract", "compare")
def with_itself(node: Instruction, b: Builder) -> Instruction | None:
    """max(x, x) is x for any x. x - x and x == x are known for integers, which have no NaN."""
    x, y = node.operands
    if x is not y:
        return None
    if node.opcode in ("and", "or", "maximum", "minimum"):
        return x
    if not _is_exact(x.dtype):
        return None
    return b.full(node.array, node.attrs.get("direction") in ("EQ", "LE", "GE"))


@RULES.on("negate", "not")
def twice(node: Instruction, b: Builder) -> Instruction | None:
    """Both flip bits, and negating the least integer wraps to itself."""
    (x,) = node.operands
    return x.operands[0] if x.opcode == node.opcode else None


@RULES.on("add")
def gather_integer_offsets(node: Instruction, b: Builder) -> Instruction | None:
    """(x + s) + t -> x + (s + t), for constants or broadcast scalars. Wrapping addition is associative."""
    inner, t = node.operands
    if inner.opcode != "add" or not node.dtype.is_integer:
        return None
    x, s = inner.operands
    if _is_offset(s) and _is_offset(t) and not _is_offset(x):
        return b.elementwise("add", x, b.elementwise("add", s, t))
    return None


def _is_offset(x: Instruction) -> bool:
    return not x.operands[0].dims if x.opcode == "broadcast" else uniform_value(x) is not None


@RULES.on("divide")
def divide_by_power_of_two(node: Instruction, b: Builder) -> Instruction | None:
    """x / 2^k -> x * 2^-k: the same real number, rounded once, if both constants are normal floats."""
    x, divisor = node.operands
    value = uniform_value(divisor)
    if value == 1:
        return x
    if value is None or node.dtype not in _IEEE_FLOATS or abs(math.frexp(value)[0]) != 0.5:
        return None
    tiny = float(ml_dtypes.finfo(node.dtype.numpy).tiny)
    if not tiny <= abs(value) <= 1 / tiny:
        return None
    return b.elementwise("multiply", x, b.full(node.array, 1 / value))


@RULES.on("power")
def power_by_one_op(node: Instruction, b: Builder) -> Instruction | None:
    """Exponents 0, 1, 2 and -1 round at most once. Anything to the 0 is 1, a NaN too."""
    x, exponent = node.operands[0], uniform_value(node.operands[1])
    if exponent == 0:
        return b.full(node.array, 1)
    if exponent == 1:
        return x
    if exponent == 2:
        return b.elementwise("multiply", x, x)
    if exponent == -1 and node.dtype.is_float:
        return b.elementwise("divide", b.full(node.array, 1), x)
    return None


@RULES.on("power")
def power_by_few_ops(node: Instruction, b: Builder) -> Instruction | None:
    """Exponents 3, -2, ±1/2 and ±3/2, within two ulps. No step leaves the range unless the result does.

    Unlike sqrt, pow takes -0.0 for +0.0 and -inf for +inf when the exponent is a fraction.
    """
    x, exponent = node.operands[0], uniform_value(node.operands[1])
    if node.dtype not in (F32, F64) or exponent not in (3, -2, 0.5, -0.5, 1.5, -1.5):
        return None
    op, one = b.elementwise, b.full(node.array, 1)
    if exponent == 3:
        return op("multiply", op("multiply", x, x), x)
    if exponent == -2:
        return op("divide", op("divide", one, x), x)
    is_lowest = b.compare("EQ", x, b.full(node.array, -math.inf))
    root = op("select", is_lowest, b.full(node.array, math.inf), op("abs", op("sqrt", x)))
    if exponent in (0.5, 1.5):
        return root if exponent == 0.5 else op("multiply", root, op("abs", x))
    inverse_root = op("divide", one, root)
    return inverse_root if exponent == -0.5 else op("divide", inverse_root, op("abs", x))


@RULES.on("select")
def select_without_a_choice(node: Instruction, b: Builder) -> Instruction | None:
    """A constant predicate or equal arms -> that arm. A negated predicate swaps the arms."""
    predicate, on_true, on_false = node.operands
    if (value := uniform_value(predicate)) is not None:
        return on_true if value else on_false
    if predicate.opcode == "not":
        return b.elementwise("select", predicate.operands[0], on_false, on_true)
    return on_true if on_true is on_false else None


@RULES.on("convert")
def merge_converts(node: Instruction, b: Builder) -> Instruction | None:
    """An exact first convert can be skipped, unless it decides between wrapping and saturating."""
    (x,) = node.operands
    if x.dtype is node.dtype:
        return x
    if x.opcode != "convert":
        return None
    (source,) = x.operands
    saturates = source.dtype.is_integer and x.dtype.is_float and node.dtype.is_integer
    if _holds(x.dtype, source.dtype) and (not saturates or _holds(node.dtype, source.dtype)):
        return b.convert(source, node.dtype)
    return None


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is known to be one of `wide`."""
    if narrow.is_float:
        return wide in (F32, F64) and narrow.bits < wide.bits
    if not _is_exact(narrow):
        return False
    if wide in _IEEE_FLOATS:
        return max(narrow.max, -narrow.min) <= 2 ** (ml_dtypes.finfo(wide.numpy).nmant + 1)
    return wide.is_integer and wide.min <= narrow.min and narrow.max <= wide.max


@RULES.on("bitcast-convert")
def merge_bitcast_converts(node: Instruction, b: Builder) -> Instruction | None:
    """The bits stay the same throughout. A pred, though, does not hold all of its eight."""
    (x,) = node.operands
    if x.opcode != "bitcast-convert" or x.dtype is PRED or not x.operands[0].dims == x.dims == node.dims:
        return None
    return b.convert(x.operands[0], node.dtype, "bitcast-convert")
