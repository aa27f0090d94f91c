"""Seeded arguments for the benchmarks, at full size or shrunk."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

#: A JAX function, and the arguments to call it with.
Case = tuple[Callable[..., Any], Sequence[Any]]


class Inputs:
    """Programs state their full sizes, and read the actual ones from their arguments' shapes."""

    def __init__(self, tiny: bool) -> None:
        self.tiny, self.rng = tiny, np.random.default_rng(0)

    def size(self, full: int) -> int:
        """Equal sizes shrink alike, so that shapes still fit together."""
        return min(full, 5 + full % 7) if self.tiny else full

    def normal(self, *dims: int, dtype: DTypeLike = np.float32) -> np.ndarray:
        return self.rng.standard_normal([self.size(x) for x in dims], np.float32).astype(dtype)

    def weights(self, *dims: int, dtype: DTypeLike = np.float32) -> np.ndarray:
        """Scaled so that a product with them is about as large as its other factor."""
        return (self.normal(*dims) / math.sqrt(self.size(dims[-2]))).astype(dtype)

    def indices(self, *dims: int, below: int) -> np.ndarray:
        return self.rng.integers(0, self.size(below), [self.size(x) for x in dims], np.int32)
