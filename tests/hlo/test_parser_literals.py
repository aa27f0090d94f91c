import numpy as np
import pytest

from hlofuse.hlo.attrs import ELIDED
from hlofuse.hlo.dtypes import DTYPES
from hlofuse.hlo.errors import ParseError
from hlofuse.hlo.shape import ArrayShape
from hlofuse.hlo.text.literals import print_literal
from hlofuse.hlo.text.parser import parse_module

FLOATS = [dtype for dtype in DTYPES.values() if dtype.is_float]


def read(shape, text):
    return parse_module(f"x = {shape} constant({text})").entry.root.attrs["literal"]


def bits(values):
    return values.view(f"u{values.itemsize}")


@pytest.mark.parametrize(
    ("shape", "text", "expected"),
    [
        ("f32[]", "1", 1.0),
        ("f32[3]", "{-448., 25e-2, -inf}", [-448, 0.25, -np.inf]),
        ("s32[2,2]{0,1}", "{{1, 2}, {3, 4}}", [[1, 2], [3, 4]]),
        ("pred[4]", "{true, false, 1, 0}", [True, False, True, False]),
        ("s4[2]", "{-8, 7}", [-8, 7]),
        ("u64[2]", "{18446744073709551615, -1}", [2**64 - 1, 2**64 - 1]),
        ("c64[]", "(1, -2.5)", 1 - 2.5j),
        ("c128[2]", "{(1, 2), (3, 4)}", [1 + 2j, 3 + 4j]),
        ("f32[2,0]", "{{}, {}}", [[], []]),
        ("f16[]", "65519", 65504),
        ("s8[3]", "7", [7, 0, 0]),
    ],
)
def test_values(shape, text, expected):
    literal = read(shape, text)
    assert literal.dtype == DTYPES[shape.partition("[")[0]].numpy
    assert literal.tolist() == expected
    assert not literal.flags.writeable


@pytest.mark.parametrize(
    ("dtype", "text", "expected"),
    [
        ("f32", "-0", 0x8000_0000),
        ("f32", "nan", 0x7FC0_0000),
        ("f32", "-nan", 0xFFC0_0000),
        ("f32", "nan(0x1)", 0x7F80_0001),
        ("f32", "1e-45", 1),
        ("f64", "-nan(0x2)", 0xFFF0_0000_0000_0002),
        ("bf16", "1.00390625", 0x3F80),
        ("f8e4m3fn", "448", 0x7E),
    ],
)
def test_bits(dtype, text, expected):
    assert bits(read(f"{dtype}[]", text)) == expected


def test_tuples_and_elided_values():
    assert read("f32[1000]", "{...}") is ELIDED
    one, (elided, empty) = read("(s32[], (f32[99], ()))", "(1, ({...}, ()))")
    assert (one, elided, empty) == (1, ELIDED, ())


@pytest.mark.parametrize(
    ("shape", "text", "words"),
    [
        ("s8[2]", "{1, 128}", "1:24: '128' is out of range for s8"),
        ("u32[]", "-1", "out of range"),
        ("u64[]", "18446744073709551616", "out of range"),
        ("f32[]", "1e39", "out of range"),
        ("f64[]", "1e999", "out of range"),
        ("f16[]", "65520", "out of range"),
        ("f8e4m3fn[]", "480", "out of range"),
        ("f8e8m0fnu[]", "0", "out of range"),
        ("s32[]", "1.5", "not a value of s32"),
        ("s32[]", "1_000", "not a value of s32"),
        ("f32[]", "true", "not a value of f32"),
        ("f16[]", "nan(0x400)", "payload"),
        ("f8e4m3fn[]", "nan(0x1)", "payload"),
        ("f32[3]", "{1, 2}", "needs 3 numbers, but the literal has 2"),
        ("f32[2,2]", "{{1}, {2, 3, 4}}", "brackets"),
        ("f32[1000000000000,0]", "{}", "brackets"),
        ("c64[2]", "{1, 2, 3, 4}", "brackets"),
        ("token[]", "1", "cannot have the shape"),
    ],
)
def test_refusals(shape, text, words):
    with pytest.raises(ParseError, match=words):
        read(shape, text)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_bit_survives_printing(dtype):
    if dtype.bits <= 16:
        patterns = np.arange(2**dtype.bits).astype(f"u{dtype.bytes}")
    else:
        patterns = np.random.default_rng(0).integers(0, 2**dtype.bits, 20_000, f"u{dtype.bytes}")
    shape = ArrayShape(dtype, patterns.shape)
    np.testing.assert_array_equal(
        bits(read(shape, print_literal(patterns.view(dtype.numpy), shape))), patterns
    )


def test_floats_are_as_short_as_numpy_prints_them():
    rng = np.random.default_rng(1)
    values = (rng.uniform(1, 10, 2000) * 10.0 ** rng.integers(-30, 30, 2000)).astype(np.float32)
    printed = print_literal(values, ArrayShape(DTYPES["f32"], values.shape))[1:-1].split(", ")
    assert list(map(float, printed)) == [float(str(value)) for value in values]


@pytest.mark.parametrize(
    ("dtype", "value", "text"),
    [("f32", 0.1, "0.1"), ("bf16", 0.1, "0.1"), ("f16", 65504, "65504"), ("f64", -0.0, "-0.0")],
)
def test_spellings(dtype, value, text):
    assert print_literal(np.array(value, DTYPES[dtype].numpy), ArrayShape(DTYPES[dtype], ())) == text
