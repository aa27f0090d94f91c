import operator

import jax
import numpy as np
import pytest

from hlofuse.hlo.reference.evaluator import evaluate_module
from hlofuse.hlo.text.parser import parse_module
from hlofuse.passes.normalise import normalise
from hlofuse.passes.patterns import uniform_value
from hlofuse.passes.simplify import simplify
from hlofuse.passes.trip_count import trip_count
from support.pass_checks import checked, module_of, only, opcodes


def loop(body, nexts, *, trips=20, inits="x, y, z", before="", result=1):
    """A counted loop over three f32[4] arrays, which the body knows as a, b and c."""
    state = "(s32[], f32[4], f32[4], f32[4])"
    counter = f"s = {state} parameter(0)  i = s32[] get-tuple-element(s), index=0"
    reads = " ".join(f"{name} = f32[4] get-tuple-element(s), index={k + 1}" for k, name in enumerate("abc"))
    return module_of(
        f"""x = f32[4] parameter(0)  y = f32[4] parameter(1)  z = f32[4] parameter(2)  {before}
        zero = s32[] constant(0)  init = {state} tuple(zero, {inits})
        w = {state} while(init), condition=more, body=step
        r = f32[4] get-tuple-element(w), index={result}""",
        f"""more {{ {counter}  n = s32[] constant({trips})  ROOT go = pred[] compare(i, n), direction=LT }}
        step {{ {counter}  {reads}  one = s32[] constant(1)  j = s32[] add(i, one)  {body}
          ROOT t = {state} tuple(j, {nexts}) }}""",
    )


def simplified_loop(module):
    """The loop that is left, and the ops in its body besides the counter's add and the tuple ops."""
    node = only(checked(simplify, module).entry, "while")
    work = [op for op in opcodes(node.attrs["body"]).split() if "tuple" not in op]
    return node, " ".join(work[1:])


def test_dead_state_goes():
    node, work = simplified_loop(loop("d = f32[4] negate(a)  e = f32[4] add(b, c)", "d, e, b"))
    assert (str(node.shape), work) == ("(s32[], f32[4])", "negate")


def test_state_that_reaches_the_result_through_other_state_stays():
    node, _ = simplified_loop(loop("", "b, c, a"))
    assert len(node.shape.elements) == 4


def test_equal_invariants_are_passed_once():
    module = loop("d = f32[4] add(a, b)  e = f32[4] multiply(d, c)", "e, b, c", inits="x, y, y")
    assert len(simplified_loop(module)[0].shape.elements) == 3


def test_constants_and_broadcasts_sink_into_the_body():
    before = (
        "k = f32[4] constant({1, 2, 3, 4})  v = f32[] parameter(3)  wide = f32[4] broadcast(v), dimensions={}"
    )
    module = loop(
        "d = f32[4] add(a, b)  e = f32[4] multiply(d, c)", "e, b, c", inits="x, k, wide", before=before
    )
    node, work = simplified_loop(module)
    assert (str(node.shape), work) == ("(s32[], f32[4], f32[])", "add broadcast multiply")


def test_a_result_that_is_passed_through_needs_no_loop():
    result = checked(simplify, loop("d = f32[4] add(a, b)", "d, b, c", result=2))
    assert result.entry.root is result.entry.parameters[1]


def test_invariant_work_is_hoisted():
    body = """p = f32[4] multiply(b, c)  q = f32[4] abs(p)  r = f32[4] reverse(q), dimensions={0}
        d = f32[4] add(a, r)"""
    node, work = simplified_loop(loop(body, "d, b, c"))
    assert (len(node.shape.elements), work) == (3, "reverse add")


def test_work_that_would_take_more_memory_is_not_hoisted():
    body = "p = f64[4] convert(b)  q = f64[4] convert(a)  r = f64[4] add(p, q)  d = f32[4] convert(r)"
    assert simplified_loop(loop(body, "d, b, c"))[1] == "convert convert add convert"


@pytest.mark.parametrize("trips", [0, 1, 3])
def test_short_loops_are_unrolled(trips):
    result = checked(simplify, loop("d = f32[4] add(a, b)", "d, c, b", trips=trips))
    assert opcodes(result.entry).split() == ["add"] * trips


def test_a_short_loop_around_a_reduction_stays():
    body = """low = f32[] constant(-inf)  m = f32[] reduce(a, low), dimensions={0}, to_apply=maximum_f32
        wide = f32[4] broadcast(m), dimensions={}  d = f32[4] subtract(b, wide)"""
    assert simplified_loop(loop(body, "d, b, c", trips=3))[1] == "reduce broadcast subtract"


def test_threefry_becomes_straight_line_code_with_constant_shifts():
    draw, seed = jax.jit(lambda seed: jax.random.bits(jax.random.key(seed), (3, 5))), np.uint32(7)
    module = parse_module(draw.trace(seed).lower(lowering_platforms=("cpu",)).as_text("hlo"))
    assert any(
        node.opcode == "while" for computation in module.computations for node in computation.instructions
    )
    result = simplify(module)
    shifts = [node for node in result.entry.instructions if node.opcode == "shift-left"]
    assert len(result.computations) == 1
    assert len(shifts) == 20 and all(uniform_value(shift.operands[1]) for shift in shifts)
    np.testing.assert_array_equal(evaluate_module(result, [np.asarray(seed)])[0], draw(seed))


@pytest.mark.parametrize("direction", ["LT", "LE", "GT", "GE", "NE"])
@pytest.mark.parametrize(
    ("first", "limit", "step"),
    [(0, 9, 3), (2, 9, 3), (5, 5, 1), (9, -4, -2), (0, 127, 2), (0, 9, -1), (-120, -128, -4), (3, 1, 1)],
)
def test_trip_count_is_that_of_a_counter_that_does_not_wrap(direction, first, limit, step):
    module = module_of(
        f"first = s8[] constant({first})  w = s8[] while(first), condition=more, body=step",
        f"""more {{ i = s8[] parameter(0)  n = s8[] constant({limit})
          ROOT go = pred[] compare(i, n), direction={direction} }}
        step {{ i = s8[] parameter(0)  k = s8[] constant({step})  ROOT j = s8[] add(i, k) }}""",
    )
    counter, trips = first, 0
    while -128 <= counter <= 127 and getattr(operator, direction.lower())(counter, limit):
        counter, trips = counter + step, trips + 1
    assert trip_count(only(normalise(module).entry, "while")) == (trips if -128 <= counter <= 127 else None)
