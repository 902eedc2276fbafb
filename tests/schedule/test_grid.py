"""The order in which programs run."""

import numpy as np
import pytest

import dragonc
from dragonc.schedule.lower import expressions
from tests.differential.compare import poisoned
from tests.support.plans import forward_plan
from tests.support.small_tiles import check

PRODUCT = "op main(a: float[M, K], b: float[K, N]) -> (y: float[M, N]) { y[m, n] = sum[k](a[m, k] * b[k, n]) }"


@pytest.fixture
def heights(monkeypatch):
    found, in_bands = [], expressions.in_bands
    monkeypatch.setattr(expressions, "in_bands", lambda *grid: found.append(grid[-1]) or in_bands(*grid))
    return found


def test_a_wave_of_a_large_product_covers_about_a_square(heights):
    (launch,) = forward_plan(PRODUCT, {"M": 8192, "K": 8192, "N": 8192}).launches
    lanes = {lane.name: lane.size for lane in launch.kernel.lanes}
    assert 0.5 <= (heights[0] * lanes["m"]) / (132 / heights[0] * lanes["n"]) <= 2


@pytest.mark.parametrize("sizes", [{"M": 65536, "K": 1024, "N": 4096}, {"M": 256, "K": 8192, "N": 65536}])
def test_an_operand_that_stays_in_the_cache_needs_no_bands(heights, sizes):
    assert forward_plan(PRODUCT, sizes).launches and not heights


@pytest.mark.parametrize("typical", [{}, {"M": 256, "N": 256}], ids=["fixed", "at run time"])
def test_bands_cover_each_tile_once(monkeypatch, heights, typical):
    monkeypatch.setattr(expressions, "band_height", lambda *kernel: 3)
    sizes = [{"M": rows, "K": 20, "N": columns} for rows, columns in [(96, 32), (100, 50), (17, 70), (0, 40), (40, 0)]]
    check(PRODUCT, *sizes, typical=typical)
    assert heights


def test_bands_on_wgsl(monkeypatch, heights):
    monkeypatch.setattr(expressions, "band_height", lambda *kernel: 3)
    a, b = np.float32(np.random.default_rng(0).integers(-4, 5, (2, 650, 20)))
    with poisoned():
        np.testing.assert_array_equal(dragonc.parse(PRODUCT)["main"].compile("wgsl")(a, b.T), a @ b.T)
    assert heights
