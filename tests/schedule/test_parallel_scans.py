"""Element-wise scans that run a tile of steps at once, and scans that the backward kernel replays."""

import re
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

import dragonc
from dragonc.backends.triton import H100, emit_module
from dragonc.backends.triton.emit.operations import FUNCTIONS
from dragonc.backends.wgsl import WEBGPU
from dragonc.driver import pipeline
from dragonc.driver.options import Options
from dragonc.driver.source import Source
from dragonc.kernel_ir.kernel import Barrier, LaneScan
from dragonc.kernel_ir.plan import Repeat
from dragonc.rewrite.scans import elementwise
from tests.support.arguments import random_arguments, results_and_gradients
from tests.support.plans import definition_of, forward_plan, statements, training_plans, variant_of
from tests.support.small_tiles import assert_all_same, check


def recurrence(update, steps="t < T", kind="float", at="t, n", shape="T, N"):
    """`x` and `a` are of `kind`, and `new` marks some of the steps."""
    return f"""op main(x: {kind}[{shape}], a: {kind}[{shape}], new: bool[T], start: {kind}[N])
        -> (y: {kind}[{shape}], s: {kind}[N]) {{
        s[n] = start[n]
        scan {steps} {{
            s[n] = {update.replace("x", "@").replace("ma@", "max").replace("e@p", "exp").replace("@", f"x[{at}]")}
            y[{at}] = s[n]
        }}
    }}""".replace("A", f"a[{at}]")


DECAY = "sigmoid(A) * s[n] + x"
RESET = "where(new[t], 0.0, s[n]) * sigmoid(A) + x"
TWO_CARRIES = """op main(x: float[T, N], f: float[T, N], i: float[T, N]) -> (y: float[T, N], last: float[N]) {
    top[n < N] = -30.0
    total[n < N] = 0.0
    last[n < N] = 0.0
    scan t < T {
        next[n] = maximum(top[n] + logsigmoid(f[t, n]), i[t, n])
        total[n] = exp(top[n] + logsigmoid(f[t, n]) - next[n]) * total[n] + exp(i[t, n] - next[n]) * x[t, n]
        y[t, n] = total[n] - last[n]
        top[n] = next[n]
        last[n] = x[t, n]
    }
}"""
ELEMENTWISE = {
    "decay": recurrence(DECAY),
    "reverse": recurrence(DECAY, "t < T reverse"),
    "along rows": recurrence(DECAY, at="n, t", shape="N, T"),
    "average": recurrence("s[n] + (x - s[n]) / (2.0 + abs(A))"),
    "reset": recurrence(RESET, "t < T reverse"),
    "skip": recurrence("where(new[t], s[n], sigmoid(A) * s[n] - x)"),
    "sum": recurrence("s[n] + x", at="n, t", shape="N, T"),
    "product": recurrence("s[n] * (1.0 + 0.1 * tanh(x))"),
    "maximum with ties": recurrence("maximum(s[n], round(x) + 0.0 * A)"),
    "minimum with resets": recurrence("where(new[t], x, minimum(x, s[n]))", "t < T reverse"),
    "queue": recurrence("relu(s[n] + x)"),
    "integer hash": recurrence("s[n] * 31 + x", kind="i32"),
    "integer maximum": recurrence("maximum(s[n], x + t % 7)", kind="i32"),
    "several carries": TWO_CARRIES,
}
SELECTIVE = """op main(x: float[B, T, D], dt: float[B, T, D], rate: f32[D, N], w: float[B, T, N], r: float[B, T, N],
        start: float[B, D, N]) -> (y: float[B, T, D], s: float[B, D, N]) {{
    s[b, d, n] = start[b, d, n]
    scan t < T {} {{
        step[b, d] = softplus(dt[b, t, d])
        s[b, d, n] = exp(-step[b, d] * exp(rate[d, n])) * s[b, d, n] + step[b, d] * x[b, t, d] * w[b, t, n]
        y[b, t, d] = sum[n](s[b, d, n] * r[b, t, n])
    }}
}}"""
MEMORY = """op main(q: float[T, H, K], k: float[T, H, K], v: float[T, H, V], gain: float[V]) -> (y: float[T, H, V]) {{
    s[h < H, i < K, j < V] = 0.1
    scan t < T {} {{
        u[h, j] = tanh(v[t, h, j] - sum[i](k[t, h, i] * s[h, i, j]) / K)
        s[h, i, j] = sigmoid(gain[j]) * s[h, i, j] + k[t, h, i] * u[h, j]
        y[t, h, j] = sum[i](q[t, h, i] * s[h, i, j])
    }}
}}"""


def agrees(op, target, *all_sizes, scans="chunked", gradients=True, **given):
    definition = definition_of(op)
    loaded = dragonc.Op(definition)
    for sizes in all_sizes:
        arguments = random_arguments(definition.signature, sizes, torch.float32, False) | given
        runs = loaded.compile(target, scans=scans), loaded.compile("interp")
        assert_all_same(*(results_and_gradients(run, arguments, gradients) for run in runs))


def plan_of(op, sizes, scans, card=H100):
    definition = definition_of(op)
    variant = replace(variant_of(definition, sizes), options=Options(scans=scans))
    return pipeline.plan(Source.of(definition), variant, card)


@pytest.fixture(params=["triton", "wgsl"])
def compiled(request):
    return request.param


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_a_parallel_scan_gives_the_values_and_gradients_of_its_steps(name, compiled):
    op, sizes = ELEMENTWISE[name], {"T": 150, "N": 5}
    assert statements(plan_of(op, sizes, "chunked", H100 if compiled == "triton" else WEBGPU), LaneScan)
    agrees(op, compiled, sizes, gradients="integer" not in name)


@pytest.mark.parametrize("name", ["decay", "reset", "minimum with resets"])
def test_states_pass_from_tile_to_tile_at_any_length(name):
    plans = check(ELEMENTWISE[name], *({"T": t, "N": 3} for t in (0, 2, 37, 150)), typical={"T": 4096}, gradients=True)
    assert all(statements(plan, LaneScan) for plan in plans)


def test_no_nan_passes_a_reset(target):
    x, new = torch.ones(100, 2), torch.zeros(100, dtype=torch.bool)
    x[10, 0], x[20, 1], new[41] = torch.nan, torch.inf, True
    y, _ = dragonc.Op(definition_of(recurrence(RESET))).compile(target, scans="chunked")(x, x, new, torch.ones(2))
    assert y[:10].isfinite().all() and y[41:].isfinite().all() and not y[20:41].isfinite().any()


def test_a_running_product_keeps_an_infinity_and_a_zero(target):
    x = torch.ones(70, 2)
    x[40] = torch.tensor([torch.inf, 0.0])
    op = dragonc.Op(definition_of(recurrence("s[n] * x"))).compile(target, scans="chunked")
    assert op(x, x, torch.zeros(70, dtype=torch.bool), torch.ones(2))[0].equal(x.cumprod(0))


@pytest.mark.parametrize("name", ["reset", "sum", "product", "maximum with ties", "integer hash", "several carries"])
def test_a_long_scan_is_cut_into_stretches(name, compiled):
    op = ELEMENTWISE[name].replace("-> (", "->  (")  # Another text, since the patch is no part of a plan's key.
    with patch.multiple(elementwise, _FEWEST_STEPS_TO_CUT=64, _SHORTEST_STRETCH=16, _LONGEST_STRETCH=16):
        forms = [form for launch in plan_of(op, {"T": 71, "N": 2}, "auto").launches for form in launch.report.scans]
        assert any("stretches of 16 steps" in form for form in forms)
        agrees(op, compiled, {"T": 71, "N": 2}, scans="auto", gradients="integer" not in name)


@pytest.mark.parametrize("card", [H100, WEBGPU], ids=["triton", "wgsl"])
def test_a_running_sum_of_millions_fills_the_device(card):
    op = "op main(x: f32[T]) -> (y: f32[T]) {\n s = 0.0\n scan t < T {\n s = s + x[t]\n y[t] = s\n }\n}"
    plan = forward_plan(op, {"T": 2**24 + 5}, card)
    assert plan.launches[-1].report.work.programs >= card.processors and plan.scratch_bytes({}) < 2**20


def test_the_option_forbids_it_and_other_updates_never_get_it():
    sizes = {"T": 4096, "N": 2048}
    assert statements(plan_of(ELEMENTWISE["decay"], sizes, "auto"), LaneScan)
    assert not statements(plan_of(ELEMENTWISE["decay"], sizes, "sequential"), LaneScan)
    for update in ("tanh(s[n]) + x", "s[n] * s[n] + x", "s[n - 1] + x", "maximum(A * s[n], x)", "x / s[n]"):
        assert not statements(plan_of(recurrence(update), {"T": 4096, "N": 64}, "chunked"), LaneScan)


@pytest.mark.parametrize("direction", ["", "reverse"])
@pytest.mark.parametrize("scans", ["auto", "sequential"])
def test_a_selective_scan_is_replayed_in_its_backward_kernel(direction, scans, compiled):
    op, sizes = SELECTIVE.format(direction), {"B": 1, "T": 19, "D": 35, "N": 12}
    assert scans == "sequential" or "element-wise" in plan_of(op, sizes, scans).launches[-1].report.scans[0]
    agrees(op, compiled, sizes, scans=scans)


@pytest.mark.parametrize("direction", ["", "reverse"])
def test_a_nonlinear_memory_is_replayed_in_its_backward_kernel(direction, compiled):
    agrees(MEMORY.format(direction), compiled, {"T": 21, "H": 2, "K": 12, "V": 70}, scans="auto")


@pytest.mark.parametrize("card", [H100, WEBGPU], ids=["triton", "wgsl"])
@pytest.mark.parametrize(
    ("op", "sizes", "statement"),
    [
        (SELECTIVE, {"B": 8, "T": 2048, "D": 2048, "N": 16}, LaneScan),
        (MEMORY, {"T": 4096, "H": 128, "K": 64, "V": 64}, Barrier),
    ],
    ids=["selective", "memory"],
)
def test_training_takes_few_launches_and_stores_no_state_per_step(op, sizes, statement, card):
    op, states = op.format(""), 4 * torch.tensor(list(sizes.values())).prod()
    forward, backward = training_plans(op, sizes, [p.name for p in definition_of(op).signature.parameters], card)
    for plan in (forward, backward):
        assert len(plan.launches) <= 8 and not any(isinstance(step, Repeat) for step in plan.steps)
        assert plan.scratch_bytes({}) <= states / 6
    assert statements(backward, statement)


def test_every_helper_of_a_scan_has_a_reserved_name():
    """The runtime takes any other function of a module for a kernel."""
    op = SELECTIVE.format("")
    plans = training_plans(op, {"B": 8, "T": 2048, "D": 2048, "N": 16}, ["x", "dt", "w"])
    plans += [plan_of(op, {"T": 150, "N": 5}, "chunked") for op in ELEMENTWISE.values()]
    names = {name for plan in plans for name in re.findall(r"@triton.jit\ndef (\w+)", emit_module(plan))}
    assert {"flipped", "sum_by_halves", "computed_once", "scan_product"} <= names
    assert all(name.endswith("_kernel") for name in names.difference(FUNCTIONS))


def test_a_gru_trains_in_a_few_launches():
    for plan in training_plans("gru:gru", {"B": 32, "T": 1024, "E": 64, "N": 64}, ["x"]):
        assert len(plan.launches) <= 12 and not any(isinstance(step, Repeat) for step in plan.steps)


NORMALISED = """op main(q: float[T, K], k: float[T, K], v: float[T, V], new: bool[T]) -> (y: float[T, V], count: i32) {
    s[i < K, j < V] = 0.0
    z[i < K] = 1.0
    count = 0
    scan t < T reverse {
        count = where(new[t], count, count + 1)
        z[i] = tanh(z[i] + k[t, i])
        s[i, j] = where(count % 5 == 0, 0.0, sin(s[i, j])) + z[i] * v[t, j]
        y[t, j] = sum[i](q[t, i] * s[i, j]) / (9.0 + sum[i](z[i] * z[i]))
    }
}"""


def test_a_replay_of_several_carries_with_resets(compiled):
    agrees(NORMALISED, compiled, {"T": 19, "K": 9, "V": 10}, scans="auto")
    _, backward = training_plans(NORMALISED, {"T": 4096, "K": 64, "V": 256}, ["k", "v"])
    assert statements(backward, Barrier) and backward.scratch_bytes({}) < 4096 * 64 * 256


@pytest.mark.parametrize(("op", "sizes"), [(SELECTIVE, {"B": 1, "D": 3, "N": 9}), (MEMORY, {"H": 1, "K": 9, "V": 12})])
def test_a_replay_at_any_length(op, sizes):
    lengths = ({**sizes, "T": t} for t in (0, 17))
    plans = check(op.format("reverse"), *lengths, typical={"T": 256, "D": 512}, card=H100, gradients=True)
    assert any("checkpointed" in form for plan in plans for launch in plan.launches for form in launch.report.scans)
