"""The shortcuts that make planning quick must leave its choices as they are."""

import gc

import pytest

from dragonc.backends.triton import H100, TARGETS, Card
from dragonc.backends.wgsl import WEBGPU
from dragonc.schedule.collector import collector_paused
from dragonc.schedule.tiling import search
from dragonc.schedule.tiling.search import TileSearch
from tests.support.plans import forward_plan, gradient_plan

LAYER = """op main({x}: float[T, E], w: {dtype}[{shape}]) -> (y: float[T, N]) {{
    y[{t}, n] = tanh(sum[e]({x}[{t}, e] * w[{at}]))
}}"""
SIZES = {"T": 4096, "E": 1024, "N": 1024}


def layer(x="x", t="t", dtype="float", at="e, n"):
    return LAYER.format(x=x, t=t, dtype=dtype, at=at, shape=at.upper())


def choices(plan):
    return [(launch.kernel.name, launch.report.work, launch.report.price) for launch in plan.launches]


@pytest.fixture
def searched(monkeypatch):
    """The searches that really run, from an empty memory."""
    search._findings.cache_clear()
    found, run = [], TileSearch._search
    monkeypatch.setattr(TileSearch, "_search", lambda self, thorough: found.append(self) or run(self, thorough))
    return found


def test_a_nest_under_other_names_is_not_searched_again(searched):
    first = forward_plan(layer(), SIZES)
    searched.clear()
    assert choices(forward_plan(layer(x="inputs", t="row"), SIZES)) == choices(first) and not searched


@pytest.mark.parametrize(
    "op, sizes, card",
    [
        (layer(dtype="f32"), SIZES, H100),
        (layer(at="n, e"), SIZES, H100),
        (layer(), SIZES | {"T": 64}, H100),
        (layer(), SIZES, TARGETS["sm_80"]),
    ],
    ids=["type", "layout", "size", "card"],
)
def test_a_nest_that_differs_gets_its_own_tiling(op, sizes, card, searched):
    alone = choices(forward_plan(op, sizes, card))
    search._findings.cache_clear()
    assert choices(forward_plan(layer(), SIZES)) != alone == choices(forward_plan(op, sizes, card))


def test_replaced_prices_find_no_earlier_results(monkeypatch):
    usual, prices = choices(forward_plan(layer(), SIZES)), Card.prices
    with monkeypatch.context() as patch:
        patch.setattr(Card, "prices", lambda card, work, every=False: prices(card, work) if work.held <= 1024 else [])
        assert all(launch.report.work.held <= 1024 for launch in forward_plan(layer(), SIZES).launches)
    assert choices(forward_plan(layer(), SIZES)) == usual


@pytest.mark.parametrize("target", [H100, TARGETS["sm_89"], WEBGPU], ids=lambda target: target.name)
@pytest.mark.parametrize("sizes", [SIZES, {"T": 16, "E": 16, "N": 16}], ids=["large", "small"])
def test_shortcuts_change_no_plan(target, sizes, searched, monkeypatch):
    quick = choices(gradient_plan(layer(), sizes, target))
    assert searched and all(each.least_seconds() <= t.price.seconds for each in searched for t in each.ranked())
    monkeypatch.setattr(search, "_findings", lambda structure: {})
    monkeypatch.setattr(TileSearch, "least_seconds", lambda self: 0.0)
    assert choices(gradient_plan(layer(), sizes, target)) == quick


def test_the_collector_is_left_as_it_was():
    with pytest.raises(ZeroDivisionError), collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()
        raise ZeroDivisionError
    assert gc.isenabled()
