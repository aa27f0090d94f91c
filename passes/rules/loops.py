"""Unrolls short loops, and takes from the others whatever need not go round. No arithmetic changes.

while (i, x, w, k = 3): x = x * exp(w) + k   ->   e = exp(w); while (i, x, e): x = x * e + 3
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from ...hlo.ir import Computation, Instruction, post_order
from ...hlo.ops import is_elementwise
from ...hlo.shape import leaves
from ..builder import Builder, Rewrite
from ..effects import CONTROL_FLOW, has_effects
from ..patterns import DATA_MOVING, is_literal
from ..rebuild import Values, copy_instructions, inline
from ..trip_count import trip_count
from ..uses import Uses
from .canonical import is_flat_loop

#: Trips of the longest loop that is unrolled. Threefry has 5 and Philox 10.
MAX_UNROLLED_TRIPS = 10
#: Instructions that unrolling may make, before they are simplified: threefry's 5 trips make about 300,
#: and compile time grows with their number.
MAX_UNROLLED_INSTRUCTIONS = 512
#: Bytes of a value that is worth hoisting whatever it is made from: it fits a register.
ALWAYS_HOISTED_BYTES = 8

_FREE = DATA_MOVING | {"constant", "iota", "tuple"}
_UNROLLABLE = _FREE | {"parameter", "get-tuple-element", "bitcast-convert"}


def plan_loop(loop: Instruction, uses: Uses) -> Rewrite | None:
    if not is_flat_loop(loop) or has_effects(loop):
        return None
    body, trips = loop.attrs["body"], trip_count(loop)
    if trips is not None and (trips <= 1 or _is_worth_unrolling(body, trips)):
        return partial(_unroll, body, trips)
    used = uses.used_elements(loop)
    plan = _SlimLoop.of(loop, used)
    return plan.build if plan.differs(used) else None


def _is_worth_unrolling(body: Computation, trips: int) -> bool:
    """Whether the trips can fuse into one kernel, which keeps the state out of memory."""
    return (
        trips <= MAX_UNROLLED_TRIPS
        and trips * len(body.instructions) <= MAX_UNROLLED_INSTRUCTIONS
        and all(node.opcode in _UNROLLABLE or is_elementwise(node.opcode) for node in body.instructions)
    )


def _unroll(body: Computation, trips: int, b: Builder, operands: tuple[Instruction, ...]) -> Instruction:
    (state,) = operands
    for _ in range(trips):
        state = inline(b, body, [state])
    return state


def _reads(computation: Computation) -> dict[Instruction, int]:
    """The instructions that unpack the state, and the element that each takes."""
    state = computation.parameters
    return {node: node.attrs["index"] for node in computation.instructions if node.operands == state}


def _hoistable(body: Computation, invariant_reads: Iterable[Instruction]) -> set[Instruction]:
    """Invariant instructions that do real work and are no larger than the largest array they come from."""
    source_bytes = {read: read.array.bytes for read in invariant_reads}
    hoistable: set[Instruction] = set()
    for node in body.instructions:
        # A loop might not end if it ran where it did not before.
        if node in source_bytes or node.opcode in CONTROL_FLOW or node.opcode == "parameter":
            continue
        if all(x in source_bytes for x in node.operands):
            own_bytes = sum(leaf.bytes for leaf in leaves(node.shape))
            largest = max((source_bytes[x] for x in node.operands), default=0)
            source_bytes[node] = own_bytes if node.opcode == "constant" else largest
            is_array = next(leaves(node.shape), None) is node.shape
            if is_array and node.opcode not in _FREE and own_bytes <= max(largest, ALWAYS_HOISTED_BYTES):
                hoistable.add(node)
    return hoistable


def _is_made_from_nothing(node: Instruction) -> bool:
    return node.opcode == "iota" or is_literal(node)


@dataclass(frozen=True, slots=True)
class _SlimLoop:
    """A loop, reduced to what the code after it depends on."""

    loop: Instruction
    #: The elements that the body passes on unchanged.
    invariant: frozenset[int]
    #: The elements that are needed and change, and those that are needed and do not.
    carried: list[int]
    inputs: list[int]
    #: The body's instructions that move in front of the loop, and those that stay.
    hoisted: list[Instruction]
    kept: list[Instruction]

    @staticmethod
    def of(loop: Instruction, used: Iterable[int]) -> _SlimLoop:
        body: Computation = loop.attrs["body"]
        reads, nexts = _reads(body), body.root.operands
        invariant = frozenset(k for k, x in enumerate(nexts) if reads.get(x) == k)
        hoistable = _hoistable(body, [read for read, k in reads.items() if k in invariant])
        needed = {*_reads(loop.attrs["condition"]).values(), *[k for k in used if k not in invariant]}
        live: set[Instruction] = set()
        pending = [nexts[k] for k in sorted(needed)]
        while pending:
            node = pending.pop()
            if node in live:
                continue
            live.add(node)
            if node in reads:
                needed.add(reads[node])
                pending.append(nexts[reads[node]])
            elif node not in hoistable:
                pending += node.operands
        ordered = [node for node in body.instructions if node in live and node not in reads]
        return _SlimLoop(
            loop,
            invariant,
            carried=sorted(needed - invariant),
            inputs=sorted(needed & invariant),
            hoisted=[node for node in ordered if node in hoistable],
            kept=[node for node in ordered if node not in hoistable],
        )

    def differs(self, used: Iterable[int]) -> bool:
        inits = self.loop.operands[0].operands
        distinct_inputs = {inits[k] for k in self.inputs}
        return (
            bool(self.hoisted)
            or len(self.carried) + len(distinct_inputs) < len(inits)
            or not self.invariant.isdisjoint(used)
            or any(x.opcode == "broadcast" or _is_made_from_nothing(x) for x in distinct_inputs)
        )

    def build(self, b: Builder, operands: tuple[Instruction, ...]) -> Instruction:
        condition: Computation = self.loop.attrs["condition"]
        body: Computation = self.loop.attrs["body"]
        inits = b.leaves(operands[0])
        outside: Values = {body.parameters[0]: operands[0]}
        copy_instructions(b, post_order(self.hoisted), outside)

        # Of a broadcast only the source goes round, and of a constant or an iota nothing.
        fixed = [*[inits[k] for k in self.inputs], *[outside[node] for node in self.hoisted]]
        sources = [x.operands[0] if x.opcode == "broadcast" else x for x in fixed]
        passed = list(dict.fromkeys(x for x in sources if not _is_made_from_nothing(x)))
        init = b.pack([*[inits[k] for k in self.carried], *passed])

        def enter(at: Builder, state: Instruction, old: Computation) -> tuple[Values, list[Instruction]]:
            """The values of `old`'s reads and of what was hoisted, and the state that is passed on."""
            elements = at.leaves(state)
            passing = elements[len(self.carried) :]
            inside = dict(zip(passed, passing, strict=True))
            for x, source in zip(fixed, sources, strict=True):
                if source not in inside:
                    inside[source] = at.like(source, (), source.dims)
                if x is not source:
                    inside[x] = at.like(x, [inside[source]], x.dims)
            by_index = dict(zip(self.carried, elements, strict=False))
            by_index |= {k: inside[inits[k]] for k in self.inputs}
            values = {read: by_index[k] for read, k in _reads(old).items() if k in by_index}
            values |= {node: inside[outside[node]] for node in self.hoisted}
            return values | {old.parameters[0]: state}, passing

        def new_condition(at: Builder, state: Instruction) -> Instruction:
            values, _ = enter(at, state, condition)
            copy_instructions(at, condition.instructions, values)
            return values[condition.root]

        def new_body(at: Builder, state: Instruction) -> Instruction:
            values, passing = enter(at, state, body)
            copy_instructions(at, self.kept, values)
            return at.pack([*[values[body.root.operands[k]] for k in self.carried], *passing])

        attrs = {
            "condition": b.computation(condition.name, [init.shape], new_condition),
            "body": b.computation(body.name, [init.shape], new_body),
        }
        finals = dict(zip(self.carried, b.leaves(b.add("while", init.shape, (init,), attrs)), strict=False))
        # An element that is not carried either keeps its init or is never read.
        return b.pack([finals.get(k, x) for k, x in enumerate(inits)])
