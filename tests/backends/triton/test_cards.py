"""What differs from card to card, without any of them."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from dragonc.backends.triton import TARGETS, emit_module
from dragonc.backends.triton.cost.cards import nearest_card
from dragonc.backends.triton.workarounds.accumulators import stores_by_tma_in_a_loop
from dragonc.errors import TargetError
from dragonc.ir.types import DType
from dragonc.runtime.triton.launch import import_source, target_for
from tests.support.commands import succeeds
from tests.support.plans import definition_of, forward_plan, training_plans, variant_of

GROUPED_ATTENTION = """op main(q: float[H, T, N], k: float[G, T, N], v: float[G, T, N]) -> (y: float[H, T, N]) {{
    score[h, t, s] = where({mask}, sum[n](q[h, t, n] * k[h // (H // G), s, n]) / sqrt(N), -inf)
    p[h, t, s] = exp(score[h, t, s] - max[r](score[h, t, r]))
    y[h, t, d] = sum[s](p[h, t, s] * v[h // (H // G), s, d]) / sum[s](p[h, t, s])
}}"""


def test_each_gpu_gets_the_card_with_its_instructions():
    expected = {(8, 0): 80, (8, 6): 89, (8, 9): 89, (9, 0): 90, (10, 0): 100, (10, 3): 100, (12, 0): 120, (12, 1): 120}
    assert {capability: int(nearest_card("", capability).name[3:]) for capability in expected} == expected


def test_an_old_card_is_refused_just_in_time():
    found = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    with (
        patch("torch.cuda.get_device_properties", return_value=found),
        pytest.raises(TargetError, match=r"Tesla T4 has compute capability 7\.5, but Triton needs 8\.0"),
    ):
        target_for.__wrapped__(torch.device("cuda", 0))


def test_an_old_card_is_refused_by_a_standalone_module():
    module = import_source(succeeds("compile", "--op", "relu_lowrank", "--target", "triton"))
    with (
        patch("torch.cuda.get_device_capability", return_value=(7, 5)),
        patch("torch.cuda.get_device_name", return_value="Tesla T4"),
        pytest.raises(module.TargetError, match=r"Tesla T4 has compute capability 7\.5, but Triton needs 8\.0"),
    ):
        module.launch(torch.device("cuda", 0), *[None] * (module.launch.__code__.co_argcount - 1))


def test_every_launch_asks_for_fused_arithmetic():
    plan = forward_plan("relu_lowrank", {})
    assert emit_module(plan).count("enable_fp_fusion=True") == len(plan.launches) > 0


def test_no_pipelined_loop_stores_by_tma_on_blackwell():
    name, sizes = "recurrent_attention", {"B": 4, "H": 16, "T": 8192, "N": 128, "D": 128}
    assert not any(
        stores_by_tma_in_a_loop(step.kernel) for step in forward_plan(name, sizes, TARGETS["sm_100"]).launches
    )
    op, plan = definition_of(name), forward_plan(name, sizes)
    source = emit_module(plan, variant_of(op, sizes).signature(op.signature))
    assert "num_stages=1 if has_tensor_memory(device) else" in source and "def has_tensor_memory" in source
    assert "has_tensor_memory" not in emit_module(plan)


@pytest.mark.parametrize(
    "card, mask, groups, precision", [("sm_80", "true", 32, DType.BF16), ("sm_89", "s <= t", 8, DType.F16)]
)
def test_wide_heads_store_no_square_on_cards_with_slow_products(card, mask, groups, precision):
    sizes = {"H": 32, "G": groups, "T": 4096, "N": 128}
    plans = training_plans(GROUPED_ATTENTION.format(mask=mask), sizes, "qkv", TARGETS[card], precision=precision)
    shapes = [buffer.shape for plan in plans for launch in plan.launches for buffer in launch.kernel.writes]
    assert shapes and all(shape.count(4096) < 2 for shape in shapes)
