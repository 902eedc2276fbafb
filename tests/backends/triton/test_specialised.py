"""Kernels whose warps have separate roles. Without a GPU they run on a stand-in for Gluon."""

import pytest
import torch

import dragonc
from dragonc.backends.triton import H100, TARGETS, Card, emit_module
from dragonc.backends.triton.cost.cards import with_gluon
from dragonc.backends.triton.gluon import protocol
from dragonc.backends.triton.gluon.overlap import LeftOperand
from dragonc.kernel_ir.kernel import For, Store
from dragonc.runtime.triton import launch
from dragonc.schedule.tiling import specialised
from dragonc.schedule.tiling.workload import Sweep
from tests.differential.compare import poisoned
from tests.support.arguments import random_arguments, results_and_gradients
from tests.support.gluon import HOPPER, warps_specialised
from tests.support.plans import definition_of, forward_plan
from tests.support.small_tiles import assert_all_same
from tests.support.specialised_ops import OPS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def check(monkeypatch):
    """Compares results and gradients with the interpreter's, and returns the kernels that had specialised warps."""
    plans, load_plan = [], launch.load_plan
    monkeypatch.setattr(launch, "load_plan", lambda plan, card: plans.append(plan) or load_plan(plan, card))

    def check(source, sizes, seed=0, gradients=True, **given):
        definition = definition_of(source)
        op, arguments = dragonc.Op(definition), random_arguments(definition.signature, sizes, torch.float16) | given
        arguments = {name: x.to(DEVICE) for name, x in arguments.items()}
        with warps_specialised(seed), poisoned():
            found = results_and_gradients(op.compile("triton"), arguments, gradients)
        assert_all_same(found, results_and_gradients(op.compile("interp"), arguments, gradients), torch.float16)
        return [step.kernel for plan in plans for step in plan.launches if step.kernel.specialises_warps]

    return check


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", OPS)
def test_results_and_gradients_at_ragged_sizes(name, seed, check):
    assert check(*OPS[name], seed)


def test_one_wave_of_programs_of_uneven_lengths_is_priced_by_its_longest():
    sizes = {"B": 8, "H": 4, "T": 512, "N": 8192, "D": 256}
    plan = forward_plan("benchmarks/stateless_attention:stateless_attention", sizes, HOPPER)
    assert all(step.report.work.programs > HOPPER.processors for step in plan.launches)


def sweeps(kernel):
    return any(isinstance(loop, For) and any(isinstance(s, Store) for s in loop.body) for loop in kernel.body)


@pytest.mark.parametrize(("swept", "holds"), [("t", False), ("n", False), ("n", True)])
def test_the_last_sweep_may_be_short(swept, holds, check, monkeypatch):
    def in_threes(summary, blocks, count):
        return [Sweep(variable, 3) for variable in summary.nest.grid if variable.name == swept]

    def one_kind(card, work):
        is_wanted = any(access.is_store and access.times == 3 for access in work.accesses)
        found = prices(card, work) if is_wanted else []
        return [price for price in found if price.holds_operands == holds]

    prices = Card.specialised_prices
    monkeypatch.setattr(specialised, "_sweeps", in_threes)
    monkeypatch.setattr(Card, "specialised_prices", one_kind)
    (kernel,) = check(OPS["gate"][0], {"T": 136, "E": 56, "N": 72} | {swept.upper(): 1104}, gradients=False)
    assert sweeps(kernel)


@pytest.fixture
def deferring(monkeypatch):
    prices = Card.specialised_prices
    monkeypatch.setattr(Card, "specialised_prices", lambda *given: [p for p in prices(*given) if p.defers_products])


def has_deferred_product(kernel):
    loops = [s for s in protocol.Protocol(kernel).statements if isinstance(s, For)]
    return any(isinstance(entry.updated, LeftOperand) for loop in loops for entry in loop.carried)


@pytest.mark.parametrize("used", [-200, 0, 100, 330, 600])
def test_a_deferred_product_in_a_loop_of_any_length(used, check, deferring):
    kernels = check(*OPS["cache"], gradients=False, used=torch.tensor(used, dtype=torch.int32))
    assert any(map(has_deferred_product, kernels))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("name", "sizes"), [("gqa", {"T": 456}), ("scaled_operand", {})])
def test_a_deferred_product_beside_masks_and_rescaling(name, sizes, seed, check, deferring):
    source, others = OPS[name]
    assert any(map(has_deferred_product, check(source, others | sizes, seed, gradients=False)))


def test_a_nan_in_padding_goes_nowhere(check):
    source, sizes = OPS["lengths"]
    keys = torch.rand(sizes["S"], sizes["N"]).half()
    keys[100:] = torch.nan
    assert check(source, sizes, k=keys, used=torch.tensor(100, dtype=torch.int32))


@pytest.mark.skipif(DEVICE == "cuda", reason="it is about the stand-in, and would hang a GPU")
@pytest.mark.parametrize("dropped", [protocol.Release, protocol.Await])
def test_the_stand_in_notices_a_missing_step(dropped, check, monkeypatch):
    plan = protocol.Protocol._plan

    def faulty(self, counter, *rest):
        plan(self, counter, *rest)
        if dropped is protocol.Release:
            self.steps[counter] = [step for step in self.steps[counter] if not isinstance(step, dropped)]
        else:
            self.steps[counter] = [s._replace(running=9) if isinstance(s, dropped) else s for s in self.steps[counter]]

    monkeypatch.setattr(protocol.Protocol, "_plan", faulty)
    with pytest.raises(Exception, match=r"off by|wait for each other|result"):
        check(OPS["product"][0], {"T": 136, "E": 1200, "N": 72}, gradients=False)


def test_a_short_summed_axis_keeps_one_operand_and_sweeps():
    (step,) = forward_plan("relu_lowrank", {"B": 32, "H": 4, "T": 512, "E": 256, "N": 8192}, HOPPER).launches
    assert step.kernel.specialises_warps and sweeps(step.kernel)


def test_wide_attention_gets_them_on_hopper_alone_and_not_in_a_stand_alone_module():
    def modules(card):
        return emit_module(forward_plan("benchmarks/dense:gqa", {"B": 2, "H": 32, "G": 8, "T": 8192, "N": 128}, card))

    assert "warp_specialize" in modules(HOPPER)
    assert not any("gluon" in modules(card) for card in (H100, with_gluon(TARGETS["sm_100"])))
