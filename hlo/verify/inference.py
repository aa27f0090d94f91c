"""The shape that an op gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..dtypes import PRED
from ..errors import VerifyError
from ..ops import is_elementwise
from ..shape import ArrayShape, Shape, TupleShape


def infer_shape(opcode: str, operand_shapes: Sequence[Shape], attrs: Mapping[str, Any]) -> Shape:
    if opcode == "tuple":
        return TupleShape(tuple(operand_shapes))
    if opcode == "get-tuple-element" and isinstance(operand_shapes[0], TupleShape):
        return operand_shapes[0].elements[attrs["index"]]
    if is_elementwise(opcode) and isinstance(last := operand_shapes[-1], ArrayShape):
        return last.with_dtype(PRED) if opcode == "compare" else last
    raise VerifyError(f"the shape of {opcode} must be written")
