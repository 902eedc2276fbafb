"""A mask on integer data skips the tiles that it rules out, whatever order the data is in."""

import pytest
import torch

import dragonc
from tests.support.arguments import random_arguments, results_and_gradients
from tests.support.formulas import EXAMPLES
from tests.support.plans import definition_of, forward_plan, training_plans
from tests.support.small_tiles import assert_all_same, check

MASKS = {
    "documents": "s <= t and doc[s] == doc[t]",
    "first position": "doc[t] <= s and s <= t",
    "prefix in each document": "doc[s] == doc[t] and (s <= t or s < doc[0])",
    "global keys": "doc[s] == doc[t] or doc[s] == 3",
    "a difference that may wrap": "abs(doc[s] - doc[t]) < 1",
    "chosen blocks": "max[c](picks[t // 32, c] == s // 16) > 0",
    "padded keys": "doc[s] != 0",
}
T = 70
DOCUMENTS = torch.tensor([3] * 5 + [0] * 36 + [40] * 9 + [3] * 20, dtype=torch.int32)


def attention(mask, weight="tanh(score[t, s])"):
    return f"""op main(q: float[T, N], k: float[T, N], v: float[T, N], doc: i32[T], picks: i32[T, C])
        -> (y: float[T, N]) {{
        score[t, s] = sum[n](q[t, n] * k[s, n])
        y[t, d] = sum[s](where({mask}, {weight}, 0.0) * v[s, d])
    }}"""


def is_listed(launch):
    return any(buffer.name.startswith("tile_count") for buffer in launch.kernel.reads)


@pytest.mark.parametrize("mask", MASKS)
def test_listed_tiles_give_the_same_results(mask):
    sizes, precision = {"T": T, "N": 16, "C": 2}, torch.float16
    options = {"typical": {"T": 4096}, "precision": precision, "gradients": mask == "documents", "doc": DOCUMENTS}
    plans = check(attention(MASKS[mask]), sizes, **options)
    assert all(any(map(is_listed, plan.launches)) for plan in plans)


def test_every_kernel_of_document_attention_goes_by_a_list():
    plans = training_plans("benchmarks/batches:documents", {"H": 16, "T": 32768, "N": 128}, "qkv")
    products = [launch for plan in plans for launch in plan.launches if launch.report.work.products]
    assert len(products) == 3 and all(map(is_listed, products))


@pytest.mark.parametrize("mask", ["keep[t // 128, s // 128]", "max[c](picks[t // 64, c] == s // 64) > 0 and s <= t"])
def test_attention_over_chosen_blocks_takes_one_pass_and_stores_no_mask(mask):
    source = f"""op main(
        q: float[T, N], k: float[T, N], v: float[T, N], picks: i32[T // 64, 8], keep: bool[T // 128, T // 128],
    ) -> (y: float[T, N]) {{
        score[t, s] = where({mask}, sum[n](q[t, n] * k[s, n]), -inf)
        weight[t, s] = exp(score[t, s] - max[r](score[t, r]))
        y[t, d] = sum[s](weight[t, s] * v[s, d]) / sum[s](weight[t, s])
    }}"""
    plans = training_plans(source, {"T": 2**16, "N": 64}, "qkv")
    products = [launch for plan in plans for launch in plan.launches if launch.report.work.products]
    assert len(products) == 3 and all(map(is_listed, products))
    assert all(plan.scratch_bytes({}) < 2**26 for plan in plans)


def test_a_short_loop_that_data_ends_is_not_taken_for_a_rare_one():
    sizes = {"T": 4096, "E": 1024, "H": 8, "K": 128, "W": 4}
    plan = forward_plan("packed_delta_layer:mixed_heads", sizes)
    assert sum(launch.report.matrix_operations for launch in plan.launches) == 2 * 4096 * 1024 * 1024


@pytest.mark.parametrize("mask", ["s <= t", "s < doc[0]", "random(doc[0], t, s) < 0.9"])
def test_masks_that_need_no_list_get_none(mask):
    assert not any(map(is_listed, forward_plan(attention(mask), {"T": 4096, "N": 64, "C": 2}).launches))


@pytest.mark.parametrize(("target", "ids"), [("triton", (5, 9, 0)), ("wgsl", (0, 1, 2))])
def test_a_nan_in_one_document_stays_near_it(target, ids):
    op = dragonc.load(EXAMPLES / "benchmarks/batches.dragon")["documents"]
    arguments = random_arguments(definition_of("benchmarks/batches:documents").signature, {"H": 1, "T": 360, "N": 16})
    arguments["doc"] = torch.tensor(ids, dtype=torch.int32).repeat_interleave(torch.tensor([20, 280, 60]))
    expected = results_and_gradients(op.compile("interp"), arguments)
    for name in "qkv":
        arguments[name][0, 10] = torch.nan
    found = results_and_gradients(op.compile(target), arguments)
    assert found[0][0, 10:20].isnan().all()
    assert_all_same([tensor[0, 256:] for tensor in found], [tensor[0, 256:] for tensor in expected])
