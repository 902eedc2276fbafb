import itertools
import json
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from triton.backends.compiler import GPUTarget

import dragonc
from dragonc.backends.triton import H100, emit_module
from dragonc.driver import pipeline
from dragonc.driver.source import Source
from dragonc.driver.variant import Variant
from dragonc.errors import TargetError
from dragonc.frontend import parse_definitions
from dragonc.kernel_ir.kernel import Store
from dragonc.runtime.tuning import plans as tuning_plans
from dragonc.runtime.tuning import search as tuning_search
from dragonc.runtime.tuning import trials as triton_trials
from dragonc.runtime.tuning import tuner as tuning
from dragonc.runtime.tuning.data import agree, is_telling
from dragonc.runtime.tuning.workers import Workers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEXT = """
op rows(x: float[T, E], gain: f32 = 1.0) -> (y: float[T]) { y[t] = sum[e](tanh(x[t, e])) * gain }
op logs(x: float[T, E]) -> (y: float[T]) { y[t] = sum[e](log(x[t, e])) }
op never(x: float[T, E]) -> (y: float[T]) { y[t] = sum[e](relu(x[t, e] - 5.0)) }
op gathering(x: float[T, E], inout total: float[T]) -> () { total[t] = total[t] + sum[e](tanh(x[t, e])) }
op shifting(x: f32[T, E]) -> (y: f32[E]) {
    y[e] = x[0, e]
    scan t < T { y[e] = tanh(y[(e + 1) % E] + x[t, e]) }
}
"""


def tuned(name="rows"):
    """A fresh op, which knows only what is on disk."""
    return dragonc.parse(TEXT)[name].compile("triton", tune=True)


def data():
    return torch.rand(6, 20, device=DEVICE) + 0.1


def entries(folder):
    return [json.loads(path.read_text()) for path in folder.glob("*.json")]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DRAGONC_TUNING_DIR", str(tmp_path / "tuning"))
    return tmp_path / "tuning"


@pytest.fixture
def timed(folder, monkeypatch):
    """The times given out. Each is shorter than the last, so the last candidate that is timed wins."""
    times, clock = [], itertools.count()

    def timer(run):
        times.append(0.5 ** next(clock))
        return times[-1]

    monkeypatch.setattr(tuning, "timer_for", lambda device: timer)
    monkeypatch.setattr(tuning_plans, "_ALTERNATIVES", 2)
    for phase in ("SCHEDULING", "PLAN", "TILE", "TIMING", "COMPILING"):
        monkeypatch.setattr(tuning_search, f"_{phase}_SECONDS", 100.0)
    return times


def idle(launch):
    body = tuple(statement for statement in launch.kernel.body if not isinstance(statement, Store))
    return replace(launch, kernel=replace(launch.kernel, body=body))


def change_plans(monkeypatch, change):
    """`change` takes a plan and whether it is the default one."""
    schedule, count = tuning_plans.schedule, itertools.count()
    monkeypatch.setattr(tuning_plans, "schedule", lambda *given: change(schedule(*given), next(count) == 0))


def test_the_fastest_tiling_is_chosen_and_remembered(timed, folder):
    x = data()
    assert_close(tuned()(x, 2.0), x.tanh().sum(1) * 2)
    assert [entry["tilings"] for entry in entries(folder)] == [[2]]
    timed.clear()
    assert_close(tuned()(x, 3.0), x.tanh().sum(1) * 3)
    assert not timed


def test_a_remembered_choice_is_not_planned_again(timed, tmp_path, monkeypatch):
    monkeypatch.setenv("DRAGONC_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("DRAGONC_CACHE_MB")
    x = data()
    first = tuned()(x)
    monkeypatch.setattr(tuning_plans, "schedule", lambda *given: pytest.fail("it planned again"))
    assert torch.equal(tuned()(x), first)


def test_other_sizes_and_strides_are_tuned_apart(timed, folder):
    op = tuned()
    for x in (data(), data()[:5], data().repeat(1, 2)[:, ::2]):
        assert_close(op(x), x.tanh().sum(1))
    assert len(entries(folder)) == 3


def test_arguments_and_random_state_are_untouched(timed, capfd):
    x = data()
    copy, state = x.clone(), torch.get_rng_state()
    tuned()(x)
    assert timed and torch.equal(x, copy) and torch.equal(torch.get_rng_state(), state)
    assert capfd.readouterr() == ("", "")


def test_an_inout_argument_is_written_once(timed, folder):
    x, total = data(), torch.ones(6, 2, device=DEVICE)
    tuned("gathering")(x, total[:, 0])
    assert [entry["tilings"] for entry in entries(folder)] == [[2]]
    assert_close(total, torch.stack([1 + x.tanh().sum(1), torch.ones_like(x[:, 0])], 1))


def test_gradients_are_tuned_too(timed, folder):
    x, op = data().requires_grad_(), pickle.loads(pickle.dumps(tuned()))
    ones, expected = torch.ones(6, device=DEVICE), 1 - x.detach().tanh() ** 2
    assert_close(torch.autograd.grad(op(x), x, ones)[0], expected)
    assert_close(op.vjp("x")(x.detach(), d_y=ones), expected)
    assert sorted(entry["op"] for entry in entries(folder)) == ["rows", "rows_backward", "rows_vjp"]


def test_a_traced_graph_tunes_only_the_op_that_asked(timed, folder):
    x, op = data(), tuned()
    for each, count in ((op.compile("triton"), 0), (op, 1)):
        operator, arguments = each.torch_operator(x)
        assert_close(operator(*arguments)[0], x.tanh().sum(1))
        assert len(entries(folder)) == count


def test_a_tiling_that_writes_nothing_is_refused(timed, folder, monkeypatch):
    def spoil(plan, is_default):
        (launch,) = plan.launches
        return replace(plan, steps=(replace(launch, alternatives=(launch.alternatives[0], idle(launch))),))

    change_plans(monkeypatch, spoil)
    tuned()(data())
    assert entries(folder)[0]["tilings"] == [1]


@pytest.mark.parametrize(("other", "wins"), [(replace, True), (idle, False)])
def test_another_plan_wins_only_with_the_same_results(timed, folder, monkeypatch, other, wins):
    def twice(plan, is_default):
        return plan if is_default else replace(plan, steps=(other(plan.steps[0]), other(plan.steps[0])))

    change_plans(monkeypatch, twice)
    x = data()
    assert_close(tuned()(x), x.tanh().sum(1))
    assert entries(folder)[0]["bias"] == wins


@pytest.mark.parametrize(("name", "tilings"), [("logs", [2]), ("never", [0])])
def test_tamer_data_is_tried_and_without_any_the_default_stays(timed, folder, name, tilings):
    tuned(name)(data())
    assert entries(folder)[0]["tilings"] == tilings


def test_launches_in_a_host_loop_are_tuned(timed, folder):
    x, op = torch.rand(2, 70_000, device=DEVICE), tuned("shifting")
    assert_close(op(x), op.compile("interp")(x))
    (entry,) = entries(folder)
    assert len(entry["tilings"]) > 2 and any(entry["tilings"][1:-1])


def test_the_default_stays_when_time_is_up(timed, folder, monkeypatch):
    monkeypatch.setattr(tuning_search, "_TIMING_SECONDS", 0.0)
    tuned()(data())
    assert entries(folder)[0]["tilings"] == [0]


def test_damaged_and_stale_entries_are_replaced(timed, folder):
    tuned()(data())
    (path,), (good,) = folder.iterdir(), entries(folder)
    changes = ({"tilings": [1]}, {"tilings": [9]}, {"bias": "x"})
    for text in ('{"op": ', "[]", *(json.dumps(good | change) for change in changes)):
        path.write_text(text)
        tuned()(data())
        assert entries(folder) == [good]


def test_a_cache_that_cannot_be_written_only_warns(timed, folder):
    folder.write_text("a file")
    x = data()
    with pytest.warns(UserWarning, match="DRAGONC_TUNING_DIR"):
        assert_close(tuned()(x), x.tanh().sum(1))


def test_empty_arguments(timed):
    assert tuned()(data()[:0]).shape == (0,)


def test_refusals(monkeypatch):
    with pytest.raises(TargetError, match="only the target 'triton'"):
        tuned().compile("wgsl", tune=True)
    with pytest.raises(TargetError, match="on a GPU"):
        triton_trials.timer_for(torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(TargetError, match="CUDA graph"):
        triton_trials.timer_for(torch.device("cuda"))


@pytest.mark.parametrize(
    ("options", "message"),
    [("--target wgsl", "only --target triton"), ("--dim B=2", "needs a size for")],
)
def test_wrong_usage_of_the_option(options, message):
    command = [sys.executable, "-m", "dragonc.cli", "compile", "--op", "relu_lowrank", "--tune", *options.split()]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 2 and message in ended.stderr


def test_one_wrong_tile_shows_beside_many_right_ones_and_huge_values():
    expected = torch.ones(2**20)
    expected[:3] = torch.tensor([1e30, torch.inf, torch.nan])
    assert agree([expected * 1.001], [expected], 2e-2)
    for place, value in ((slice(9000, 9016), 0), (5, torch.nan), (0, 1e29), (2, 1)):
        wrong = expected.clone()
        wrong[place] = value
        assert not agree([wrong], [expected], 2e-2)


def test_what_is_telling():
    assert is_telling(torch.tensor([0, 1, torch.inf]))
    for values in ([0.0, 0], [0, 0], [1, torch.nan, 1e30], [0, 0, torch.inf]):
        assert not is_telling(torch.tensor(values))


# A call as on a GPU, but for the launch: it must find its kernel on disk.
CALL_WITHOUT_A_GPU = """
import sys, types, torch, triton
from triton.backends.compiler import GPUTarget
from dragonc.runtime.triton.launch import import_source
triton.runtime.driver.set_active(types.SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=int, get_current_stream=int))
triton.knobs.compilation.listener = lambda cache_hit, **rest: print(cache_hit)
run = triton.JITFunction.run
triton.JITFunction.run = lambda *given, warmup, **options: run(*given, warmup=True, **options)
import_source(sys.stdin.read()).launch(torch.device("cpu"), torch.ones(48, 20), torch.ones(()), 48)
"""


def test_workers_fill_the_cache_that_a_call_reads_and_survive_a_crash(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    plan = pipeline.plan(Source.of(parse_definitions(TEXT)["rows"]), Variant(fixed={"E": 20}), H100)
    with Workers(GPUTarget("cuda", 90, 32), count=1) as workers:
        workers._processes[0].kill()
        assert "ended early" in workers.build(plan, H100, {"T": 47})[0].result().error
        assert [build.result().error for build in workers.build(plan, H100, {"T": 48})] == [""]
    assert all(process.returncode is not None for process in workers._processes)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    command = [sys.executable, "-c", CALL_WITHOUT_A_GPU]
    ended = subprocess.run(command, input=emit_module(plan), capture_output=True, text=True)
    assert ended.stdout.split() == ["True"], ended.stderr


REAL_SIZE = """
import sys, time, torch, dragonc
from dragonc.frontend import standard_definitions
from dragonc.runtime import tuning
from dragonc.cli.timing import median_milliseconds
if sys.argv[1] == "again":
    tuning.Search = None
torch.manual_seed(0)
x = torch.randn(8, 1, 512, 256, device="cuda").bfloat16()
weight = (torch.randn(4, 256, 8192, device="cuda") / 16).bfloat16()
default = dragonc.Op(standard_definitions()["relu_lowrank"])
op, started = default.compile("triton", tune=True), time.monotonic()
y = op(x, weight).float()
seconds, expected = time.monotonic() - started, (x.float() @ weight.float()).relu()
error = ((y - expected).norm() / expected.norm()).item()
print(seconds, error, *(median_milliseconds(lambda: each(x, weight)) for each in (op, default)))
"""


@pytest.mark.gpu
def test_a_real_op_tunes_in_time_and_a_second_process_reuses_it(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    for which in ("first", "again"):
        ended = subprocess.run([sys.executable, "-c", REAL_SIZE, which], capture_output=True, text=True, timeout=120)
        assert ended.returncode == 0, ended.stderr
        seconds, error, tuned_ms, default_ms = map(float, ended.stdout.split())
        print(f"{which}: {seconds:.1f} s, {tuned_ms:.3f} ms tuned, {default_ms:.3f} ms by default, {entries(folder)}")
        assert seconds < 30 and error < 1e-2 and tuned_ms < 1.1 * default_ms
        assert len(entries(folder)) == 1
