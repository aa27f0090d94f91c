"""Normal form: JAX's argmax and argmin, made safe to evaluate in any order.

Of two NaNs, JAX's reducer keeps the index on its left. Evaluated in order that is the lower one, and the
new reducer says so outright:

    keeps or (a == b and i < j)   ->   (keeps and b == b) or ((keeps or a == b) and i < j)

where `keeps` is `a > b or a != a`. The value is chosen as before; a different order can only change which
of several equal zeros, or NaNs, it is.
"""

from __future__ import annotations

import math
from functools import partial

from ...hlo.ir import Computation, Instruction
from ..builder import Builder, RuleSet
from ..patterns import uniform_value

RULES = RuleSet(required=True)


@RULES.on("reduce")
def order_nans_by_index(node: Instruction, b: Builder) -> Instruction | None:
    if len(node.operands) != 4 or len(node.ints("dimensions")) != 1:
        return None
    values, indices, first_value, first_index = node.operands
    if not values.dtype.is_float or not _counts_along(indices, node.ints("dimensions")[0]):
        return None
    # An init of NaN wins in order, whatever its index.
    init = uniform_value(first_value)
    if (init is None or math.isnan(init)) and uniform_value(first_index) != 0:
        return None
    reducer: Computation = node.attrs["to_apply"]
    dtypes = [values.dtype, indices.dtype] * 2
    for direction in ("GT", "LT"):
        if reducer is b.reducer(reducer.name, dtypes, partial(_arg_reducer, direction, False)):
            commutative = b.reducer(reducer.name, dtypes, partial(_arg_reducer, direction, True))
            return b.add("reduce", node.shape, node.operands, {**node.attrs, "to_apply": commutative})
    return None


def _counts_along(indices: Instruction, axis: int) -> bool:
    """Whether `indices` is an iota along `axis` that does not wrap around."""
    while indices.opcode == "broadcast" and axis in indices.ints("dimensions"):
        axis, indices = indices.ints("dimensions").index(axis), indices.operands[0]
    return (
        indices.opcode == "iota"
        and indices.attrs["iota_dimension"] == axis
        and indices.dtype.is_integer
        and indices.dims[axis] - 1 <= indices.dtype.max
    )


def _arg_reducer(direction: str, commutative: bool, at: Builder, *parameters: Instruction) -> Instruction:
    a, i, b, j = parameters
    keeps = at.elementwise("or", at.compare(direction, a, b), at.compare("NE", a, a))
    wins, ties = keeps, at.compare("EQ", a, b)
    if commutative:
        wins, ties = at.elementwise("and", keeps, at.compare("EQ", b, b)), at.elementwise("or", keeps, ties)
    keeps_index = at.elementwise("or", wins, at.elementwise("and", ties, at.compare("LT", i, j)))
    return at.pack([at.elementwise("select", keeps, a, b), at.elementwise("select", keeps_index, i, j)])
