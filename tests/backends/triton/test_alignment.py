"""Indices of which Triton infers too much. Only a GPU shows the wrong numbers, so the source is checked too."""

import re

import pytest
import torch

import dragonc
from dragonc.backends.triton import H100, emit_module
from tests.support.plans import forward_plan

MISJUDGED = ["64 - i", "i + 4 * i", "(i + 16) % 48 % 8", "where(w[i, 0] > 0, i, i + 8)", "(i - 16) % 12"]
PLAIN = ["i", "i + 16", "3 * i", "i // 4", "(i + 16) % 48", "minimum(i, 40)"]


def source_with(index):
    return f"""op main(x: float[L], w: float[M, N]) -> (shifted: float[M, N], masked: float[M, N]) {{
        shifted[i < M, j < N] = x[({index}) + j] + w[i, j]
        masked[i, j] = where(({index}) <= j, w[i, j], 0.0)
    }}"""


@pytest.mark.parametrize("index", MISJUDGED + PLAIN)
def test_only_what_may_be_misjudged_is_hidden(index):
    module = emit_module(forward_plan(source_with(index), {"L": 4096, "M": 2**16, "N": 64}), card=H100)
    assert bool(re.search(r"unaligned\(.*\)\[", module)) == (index in MISJUDGED)


def assert_as_interpreted(source, *arguments):
    op, device = dragonc.parse(source)["main"], "cuda" if torch.cuda.is_available() else "cpu"
    found = op.compile("triton")(*(argument.to(device) for argument in arguments))
    torch.testing.assert_close(found, op(*arguments), check_device=False)


ROWS = 2**16 if torch.cuda.is_available() else 64


@pytest.mark.parametrize("index", MISJUDGED)
def test_reads_and_comparisons_along_another_axis(index):
    assert_as_interpreted(source_with(index), torch.randn(4096), torch.randn(ROWS, 64))


def test_a_run_of_negative_numbers_is_divided_one_by_one():
    source = "op main(x: i32[N]) -> (y: i32[N]) { y[i] = x[i] + (i - 4096) // 12 + (i - 4096) % 24 }"
    assert_as_interpreted(source, torch.zeros(ROWS * 16, dtype=torch.int32))
