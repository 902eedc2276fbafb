"""The shortcuts through Triton's autotuner leave out no candidate."""

import pytest
import torch
import triton
import triton.language as tl
import triton.testing
from triton.runtime.autotuner import Autotuner

from examples.benchmarks import autotuner

NUMBERS = range(8)


def mark(marks, number: tl.constexpr):
    tl.store(marks + number, tl.load(marks + number) + 1)


@pytest.fixture
def launch(monkeypatch):
    """Runs a tuned kernel, and returns how often each of its candidates ran."""
    for name in ("run", "prune_configs"):
        monkeypatch.setattr(Autotuner, name, getattr(Autotuner, name))

    def launch(marks, **options):
        candidates = [triton.Config({"number": number}) for number in NUMBERS]
        triton.autotune(candidates, [], **options)(triton.jit(mark))[(1,)](marks)
        return marks.tolist()

    return launch


@pytest.fixture
def marks():
    return torch.zeros(len(NUMBERS), dtype=torch.int32, device="cuda" if torch.cuda.is_available() else "cpu")


def test_the_shares_run_each_candidate_once(launch, marks):
    for share in range(3):
        autotuner.compile_one_share(share, 3)
        runs = launch(marks)
    assert runs == [1] * len(NUMBERS)


def test_only_the_fastest_candidates_are_timed_in_full(launch, marks, monkeypatch):
    def timer(times):
        def time(kernel, quantiles, **options):
            before = marks.clone()
            kernel()
            return [times[(marks - before).argmax()]] * len(quantiles)

        return time

    monkeypatch.setattr(triton.testing, "do_bench", timer([9, 9, 1, 9, 3, 9, 2, 9]))
    autotuner.screen_candidates()
    assert launch(marks, do_bench=timer([0, 0, 3, 0, 1, 0, 2, 0])) == [1, 1, 2, 1, 3, 1, 2, 1]
