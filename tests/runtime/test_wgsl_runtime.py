import copy
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import dragonc
from dragonc.errors import ArgumentError, TargetError
from dragonc.ir.dims import symbol
from dragonc.ir.scalars import TRUE
from dragonc.ir.types import DType, Kind
from dragonc.kernel_ir.kernel import Role, Store
from dragonc.runtime.wgsl.device import current_device
from dragonc.runtime.wgsl.launch import load_plan
from dragonc.schedule.prepare.storage import dense_buffer
from dragonc.wgsl import DeviceArray, adapters, to_device, use_adapter
from tests.support.tiles import TileProgram

OPS = dragonc.parse("""
op scaled(x: float[N], by: f32) -> (y: float[N]) { y[i] = x[i] * by }
op count(x: i32[T]) -> (last: i32) {
    last = 0
    scan t < T { last = (last * last + x[t]) % 1009 }
}
""")
X = np.arange(5, dtype=np.float32)


def test_device_arrays_give_device_arrays():
    y = OPS["scaled"](OPS["scaled"](to_device(X), 2.0), to_device(np.float32([3])))
    assert isinstance(y, DeviceArray)
    assert (y.shape, y.dtype) == ((5,), np.float32)
    np.testing.assert_array_equal(y.numpy(), 6 * X)
    np.testing.assert_array_equal(OPS["scaled"].compile("interp")(y, 0.5), 3 * X)


def test_a_result_outlives_later_calls_and_its_copies():
    kept = OPS["scaled"](to_device(X), 2.0)
    copy.copy(kept)
    for _ in range(3):
        OPS["scaled"](to_device(X), -1.0)
    np.testing.assert_array_equal(kept, 2 * X)


@pytest.mark.parametrize(
    "array", [np.zeros((0, 3), np.float32), np.int8([[1, 2, 3]]).T[::-1], np.array(True), X.astype(">f4")]
)
def test_arrays_come_back_as_they_went(array):
    np.testing.assert_array_equal(to_device(array).numpy(), array.astype(array.dtype.name), strict=True)


def test_float64_is_refused():
    with pytest.raises(ArgumentError, match="float32"):
        to_device(np.zeros(3))


def test_a_thousand_calls_take_no_more_memory_and_one_submission_each():
    step, device = dragonc.ops.recurrent_attention, current_device()
    q, v = to_device(np.ones((1, 1, 1, 4), np.float32)), to_device(np.ones((1, 1, 1, 2), np.float32))
    state = np.zeros((1, 1, 4, 2), np.float32)
    for _ in range(4):
        _, state = step(q, v, state)
    held, submitted = device.pool.bytes, device.submissions
    for _ in range(1000):
        _, state = step(q, v, state)
    assert device.pool.bytes <= held
    assert device.submissions == submitted + 1000
    np.testing.assert_array_equal(state, np.full((1, 1, 4, 2), 1004))


def test_idle_buffers_are_freed(monkeypatch):
    monkeypatch.setattr("dragonc.runtime.wgsl.memory._MOST_IDLE_BYTES", 2**16)
    to_device(np.zeros(2**20, np.int8))
    for _ in range(2):
        np.testing.assert_array_equal(OPS["scaled"].compile("wgsl")(X, 2.0), 2 * X)
    assert current_device().pool.bytes < 2**20


def test_a_long_scan_is_right_or_refused():
    def expected(x):
        last = 0
        for value in x.tolist():
            last = (last * last + value) % 1009
        return last

    x, op = np.arange(100_000, dtype=np.int32), OPS["count"].compile("wgsl")
    try:
        assert op(x) == expected(x)
    except TargetError as error:
        assert "65,535" in str(error)
        assert "llvmpipe" in current_device().name
    assert op(x[:60_000]) == expected(x[:60_000])


def test_more_workgroups_than_one_axis_holds():
    p = TileProgram(1)
    at, count = p.value(kind=Kind.INT), symbol("N")
    p.results.append(dense_buffer("y", Role.RESULT, DType.I32, (count,)))
    p.add(Store(p.results[0], (at,), at + 1, TRUE))
    (launch,) = p.plan.steps
    run = load_plan(replace(p.plan, steps=(replace(launch, kernel=replace(launch.kernel, grid=((at, count),))),)))
    for size in (0, 70_001):
        np.testing.assert_array_equal(run(sizes={"N": size})[0], np.arange(size) + 1)


def test_adapters_are_listed_and_chosen():
    assert not any("GL" in name for name in adapters())
    assert use_adapter(current_device().name.upper()) == current_device().name
    with pytest.raises(TargetError, match=r"no WebGPU adapter matches 'abacus'; there are: \w"):
        use_adapter("abacus")


@pytest.mark.skipif(sys.platform != "linux", reason="only on Linux is Vulkan the one driver")
def test_without_vulkan_the_error_says_what_to_install(tmp_path):
    hidden = dict.fromkeys(("VK_ICD_FILENAMES", "VK_DRIVER_FILES"), str(tmp_path / "none.json"))
    code = "import dragonc; dragonc.wgsl.to_device([1])"
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | hidden, capture_output=True, text=True)
    assert "TargetError" in done.stderr
    assert "apt-get install mesa-vulkan-drivers libvulkan1" in done.stderr


def test_a_launch_is_timed_by_repeating_it():
    p = TileProgram(1, i=4)
    p.store(p.load(X, p.i), p.i)
    (seconds,) = load_plan(p.plan).launch_seconds(X, sizes={})
    assert 0 < seconds < 0.1


FORKING = """
import gc, os, signal, sys
import numpy as np
import dragonc

double = dragonc.parse("op f(x: float[N]) -> (y: float[N]) { y[i] = 2 * x[i] }")["f"].compile("wgsl")
x = np.ones(2, np.float32)

def in_child(*calls):
    if not (child := os.fork()):
        signal.alarm(60)
        for call in calls:
            try:
                print(call(), flush=True)
            except dragonc.DragonError as error:
                print(error, flush=True)
        globals().pop("double"), globals().pop("held", None)
        gc.collect()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0

dragonc.wgsl.to_device
in_child(lambda: double(x))
held = double(dragonc.wgsl.to_device(x))
in_child(lambda: double(x), lambda: held.numpy(), lambda: held.wait(), lambda: dragonc.wgsl.to_device(x))
print(double(held).numpy())
"""


def test_a_fork_is_refused_only_after_the_first_use_and_harms_neither_process():
    outcome = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stderr
    early, *refusals, parent = outcome.stdout.splitlines()
    assert (early, parent) == ("[2. 2.]", "[4. 4.]")
    assert ["get_context('spawn')" in refusal for refusal in refusals] == [True] * 4
