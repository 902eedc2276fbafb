"""Kernels that store one result by tokens and another by chunks and steps."""

import numpy as np
import pytest

import dragonc
from tests.support.plans import forward_plan

BY_TOKENS_AND_CHUNKS = """op main(x: float[T, N], w: float[N, N]) -> (y: float[T, N], z: float[T // 16, 16]) {
    u[c < T // 16, i < 16, n] = sum[m](x[16 * c + i, m] * w[m, n])
    y[t < T, n] = tanh(u[t // 16, t % 16, n])
    z[c, i] = sum[n](u[c, i, n] * x[16 * c + i, n])
}"""


def test_the_two_results_share_a_kernel():
    assert len(forward_plan(BY_TOKENS_AND_CHUNKS, {"T": 2**20, "N": 64}).launches) == 1


@pytest.mark.parametrize("length", [0, 16, 48])
def test_both_are_right(target, length):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(length, 16), (16, 16)])
    y, z = dragonc.parse(BY_TOKENS_AND_CHUNKS)["main"].compile(target)(x, w)
    np.testing.assert_allclose(y, np.tanh(x @ w), atol=1e-4)
    np.testing.assert_allclose(z.reshape(-1), (x @ w * x).sum(1), atol=1e-3)
