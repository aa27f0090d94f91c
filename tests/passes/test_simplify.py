import numpy as np
import pytest

from hlofuse.hlo.dtypes import F32
from hlofuse.hlo.reference.evaluator import evaluate_module
from hlofuse.passes.simplify import simplify
from support.pass_checks import assert_same_bits, checked, edge_values, module_of, only, opcodes

CALLEES = """
replace { old = f32[] parameter(0)  ROOT new = f32[] parameter(1) }
flip { x = f32[2] parameter(0)  ROOT y = f32[2] negate(x) }
size { x = f32[2] parameter(0)  ROOT y = f32[2] abs(x) }
sum_and_max {
  a = s32[] parameter(0)  b = f32[] parameter(1)  c = s32[] parameter(2)  d = f32[] parameter(3)
  s = s32[] add(a, c)  m = f32[] maximum(b, d)  ROOT r = (s32[], f32[]) tuple(s, m)
}
"""
X = "x = f32[4,6] parameter(0) "

#: name: (the entry's body, the ops that it becomes)
CASES = {
    "keepdims idiom": (
        """x = f32[4] parameter(0)  a = f32[4,1] reshape(x)  b = f32[4,1] broadcast(a), dimensions={0,1}
        c = f32[4] reshape(b)  d = f32[4,6] broadcast(c), dimensions={0}""",
        "broadcast",
    ),
    "reshapes": (X + "a = f32[24] reshape(x)  b = f32[2,12] reshape(a)", "reshape"),
    "reshape of a broadcast": (
        "x = f32[4] parameter(0)  a = f32[6,4,2] broadcast(x), dimensions={1}  b = f32[2,3,4,2,1] reshape(a)",
        "broadcast",
    ),
    "reshape that merges a varying axis": (
        "x = f32[4] parameter(0)  a = f32[4,6] broadcast(x), dimensions={0}  b = f32[6,4] reshape(a)",
        "broadcast reshape",
    ),
    "broadcasts": (
        X
        + "a = f32[4,2,6] broadcast(x), dimensions={0,2}  b = f32[3,4,2,6] broadcast(a), dimensions={1,2,3}",
        "broadcast",
    ),
    "broadcast of a unit axis": (X + "a = f32[4,1,6] broadcast(x), dimensions={0,2}", "reshape"),
    "moved iota": (
        """n = s32[3] iota(), iota_dimension=0  a = s32[3,4] broadcast(n), dimensions={0}
        b = s32[4,3] transpose(a), dimensions={1,0}  c = s32[2,2,3] reshape(b)
        d = s32[1,2,2] slice(c), slice={[1:2], [0:2], [0:2]}""",
        "iota",
    ),
    "transposes": (
        """x = f32[2,3,4] parameter(0)  a = f32[3,4,2] transpose(x), dimensions={1,2,0}
        b = f32[4,3,2] transpose(a), dimensions={1,0,2}""",
        "transpose",
    ),
    "transpose of a unit axis": (
        "x = f32[1,5] parameter(0)  y = f32[5,1] transpose(x), dimensions={1,0}",
        "reshape",
    ),
    "transpose of a broadcast": (
        """x = f32[4] parameter(0)  a = f32[4,6,2] broadcast(x), dimensions={0}
        b = f32[6,2,4] transpose(a), dimensions={1,2,0}""",
        "broadcast",
    ),
    "reverses": (
        X + "a = f32[4,6] reverse(x), dimensions={0,1}  b = f32[4,6] reverse(a), dimensions={1}",
        "reverse",
    ),
    "slices": (
        """x = f32[20] parameter(0)  a = f32[9] slice(x), slice={[1:19:2]}
        b = f32[3] slice(a), slice={[2:9:3]}""",
        "slice",
    ),
    "slice of a broadcast": (
        """x = f32[4] parameter(0)  a = f32[4,6] broadcast(x), dimensions={0}
        b = f32[2,3] slice(a), slice={[1:3], [0:6:2]}""",
        "slice broadcast",
    ),
    "slice within a piece": (
        """a = f32[3] parameter(0)  b = f32[4] parameter(1)  c = f32[10] concatenate(a, b, a), dimensions={0}
        y = f32[2] slice(c), slice={[4:8:2]}""",
        "slice",
    ),
    "slice across pieces": (
        """a = f32[3] parameter(0)  c = f32[6] concatenate(a, a), dimensions={0}
        y = f32[2] slice(c), slice={[2:4]}""",
        "concatenate slice",
    ),
    **{
        f"slice {cut} of a pad": (
            f"""x = f32[3] parameter(0)  v = f32[] parameter(1)  p = f32[8] pad(x, v), padding=2_3
            y = f32[3] slice(p), slice={{{cut}}}""",
            expected,
        )
        for cut, expected in (("[2:5]", ""), ("[5:8]", "broadcast"), ("[4:7]", "pad slice"))
    },
    "negative pad": (X + "v = f32[] parameter(1)  y = f32[3,3] pad(x, v), padding=-1_0x-1_-2", "slice"),
    "join of one scalar": (
        """v = f32[] parameter(0)  a = f32[2] broadcast(v), dimensions={}
        b = f32[4] concatenate(a, a), dimensions={0}  c = f32[7] pad(b, v), padding=0_0_1""",
        "broadcast",
    ),
    "arithmetic on broadcasts": (
        """x = f32[4] parameter(0)  s = f32[] parameter(1)  a = f32[4,6] broadcast(x), dimensions={0}
        b = f32[4,6] broadcast(s), dimensions={}  y = f32[4,6] divide(a, b)""",
        "broadcast divide broadcast",
    ),
    "outer sum": (
        """x = f32[4] parameter(0)  a = f32[4,4] broadcast(x), dimensions={0}
        b = f32[4,4] broadcast(x), dimensions={1}  y = f32[4,4] add(a, b)""",
        "broadcast broadcast add",
    ),
    "arithmetic with keepdims": (
        "x = f32[4] parameter(0)  a = f32[4,1] reshape(x)  b = f32[4,1] abs(a)  c = f32[4] reshape(b)",
        "abs",
    ),
    "double negation": (X + "a = f32[4,6] negate(x)  b = f32[4,6] negate(a)", ""),
    "float minus itself": (X + "y = f32[4,6] subtract(x, x)", "subtract"),
    "float equal to itself": (X + "y = pred[4,6] compare(x, x), direction=EQ", "compare"),
    "integer minus itself": ("x = s32[4] parameter(0)  y = s32[4] subtract(x, x)", "broadcast"),
    "integer equal to itself": (
        "x = s32[4] parameter(0)  y = pred[4] compare(x, x), direction=GE",
        "broadcast",
    ),
    "integer offsets": (
        "x = s8[] parameter(0)  c = s8[] constant(99)  a = s8[] add(x, c)  b = s8[] add(a, c)",
        "add",
    ),
    "float offsets": (
        "x = f32[] parameter(0)  c = f32[] constant(1)  a = f32[] add(x, c)  b = f32[] add(a, c)",
        "add add",
    ),
    "constant predicate": (
        X + "p = pred[] constant(false)  n = f32[4,6] abs(x)  y = f32[4,6] select(p, n, x)",
        "",
    ),
    "negated predicate": (
        X
        + """p = pred[4,6] parameter(1)  q = pred[4,6] not(p)  n = f32[4,6] abs(x)
        y = f32[4,6] select(q, n, x)""",
        "abs select",
    ),
    "bitcast-converts": (X + "a = s32[4,6] bitcast-convert(x)  b = f32[4,6] bitcast-convert(a)", ""),
    "reduce-precision": (
        X + "y = f32[4,6] reduce-precision(x), exponent_bits=8, mantissa_bits=7",
        "reduce-precision",
    ),
    "constant starts": (
        X
        + """i = s32[] constant(9)  j = s32[] constant(-2)
        y = f32[2,3] dynamic-slice(x, i, j), dynamic_slice_sizes={2,3}""",
        "slice",
    ),
    "update of everything": (
        X
        + "u = f32[4,6] parameter(1)  i = s32[] parameter(2)  y = f32[4,6] dynamic-update-slice(x, u, i, i)",
        "",
    ),
    "gather of one slice": (
        X
        + """i = s32[1,1] parameter(1)  y = f32[1,3] gather(x, i), offset_dims={1}, collapsed_slice_dims={0},
        start_index_map={1}, index_vector_dim=1, slice_sizes={1,3}""",
        "reshape dynamic-slice",
    ),
    "scatter of one window": (
        X
        + """i = s8[1] parameter(1)  u = f32[5] parameter(2)
        y = f32[4,6] scatter(x, i, u), to_apply=subtract_f32,
        update_window_dims={0}, inserted_window_dims={0}, scatter_dims_to_operand_dims={0},
        index_vector_dim=0""",
        "reshape compare compare and broadcast dynamic-slice reshape subtract select dynamic-update-slice",
    ),
    **{
        f"scatter at {start}": (
            X
            + f"""i = s32[2] constant({start})  u = f32[2,2] parameter(1)
            y = f32[4,6] scatter(x, i, u), update_window_dims={{0,1}}, inserted_window_dims={{}},
              scatter_dims_to_operand_dims={{1,0}}, index_vector_dim=0, to_apply=replace""",
            expected,
        )
        for start, expected in (("{4, 2}", "dynamic-update-slice"), ("{2, 3}", ""), ("{-1, 0}", ""))
    },
    "constant pred branch": (
        """x = f32[2] parameter(0)  p = pred[] constant(false)
        y = f32[2] conditional(p, x, x), true_computation=flip, false_computation=size""",
        "abs",
    ),
    "branch out of range": (
        """x = f32[2] parameter(0)  i = s32[] constant(-2)
        y = f32[2] conditional(i, x, x), branch_computations={size, flip}""",
        "negate",
    ),
    "maximum of one element": (
        """x = f32[9,1] parameter(0)  z = f32[] constant(-inf)
        y = f32[9] reduce(x, z), dimensions={1}, to_apply=maximum_f32""",
        "reshape",
    ),
    "one element and an init": (
        """x = f32[9,1] parameter(0)  z = f32[] constant(3)
        y = f32[9] reduce(x, z), dimensions={1}, to_apply=subtract_f32""",
        "broadcast reshape subtract",
    ),
    "reduce after keepdims": (
        X
        + """a = f32[1,4,6] reshape(x)  z = f32[] constant(-inf)
        y = f32[6] reduce(a, z), dimensions={0,1}, to_apply=maximum_f32""",
        "reduce",
    ),
    "unused result of a reduce": (
        X
        + """n = s32[4,6] parameter(1)  z = s32[] constant(0)  low = f32[] constant(-inf)
        r = (s32[4], f32[4]) reduce(n, x, z, low), dimensions={1}, to_apply=sum_and_max
        y = f32[4] get-tuple-element(r), index=1""",
        "reduce",
    ),
    "folded scalars": ("a = u32[] constant(32)  b = u32[] constant(13)  y = u32[] subtract(a, b)", ""),
    "folded table": (
        "a = s32[3] constant({1, 2, 3})  b = s32[6] concatenate(a, a), dimensions={0}  y = f32[6] convert(b)",
        "",
    ),
    "inexact op on a constant": ("a = f32[] constant(3)  y = f32[] exponential(a)", "exponential"),
    "denormal product": ("a = f32[] constant(1e-20)  y = f32[] multiply(a, a)", "multiply"),
    "large result of constants": (
        "a = f32[2] constant({1, 2})  z = f32[] constant(0)  y = f32[1002] pad(a, z), padding=0_1000",
        "pad",
    ),
}

#: Cases with sums, which are exact in any order only for small whole numbers.
SUM_CASES = {
    "sum of one element": (
        """x = f32[9,1] parameter(0)  z = f32[] constant(0)
        y = f32[9] reduce(x, z), dimensions={1}, to_apply=add_f32""",
        "reshape",
    ),
    **{
        f"{dtype} sum of sums from {init}": (
            f"""x = {dtype}[2,3,4] parameter(0)  z = {dtype}[] constant({init})
            a = {dtype}[3,4] reduce(x, z), dimensions={{0}}, to_apply=add_{dtype}
            y = {dtype}[3] reduce(a, z), dimensions={{1}}, to_apply=add_{dtype}""",
            expected,
        )
        for dtype, init, expected in (
            ("f32", 0, "reduce"),
            ("f32", 1, "reduce reduce"),
            ("bf16", 0, "reduce reduce"),
        )
    },
    "outer product": (
        """a = bf16[3,1,2] parameter(0)  b = bf16[2,1,4] parameter(1)  y = f32[2,3,4] dot(a, b),
        lhs_batch_dims={2}, rhs_batch_dims={0}, lhs_contracting_dims={1}, rhs_contracting_dims={1}""",
        "convert reshape transpose broadcast convert reshape broadcast multiply",
    ),
    "transposed dot": (
        """a = f32[2,3,4,5] parameter(0)  b = f32[3,2,5,6] parameter(1)  d = f32[2,3,4,6] dot(a, b),
        lhs_batch_dims={0,1}, rhs_batch_dims={1,0}, lhs_contracting_dims={3}, rhs_contracting_dims={2}
        y = f32[3,2,6,4] transpose(d), dimensions={1,0,3,2}""",
        "dot",
    ),
    "transposed dot with another user": (
        X
        + """d = f32[4,4] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}
        t = f32[4,4] transpose(d), dimensions={1,0}  y = f32[4,4] add(d, t)""",
        "dot transpose add",
    ),
}


@pytest.mark.parametrize("name", CASES | SUM_CASES)
def test_rule(name):
    entry, expected = (CASES | SUM_CASES)[name]
    assert opcodes(checked(simplify, module_of(entry, CALLEES), edges=name in CASES).entry) == expected


def with_constant(opcode, dtype, constant):
    return module_of(
        f"""x = {dtype}[15] parameter(0)  c = {dtype}[] constant({constant})
        b = {dtype}[15] broadcast(c), dimensions={{}}  y = {dtype}[15] {opcode}(x, b)"""
    )


@pytest.mark.parametrize(
    ("opcode", "dtype", "constant", "root"),
    [
        ("add", "f32", "0", "add"),
        ("add", "f32", "-0", "parameter"),
        ("add", "s32", "0", "parameter"),
        ("subtract", "f32", "0", "parameter"),
        ("subtract", "f32", "-0", "subtract"),
        ("multiply", "bf16", "1", "parameter"),
        ("multiply", "f32", "0", "multiply"),
        ("multiply", "s32", "0", "broadcast"),
        ("divide", "s32", "1", "parameter"),
        ("divide", "s32", "4", "divide"),
        ("divide", "f32", "-8", "multiply"),
        ("divide", "f32", "3", "divide"),
        ("divide", "f16", "32768", "divide"),
        ("maximum", "f32", "-inf", "parameter"),
        ("maximum", "f32", "inf", "maximum"),
        ("minimum", "u8", "255", "parameter"),
        ("minimum", "u8", "0", "broadcast"),
        ("and", "s8", "-1", "parameter"),
        ("and", "pred", "false", "broadcast"),
        ("or", "pred", "true", "broadcast"),
        ("xor", "u32", "0", "parameter"),
        ("shift-left", "u32", "0", "parameter"),
        ("power", "f32", "0", "broadcast"),
        ("power", "f32", "1", "parameter"),
        ("power", "s32", "2", "multiply"),
        ("power", "bf16", "2", "multiply"),
        ("power", "bf16", "-1", "divide"),
        ("power", "f32", "2.5", "power"),
    ],
)
def test_op_with_a_constant(opcode, dtype, constant, root):
    assert checked(simplify, with_constant(opcode, dtype, constant)).entry.root.opcode == root


@pytest.mark.parametrize("exponent", [3, -2, 0.5, -0.5, 1.5, -1.5])
def test_expanded_powers_stay_within_two_ulps_and_agree_at_the_edges(exponent):
    result, x = simplify(with_constant("power", "f32", exponent)), edge_values(F32)
    assert "power" not in opcodes(result.entry)
    with np.errstate(all="ignore"):
        want = np.power(x.astype(np.float64), np.full(x.shape, exponent)).astype(np.float32)
    (got,) = evaluate_module(result, [x])
    ordinary = np.isfinite(want) & (want != 0)
    assert_same_bits([got[~ordinary]], [want[~ordinary]])
    np.testing.assert_array_max_ulp(got[ordinary], want[ordinary], 2)


@pytest.mark.parametrize(
    ("types", "converts"),
    [
        ("bf16 f32 bf16", 0),
        ("f32 bf16 f32", 2),
        ("f16 f32 s8", 1),
        ("s8 s32 s8", 0),
        ("s8 u32 s64", 2),
        ("s16 f32 s32", 1),
        ("s16 f32 s8", 2),
        ("s32 f32 s32", 2),
        ("pred f32 s32", 1),
        ("f32 s32 f32", 2),
    ],
)
def test_converts_merge_only_when_exact(types, converts):
    a, b, c = types.split()
    module = module_of(f"x = {a}[20] parameter(0)  y = {b}[20] convert(x)  z = {c}[20] convert(y)")
    assert opcodes(checked(simplify, module).entry).count("convert") == converts


def test_a_swapped_dot_swaps_its_precisions():
    module = module_of(
        """a = f32[2,3] parameter(0)  b = f32[3,4] parameter(1)
        d = f32[2,4] dot(a, b), lhs_contracting_dims={1}, rhs_contracting_dims={0},
        operand_precision={high,highest}
        y = f32[4,2] transpose(d), dimensions={1,0}"""
    )
    assert only(simplify(module).entry, "dot").attrs["operand_precision"] == ("highest", "high")
