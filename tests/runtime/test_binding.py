import re

import numpy as np
import pytest

import dragonc


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


X, W = ones(2, 1, 3, 4), ones(5, 4, 6)
OPS = dragonc.parse("""
op lanes(a: u4[packed N], b: u8[packed N]) -> (y: i32) { y = N }
op heads(a: float[H|1], b: float[H|1] = 0.0) -> (y: i32) { y = H }
op grouped(x: float[I], s: float[I // group], group: const = 4) -> (y: float) { y = sum[i](x[i] * s[i // group]) }
op lookup(at: i32, table: float[V] = 1.0) -> (y: float) { y = table[at] }
""")


@pytest.mark.parametrize(
    "args, kwargs, message",
    [
        ((X,), {}, "argument 'w' is missing; expected float[H, E, N]"),
        ((X, W), {"x": X}, "argument 'x' is given twice"),
        ((X, W), {"treshold": 1}, "'treshold' is not one of its parameters (x, w, threshold, mask)"),
        ((X, W, 0, None, 1), {}, "takes at most 4 arguments"),
        ((X, ones(5, 7, 6)), {}, "'w' has shape [5, 7, 6]; expected [5, 4, 6] for float[H, E, N], with E = 4 from 'x'"),
        ((ones(2, 2, 3, 4), W), {}, "'x' has shape [2, 2, 3, 4]; expected [2, 5|1, 3, 4]"),
        ((ones(3, 4), W), {}, "'x' has shape [3, 4]; expected float[B, H|1, T, E], which has 4 axes"),
        ((X, W, ones(2)), {}, "'threshold' has shape [2]; expected f32, which has one element"),
        ((X, W.astype(np.float16)), {}, "'w' has type float16 and 'x' has float32"),
        ((X, W.astype(np.int32)), {}, "'w' has type int32; expected float32 or float16 or bfloat16"),
        ((X, W, ones(1, dtype=np.float16)), {}, "'threshold' has type float16; expected float32"),
        ((X, W, "0.1"), {}, "'threshold' is a str"),
        ((X, W, 10**400), {}, "'threshold' is too large"),
        ((X, W), {"mask": 1.0}, "'mask' is a float; expected float[N] as a NumPy array"),
        ((X, [[[1.0]]]), {}, "'w' is a list"),
    ],
)
def test_a_wrong_argument_is_explained(args, kwargs, message):
    with pytest.raises(dragonc.DragonError, match=re.escape(message)):
        dragonc.ops.relu_lowrank(*args, **kwargs)


@pytest.mark.parametrize(
    "op, args, message",
    [
        ("grouped", (ones(6), ones(1)), "I // group must divide exactly, but it is 6 // 4"),
        ("grouped", (ones(6), ones(1), 0), "6 // 0"),
        ("grouped", (ones(8), ones(3)), "expected [2] for float[I // group], with I = 8 from 'x' and group = 4"),
        ("grouped", (ones(8), ones(2), 4.0), "'group' must be an integer, not float"),
        ("grouped", (ones(0), ones(0), -4), "'group' is -4"),
        ("lookup", (2**31, ones(2)), "'at' is 2147483648, but i32 holds"),
        ("lookup", (1.5, ones(2)), "'at' must be an integer"),
        ("lookup", (1,), "the size of V is unknown; pass 'table'"),
        ("heads", (ones(2), ones(3)), "'b' has shape [3]; expected [2|1]"),
    ],
)
def test_a_wrong_size_or_integer_is_explained(op, args, message):
    with pytest.raises(dragonc.DragonError, match=re.escape(message)):
        OPS[op](*args)


def test_a_dimension_that_is_only_packed_fills_its_words():
    assert OPS["lanes"](ones(2, dtype=np.int32), ones(4, dtype=np.int32)) == 16
    assert OPS["lanes"](ones(2, dtype=np.int32), ones(3, dtype=np.int32)) == 12


@pytest.mark.parametrize("a, b, expected", [(1, 1, 1), (1, 3, 3), (3, 1, 3), (3, 3, 3), (1, 0, 0)])
def test_a_dimension_that_is_only_broadcast_is_the_one_that_is_not_1(a, b, expected):
    assert OPS["heads"](ones(a), ones(b)) == expected


@pytest.mark.parametrize("target", ["triton", "wgsl"])
def test_only_the_interpreter_takes_float64(target):
    with pytest.raises(dragonc.DragonError, match="no float64"):
        OPS["heads"].compile(target)(np.ones(2))
