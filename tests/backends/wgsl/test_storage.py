"""Narrow and atomic stores, and kernels that outgrow WebGPU's bindings."""

import numpy as np
import pytest

import dragonc
from dragonc.errors import TargetError
from dragonc.runtime.wgsl.device import current_device
from dragonc.wgsl import to_device


def on_wgsl(source):
    (op,) = dragonc.parse(source).values()
    return op.compile("wgsl")


@pytest.mark.parametrize("columns", [3, 8])
def test_narrow_results_keep_their_neighbours(columns):
    op = on_wgsl("""op f(x: i32[M, N]) -> (small: i8[M, N], half: f16[M, N], odd: bool[N, M]) {
        small[m, n] = x[m, n]
        half[m, n] = x[m, n] / 4
        odd[n, m] = x[m, n] % 2 == 1
    }""")
    x = np.arange(-150, 101 * columns - 150, dtype=np.int32).reshape(101, columns)
    for result, wanted in zip(op(x), (x.clip(-128, 127), x / 4, x.T % 2 == 1), strict=True):
        np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize("exact_halves", [False, True])
def test_every_f16_is_read_exactly(exact_halves, limit):
    limit(exact_halves=exact_halves)
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    found = on_wgsl("op f(x: f16[N]) -> (y: f32[N]) { y[i] = x[i] }")(halves)
    np.testing.assert_array_equal(found, halves.astype(np.float32), strict=True)


@pytest.mark.parametrize("standard", [True, False])
def test_a_scatter_adds_atomically(standard, limit):
    if standard:
        limit(float_atomics=False)
    op = on_wgsl("""op f(x: float[E], to: i32[E], like: float[N]) -> (y: float[N], count: i32[N]) {
        y[i] = sum[e](where(to[e] == i, x[e], 0.0))
        count[i] = sum[e](where(to[e] == i, 1, 0))
    }""")
    to, x = np.arange(3000, dtype=np.int32) ** 2 % 9 - 1, np.arange(3000, dtype=np.float32)
    y, count = op(x, to, np.zeros(7, np.float32))
    np.testing.assert_array_equal(y, [x[to == i].sum() for i in range(7)])
    np.testing.assert_array_equal(count, [(to == i).sum() for i in range(7)])


@pytest.mark.parametrize("lengths", [(8,), (5, 6, 0)])
def test_more_tensors_than_bindings(lengths):
    names = [f"x{n}" for n in range(10)]
    parameters = ", ".join(f"{name}: {'i8' if n % 3 else 'f32'}[N]" for n, name in enumerate(names))
    results = ", ".join(f"y{n}: {'f16' if n % 2 else 'f32'}[N]" for n in range(10))
    body = "".join(f"y{n}[i] = total[i] - {name}[i]\n" for n, name in enumerate(names))
    op = on_wgsl(f"op f({parameters}) -> ({results}) {{\ntotal[i] = {' + '.join(f'{x}[i]' for x in names)}\n{body}}}")
    for length in lengths:
        xs = [(np.arange(length) * n - 7).astype(np.int8 if n % 3 else np.float32) for n in range(10)]
        np.testing.assert_array_equal(op(*xs), np.sum(xs, 0) - xs)


def test_tensors_above_one_binding(limit):
    limit(binding_bytes=4096)
    op = on_wgsl(
        "op f(x: float[M, N]) -> (y: float[M, N], s: i8[M, N]) {\ny[m, n] = x[M - 1 - m, n]\ns[m, n] = m + n\n}"
    )
    for rows, columns in ((32, 64), (5, 3), (45, 61)):
        x = np.arange(rows * columns, dtype=np.float32).reshape(rows, columns)
        y, s = op(x)
        np.testing.assert_array_equal(y, x[::-1])
        np.testing.assert_array_equal(s, np.add.outer(np.arange(rows), np.arange(columns)))
    with pytest.raises(TargetError, match="does not fit 8 bindings"):
        op(np.zeros((128, 128), np.float32))


@pytest.fixture
def small_buffers(limit, monkeypatch):
    limit(binding_bytes=4096)
    monkeypatch.setattr(current_device().pool, "largest", 8192)


def test_a_table_above_the_largest_buffer(small_buffers):
    gather = on_wgsl("op f(ids: i32[T], table: float[V, E]) -> (y: float[T, E]) { y[t, e] = table[ids[t], e] }")
    product = on_wgsl(
        "op f(x: f32[T, E], table: f32[V, E]) -> (y: f32[T, V]) { y[t, v] = sum[e](x[t, e] * table[v, e]) }"
    )
    table = np.arange(230 * 20, dtype=np.float32).reshape(230, 20) % 251
    ids, held = np.int32([229, 0, 102, 51, 204, 205, 7, 9, 11, 100]), to_device(table)
    assert len(held._memory) == 3
    np.testing.assert_array_equal(held, table)
    for given in (table, held):
        np.testing.assert_array_equal(gather(ids, given), table[ids])
        np.testing.assert_array_equal(product(table[ids[:4]], given), table[ids[:4]] @ table.T)


def test_tensors_that_share_a_binding_above_the_largest_buffer(small_buffers):
    names = [f"x{n}" for n in range(10)]
    parameters, total = ", ".join(f"{x}: f32[N]" for x in names), " + ".join(f"{x}[i]" for x in names)
    xs = [np.arange(500, dtype=np.float32) * n for n in range(10)]
    np.testing.assert_array_equal(on_wgsl(f"op f({parameters}) -> (y: f32[N]) {{ y[i] = {total} }}")(*xs), sum(xs))
