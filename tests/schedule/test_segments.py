"""Every form of scan runs by segments, side by side, and nothing passes between them."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

import dragonc
from dragonc.kernel_ir.plan import Repeat
from dragonc.rewrite.scans import elementwise, forms
from tests.support import rewriting
from tests.support.arguments import random_arguments, results_and_gradients
from tests.support.plans import definition_of, forward_plan, training_plans
from tests.support.small_tiles import assert_all_same, integers


def memory(update, direction=""):
    return f"""op main(
        q: float[T, K], k: float[T, K], v: float[T, V], g: float[T, K], rate: float[N], offsets: i32[N + 1],
        start: float[N, K, V],
    ) -> (y: float[T, V], s: float[N, K, V]) {{
        s[n, i, j] = start[n, i, j]
        scan t < T by n in offsets {direction} {{
            {update}
            y[t, j] = sum[i](q[t, i] * s[n, i, j])
        }}
    }}"""


def vector(update, direction=""):
    return f"""op main(x: float[T, K], w: float[K, K], offsets: i32[N + 1], start: float[N, K])
        -> (y: float[T, K], s: float[N, K]) {{
        s[n, i] = start[n, i]
        scan t < T by n in offsets {direction} {{
            s[n, i] = {update}
            y[t, i] = s[n, i]
        }}
    }}"""


WRITE = "k[t, i] * v[t, j]"
READ_OUT = "u[j] = 0.2 * (v[t, j] - sum[i](k[t, i] * s[n, i, j]))"
DELTA = f"{READ_OUT}\ns[n, i, j] = exp(-abs(g[t, 0])) * s[n, i, j] + k[t, i] * u[j]"
CHUNKED = {
    "constant decay": f"s[n, i, j] = 0.9 * s[n, i, j] + {WRITE}",
    "a decay for each segment": f"s[n, i, j] = sigmoid(rate[n]) * s[n, i, j] + {WRITE}",
    "a gate for each key": f"s[n, i, j] = exp(-abs(g[t, i])) * s[n, i, j] + {WRITE}",
    "resets": f"s[n, i, j] = where(g[t, 0] > 0.9, 0.0, s[n, i, j]) + {WRITE}",
    "delta rule": DELTA,
    "two writes": f"{DELTA}\nw[j] = 0.2 * sum[i](q[t, i] * s[n, i, j])\ns[n, i, j] = s[n, i, j] - q[t, i] * w[j]",
}
AVERAGE = "sigmoid(x[t, i]) * s[n, i] + x[t, i]"
SIZES = {"T": 45, "K": 4, "V": 3, "N": 5}
# Steps in no segment at both ends, an empty segment, one of a single step, and one that ends with a period.
OFFSETS = integers(3, 3, 4, 16, 21, 41)
DIRECTIONS = pytest.mark.parametrize("direction", ["", "reverse"])


def arguments_of(source, sizes=SIZES, offsets=OFFSETS):
    arguments = random_arguments(definition_of(source).signature, sizes) | {"offsets": offsets}
    for tensor in arguments.values():
        if len(tensor) == sizes["T"]:
            tensor[: offsets[0]] = tensor[offsets[-1] :] = torch.nan
    return arguments


def compare(source, target, arguments, **options):
    op = dragonc.parse(source)["main"]
    expected = results_and_gradients(op.compile("interp"), arguments)
    assert all(tensor.isfinite().all() for tensor in expected)
    assert_all_same(results_and_gradients(op.compile(target, **options), arguments), expected)


@DIRECTIONS
def test_the_interpreter_runs_one_plain_scan_for_each_segment(direction):
    source = vector("tanh(sum[m](s[n, m] * w[m, i]) + x[t, i])", direction)

    def by_hand(x, w, offsets, start):
        rows, finals = [x.new_zeros(x.shape[1])] * len(x), []
        for state, first, end in zip(start, offsets, offsets[1:], strict=False):
            for t in reversed(range(first, end)) if direction else range(first, end):
                rows[t] = state = torch.tanh(state @ w + x[t])
            finals.append(state)
        return torch.stack(rows), torch.stack(finals)

    runs = dragonc.parse(source)["main"].compile("interp"), by_hand
    assert_all_same(*(results_and_gradients(run, arguments_of(source)) for run in runs))


@DIRECTIONS
@pytest.mark.parametrize("update", CHUNKED)
def test_chunks_start_with_their_segments(update, direction):
    source = memory(CHUNKED[update], direction)
    arguments = {name: tensor.numpy() for name, tensor in arguments_of(source).items()}
    rewritten = rewriting.check(rewriting.program_of(source.removeprefix("op main")), 8, arguments, **SIZES)
    assert any(form.startswith("chunked, 8 steps") for form in rewriting.forms(rewritten))


@pytest.mark.parametrize(("target", "direction"), [("triton", "reverse"), ("wgsl", "")])
def test_a_walk_over_chunks_runs_by_segments(target, direction):
    source = memory(CHUNKED["a decay for each segment"], direction)
    compare(source, target, arguments_of(source, SIZES | {"T": 140, "N": 2}, integers(2, 70, 134)), scans="chunked")


@DIRECTIONS
@pytest.mark.parametrize("scans", ["sequential", "chunked"])
@pytest.mark.parametrize("target", ["triton", "wgsl"])
def test_steps_run_singly_or_a_tile_at_a_time(target, scans, direction):
    source = vector(AVERAGE, direction)
    compare(source, target, arguments_of(source), scans=scans)


@pytest.mark.parametrize(
    ("target", "direction", "scans"),
    [
        ("triton", "", "sequential"),
        ("wgsl", "reverse", "sequential"),
        ("triton", "reverse", "auto"),
        ("wgsl", "", "auto"),
    ],
)
def test_a_replay_starts_from_a_checkpoint_or_from_its_segments_start(target, direction, scans, monkeypatch):
    monkeypatch.setattr(forms, "cheapest_form", lambda *_: None)  # Chunks would be cheaper at these small sizes.
    source = memory(f"s[n, i, j] = exp(-abs(g[t, i] * v[t, j] * rate[0])) * s[n, i, j] + {WRITE}", direction)
    sizes = SIZES | {"K": 8, "V": 8}
    _, backward = training_plans(source, sizes, ["v", "rate"], scans=scans)
    replays = [form for launch in backward.launches for form in launch.report.scans if "checkpointed" in form]
    assert replays and all(("steps at once" in form) == (scans == "auto") for form in replays)
    compare(source, target, arguments_of(source, sizes), scans=scans)


@DIRECTIONS
def test_a_long_elementwise_scan_is_shared_out_evenly(direction):
    source = vector(AVERAGE, direction)
    plan = forward_plan(source, SIZES | {"T": 2**16})
    assert any("stretches" in form for launch in plan.launches for form in launch.report.scans)
    with patch.multiple(elementwise, _FEWEST_STEPS_TO_CUT=8, _LONGEST_STRETCH=8):
        compare(source.replace("sigmoid", "cos"), "wgsl", arguments_of(source))


@DIRECTIONS
def test_a_host_loop_starts_again_with_each_segment(direction):
    source = vector(
        "0.5 * s[n, i] + sum[m](where(i32(4 * abs(w[m, 0])) == i, tanh(s[n, m]) * x[t, m], 0.0))", direction
    )
    sizes, offsets = SIZES | {"T": 9, "N": 3}, integers(1, 1, 4, 8)
    assert any(isinstance(step, Repeat) for step in forward_plan(source, sizes).steps)
    compare(source, "wgsl", arguments_of(source, sizes, offsets))


@pytest.mark.parametrize("offsets", [(9, 2, -5, 30), (-(2**31), 2**31 - 1, 0, 7), (50, 60, 70, 80), (0,)])
def test_any_offsets_are_safe(target, offsets):
    source, given = vector(AVERAGE), integers(*offsets)
    clamped = np.maximum.accumulate(np.clip(offsets, 0, 20))
    arguments = random_arguments(definition_of(source).signature, SIZES | {"T": 20, "N": len(offsets) - 1})
    op = dragonc.parse(source)["main"]
    expected = op.compile("interp")(**arguments | {"offsets": integers(*clamped)})
    assert_all_same(op.compile(target)(**arguments | {"offsets": given}), expected)


def test_a_nan_stays_in_its_segment():
    source = memory(DELTA)
    arguments = arguments_of(source, SIZES | {"T": 100, "N": 3}, integers(0, 30, 40, 100))
    arguments["k"][35] = torch.nan
    found = results_and_gradients(dragonc.parse(source)["main"].compile("wgsl", scans="chunked"), arguments)
    assert found[0][35:40].isnan().all()
    for tensor in found:
        others = [*range(30), *range(40, 100)] if len(tensor) == 100 else [0, 2]
        assert tensor[others].isfinite().all()


def test_the_walk_stores_its_results_by_tokens_and_keeps_no_state_for_each_chunk():
    sizes = {"T": 16384, "H": 32, "K": 128, "V": 128, "N": 16}
    plan = forward_plan("benchmarks/batches:packed_delta", sizes)
    walk = plan.launches[-1]
    assert {buffer.name for buffer in walk.kernel.writes} == {"y", "s"}
    assert walk.report.work.products and walk.report.work.programs >= 16 * 32
    assert plan.scratch_bytes({}) < 200 * 2**20


LARGEST = "top[n < N] = -inf\nscan t < T by n in offsets { top[n] = maximum(top[n], x[t]) }"


def test_offsets_that_only_bound_a_loop_are_stored():
    source = f"op main(x: float[T], offsets: i32[N + 1]) -> (top: float[N]) {{\n{LARGEST}\n}}"
    x, offsets = torch.arange(8.0), integers(0, 3, 3, 7)
    assert dragonc.parse(source)["main"].compile("wgsl")(x, offsets).tolist() == [2, -torch.inf, 6]


def test_scans_by_the_same_offsets_share_their_tables():
    source = f"""op main(x: float[T], offsets: i32[N + 1]) -> (y: float[T]) {{
        {LARGEST}
        total[n < N] = 0.0
        scan t < T by n in offsets {{ total[n] = total[n] + exp(x[t] - top[n]) }}
        scan t < T by n in offsets {{ y[t] = exp(x[t] - top[n]) / total[n] }}
    }}"""
    compare(source, "wgsl", arguments_of(source))
    written = [buffer.name for launch in forward_plan(source, SIZES).launches for buffer in launch.kernel.writes]
    assert sum(name.startswith("offsets") for name in written) == 1


def test_a_kernel_that_stores_rows_and_slots_runs_its_loops_in_the_empty_slots():
    """The last slot of a short chunk holds no step, but it gathers the gradient of the chunk's whole decay."""
    op = dragonc.layers.mamba_packed.vjp()
    arguments = random_arguments(op._runtime.signature, {"T": 75, "E": 4, "K": 4, "N": 3})
    arguments |= {"offsets": integers(0, 1, 70, 75), "rate": -arguments["rate"].abs()}
    with rewriting.chunks_of(64):
        assert_all_same(op.compile("wgsl")(**arguments), op.compile("interp")(**arguments))
