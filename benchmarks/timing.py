"""Times calls in turns, so that a change in the machine's load falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

Result = TypeVar("Result")

#: A turn is this long, or `_FEWEST_CALLS` long if that is more.
_TURN_SECONDS = 0.03
_FEWEST_CALLS = 3
#: Idle threads spin for a while before they sleep, and would take cores from the next turn.
_PAUSE_SECONDS = 0.015


def timed(call: Callable[[], Result]) -> tuple[Result, float]:
    start = time.perf_counter()
    result = call()
    return result, time.perf_counter() - start


def _turn(call: Callable[[], object]) -> float:
    time.sleep(_PAUSE_SECONDS)
    call()  # Wakes this side's threads and refills the caches.
    samples: list[float] = []
    deadline = time.perf_counter() + _TURN_SECONDS
    while len(samples) < _FEWEST_CALLS or time.perf_counter() < deadline:
        samples.append(timed(call)[1])
    return statistics.median(samples)


def time_in_turns(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Seconds for each call: the median of its best turn, since other load can only add time."""
    turns = [[_turn(call) for call in calls] for _ in range(rounds)]
    return [min(medians) for medians in zip(*turns, strict=True)]
