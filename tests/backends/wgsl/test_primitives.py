"""Every primitive against the interpreter's rule, at the values where WGSL's own operations give way."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from dragonc.interpreter.primitives import RULES
from dragonc.ir.nodes import Apply, Const
from dragonc.ir.primitives import CASTS, COMPARISONS, FLOAT_FUNCTIONS, ROUNDINGS
from dragonc.ir.scalars import apply
from dragonc.ir.types import I32_MAX, I32_MIN, Kind
from dragonc.runtime.wgsl.launch import load_plan
from tests.support.tiles import TileProgram

STORED = {Kind.BOOL: np.bool_, Kind.INT: np.int32, Kind.FLOAT: np.float32}
rng = np.random.default_rng(0)


def both_signs(values, dtype):
    return np.array([*values, *(-value for value in values)]).astype(dtype)


EDGES = both_signs([0.0, 0.1, 0.49999997, 0.5, 1, 2, 2.5, 3, 7, 40, 127.9, 1e-20, 3e9, np.inf, np.nan], np.float32)
SPREAD = np.concatenate([1 + 10 ** rng.uniform(-7, 0, 99), 10 ** rng.uniform(-30, 38, 400), rng.uniform(0, 5, 400)])
FLOATS = np.concatenate([EDGES, both_signs([*SPREAD, 44, 89, 100, 65504, 65519.99, 65520, 3e-8, 8388609], np.float32)])
INTEGERS = np.append(both_signs([0, 1, 2, 3, 7, 8, 128, 300, 65537, I32_MAX], np.int32), np.int32(I32_MIN))


def computed(expressions, *columns):
    """`expressions` gets a tile of each column. All that it returns are computed by one shader."""
    size = 1 << (len(columns[0]) - 1).bit_length()
    p = TileProgram(min(size // 4, 256), i=size)
    for expr in expressions(*(p.load(np.resize(column, size), p.i) for column in columns)):
        p.store(expr, p.i, dtype=STORED[expr.kind])
    return [result[: len(columns[0])] for result in load_plan(p.plan)(*p.arguments.values(), sizes={})]


def check(ops, *columns, rtol=0.0, atol=0.0):
    results = computed(lambda *tiles: [apply(op, *tiles) for op in ops], *columns)
    wide = [column.astype(np.float64) if column.dtype.kind == "f" else column for column in columns]
    for op, result in zip(ops, results, strict=True):
        with np.errstate(all="ignore"):
            wanted = RULES[op](*wide).astype(result.dtype)
        wrong = ~np.isclose(result, wanted, rtol, atol, equal_nan=True)
        assert not wrong.any(), (op, *(values[wrong][:5] for values in (*columns, result, wanted)))


def pairs(left, right):
    return [np.array(column) for column in zip(*itertools.product(left, right), strict=True)]


def test_exact_functions_of_a_float():
    check(["neg", "abs", "sign", "relu", "is_nan", *ROUNDINGS, *(name for name in CASTS if name != "float")], FLOATS)


def test_elementary_functions_keep_their_relative_accuracy():
    check(["log", "log1p", "sqrt", "rsqrt", "tanh", "erf"], FLOATS, rtol=1e-6)
    check(["exp", "expm1", "sigmoid", "logsigmoid", "softplus"], FLOATS, rtol=1e-5, atol=2e-38)
    check(["sin", "cos"], FLOATS, rtol=1e-6, atol=1e-8)
    assert len(FLOAT_FUNCTIONS) == 13, "a new function needs a check here"


def test_functions_of_two_floats():
    columns = pairs(EDGES, EDGES)
    check(["maximum", "minimum", *COMPARISONS], *columns)
    check(["add", "sub", "mul", "div", "div_exact", "floordiv"], *columns, rtol=3e-7, atol=2e-38)
    check(["pow"], *columns, rtol=2e-5, atol=2e-38)
    modest = EDGES[abs(EDGES) != np.float32(1e-20)]
    check(["mod"], *pairs(modest, modest), rtol=3e-7)


def test_a_value_differs_from_itself_only_as_nan():
    different, same = computed(lambda x: [apply("ne", x, x), apply("eq", x, x)], EDGES)
    np.testing.assert_array_equal(different, np.isnan(EDGES))
    np.testing.assert_array_equal(same, ~np.isnan(EDGES))


def test_a_quotient_that_f32_holds_is_exact():
    divisors = rng.integers(1, 2**15, 2048).astype(np.float32) * 2.0 ** rng.integers(-40, 40, 2048).astype(np.float32)
    check(["div_exact"], (rng.integers(-255, 255, 2048) / 2).astype(np.float32) * divisors, divisors)


def test_an_exact_quotient_is_rounded_as_ieee_says():
    a, b = rng.standard_normal((2, 1024), np.float32)
    np.testing.assert_array_equal(computed(lambda x, y: [apply("div_exact", x, y)], a, b)[0], a / b)


def test_integers():
    check(["neg", "abs", "sign", "relu", "mix", "to_float", "i8", "u8", "i4", "u2"], INTEGERS)
    operations = ["add", "sub", "mul", "floordiv", "mod", "maximum", "minimum", "bit_and", "bit_xor", *COMPARISONS]
    check(operations, *pairs(INTEGERS, INTEGERS))
    check(["shift_left", "shift_right"], *pairs(INTEGERS, np.int32([0, 1, 8, 31])))


def test_integer_division_by_constants():
    cases = list(itertools.product(["floordiv", "mod"], [4, 7, 0, -3]))
    results = computed(lambda x: [apply(op, x, divisor) for op, divisor in cases], INTEGERS)
    for (op, divisor), result in zip(cases, results, strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(result, RULES[op](INTEGERS, np.int32(divisor)))


def test_clamp_passes_nan_on_and_prefers_its_upper_limit():
    for values in (np.float32([-1, 0, 2, np.nan]), np.int32([-1, 0, 2])):
        check(["clamp"], *(np.array(column) for column in zip(*itertools.product(values, repeat=3), strict=True)))


def test_constants_that_overflow_are_left_to_run_time():
    greatest = float(np.finfo(np.float32).max)
    constants = [
        apply("log", 0.0),
        apply("div", 1.0, 0.0),
        Apply("exp", (Const(100.0),)),
        Const(1e300),
        Const(greatest),
    ]
    results = computed(lambda x: [*constants, Const(I32_MIN), Const(float("nan"))], EDGES)
    np.testing.assert_array_equal([r[0] for r in results], [-np.inf, np.inf, np.inf, np.inf, greatest, I32_MIN, np.nan])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_buffers(dtype):
    bits = np.append(rng.integers(0, 2**16, 1000), [0, 1, 0x3FF, 0x400, 0x7BFF, 0x7C00, 0xFC00, 0x7F80]).astype(
        np.uint16
    )
    with np.errstate(all="ignore"):
        wide, narrow = bits.view(dtype).astype(np.float32), FLOATS.astype(dtype)
    np.testing.assert_array_equal(computed(lambda x: [x], bits.view(dtype))[0], wide)
    p = TileProgram(256, i=1024)
    p.store(p.load(FLOATS, p.i), p.i, dtype=dtype)
    (stored,) = load_plan(p.plan)(FLOATS, sizes={})
    np.testing.assert_array_equal(stored.astype(np.float32), narrow[:1024].astype(np.float32))
