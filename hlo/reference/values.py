"""Values as the evaluator holds them: arrays, and nested tuples of arrays."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from ..shape import ArrayShape, Shape

Value: TypeAlias = "np.ndarray | tuple[Value, ...]"


def flatten(value: Value) -> list[np.ndarray]:
    """The arrays in a value, depth first."""
    if isinstance(value, tuple):
        return [array for element in value for array in flatten(element)]
    return [value]


def nest(shape: Shape, arrays: Iterator[np.ndarray]) -> Value:
    """The inverse of `flatten`; takes from `arrays` as many as the shape holds."""
    if isinstance(shape, ArrayShape):
        return next(arrays)
    return tuple(nest(element, arrays) for element in shape.elements)


def compact(x: np.ndarray) -> np.ndarray:
    """`x` with each axis along which it is a broadcast cut down to one element."""
    if 0 not in x.strides:
        return x
    return x[tuple(slice(None) if stride else slice(1) for stride in x.strides)]
