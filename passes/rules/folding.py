"""Evaluates small ops on constants, where every target would get the same bits.

y = u32[] subtract(constant(32), constant(13))   ->   y = u32[] constant(19)
"""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from ...hlo.dtypes import Kind
from ...hlo.errors import UnsupportedError
from ...hlo.ir import Instruction
from ...hlo.reference.evaluator import evaluate_instruction
from ..builder import Builder, RuleSet
from ..patterns import DATA_MOVING, is_literal

RULES = RuleSet()

#: Elements of the largest folded result: index vectors and small tables, but no literal that costs
#: more to load and to cache than the ops did to compute.
MAX_FOLDED_ELEMENTS = 128

_COPYING = (DATA_MOVING - {"broadcast"}) | {"select", "bitcast-convert", "gather"}
_UNDERFLOWING = ("add", "subtract", "multiply", "divide", "remainder", "convert")
#: Ops on integers, and those on floats that IEEE 754 rounds correctly.
_EXACT = (
    *_UNDERFLOWING,
    *("sqrt", "negate", "abs", "sign"),
    *("maximum", "minimum", "clamp", "compare", "is-finite", "reduce-precision"),
    *("floor", "ceil", "round-nearest-even", "round-nearest-afz"),
    *("and", "or", "xor", "not", "popcnt", "count-leading-zeros"),
    *("shift-left", "shift-right-logical", "shift-right-arithmetic"),
)


@RULES.on(*_COPYING, *_EXACT)
def fold_constants(node: Instruction, b: Builder) -> Instruction | None:
    for x in node.operands:
        if not is_literal(x.operands[0] if x.opcode == "broadcast" else x):
            return None
    if node.array.size > MAX_FOLDED_ELEMENTS or any(
        x.dtype.kind is Kind.COMPLEX for x in (node, *node.operands)
    ):
        return None
    if any(x.opcode == "broadcast" and x.array.size > MAX_FOLDED_ELEMENTS for x in node.operands):
        return None
    try:
        values = [_value(x) for x in node.operands]
        result = np.asarray(evaluate_instruction(node, values))
    except UnsupportedError:
        return None
    if node.opcode not in _COPYING and _depends_on_target(node, values, result):
        return None
    return b.constant(node.dtype, np.array(result, order="C"))


def _value(x: Instruction) -> Any:
    if x.opcode == "constant":
        return x.attrs["literal"]
    return evaluate_instruction(x, [x.operands[0].attrs["literal"]])


def _depends_on_target(node: Instruction, values: list[Any], result: Any) -> bool:
    """Targets differ in whether they flush denormals, and in the sign of the NaNs that they make."""
    arrays = zip((node, *node.operands), (result, *values), strict=True)
    if any(x.dtype.is_float and _has_denormal(array) for x, array in arrays):
        return True
    if not node.dtype.is_float:
        return False
    # The evaluator flushes, so a zero that comes from no zero may have been a denormal.
    vanished = np.logical_and.reduce([result == 0, *[value != 0 for value in values]])
    return bool(np.isnan(result).any() or (node.opcode in _UNDERFLOWING and vanished.any()))


def _has_denormal(array: np.ndarray[Any, Any]) -> bool:
    tiny = float(ml_dtypes.finfo(array.dtype).tiny)
    return any(0 < abs(value) < tiny for value in array.ravel().tolist())
