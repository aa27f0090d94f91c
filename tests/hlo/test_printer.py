import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jaxlib import _hlo

from hlofuse.hlo.attrs import Raw
from hlofuse.hlo.dtypes import F32
from hlofuse.hlo.errors import Error
from hlofuse.hlo.ir import Computation, Instruction, Module
from hlofuse.hlo.shape import ArrayShape, Layout
from hlofuse.hlo.text.parser import parse_module
from hlofuse.hlo.text.printer import print_module
from hlofuse.hlo.verify.verifier import verify

SCALAR = ArrayShape(F32, ())
#: Most of the grammar, in a form that both versions of XLA's parser take.
VARIED = r"""HloModule varied, is_scheduled=true
sum (a: f32[], b: f32[]) -> f32[] {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT add = f32[] add(a, b), metadata={op_name="a \"sum\"" source_line=3}
}
ENTRY main {
  x = f32[4,6]{0,1} parameter(0), sharding={replicated}
  i = s32[3,1] parameter(1)
  zero = f32[] constant(-0.0)
  odd = f32[2,2] constant({{nan(0x1), -nan}, {-inf, 1e-40}})
  mixed = (c64[], pred[2], f8e5m2[1,0]) constant(((1, 0.1), {true, false}, {{}}))
  less = pred[4,6] compare(x, x), direction=LT, type=TOTALORDER
  part = f32[2,6] slice(f32[4,6] %x), slice={[1:4:2], [0:6]}, control-predecessors={less}
  wide = f32[5,5] pad(part, zero), padding=1_1_1x0_-1_0
  pool = f32[2,6] reduce-window(x, zero), window={size=2x1 stride=2x1 pad=0_1x0_0}, to_apply=sum
  rows = f32[3,6] gather(x, i), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0},
    index_vector_dim=1, slice_sizes={1,6}
  back = f32[4,6] scatter(x, i, rows), update_window_dims={1}, inserted_window_dims={0},
    scatter_dims_to_operand_dims={0}, index_vector_dim=1, unique_indices=true, to_apply=sum
  gram = f32[4,4] dot(x, back), lhs_contracting_dims={1}, rhs_contracting_dims={1},
    operand_precision={HIGH,highest}
  conv = f32[4,4] convolution(x, x), dim_labels=bf_oi->bf
  ROOT all = tuple(gram, wide, mixed)
  other = f32[<=4]{0:T(8)} custom-call(), custom_call_target="a\"b\n", backend_config={"n": [1]}
}
"""


def as_xla_reads(text):
    options = _hlo.HloPrintOptions()
    options.print_large_constants = True
    return _hlo.hlo_module_from_text(text).to_string(options)


def check_round_trip(text):
    module = parse_module(text)
    verify(module)
    printed = print_module(module)
    assert print_module(parse_module(printed)) == printed
    assert as_xla_reads(printed) == as_xla_reads(text)


def test_varied_module_round_trips():
    check_round_trip(VARIED)


def _model(x, w):
    def step(carry, row):
        return jax.lax.cond(row[0] > 0, jnp.tanh, jnp.cumsum, carry @ w + row), jnp.argmax(row)

    last, picks = jax.lax.scan(step, x[0], x)
    image = jax.lax.conv(x[None, None], w[None, None, :3, :3], (2, 1), "SAME")
    pooled = jax.grad(lambda y: jax.lax.reduce_window(y, -np.inf, jax.lax.max, (2, 2), (2, 2), "VALID").sum())
    return jnp.sort(last), x.at[picks].add(1), image, pooled(x), jax.lax.top_k(x, 2), jnp.fft.rfft(x)


def test_what_jax_lowers_and_compiles_round_trips():
    lowered = jax.jit(_model).lower(np.ones((6, 8), np.float32), np.ones((8, 8), np.float32))
    check_round_trip(lowered.as_text("hlo"))
    check_round_trip(lowered.compile().as_text())


@pytest.mark.parametrize(
    "line",
    [
        "%y = f32[99] constant({...})",
        "%y = f32[] dot(%x, %x, %x), sparsity=L.1@2:4_R.0@2:4",
        "%y = pred[] compare(%x, %x), direction=LT, order=WEAK",
        "%y = f32[] pad(%x, %x), padding=",
        "%y = ((f32[]), f32[], s32[]) negate-start(%x), future_hint={1}",
    ],
)
def test_what_xla_cannot_judge_is_printed_as_written(line):
    printed = print_module(parse_module(f"m {{\n x = f32[] parameter(0)\n {line}\n}}"))
    assert printed.endswith(f"%m {{\n  %x = f32[] parameter(0)\n  ROOT {line}\n}}\n")


def chain(name, names, attrs=None):
    nodes = [Instruction(names[0], "parameter", SCALAR, attrs={"number": 0})]
    for node_name in names[1:]:
        nodes.append(Instruction(node_name, "negate", SCALAR, (nodes[-1],), attrs or {}))
    return Computation(name, tuple(nodes), (nodes[0],), nodes[-1])


def module_of(*computations):
    return Module("m", computations[-1], computations)


def test_the_first_holder_keeps_a_repeated_name():
    printed = print_module(module_of(chain("f", ["a", "a", "a.1", "a"])))
    assert re.findall(r"%(\S+) =", printed) == ["a", "a.2", "a.1", "a.3"]


def test_calls_follow_renamed_computations():
    short, long = chain("f", ["x"]), chain("f", ["x", "y"])
    x = Instruction("x", "parameter", ArrayShape(F32, (), Layout(())), attrs={"number": 0})
    call = Instruction("x", "call", SCALAR, (x,), {"to_apply": long})
    printed = print_module(module_of(short, long, Computation("f", (x, call), (x,), call)))
    assert len(parse_module(printed).entry.root.attrs["to_apply"].instructions) == 2
    assert "to_apply=%f.1" in as_xla_reads(printed)


def test_control_predecessors_that_are_gone_are_dropped():
    computation = chain("f", ["a", "b"], {"control-predecessors": Raw("{%gone, %a}")})
    assert "control-predecessors={%a}" in as_xla_reads(print_module(module_of(computation)))


NAMES = st.sampled_from(["a", "a.1", "f32", "f32_", "ROOT", "inf", "__x", "0"]) | st.text(max_size=4)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(NAMES, st.lists(NAMES, min_size=1, max_size=6)), min_size=1, max_size=3))
def test_any_names_give_text_that_both_parsers_read(named):
    printed = print_module(module_of(*(chain(name, names) for name, names in named)))
    reread = parse_module(printed)
    assert print_module(reread) == printed
    assert [len(c.instructions) for c in reread.computations] == [len(names) for _, names in named]
    assert as_xla_reads(printed).count(" = ") == sum(len(names) for _, names in named)


TOKENS = re.findall(r"\w+|\s+|.", VARIED)
POSITIONS = st.sampled_from(range(len(TOKENS)))
REPLACEMENTS = st.sampled_from(["", "-1", "0", "99", "9" * 30, "/*", "//", "#0", *TOKENS]) | st.text(
    max_size=2
)


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(POSITIONS, REPLACEMENTS, min_size=1, max_size=2))
def test_mutated_text_is_refused_with_a_position_or_round_trips(edits):
    try:
        module = parse_module("".join(edits.get(k, token) for k, token in enumerate(TOKENS)))
        verify(module)
    except Error as error:
        assert str(error).startswith(f"<text>:{error.line}:{error.column}: ")
    else:
        printed = print_module(module)
        assert print_module(parse_module(printed)) == printed
