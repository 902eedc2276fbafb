"""Each tile construct, in layouts with spare threads, narrow vectors and slices. Small integers keep sums exact."""

import numpy as np
import pytest

from dragonc.backends.wgsl.emit.manifest import Description
from dragonc.backends.wgsl.emit.storage import Limits
from dragonc.ir.nodes import Const
from dragonc.ir.scalars import apply
from dragonc.ir.types import DType, Kind
from dragonc.kernel_ir.kernel import Carried, For, LaneReduce, MatMul, Relabel, SwapPairs
from dragonc.runtime.wgsl.launch import load_plan
from tests.support.tiles import TileProgram

rng = np.random.default_rng(0)


def small(*shape, dtype=np.float32, most=4):
    return rng.integers(-most, most, shape).astype(dtype)


def check(program, *expected):
    results = load_plan(program.plan)(*program.arguments.values(), sizes={})
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


def source_of(program):
    (source,) = Description(program.plan, Limits(), {}).files.values()
    return source


def lying(program, array, lanes, transposed):
    return program.load(array.T.copy(), *lanes[::-1]) if transposed else program.load(array, *lanes)


@pytest.mark.parametrize(
    ("threads", "m", "n", "k", "dtype", "transposed"),
    [
        (256, 64, 64, 128, np.float32, (False, False)),
        (64, 16, 64, 64, np.float32, (True, True)),
        (256, 4, 8, 2, np.float32, (False, True)),
        (1, 2, 2, 4, np.float32, (True, False)),
        (256, 64, 32, 256, np.int8, (False, True)),
        (32, 16, 16, 16, np.int8, (True, False)),
    ],
)
def test_product(threads, m, n, k, dtype, transposed):
    p = TileProgram(threads, m=m, k=k, n=n)
    exact, kind, stored = (DType.I8, Kind.INT, np.int32) if dtype is np.int8 else (DType.F32, Kind.FLOAT, np.float32)
    a, b, c = small(m, k, dtype=dtype, most=128), small(k, n, dtype=dtype, most=128), small(n, dtype=stored)
    left, right = lying(p, a, (p.m, p.k), transposed[0]), lying(p, b, (p.k, p.n), transposed[1])
    result = p.add(MatMul(p.value(p.m, p.n, kind=kind), left, right, p.k, p.load(c, p.n), exact))
    p.store(result, p.m, p.n, dtype=stored)
    check(p, a.astype(stored) @ b.astype(stored) + c)


def test_bytes_that_lie_in_words_are_not_unpacked():
    p = TileProgram(64, m=16, k=64, n=16)
    a, words = small(16, 64, dtype=np.int8, most=128), small(16, 16, dtype=np.int32, most=2**31)
    field = apply("bit_and", apply("shift_right", p.load(words, p.k // 4, p.n), p.k % 4 * 8), 255)
    product = MatMul(
        p.value(p.m, p.n, kind=Kind.INT), p.load(a, p.m, p.k), (field + 128) % 256 - 128, p.k, Const(0), DType.I8
    )
    p.store(p.add(product), p.m, p.n, dtype=np.int32)
    check(p, a.astype(np.int32) @ words.T.copy().view(np.int8).T)
    assert "dot4I8Packed" in source_of(p)
    assert "pack_bytes" not in source_of(p)


@pytest.mark.parametrize(
    ("threads", "m", "s", "d", "dtype"),
    [(256, 64, 128, 16, DType.F32), (32, 4, 8, 64, DType.F32), (64, 16, 32, 16, DType.I8)],
)
def test_products_of_tiles_in_registers(threads, m, s, d, dtype):
    p = TileProgram(threads, m=m, s=s, k=4, d=d)
    stored = np.int32 if dtype is DType.I8 else np.float32
    q, key, v, u = (small(*shape, dtype=stored) for shape in ((m, 4), (s, 4), (s, d), (m, d)))

    def product(left, right, over, *lanes):
        return p.add(MatMul(p.value(*lanes, kind=dtype.kind), left, right, over, Const(0), dtype))

    scores = product(p.load(q, p.m, p.k), p.load(key, p.s, p.k), p.k, p.m, p.s)
    peak = p.add(LaneReduce(p.value(p.s, kind=dtype.kind), "max", scores))
    p.store(product(scores, p.load(v, p.s, p.d), p.s, p.m, p.d), p.m, p.d, dtype=stored)
    p.store(product(scores, p.load(u, p.m, p.d), p.m, p.s, p.d), p.d, p.s, dtype=stored)
    p.store(product(p.load(v, p.s, p.d) + peak, scores, p.s, p.m, p.d), p.m, p.d, dtype=stored)
    full = q @ key.T
    check(p, full @ v, u.T @ full, full @ (v + full.max(0)[:, None]))


@pytest.mark.parametrize(
    ("threads", "shape", "kept"),
    [
        (256, (2, 2, 1024), ""),
        (256, (32, 8, 16), "a"),
        (128, (4, 64, 8), "c"),
        (256, (2, 4, 2), "ac"),
        (1, (2, 2, 4), "b"),
    ],
)
def test_reductions(threads, shape, kept):
    p = TileProgram(threads, **dict(zip("abc", shape, strict=True)))
    x, lanes = small(*shape, most=100), [getattr(p, name) for name in kept]
    tile = p.load(x, *p.lanes)
    peak = p.add(LaneReduce(p.value(*lanes), "max", tile))
    p.store(p.add(LaneReduce(p.value(*lanes), "sum", tile - peak)), *lanes)
    over = tuple(axis for axis, name in enumerate("abc") if name not in kept)
    check(p, (x - x.max(over, keepdims=True)).sum(over))


@pytest.mark.parametrize(("threads", "size"), [(256, 128), (16, 8), (64, 2)])
def test_a_carried_tile_meets_its_own_transpose(threads, size):
    p = TileProgram(threads, a=size, b=size)
    x = small(size, size)
    inside, turned, final = (p.value(p.a, p.b) for _ in range(3))
    carried = Carried(inside, p.load(x, p.a, p.b), inside + 2.0 * turned, final)
    p.add(For(p.value(kind=Kind.INT), Const(0), Const(2), (carried,), (Relabel(turned, inside, (p.b, p.a)),)))
    p.store(final, p.a, p.b)
    check(p, 5 * x + 4 * x.T)


def test_pairs_swap_along_any_lane():
    p = TileProgram(32, a=8, b=16)
    x = small(8, 16, most=100)
    for lane in p.lanes:
        p.store(p.add(SwapPairs(p.value(p.a, p.b), p.load(x, p.a, p.b), lane)), p.a, p.b)
    check(p, x[np.arange(8) ^ 1], x[:, np.arange(16) ^ 1])


def test_carried_values_change_at_once_for_as_long_as_a_reduction_says():
    p = TileProgram(32, a=64)
    counts = np.zeros(64, np.int32)
    counts[[3, 60]] = 4, 6
    stop = p.add(LaneReduce(p.value(kind=Kind.INT), "sum", p.load(counts, p.a)))
    low, high, last_low, last_high = (p.value() for _ in range(4))
    carried = (Carried(low, Const(0.0), high, last_low), Carried(high, Const(1.0), low + high, last_high))
    p.add(For(p.value(kind=Kind.INT), Const(0), stop, carried, ()))
    p.store(last_low)
    check(p, 55)
    assert "workgroupUniformLoad" in source_of(p)
