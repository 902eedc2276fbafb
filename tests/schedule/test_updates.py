"""An update is written in its argument's memory, with a copy only where a read would otherwise see it too early."""

import pytest
import torch

import dragonc
from dragonc.backends.triton import emit_module
from tests.support.arguments import random_arguments
from tests.support.formulas import as_tuple
from tests.support.plans import definition_of, forward_plan
from tests.support.small_tiles import assert_all_same, integers

SIZES = {"B": 6, "N": 40}
BODIES = {
    "old contents after the write": "old[i] = a[0, i]\na[0, i] = x[0, i]\ny[i] = old[i] + a[0, i]",
    "two arguments swapped": "old[i, j] = a[i, j]\na[i, j] = b[i, j]\nb[i, j] = old[i, j]\ny[i] = a[i, 0]",
    "written twice": "a[i, j] = a[i, j] + 1\ny[i] = a[i, i]\na[i, j] = a[j, i] * 2",
    "old contents at a new position": "old[i] = a[1, i]\na[1, i] = x[1, i]\ny[i] = old[i32(abs(a[1, i]) * 30)]",
    "a sum of the old row": "y[i] = sum[j](a[i, j])\na[i, j] = a[i, j] - y[i]",
    "a scan from old": "s[i] = a[0, i]\nscan t < B {\ns[i] = tanh(s[i] + a[t, i])\n}\na[0, i] = s[i]\ny[i] = s[i]",
    "a row that is copied": "y[i] = a[2, i]\na[r < 3, i] = a[2, i] + r",
    "the result is the old row": "y[i] = b[3, i]\nb[3, i] = x[0, i]",
}


def source_of(body):
    return f"op main(x: float[B, N], inout a: float[N, N], inout b: float[N, N]) -> (y: float[N]) {{\n{body}\n}}"


def outcome(op, target, arguments):
    copies = {name: tensor.clone() for name, tensor in arguments.items()}
    return *as_tuple(op.compile(target)(**copies)), *copies.values()


@pytest.mark.parametrize("target", ["triton", "wgsl"])
@pytest.mark.parametrize("body", BODIES)
def test_each_read_sees_the_contents_of_its_own_statement(body, target):
    source = source_of(BODIES[body])
    op, arguments = dragonc.parse(source)["main"], random_arguments(definition_of(source).signature, SIZES)
    assert_all_same(*(outcome(op, name, arguments) for name in (target, "interp")))


@pytest.mark.parametrize("target", ["triton", "wgsl"])
def test_rows_that_share_a_slot_all_read_its_old_contents(target):
    definition = definition_of("benchmarks/batches:delta_step")
    arguments = random_arguments(definition.signature, {"B": 6, "S": 4, "H": 2, "K": 16, "V": 16})
    arguments["slot"] = integers(2, -1, 2, 0, 2, 4)
    assert_all_same(*(outcome(dragonc.Op(definition), name, arguments) for name in (target, "interp")))


def test_a_step_of_a_pool_reads_and_writes_each_slot_once():
    plan = forward_plan("benchmarks/batches:delta_step", {"B": 256, "S": 1024, "H": 32, "K": 128, "V": 128})
    slots = 256 * 32 * 128 * 128 * 4
    assert sum(launch.report.bytes for launch in plan.launches) < 2.05 * slots
    assert plan.scratch_bytes({}) < 2**12


def test_appending_costs_what_it_writes():
    source = """op main(k: float[B, D], slot: i32[B], at: i32[B], inout cache: float[N, S, D]) -> () {
        cache[slot[b], at[b], d] = k[b, d]
    }"""
    (launch,) = forward_plan(source, {"B": 8, "D": 128, "N": 1024, "S": 8192}).launches
    assert launch.report.bytes < 2**13


def test_a_32_bit_state_is_never_rounded_on_its_way():
    source = """op main(x: float[N], inout a: f32[N, N]) -> () {
        a[i, j] = a[j, i] + x[i]
    }"""
    plan = forward_plan(source, {"N": 2048})
    assert len(plan.launches) == 2
    assert all(buffer.dtype.bits == 32 for launch in plan.launches for buffer in launch.kernel.writes)


def test_a_counter_is_loaded_by_every_thread_before_one_advances_it():
    source = """op main(x: float[N], inout count: i32, inout total: f32[N]) -> () {
        total[i] = total[i] + x[i] * count
        count = count + 1
    }"""
    module = emit_module(forward_plan(source, {"N": 200}))
    assert module.index("tl.load(count_ptr") < module.index("tl.debug_barrier") < module.index("tl.store(count_ptr")
    assert module.count("tl.load(count_ptr") == module.count("tl.debug_barrier") == 1
    count, total = integers(3), torch.zeros(200)
    dragonc.parse(source)["main"].compile("wgsl")(torch.ones(200), count, total)
    assert count == 4 and (total == 3).all()
