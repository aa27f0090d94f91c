import numpy as np
import pytest

from hlofuse.hlo.reference.evaluator import evaluate_module
from hlofuse.hlo.verify.verifier import verify
from hlofuse.passes.contract import contract, spell_out_fmas
from support.pass_checks import assert_same_bits, module_of, only, opcodes, sample_arguments


def product_and(rest, dtype="f32"):
    parameters = " ".join(f"{name} = {dtype}[] parameter({k})" for k, name in enumerate("abc"))
    return f"{parameters}  p = {dtype}[] multiply(a, b)  {rest}"


@pytest.mark.parametrize(
    ("total", "c", "expected"),
    [("add(p, c)", -1, 1), ("add(c, p)", -1, 1), ("subtract(p, c)", 1, 1), ("subtract(c, p)", 1, -1)],
)
def test_the_product_is_not_rounded(total, c, expected):
    """(1 + e)(1 - e) is 1 - e^2, which alone would round to 1."""
    module, e = contract(module_of(product_and(f"y = f32[] {total}"))), 2.0**-20
    verify(module)
    assert (module.entry.root.name, module.entry.root.attrs) == ("y", {"contracted": True})
    (got,) = evaluate_module(module, [np.array(x, np.float32) for x in (1 + e, 1 - e, c)])
    assert got == expected * -(e**2)


@pytest.mark.parametrize(
    "entry",
    [
        product_and("s = f32[] add(p, c)  y = f32[] maximum(s, p)"),
        product_and("y = f32[] add(p, p)"),
        product_and("y = bf16[] add(p, c)", "bf16"),
        product_and("y = s32[] add(p, c)", "s32"),
        product_and("y = f32[] add(p, c)").replace("p =", "ROOT p ="),
    ],
    ids=["second user", "used twice", "narrow float", "integer", "root"],
)
def test_what_is_not_contracted(entry):
    assert all(node.opcode != "fma" for node in contract(module_of(entry)).entry.instructions)


def test_reducers_are_left_alone():
    module = module_of(
        """x = f32[4] parameter(0)  z = f32[] constant(0)
        y = f32[] reduce(x, z), dimensions={0}, to_apply=squares""",
        """squares { a = f32[] parameter(0)  b = f32[] parameter(1)  p = f32[] multiply(b, b)
        s = f32[] add(a, p) }""",
    )
    assert opcodes(contract(module).entry.root.attrs["to_apply"]) == "multiply add"


@pytest.mark.parametrize("total", ["add(c, p)", "subtract(p, c)", "subtract(c, p)"])
def test_spelling_out_restores_the_arithmetic_inside_fusions(total):
    module = module_of(
        """x = f32[] parameter(0)  y = f32[] parameter(1)  z = f32[] parameter(2)
        f = f32[] fusion(x, y, z), kind=kLoop, calls=fused, backend_config="tile"
        g = f32[] negate(f)  h = f32[] negate(f)  t = (f32[], f32[]) tuple(g, h)""",
        f"fused {{ {product_and(f'y = f32[] {total}')} }}",
    )
    contracted = contract(module)
    assert only(contracted.entry, "fusion").attrs["calls"].root.opcode == "fma"
    spelt = spell_out_fmas(contracted)
    verify(spelt)
    assert "fma" not in str(spelt)
    assert str(spelt).partition("ENTRY")[2] == str(module).partition("ENTRY")[2]
    for seed in range(40):
        arguments = sample_arguments(module, seed)
        assert_same_bits(evaluate_module(spelt, arguments), evaluate_module(module, arguments))


def test_an_fma_that_the_user_wrote_is_not_spelt_out():
    module = module_of("a = f32[] parameter(0)  y = f32[] fma(a, a, a)")
    assert opcodes(spell_out_fmas(module).entry) == "fma"
