"""What the shape rules share: how shapes are compared."""

from __future__ import annotations

from ..shape import UNBOUNDED, ArrayShape, Shape, TupleShape


def compatible(a: Shape, b: Shape) -> bool:
    """Equal, but for layouts and for which sizes are dynamic."""
    if isinstance(a, ArrayShape) and isinstance(b, ArrayShape):
        same = len(a.dims) == len(b.dims) and all(
            x == y or UNBOUNDED in (x, y) for x, y in zip(a.dims, b.dims)
        )
        return a.dtype is b.dtype and same
    if isinstance(a, TupleShape) and isinstance(b, TupleShape):
        return len(a.elements) == len(b.elements) and all(map(compatible, a.elements, b.elements))
    return False
