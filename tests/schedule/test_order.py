"""No choice of the fusion search may leave two kernels waiting for each other."""

import pytest

from dragonc.backends.triton import H100
from dragonc.driver import pipeline
from dragonc.driver.source import Source
from dragonc.schedule.fusion import search as fusion
from dragonc.schedule.fusion.group import lone_root, merged_roots
from dragonc.schedule.planner import Planner, _in_order
from tests.support.plans import definition_of, variant_of

CHAIN = """op main(x: f32[T]) -> (first: f32[T], last: f32[T]) {
    first[t] = exp(x[t])
    between[t] = tanh(first[t])
    last[t] = between[t] * between[t] + between[t]
}"""


@pytest.fixture
def merged():
    """One kernel stores `first` and `last`, and inlines `between`."""
    definition = definition_of(CHAIN)
    variant = variant_of(definition, {"T": 4096})
    planner = Planner(pipeline.optimised(Source.of(definition), variant), "main", H100, variant.facts, variant.layouts)
    region = planner.first_partition(planner.jobs, planner.graph)
    partition = region.partition
    (between,) = (tensor for tensor in partition.tensors() if tensor.label == "between")
    partition.stored.discard(between)
    partition.separate()
    groups = partition.groups()
    partition.commit(groups, [partition.evaluate(merged_roots(*groups, variant.facts))])
    return region, between


def test_a_tensor_between_two_results_of_a_kernel_stays_in_it(merged, monkeypatch):
    region, between = merged
    monkeypatch.setattr(region.partition, "cost", lambda groups: 1.0 if between in groups[0].inlines else 0.5)
    assert not fusion._FusionSearch(region.partition, lambda tensor: None).toggle(between)
    assert len(_in_order(region)) == 1


def test_a_cycle_is_never_launched(merged):
    region, between = merged
    partition, (group,) = region.partition, region.partition.groups()
    partition.stored.add(between)
    partition.commit([group], [partition.evaluate(lone_root(between)), partition.evaluate(group.roots)])
    with pytest.raises(AssertionError, match="cycle"):
        _in_order(region)
