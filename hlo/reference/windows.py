"""Which input elements a sliding window meets, for reduce-window and convolution."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..attrs import WindowDim


class Tap(NamedTuple):
    """One position in the window: the outputs for which it holds an input element, and those elements."""

    offset: tuple[int, ...]
    outputs: tuple[slice, ...]
    inputs: tuple[slice, ...]


def _as_slice(progression: np.ndarray) -> slice:
    step = progression[1] - progression[0] if len(progression) > 1 else 1
    return slice(int(progression[0]), int(progression[-1]) + 1, int(step))


def _axis_taps(dim: WindowDim, input_size: int, output_size: int) -> Iterator[tuple[int, slice, slice]]:
    origins = np.arange(output_size) * dim.stride - dim.pad_low
    for offset in range(dim.size):
        element, hole = np.divmod(origins + offset * dim.window_dilation, dim.base_dilation)
        (hits,) = np.nonzero((hole == 0) & (element >= 0) & (element < input_size))
        if len(hits):
            yield offset, _as_slice(hits), _as_slice(element[hits])


def taps(window: Sequence[WindowDim], input_dims: Sequence[int], output_dims: Sequence[int]) -> Iterator[Tap]:
    """The window's positions in row-major order. Padding and the holes of a dilation are left out."""
    for axes in itertools.product(*map(_axis_taps, window, input_dims, output_dims)):
        yield Tap(tuple(a[0] for a in axes), tuple(a[1] for a in axes), tuple(a[2] for a in axes))
