"""The fit of the cost model, on timings that the model itself made up."""

import json
import pickle
import shutil

import pytest

from dragonc.backends.triton import H100
from dragonc.backends.triton.cost import calibration
from dragonc.backends.triton.cost.resources import registers
from dragonc.ir.types import DType
from dragonc.kernel_ir.target import Access, Product, Work
from examples.calibration.fit import fit
from examples.calibration.measure import Timing


def product_kernel(iterations, nested_loops):
    """So few programs that each has a processor, whatever its registers."""
    product = Product(64, 64, 64, DType.BF16, iterations, loaded=(True, True), streams=(True, True), k_major=True)
    load = Access(4096, 2, run=64, times=iterations, is_store=False, in_loop=True, feeds_product=True, vector=64)
    counts = {"operations": 0, "lane_reductions": 0, "serial_steps": 0, "temporaries": 0, "nested_loops": nested_loops}
    return Work(8, 1e4, [product], [load, load], iterations=iterations, held=4096, largest_tile=4096, **counts)


@pytest.fixture
def file(tmp_path):
    return shutil.copy(calibration.FILE, tmp_path / "calibration.json")


def fit_to_model(file, extra_seconds=lambda work: 0):
    samples = []
    for work in (product_kernel(iterations, nested) for iterations in (1, 8, 64, 512) for nested in (0, 4)):
        for price in H100.prices_with(work, 4, False):
            if not price.most_registers:
                seconds, used = price.seconds + extra_seconds(work), registers(work, price.threads, True)
                samples.append([Timing("sample", "", (), 0, work, price, seconds, used)])
    timings = file.with_name("samples.pickle")
    timings.write_bytes(pickle.dumps(samples))
    fit([timings], file)
    return calibration.read_tables(file)


def test_timings_that_agree_with_the_constants_reproduce_the_file(file):
    fit_to_model(file)
    assert file.read_text() == calibration.FILE.read_text()


def test_a_held_constant_stays_against_the_timings_until_it_is_released(file):
    name, (fitted, held) = "with_products.restart", calibration.read_tables()

    def slower_restarts(work):
        return held[name] * work.nested_loops

    refitted, kept = fit_to_model(file, slower_restarts)
    assert kept == held
    assert refitted != fitted and refitted.keys() == fitted.keys()

    others = {other: value for other, value in held.items() if other != name}
    file.write_text(json.dumps({"fitted": fitted | {name: held[name]}, "held": others}))
    assert fit_to_model(file, slower_restarts)[0][name] == pytest.approx(2 * held[name], rel=0.05)
    assert calibration.Calibration.of(fitted | held) == calibration.CONSTANTS
