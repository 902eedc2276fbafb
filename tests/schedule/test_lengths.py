"""Attention over a cache costs what its used length costs, and ignores what lies beyond."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

import dragonc
from dragonc.backends.triton import H100
from dragonc.backends.wgsl import WEBGPU
from dragonc.ir.nodes import Const
from dragonc.ir.traverse import subexpressions
from dragonc.kernel_ir.kernel import For, Load, expressions_of
from tests.differential.compare import poisoned
from tests.support.arguments import random_arguments
from tests.support.plans import definition_of, forward_plan, statements
from tests.support.small_tiles import assert_all_same, check, integers, planning_for

MASKS = {"used": "s < used[b]", "at": "s <= at + t", "used and t": "s <= used[b] + t"}
ENDINGS = {
    "plain": "y[b, t, h, d] = sum[s](p[b, t, h, s] * v[ROW, d]) / sum[s](p[b, t, h, s])",
    "masked": "y[b, t, h, d] = sum[s](where(MASK, p[b, t, h, s] * v[ROW, d], 0.0)) / sum[s](p[b, t, h, s])",
    "softmax": """w[b, t, h, s] = p[b, t, h, s] / sum[r](p[b, t, h, r])
        y[b, t, h, d] = sum[s](w[b, t, h, s] * v[ROW, d])""",
}


def attention(mask, ending, page=None):
    """With a `page` size, `table` says which page holds each part of a row of the batch."""
    cache = f"[X, G, {page}, N]" if page else "[B, G, S, N]"
    row = f"table[b, s // {page}], h // (H // G), s % {page}" if page else "b, h // (H // G), s"
    text = f"""op main(
        q: float[B, T, H, N], k: float{cache}, v: float{cache}, table: i32[B, M], used: i32[B], at: i32,
    ) -> (y: float[B, T, H, N]) {{
        score[b, t, h, s < {f"M * {page}" if page else "S"}] = where(MASK, sum[n](q[b, t, h, n] * k[ROW, n]), -inf)
        p[b, t, h, s] = exp(score[b, t, h, s] - max[r](score[b, t, h, r]))
        {ENDINGS[ending]}
    }}"""
    return text.replace("MASK", MASKS[mask]).replace("ROW", row)


def sizes_of(length, page, **sizes):
    return sizes | ({"M": length // page, "X": sizes["B"] * length // page} if page else {"S": length, "M": 1})


def loads_outside_trimmed_loops(body):
    """The buffers that a program reads however short the length is."""
    names = set()
    for statement in body:
        if not isinstance(statement, For):
            names |= {e.buffer.name for e in subexpressions(*expressions_of(statement)) if isinstance(e, Load)}
        elif isinstance(statement.stop, Const):
            names |= loads_outside_trimmed_loops(statement.body)
    return names


ONE = {"length": 32768, "B": 1, "T": 1, "H": 32, "G": 8, "N": 128}
BATCH = {"length": 8192, "B": 16, "T": 1, "H": 32, "G": 8, "N": 128}
ROWS = {"length": 16384, "B": 256, "T": 1, "H": 1, "G": 1, "N": 128}
PROMPT = {"length": 8192, "B": 1, "T": 32, "H": 9, "G": 3, "N": 64}


@pytest.mark.parametrize(
    ("card", "sizes", "mask", "ending", "page"),
    [
        (H100, ONE, "used", "plain", None),
        (H100, ONE, "at", "softmax", 16),
        (H100, ONE | {"length": 8192, "H": 8, "N": 64}, "at", "masked", 16),
        (H100, ROWS, "used", "masked", 16),
        (H100, PROMPT, "at", "masked", None),
        (H100, PROMPT, "used and t", "plain", 256),
        (WEBGPU, ONE, "at", "masked", None),
        (WEBGPU, BATCH, "used", "softmax", 8),
        (WEBGPU, PROMPT, "at", "plain", None),
    ],
)
def test_the_cache_is_read_only_in_loops_that_end_at_the_length(card, sizes, mask, ending, page):
    plan = forward_plan(attention(mask, ending, page), sizes_of(page=page, **sizes), card)
    for launch in plan.launches:
        assert not loads_outside_trimmed_loops(launch.kernel.body) & {"k", "v"}, launch.kernel.name


@pytest.mark.parametrize(("ending", "page"), [("plain", None), ("masked", 16), ("softmax", None)])
def test_a_batch_passes_over_its_cache_once(ending, page):
    plan = forward_plan(attention("used", ending, page), sizes_of(page=page, **BATCH))
    # One loop has the whole tiles, and the other the tile that the length ends in.
    assert (len(plan.launches), len(statements(plan, For))) == (1, 2)


@contextmanager
def counting_loads():
    """Gives the elements that each program of each launch loads on Triton's interpreter, masked or not."""
    launches, load, start = [], InterpreterBuilder.create_masked_load, InterpreterBuilder.set_grid_dim

    def started(builder, *grid):
        launches.append(Counter())
        start(builder, *grid)

    def counted(builder, pointers, *rest):
        launches[-1][builder.grid_idx] += pointers.data.size
        return load(builder, pointers, *rest)

    with patch.multiple(InterpreterBuilder, create_masked_load=counted, set_grid_dim=started):
        yield launches


def is_split(plan):
    return any(buffer.name.endswith("_part") for launch in plan.launches for buffer in launch.kernel.writes)


def loads_by_length(source, given, lengths, typical):
    """The op's plan, and what its programs load at each of the lengths."""
    op, loads = dragonc.parse(source)["main"], []
    with planning_for(H100, typical) as plans:
        for used in lengths:
            with counting_loads() as launches:
                found = op.compile("triton")(**given | {"used": used})
            assert_all_same([found], [op.compile("interp")(**given | {"used": used})])
            loads.append([count for launch in launches for count in launch.values()])
    return plans[0], *loads


def test_the_parts_of_a_split_key_axis_share_a_short_length_and_skip_the_rest():
    source = """op main(weight: float[16 * M], v: float[X, 16, N], table: i32[M], used: i32) -> (y: float[N]) {
        y[d] = sum[s](where(s < used, weight[s] * v[table[s // 16], s % 16, d], 0.0))
    }"""
    given = {"weight": torch.randn(2**15), "v": torch.randn(9, 16, 8), "table": torch.arange(2**11).int() * 5 % 9}
    plan, full, short = loads_by_length(source, given, (2**15, 2045), {})
    assert is_split(plan)
    assert sum(short) < sum(full) / 12
    assert max(short) < sum(short) / 2


def test_stored_scores_are_not_computed_beyond_the_length():
    source = """op main(q: float[N], k: float[S, N], used: i32) -> (p: float[S]) {
        score[s] = sum[n](q[n] * k[s, n])
        p[s] = where(s < used, tanh(score[s]), 0.0)
    }"""
    _, full, short = loads_by_length(
        source, {"q": torch.randn(16), "k": torch.randn(1024, 16)}, (1024, 60), {"S": 2**18}
    )
    assert sum(short) < sum(full) / 3


def test_a_long_cache_with_few_heads_is_split():
    assert is_split(forward_plan(attention("used", "plain"), sizes_of(page=None, **ONE)))


@pytest.mark.parametrize(("mask", "ending", "page"), [("at", "masked", None), ("used and t", "plain", 8)])
@pytest.mark.parametrize("length", [-1, 17, 2**31 - 10])
def test_a_length_may_be_empty_ragged_or_wrap(mask, ending, page, length):
    sizes = sizes_of(48, page, B=1, T=18, H=2, G=1, N=16)
    given = {"at": length, "used": integers(length)} | ({"table": integers(4, 0, 5, 2, -1, 1)[None]} if page else {})
    check(attention(mask, ending, page), sizes, typical={"M": 512} if page else {"S": 4096}, **given)


def test_a_row_of_no_length_is_nan_as_in_the_formula():
    sizes = sizes_of(40, None, B=2, T=1, H=2, G=1, N=16)
    check(attention("used", "softmax"), sizes, typical={"S": 32768}, used=integers(0, 19))


def test_few_programs_are_started_only_to_find_themselves_beyond_the_length():
    plan = forward_plan(attention("used", "plain", 16), sizes_of(page=16, **ROWS))
    assert max(launch.report.work.programs for launch in plan.launches) <= 256 * 16384 / 64


def test_gradients_under_a_length():
    sizes = sizes_of(40, None, B=2, T=1, H=2, G=1, N=16)
    check(attention("used", "softmax"), sizes, typical={"S": 32768}, gradients=True, used=integers(40, 19))


@pytest.mark.parametrize(("target", "length"), [("triton", 1024), ("wgsl", 2**16)])
def test_what_lies_beyond_the_length_reaches_no_result(target, length):
    source, sizes = attention("at", "masked"), sizes_of(length, None, B=1, T=1, H=1, G=1, N=16)
    given = random_arguments(definition_of(source).signature, sizes, torch.float32) | {"at": 700}
    op = dragonc.parse(source)["main"]
    expected = op.compile("interp")(**given)
    given["k"][:, :, 701:] = given["v"][:, :, 701:] = torch.nan
    with poisoned():
        assert_all_same([op.compile(target)(**given)], [expected])


@pytest.mark.parametrize("other", ["sum[s](score[s])", "sum[s](where(s < used + 5, score[s], 0.0))", "score[used]"])
def test_a_sum_that_is_also_read_beyond_the_length_is_computed_there(other):
    op = f"""op main(q: float[N], k: float[S, N], used: i32) -> (y: float, z: float) {{
        score[s] = sum[n](q[n] * k[s, n])
        y = max[s](where(s < used, score[s], -inf))
        z = {other}
    }}"""
    check(op, {"S": 70, "N": 16}, typical={"S": 65536}, used=20)


def test_a_masked_sum_holds_another_under_the_same_mask():
    op = """op main(x: float[S], k: float[S, N], used: i32) -> (y: float[S]) {
        total[n] = sum[s](where(s < used, k[s, n], 0.0))
        y[s] = where(s < used, sum[n](k[s, n] * total[n]), x[s])
    }"""
    check(op, {"S": 40, "N": 4}, used=20)


def test_a_length_that_the_op_moves_on_itself():
    op = """op main(q: float[N], inout k: float[S, N], inout used: i32) -> (y: float[N]) {
        k[used, n] = q[n]
        used = used + 1
        score[s] = where(s < used, sum[n](q[n] * k[s, n]), -inf)
        p[s] = exp(score[s] - max[r](score[r]))
        y[n] = sum[s](p[s] * k[s, n]) / sum[s](p[s])
    }"""
    for launch in forward_plan(op, {"S": 65536, "N": 128}).launches:
        assert "k" not in loads_outside_trimmed_loops(launch.kernel.body)
