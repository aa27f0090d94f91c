"""Normal form: ops that are written in terms of others. Each does the same arithmetic as before.

y = f32[4] map(a, b), to_apply=add_f32   ->   y = f32[4] add(a, b)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...hlo.attrs import Raw, WindowDim
from ...hlo.dtypes import DTYPES, S32, S64, Kind, unsigned
from ...hlo.ir import Computation, Instruction
from ...hlo.reducers import MONOIDS
from ...hlo.shape import ArrayShape, leaves
from ..builder import Builder, RuleSet
from ..effects import is_set
from ..patterns import identity_of, uniform_value
from ..rebuild import inline, is_liftable, lift

RULES = RuleSet(required=True)


@RULES.on("bitcast-convert")
def expand_width_change(node: Instruction, b: Builder) -> Instruction | None:
    """The narrow type's extra minor axis runs over the wide type's bits, from the least significant."""
    (x,) = node.operands
    source, target = x.dtype, node.dtype
    if source is target:
        return x
    if source.bits == target.bits or any(
        dtype.kind is Kind.COMPLEX or f"u{dtype.bits}" not in DTYPES for dtype in (source, target)
    ):
        return None
    bits = b.convert(x, unsigned(source.bits), "bitcast-convert")
    if source.bits > target.bits:
        wide = b.broadcast(bits, node.dims, range(len(x.dims)))
        places = b.iota(wide.dtype, node.dims, len(x.dims))
        shifts = b.elementwise("multiply", places, b.full(wide.array, target.bits))
        result = b.convert(b.elementwise("shift-right-logical", wide, shifts), unsigned(target.bits))
    else:
        result, *higher = (
            b.convert(b.pick(bits, len(node.dims), k), unsigned(target.bits)) for k in range(x.dims[-1])
        )
        for place, part in enumerate(higher, start=1):
            shifted = b.elementwise("shift-left", part, b.full(part.array, place * source.bits))
            result = b.elementwise("or", result, shifted)
    return b.convert(result, target, "bitcast-convert")


@RULES.on("map")
def expand_map(node: Instruction, b: Builder) -> Instruction | None:
    """-> the function's ops on whole arrays if they are all elementwise, else a loop over the elements."""
    function: Computation = node.attrs["to_apply"]
    inputs = [b.convert(x, p.dtype) for x, p in zip(node.operands, function.parameters, strict=True)]
    if is_liftable(function):
        return b.convert(lift(b, function, inputs), node.dtype)
    size = node.array.size
    vectors = [b.reshape(x, (size,)) for x in inputs]
    (result,) = _scan_loop(b, function, vectors, [], [ArrayShape(function.root.dtype, (size,))], axis=0)
    return b.convert(b.reshape(result, node.dims), node.dtype)


@RULES.on("scan")
def expand_cumulative_scan(node: Instruction, b: Builder) -> Instruction | None:
    """An associative scan with one commutative op -> the reduce-window that JAX writes for the CPU."""
    step: Computation = node.attrs["to_apply"]
    if len(node.operands) != 2 or _carry_count(node) != 1 or not is_set(node, "is_associative"):
        return None
    x, init = node.operands
    if step.root.opcode != "tuple" or len(step.root.operands) != 2 or 0 in x.dims:
        return None
    total, carry = step.root.operands
    if total is not carry or total.opcode not in MONOIDS:
        return None
    identity = identity_of(total.opcode, x.dtype)
    if step.parameters not in (total.operands, total.operands[::-1]) or identity is None:
        return None
    if uniform_value(init) != identity:
        return None
    (axis,), backwards = node.ints("dimensions"), is_set(node, "is_reverse")
    others = x.dims[axis] - 1
    along = WindowDim(others + 1, pad_low=0 if backwards else others, pad_high=others if backwards else 0)
    attrs = {
        "window": tuple(along if k == axis else WindowDim(1) for k in range(len(x.dims))),
        "to_apply": b.reducer(step.name, [x.dtype] * 2, lambda at, p, q: at.elementwise(total.opcode, p, q)),
    }
    totals = b.add("reduce-window", x.shape, (x, init.operands[0] if init.dims else init), attrs)
    return b.pack([totals, b.pick(totals, axis, 0 if backwards else others)])


@RULES.on("scan")
def expand_scan(node: Instruction, b: Builder) -> Instruction | None:
    """Any other scan -> a loop."""
    carries = _carry_count(node)
    split, shapes = len(node.operands) - carries, list(leaves(node.shape))
    results = _scan_loop(
        b,
        node.attrs["to_apply"],
        node.operands[:split],
        node.operands[split:],
        shapes[: len(shapes) - carries],
        axis=node.ints("dimensions")[0],
        backwards=is_set(node, "is_reverse"),
    )
    return b.nest(node.shape, results)


def _carry_count(scan: Instruction) -> int:
    count = scan.attrs["num_carries"]
    return int(count.text) if isinstance(count, Raw) else count


def _scan_loop(
    b: Builder,
    step: Computation,
    inputs: Sequence[Instruction],
    inits: Sequence[Instruction],
    outputs: Sequence[ArrayShape],
    axis: int,
    backwards: bool = False,
) -> list[Instruction]:
    """Runs `step(*input slices, *carries) -> (*output slices, *carries)` along an axis."""
    length = (inputs[0].array if inputs else outputs[0]).dims[axis]
    blanks = [b.full(shape, 0) for shape in outputs]
    if length == 0:
        return [*blanks, *inits]

    def trip(at: Builder, counter: Instruction, state: list[Instruction]) -> list[Instruction]:
        position = (
            at.elementwise("subtract", at.full(counter.array, length - 1), counter) if backwards else counter
        )
        sources, carries = state[: len(inputs)], state[len(inputs) + len(outputs) :]

        def starts(x: Instruction) -> list[Instruction]:
            return [position if k == axis else at.full(counter.array, 0) for k in range(len(x.dims))]

        def one_step(x: Instruction) -> tuple[int, ...]:
            return (*x.dims[:axis], 1, *x.dims[axis + 1 :])

        slices = [at.pick(at.dynamic_slice(x, starts(x), one_step(x)), axis, 0) for x in sources]
        results = at.leaves(inline(at, step, [*slices, *carries]))
        written = [
            at.update_slice(x, at.reshape(result, one_step(x)), starts(x))
            for x, result in zip(state[len(inputs) :], results[: len(outputs)], strict=False)
        ]
        return [*sources, *written, *results[len(outputs) :]]

    return _repeat(b, step.name, length, [*inputs, *blanks, *inits], trip)[len(inputs) :]


def _repeat(
    b: Builder,
    name: str,
    trips: int,
    state: Sequence[Instruction],
    trip: Callable[[Builder, Instruction, list[Instruction]], list[Instruction]],
) -> list[Instruction]:
    """The state after `state = trip(builder, counter, state)` for each counter below `trips`."""
    init = b.pack([b.constant(S32 if trips <= S32.max else S64, 0), *state])

    def condition(at: Builder, packed: Instruction) -> Instruction:
        counter = at.element(packed, 0)
        return at.compare("LT", counter, at.full(counter.array, trips))

    def body(at: Builder, packed: Instruction) -> Instruction:
        counter, *rest = at.leaves(packed)
        return at.pack([at.elementwise("add", counter, at.full(counter.array, 1)), *trip(at, counter, rest)])

    attrs = {
        "condition": b.computation(f"{name}.condition", [init.shape], condition),
        "body": b.computation(f"{name}.body", [init.shape], body),
    }
    return b.leaves(b.add("while", init.shape, (init,), attrs))[1:]
