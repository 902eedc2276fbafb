from pathlib import Path

import numpy as np
import pytest

import dragonc
from dragonc.frontend import load_definitions, parse_definitions, standard_definitions
from dragonc.ir.nodes import Reduce
from dragonc.ir.printer import format_program
from dragonc.ir.tensors import note_of
from dragonc.ir.verify import verify

X = np.array([1.0, 2.0, 3.0, 4.0])
VECTOR = "(x: float[N]) -> (y: float[N])"
HELPERS = """
op split(x: float[M], by: f32 = 2.0) -> (low: float[M], total: float) {
    low[i] = x[i] / by
    total = sum[i](x[i])
}
op running(x: float[T]) -> (y: float[T]) {
    s = 0.0
    scan t < T { s = s + x[t]
        y[t] = s }
}
op narrow(k: i8[M], limit: const = 3, negate: const = false) -> (y: u8[M]) {
    y[i] = where(negate, -k[i], k[i]) + limit
}
op groups(x: float[I], scales: float[I // group], group: const) -> (y: float[I]) { y[i] = x[i] * scales[i // group] }
op spread(a: float[H|1], b: float[H|1], offset: float[H] = 0.0) -> (y: float[H]) { y[h] = a[h] * b[h] + offset[h] }
"""


def op(body, signature=VECTOR):
    text = f"op f{signature} {{\n{body.replace('; ', chr(10))}\n}}\n{HELPERS}"
    verify(parse_definitions(text)["f"].program)
    return dragonc.parse(text)["f"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("mean = mean[i](x[i]); max[i] = x[i] - mean; y[i] = max[i] * max[j](max[j])", (X - 2.5) * 1.5),
        ("pi = 3; y[N] = N + pi", [3, 4, 5, 6]),
        ("half = N // 2; front[i < half] = x[i] + 1; y[i] = front[i - half]", [0, 0, 2, 3]),
        ("y[i < 2] = x[i]", [1, 2, 0, 0]),
        ("ones[i < N] = 1.0; y[i] = ones[i + 1]", [1, 1, 1, 0]),
        ("s = 0.0; scan t < N reverse {; s = s + x[t]; y[t] = s; }", [10, 9, 7, 4]),
        ("s = 0.0; scan t < N {; y[t] = s; s = s + x[t]; s = 2 * s; }", [0, 2, 8, 22]),
        ("s = 1.0; scan t < N { s = s * x[t] }; y[i] = s", [24] * 4),
        ("s = 1.0; scan t < N { s = t }; y[i] = s / 2", [1.5] * 4),
        ("s = 7.0; scan t < N - 4 { s = 0.0 }; y[i] = s", [7] * 4),
        ("a = 0; b = 1; scan t < N {; c = a + b; a = b; b = c; y[t] = b; }", [1, 2, 3, 5]),
        ("scan t < N {; g[t] = x[t] + 1; y[t] = g[t] * g[t]; }", (X + 1) ** 2),
        ("scan t < N {; g = x[t]; g = g * g; y[t] = g; }", X**2),
        ("scan t < 2 { m[i, t] = x[i] * t }; y[i] = m[i, 1] - m[i, 0]", X),
        ("scan t < N { g = x[t] }; g[i] = x[i]; y[i] = g[i]", X),
        ("scan t < N { y[t] = x[t] }; scan t < 2 { y[i] = y[i] + y[i - 1] }", [1, 4, 8, 12]),
        ("scan t < N { y[t] = t + sum[t](x[t]) }", [10, 11, 12, 13]),
        ("low, total = split(x); y[i] = low[i] + total", X / 2 + 10),
        ("low, _ = split(x, by=N); y, _ = split(low, 1 / max[i](x[i]))", X),
        ("once = running(x); y = running(once)", [1, 4, 10, 20]),
        ("k[i] = i32(x[i]) * 50; n = narrow(k); y[i] = n[i]", [53, 103, 130, 130]),
        ("k[i] = x[i] > 2; n = narrow(k, negate=1, limit=0); y[i] = n[i]", [0, 0, 0, 0]),
        ("scales[g < N // 2] = g + 1.0; y = groups(x, scales, 2)", [1, 2, 6, 8]),
        ("two[i < 1] = 2.0; y = spread(two, x)", 2 * X),
        ("y = spread(x, x, offset=0.5)", X * X + 0.5),
    ],
)
def test_values(body, expected):
    np.testing.assert_allclose(op(body)(X), expected)


def test_an_integer_result_saturates_before_it_is_read_again():
    narrow, wide = op("y[i] = k[i]; z[i] = y[i] + 1", "(k: i32[N]) -> (y: i8[N], z: i32[N])")(np.int32([-300, 300]))
    assert (narrow.tolist(), wide.tolist()) == ([-128, 127], [-127, 128])


def test_a_carried_result_saturates_at_every_step():
    assert op("y = 0; scan t < N { y = y + k[t] }", "(k: i32[N]) -> (y: i8)")(np.int32([100, 100, -100])) == 27


def test_consts_are_computed_from_consts():
    signature = "(k: i32[N], bits: const = 4, keep: const = true) -> (y: i32[N])"
    f = op("y = narrow(k, 2 ** bits - 1, not keep)", signature)
    assert f(np.int32([1])).tolist() == [16]
    assert f(np.int32([1]), bits=2, keep=False).tolist() == [2]


def test_a_broadcast_argument_stays_valid_through_a_call():
    f = op("y = spread(a, x)", "(a: float[N|1], x: float[N]) -> (y: float[N])")
    np.testing.assert_allclose(f(X[1:2], X), 2 * X)
    np.testing.assert_allclose(f(X, X), X * X)


def test_exact_quotients_cancel():
    f = op("y = groups(x, s, n)", "(x: float[G * n], s: float[G], n: const = 2) -> (y: float[G * n])")
    np.testing.assert_allclose(f(X, X[:2]), [1, 2, 6, 8])


def test_a_callees_divisibility_is_required_of_the_caller():
    with pytest.raises(dragonc.DragonError, match="I // group"):
        op("scales[g < N // 3] = 1.0; y = groups(x, scales, 3)")(X)


def test_shadowing_leaves_the_standard_ops_alone():
    text = """
    fn abs(x) = 0.0
    op quantize(x: float[B, H, T, E]) -> (y: f32) { y = absmean_scale(x, qmax=1) }
    op f(x: float[B, H, T, E]) -> (y: f32, codes: i8[B, H, T, packed E]) {
        y = quantize(x)
        codes = quantize_pack(x, 1.0)
    }
    """
    y, codes = dragonc.parse(text)["f"](X.reshape(1, 1, 1, 4))
    assert (y, codes.item()) == (5, 0x04030201)


def test_a_reduction_keeps_the_statements_name_and_line():
    (root,) = parse_definitions("op f(x: float[N]) -> (y: f32) {\ny = sum[i](x[i]) }", "a.dragon")["f"].program.roots
    assert isinstance(root, Reduce)
    assert (root.note.name, root.note.lines, root.over[0].name) == ("y", (("a.dragon", 2),), "i")


@pytest.mark.parametrize("name", standard_definitions())
def test_standard_ops_lower_to_valid_ir(name):
    definition = standard_definitions()[name]
    verify(definition.program)
    declared = [result.shape for result in definition.signature.results]
    assert [root.shape for root in definition.program.roots] == declared


def test_standard_ops_parsed_one_by_one_match_the_whole_file():
    whole = load_definitions(Path(dragonc.frontend.__file__).with_name("standard_ops.dragon"))
    assert list(whole) == list(standard_definitions())
    for name, definition in standard_definitions().items():
        assert format_program(definition.program) == format_program(whole[name].program)
        assert note_of(definition.program.roots[0]).lines[0][1] == note_of(whole[name].program.roots[0]).lines[0][1]
