"""How often a loop in normal form runs, where its counter shows that.

i = 2; while i < 9: i += 3   ->   3 trips
"""

from __future__ import annotations

from ..hlo.ir import Computation, Instruction
from .patterns import uniform_value

_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE", "EQ": "EQ", "NE": "NE"}


def trip_count(loop: Instruction) -> int | None:
    """None unless an integer goes from a constant to a constant, by a constant step and without wrapping."""
    condition: Computation = loop.attrs["condition"]
    test = condition.root
    if uniform_value(test) == 0:
        return 0
    if test.opcode != "compare" or not test.operands[0].dtype.is_integer:
        return None
    (counter, bound), direction = test.operands, test.attrs["direction"]
    if counter.opcode == "constant":
        counter, bound, direction = bound, counter, _MIRRORED[direction]
    if (index := _state_index(counter, condition)) is None:
        return None
    first, limit = uniform_value(loop.operands[0].operands[index]), uniform_value(bound)
    if first is None or limit is None:
        return None
    distance = int(limit) - int(first)
    # Past here the loop runs while the counter has not covered `distance`, upwards or downwards.
    distance += {"LE": 1, "GE": -1}.get(direction, 0)
    if direction == "EQ":
        return 0 if distance else None
    if distance == 0 or (direction != "NE" and (distance > 0) != (direction in ("LT", "LE"))):
        return 0
    step = _step(loop.attrs["body"], index)
    if not step or (step > 0) != (distance > 0) or (direction == "NE" and distance % step):
        return None
    trips = -(-distance // step)
    return trips if counter.dtype.min <= first + trips * step <= counter.dtype.max else None


def _state_index(node: Instruction, computation: Computation) -> int | None:
    is_read = node.opcode == "get-tuple-element" and node.operands == computation.parameters
    return node.attrs["index"] if is_read else None


def _step(body: Computation, index: int) -> int | None:
    update = body.root.operands[index]
    if update.opcode not in ("add", "subtract"):
        return None
    counter, step = update.operands
    if update.opcode == "add" and counter.opcode == "constant":
        counter, step = step, counter
    if _state_index(counter, body) != index or (value := uniform_value(step)) is None:
        return None
    return int(value) if update.opcode == "add" else -int(value)
