import tracemalloc

import numpy as np
import pytest

from dragonc.interpreter import interpret, reductions
from dragonc.ir.nodes import Final, Scan
from dragonc.ir.periods import in_periods
from tests.support.gradients import nodes_of, program_of, random_arrays

pytestmark = pytest.mark.filterwarnings("error")


def run(signature, body, sizes, **arrays):
    results = interpret(program_of(signature, body), {name: np.array(a) for name, a in arrays.items()}, sizes)
    return results[0] if len(results) == 1 else results


def peak_bytes(program, arrays, sizes):
    tracemalloc.start()
    try:
        return interpret(program, arrays, sizes), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_reads_outside_a_tensor_give_zero():
    signature = "(x: float[N], at: i32[M]) -> (y: float[M])"
    np.testing.assert_array_equal(
        run(signature, "y[m] = x[at[m]]", {"N": 2, "M": 3}, x=[np.nan, 5], at=[-1, 1, 2]), [0, 5, 0]
    )
    np.testing.assert_array_equal(run(signature, "y[m] = x[at[m]] + 1", {"N": 0, "M": 1}, x=[], at=[0]), [1])


def test_reductions_over_nothing():
    body = "a = sum[i](x[i])\nb = max[i](x[i])\nc = min[i < N - 1](x[i])\nd = mean[i](x[i])"
    found = run("(x: float[N]) -> (a: float, b: float, c: float, d: float)", body, {"N": 0}, x=[])
    np.testing.assert_array_equal(found, [0, -np.inf, np.inf, np.nan])


def test_results_saturate_and_never_alias_an_argument():
    x = np.array([-300, 5, 300], np.int32)
    narrow, same = interpret(
        program_of("(x: i32[3]) -> (y: i8[3], z: i32[3])", "y[i] = x[i]\nz[i] = x[i]"), {"x": x}, {}
    )
    assert list(narrow) == [-128, 5, 127]
    assert not np.shares_memory(same, x)


@pytest.mark.parametrize(
    "term",
    [
        "a[i, k] * b[k, j]",
        "-exp(a[i, k]) / (2 + b[k, j]) * a[i, 0] - b[k, i] + 3",
        "where(k <= i and j > 1, a[i, k] * b[k, j] + a[j, k], 0.0)",
        "where(a[i, k] > 0, log(a[i, k]) * b[k, j], 0.0)",
        "where(a[i, k] > 0 and b[k, j] > 0, log(a[i, k]) * log(b[k, j]), 0.0)",
        "where(k < i, log(a[j, k]) * b[k, j], 0.0)",
        "n[i, k] * 1000003 * n[k, j] * 998877665",
        "n[i, k] * n[k, j]",
        "where(n[k, 0] == i and j > 0, a[k, j] * b[i, j], 0.0)",
        "tanh(a[i, k] * b[k, j])",
    ],
)
def test_every_way_to_sum_agrees_with_the_whole_product(term, monkeypatch):
    signature = "(a: float[N, N], b: float[N, N], n: i32[N, N]) -> (y: float[N, N])"
    program, sizes = program_of(signature, f"y[i, j] = sum[k]({term})"), {"N": 6}
    arrays = random_arrays(program, sizes)
    expected = interpret(program, arrays, sizes)
    monkeypatch.setattr(reductions, "FEW_POINTS", 0)
    monkeypatch.setattr(reductions, "BLOCK_POINTS", 20)
    np.testing.assert_allclose(interpret(program, arrays, sizes), expected, rtol=1e-12, atol=1e-13)


def test_a_contraction_never_builds_its_product():
    program = program_of(
        "(a: float[N, N]) -> (y: float[N, N])", "y[i, j] = sum[k](where(k <= i, a[i, k] * a[k, j], 0.0))"
    )
    a = np.random.default_rng(0).normal(size=(300, 300))
    (y,), peak = peak_bytes(program, {"a": a}, {"N": 300})
    np.testing.assert_allclose(y, np.tril(a) @ a, atol=1e-10)
    assert peak < 10 * a.nbytes


def test_a_written_scatter_is_linear():
    count = 200_000
    program = program_of("(x: float[N], to: i32[N]) -> (y: float[N])", "y[i] = sum[e](where(to[e] == i, x[e], 0.0))")
    (y,), peak = peak_bytes(program, {"x": np.ones(count), "to": np.arange(count) // 2 - 1}, {"N": count})
    np.testing.assert_array_equal(y, 2.0 * (np.arange(count) < count // 2 - 1))
    assert peak < 100 * count


def test_dead_tensors_are_freed():
    body = "\n".join(f"x{n + 1}[i] = x{n}[i] + 1" for n in range(50))
    (y,), peak = peak_bytes(
        program_of("(x0: float[N]) -> (x50: float[N])", body), {"x0": np.zeros(10**5)}, {"N": 10**5}
    )
    assert y[0] == 50
    assert peak < 8 * y.nbytes


def test_a_high_rank():
    shape, axes = ", ".join(["2"] + ["1"] * 15), ", ".join(f"i{n}" for n in range(16))
    others = axes.replace("i", "j")
    y = run(
        f"(x: float[{shape}]) -> (y: float[{shape}])",
        f"y[{axes}] = sum[{others}](x[{axes}] * x[{others}])",
        {},
        x=[2, 3],
    )
    assert list(y.ravel()) == [10, 15]


@pytest.mark.parametrize("length", [0, 1, 4, 7])
@pytest.mark.parametrize("direction", ["", "reverse"])
def test_scans_plain_and_nested(length, direction):
    body = f"s = 1.0\nscan t < T {direction} {{\ny[t] = s\ns = 2 * s + x[t]\n}}"
    program, x = program_of("(x: float[T]) -> (y: float[T], s: float)", body), np.arange(length) + 1.0
    state, rows = 1.0, np.zeros(length)
    for t in reversed(range(length)) if direction else range(length):
        rows[t], state = state, 2 * state + x[t]
    outer, (stack,) = in_periods(nodes_of(program, Scan)[0], 3, [program.roots[0].value], "")
    for each in (program, program.with_roots([stack, Final(outer, 0)])):
        y, s = interpret(each, {"x": x}, {"T": length})
        assert (list(y.ravel()[:length]), s) == (list(rows), state)
        assert not y.ravel()[length:].any()
