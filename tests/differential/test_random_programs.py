from functools import partial

import pytest
import torch

from dragonc.frontend import parse_definitions
from tests.differential.batches import batch_cases
from tests.differential.chains import chain_cases
from tests.differential.compare import assert_same, check, poisoned, prices_shaken
from tests.differential.hard import hard_cases
from tests.differential.memories import memory_cases
from tests.differential.programs import cases
from tests.differential.search import Search
from tests.support import rewriting
from tests.support.gradients import check_by_differences
from tests.support.plans import gradient_plan


def assert_all_clean(search, least):
    for case, error in search.failures:
        raise AssertionError(f"the smallest failing program:\n{case}") from error
    assert search.clean >= least


@pytest.mark.parametrize("target", ["triton", "wgsl"])
def test_targets_agree_with_the_interpreter(target):
    search = Search(cases(), partial(check, targets=[target]))
    search.run(0)
    assert_all_clean(search, 15)


@pytest.mark.parametrize(("target", "seed"), [("triton", 0), ("wgsl", 1)])
def test_targets_are_as_accurate_as_the_formula_on_hard_inputs(target, seed):
    search = Search(hard_cases(), partial(check, targets=[target]))
    search.run(seed)
    assert_all_clean(search, 15)


def test_segments_documents_and_experts_agree_with_the_interpreter():
    # The longer programs take up to a minute each to plan.
    search = Search(batch_cases().filter(lambda case: case.source.count("\n") <= 7), partial(check, targets=["wgsl"]))
    search.run(0, is_over=lambda: search.clean >= 15)
    assert_all_clean(search, 15)


def test_chains_of_products_agree_with_specialised_warps():
    small = chain_cases().filter(lambda case: max(case.sizes.values()) <= 200 and case.sizes["H"] == 1)
    search = Search(small, partial(check, targets=["triton"]))
    search.run(0, is_over=lambda: search.clean >= 5)
    assert_all_clean(search, 5)


def program_and_sizes(case):
    """Sizes stay symbols, as they do ahead of time. An `H|1` axis has one of its own."""
    definition, sizes = parse_definitions(case.source)["main"], dict(case.sizes)
    for parameter in definition.signature.parameters:
        for axis, own in parameter.broadcast:
            sizes[own] = case.arguments[parameter.name].shape[axis] if parameter.name in case.arguments else 1
    return definition.program, sizes


def test_the_interpreters_gradients_agree_with_differences():
    search = Search(
        cases(smooth=True, sizes=(3, 5, 2, 1, 0, 4)), lambda case: check_by_differences(*program_and_sizes(case))
    )
    search.run(0)
    assert_all_clean(search, 15)


def test_chunked_memories_agree_with_their_scans():
    def check_chunked(case):
        program, sizes = program_and_sizes(case)
        rewriting.check(program, 4, **sizes)

    search = Search(memory_cases(sizes=(3, 5, 2, 9)), check_chunked)
    search.run(0)
    assert_all_clean(search, 15)


def test_a_result_that_nothing_wrote_fails():
    with poisoned():
        unwritten = torch.empty(3)
    with pytest.raises(AssertionError, match="off by nan"):
        assert_same("y", unwritten, unwritten, 1.0)


def test_shaken_prices_reach_other_plans():
    def kernels(seed):
        with prices_shaken(seed):
            plan = gradient_plan("row_l1_attention", {"B": 1, "H": 2, "T": 40, "N": 16, "D": 16})
        return tuple(launch.kernel.name for launch in plan.launches)

    assert kernels(0) == kernels(0)
    assert len({kernels(seed) for seed in (None, 0, 1)}) > 1


def test_a_failure_is_shrunk():
    def refuse_sums(case):
        assert "sum" not in case.source

    search = Search(cases(), refuse_sums)
    search.run(0)
    ((case, _),) = search.failures
    assert case.source.count("\n") <= 3
