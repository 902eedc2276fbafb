"""Reductions through subgroups. Every adapter that has them has at least 4 threads in each."""

import numpy as np
import pytest

import dragonc
from dragonc.runtime.wgsl.device import current_device

REDUCTIONS = """op f(x: f32[M, N], k: i32[M, N]) -> (rows: f32[M], columns: f32[N], least: i32[M], centred: f32[M, N]) {
    rows[m] = sum[n](x[m, n])
    columns[n] = max[m](x[m, n])
    least[m] = min[n](k[m, n])
    centred[m, n] = x[m, n] - max[i, j](x[i, j])
}"""


@pytest.mark.parametrize("shape", [(3, 5), (70, 2), (9, 700)])
def test_they_give_what_workgroup_memory_gives(shape, limit, monkeypatch):
    device, shaders = current_device(), []
    limit(subgroup_size=max(device.limits.subgroup_size, 4))
    pipeline = device.pipeline
    monkeypatch.setattr(device, "pipeline", lambda kernel, text: shaders.append(text) or pipeline(kernel, text))
    k = np.random.default_rng(0).integers(-999, 999, shape, np.int32)
    x = np.float32(k)
    found = dragonc.parse(REDUCTIONS)["f"].compile("wgsl")(x, k)
    for actual, wanted in zip(found, (x.sum(1), x.max(0), k.min(1), x - x.max()), strict=True):
        np.testing.assert_array_equal(actual, wanted)
    assert any("subgroupShuffleXor" in shader for shader in shaders)
