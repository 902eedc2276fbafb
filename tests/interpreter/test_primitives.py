import math

import numpy as np
import pytest

from dragonc.interpreter import interpret
from dragonc.interpreter.primitives import RULES
from dragonc.ir.nodes import Apply, Axis, Compute, Input, Note, Read
from dragonc.ir.primitives import PRIMITIVES
from dragonc.ir.program import Output, Program
from dragonc.ir.types import COMPUTE_DTYPE, I32_MAX, I32_MIN, DType

pytestmark = pytest.mark.filterwarnings("error")
INF, NAN = math.inf, math.nan


def evaluate(op, *columns, precision=DType.F32):
    types = {bool: DType.BOOL, int: DType.I32, float: DType.F64}
    axis = Axis("i", len(columns[0]), 0)
    inputs = tuple(Input(f"x{n}", (axis.size,), types[type(column[0])], None) for n, column in enumerate(columns))
    tensor = Compute((axis,), Apply(op, tuple(Read(x, (axis,)) for x in inputs)), Note(), False)
    program = Program(inputs, (Output("y", tensor, COMPUTE_DTYPE[tensor.kind]),), precision)
    return interpret(program, {x.name: np.array(column) for x, column in zip(inputs, columns, strict=True)}, {})[0]


def test_every_primitive_has_a_rule():
    assert RULES.keys() == PRIMITIVES.keys()


@pytest.mark.parametrize("op", ["exp", "log", "log1p", "sqrt", "sin", "cos", "tanh", "erf", "floor", "ceil", "trunc"])
def test_functions_agree_with_python(op):
    values = [0.01, 0.7, 3.5]
    np.testing.assert_allclose(evaluate(op, values), [getattr(math, op)(x) for x in values], rtol=1e-14)


@pytest.mark.parametrize(
    "op, columns, expected",
    [
        ("add", ([I32_MAX], [1]), [I32_MIN]),
        ("mul", ([65536, 65537], [65536, 65537]), [0, 131073]),
        ("neg", ([I32_MIN],), [I32_MIN]),
        ("floordiv", ([-5, 5, 5, I32_MIN], [4, -4, 0, -1]), [-2, -2, 0, I32_MIN]),
        ("mod", ([-5, 5, 5, I32_MIN], [4, -4, 0, -1]), [3, -3, 0, 0]),
        ("mod", ([-0.5, 1.0], [2.0, 0.0]), [1.5, NAN]),
        ("div", ([1.0, 0.0], [0.0, 0.0]), [INF, NAN]),
        ("pow", ([0.0, -8.0, 4.0], [0.0, 0.5, -0.5]), [1, NAN, 0.5]),
        ("int_pow", ([3, 2], [4, 31]), [81, I32_MIN]),
        ("round", ([0.5, 1.5, -2.5],), [0, 2, -2]),
        ("round_away", ([0.5, -2.5, 0.49999999999999994, INF],), [1, -3, 0, INF]),
        ("sigmoid", ([-1000.0, 0.0, 1000.0],), [0, 0.5, 1]),
        ("softplus", ([-1000.0, 1000.0],), [0, 1000]),
        ("rsqrt", ([4.0, 0.0],), [0.5, INF]),
        ("relu", ([-1.0, 2.0, NAN],), [0, 2, NAN]),
        ("maximum", ([NAN, 1.0], [1.0, NAN]), [NAN, NAN]),
        ("clamp", ([-3, 1, 9], [0, 0, 0], [2, 2, 2]), [0, 1, 2]),
        ("i8", ([-1e20, -1.9, 127.9, NAN, INF],), [-128, -1, 127, 0, 127]),
        ("u4", ([-1, 16],), [0, 15]),
        ("i32", ([3e9, -INF],), [I32_MAX, I32_MIN]),
        ("f32", ([1 + 2**-30, 1e40],), [1, INF]),
        ("f16", ([1 + 2**-11, 1 + 2**-10],), [1, 1 + 2**-10]),
        ("bf16", ([1 + 2**-8, 1 + 2**-7],), [1, 1 + 2**-7]),
        ("to_float", ([I32_MAX],), [I32_MAX]),
        ("shift_right", ([-1], [28]), [15]),
        ("shift_left", ([3], [31]), [I32_MIN]),
        ("mix", ([0, 1],), [0, 0x688990C0]),
        ("ste", ([1.0], [2.0]), [1]),
    ],
)
def test_edges(op, columns, expected):
    np.testing.assert_array_equal(evaluate(op, *columns), expected)


@pytest.mark.parametrize(
    "precision, expected", [(DType.BF16, 1), (DType.F32, 1 + 2**-9), (DType.F64, 1 + 2**-9 + 2**-40)]
)
def test_the_cast_to_float_rounds_to_the_working_precision(precision, expected):
    assert evaluate("float", [1 + 2**-9 + 2**-40], precision=precision) == expected
