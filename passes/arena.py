"""Packs buffers into one arena, by when they are live."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from ..hlo.program import ALIGNMENT

#: Arrays of whole pages would all start in one cache set, and a kernel's streams would evict each other.
_PAGE, _STAGGER = 4096, 5 * ALIGNMENT


def _padded(size: int) -> int:
    size = -(-size // ALIGNMENT) * ALIGNMENT
    return size + _STAGGER if size >= 8 * _PAGE and size % _PAGE == 0 else size


def pack(buffers: Sequence[tuple[int, int, int]]) -> tuple[list[int], int]:
    """Offsets for (bytes, first use, last use), and the arena's size. Each buffer takes the smallest hole
    that fits it when it comes to life, which is linear in time and reuses what was in cache last."""
    events = [(first, 0, -size, k) for k, (size, first, _) in enumerate(buffers)]
    events += [(last, 1, 0, k) for k, (_, _, last) in enumerate(buffers)]
    offsets, end = [0] * len(buffers), 0
    holes: list[tuple[int, int]] = []  # (start, stop), in order and never touching
    for _, ends, _, k in sorted(events):
        if not (size := _padded(buffers[k][0])):
            continue
        if ends:
            _release(holes, offsets[k], offsets[k] + size)
            continue
        fitting = [(stop - start, n) for n, (start, stop) in enumerate(holes) if stop - start >= size]
        if fitting:
            start, stop = holes.pop(n := min(fitting)[1])
            holes[n:n] = [(start + size, stop)] * (start + size < stop)
        else:
            start = holes.pop()[0] if holes and holes[-1][1] == end else end
            end = start + size
        offsets[k] = start
    return offsets, end


def _release(holes: list[tuple[int, int]], start: int, stop: int) -> None:
    n = bisect.bisect(holes, (start, stop))
    if n < len(holes) and holes[n][0] == stop:
        stop = holes.pop(n)[1]
    if n and holes[n - 1][1] == start:
        n -= 1
        start = holes.pop(n)[0]
    holes.insert(n, (start, stop))
