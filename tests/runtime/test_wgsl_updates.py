"""`inout` arguments on the target "wgsl"."""

import ml_dtypes
import numpy as np
import pytest

import dragonc
from dragonc.errors import ArgumentError
from dragonc.wgsl import record, to_device

OPS = dragonc.parse("""
op append(k: float[D], at: i32, inout cache: float[S, D]) -> () { cache[at, d] = k[d] }
op advance(inout at: i32) -> (before: i32) {
    before = at
    at = at + 1
}
op step(
    q: f32[B, K], k: f32[B, K], v: f32[B, V], slot: i32[B], inout pool: f32[N, K, V],
) -> (y: f32[B, V], z: f32[V, K]) {
    s[b, i, j] = 2 * pool[slot[b], i, j] + k[b, i] * v[b, j]
    z[j, i] = pool[slot[0], i, j]
    pool[slot[b], i, j] = s[b, i, j]
    y[b, j] = sum[i](q[b, i] * s[b, i, j])
}
""")
NARROW = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "i8": np.int8, "u8": np.uint8, "bool": np.bool_}


def scatter(dtype):
    text = f"op put(x: {dtype}[B, D], at: i32[B], inout into: {dtype}[N, D]) -> () {{ into[at[b], d] = x[b, d] }}"
    return dragonc.parse(text)["put"].compile("wgsl")


@pytest.mark.parametrize("columns", [3, 8])
@pytest.mark.parametrize("dtype", NARROW)
def test_a_narrow_write_keeps_its_neighbours(dtype, columns):
    x, into = (np.random.default_rng(rows).integers(0, 5, (rows, columns)).astype(NARROW[dtype]) for rows in (4, 7))
    wanted = into.copy()
    wanted[[5, 1, 2]] = x[[0, 2, 3]]
    assert scatter(dtype)(x, np.int32([5, -1, 1, 2]), into) is None
    np.testing.assert_array_equal(into, wanted)


def test_of_several_narrow_writes_one_is_kept_whole():
    x, into = np.uint8(1 << np.arange(4096) % 8)[:, None], np.zeros((3, 1), np.uint8)
    scatter("u8")(x, np.ones(4096, np.int32), into)
    assert into[1] in x
    assert not into[::2].any()


def test_a_strided_array_is_written_beside_device_arrays():
    whole = np.zeros((4, 4), np.float32)
    OPS["append"](to_device(np.float32([1, 2])), 1, whole[::-1, ::2])
    assert whole.tolist() == [[0] * 4, [0] * 4, [1, 0, 2, 0], [0] * 4]


@pytest.mark.parametrize("rows, columns", [(16, 24), (64, 64), (5, 3)])
def test_a_kernel_reads_the_old_contents_in_every_layout(rows, columns):
    shapes = [(3, rows), (3, rows), (3, columns), (4, rows, columns)]
    q, k, v, pool = (np.float32(np.random.default_rng(at).integers(-3, 4, shape)) for at, shape in enumerate(shapes))
    slot, held = np.int32([2, -1, 0]), to_device(pool)
    found, wanted = OPS["step"](q, k, v, slot, held), OPS["step"](q, k, v, slot, pool)
    for actual, expected in zip((*found, held), (*wanted, pool), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_replays_fill_a_cache():
    k, at, cache = to_device(np.zeros(2, np.float32)), to_device(1), to_device(np.full((4, 2), 9, np.float32))
    step = record(lambda: (OPS["append"](k, at, cache), OPS["advance"](at)))
    assert (cache.numpy() == 9).all()
    for value in (1, 2):
        k.write(value)
        assert step.replay()[1].numpy() == value
    assert cache.numpy()[:, 0].tolist() == [9, 1, 2, 9]


def test_what_cannot_be_written_is_refused_first():
    add = dragonc.parse("op add(x: f32[N], inout y: f32[N]) -> () { y[i] = y[i] + x[i] }")["add"].compile("wgsl")
    host, frozen = np.ones(4, np.float32), np.broadcast_to(np.float32(1), 4)
    held = to_device(host)
    for x, y in ((held, held), (host[1:], host[:3]), (held, frozen)):
        with pytest.raises(ArgumentError, match="'y'"):
            add(x, y)
    with pytest.raises(ArgumentError, match="needs it as a DeviceArray"):
        record(lambda: add(held, host))
    assert host.tolist() == held.numpy().tolist() == [1] * 4
