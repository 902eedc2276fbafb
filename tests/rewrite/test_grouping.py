"""Products whose weights each row picks."""

import numpy as np
import pytest
import torch

import dragonc
from dragonc.backends.triton import H100, emit_module
from dragonc.driver import pipeline
from dragonc.driver.source import Source
from dragonc.driver.variant import Variant
from dragonc.ir.nodes import Reduce, Scatter
from dragonc.ir.types import DType
from dragonc.kernel_ir.kernel import MatMul, Store, all_statements
from dragonc.rewrite.grouping.products import grouped_forms
from tests.support.commands import succeeds
from tests.support.formulas import EXAMPLES
from tests.support.plans import definition_of, gradient_plan
from tests.support.rewriting import always_grouped, backward, check, forward, nodes_of, program_of

ONE = "(x: float[M, I], w: float[X, I, O], chosen: i32[M]) -> (y: float[M, O]) {\n%s\n}"
TWO = "(x: float[M, I], w: float[X, I, O], chosen: i32[M, 2]) -> (y: float[M, O]) {\n%s\n}"
EXPERTS = ONE % "y[m, o] = sum[i](x[m, i] * w[chosen[m], i, o])"
SWIGLU = """(x: float[M, I], gate: float[X, I, O], up: float[X, I, O], down: float[X, O, I], chosen: i32[M, 2],
    share: float[M, 2]) -> (y: float[M, I]) {
    g[m, c, o] = sum[i](x[m, i] * gate[chosen[m, c], i, o])
    hidden[m, c, o] = g[m, c, o] * sigmoid(g[m, c, o]) * sum[i](x[m, i] * up[chosen[m, c], i, o])
    y[m, i] = sum[c](share[m, c] * sum[o](hidden[m, c, o] * down[chosen[m, c], o, i]))
}"""
SPELLINGS = {
    "plain": EXPERTS,
    "other axis order": "(x: float[I, M], w: float[O, X, I], chosen: i32[M]) -> (y: float[O, M]) {"
    "y[o, m] = sum[i](w[o, chosen[m], i] * x[i, m]) }",
    "named weights": ONE % "own[m, i, o] = w[chosen[m], i, o]\ny[m, o] = sum[i](x[m, i] * own[m, i, o])",
    "one-hot": ONE % "y[m, o] = sum[e, i]((chosen[m] == e) * x[m, i] * w[e, i, o])",
    "picked afterwards": ONE % "every[m, e, o] = sum[i](x[m, i] * w[e, i, o])\ny[m, o] = every[m, chosen[m], o]",
    "guarded": ONE % "y[m, o] = sum[i](where(chosen[m] >= 1, x[m, i] * w[chosen[m], i, o], 0))",
    "not 0 out of range": ONE % "y[m, o] = sum[i](exp(x[m, i]) * exp(w[chosen[m], i, o]))",
    "the key as a factor": ONE % "y[m, o] = sum[i]((x[m, i] + chosen[m]) * (w[chosen[m], i, o] + 1))",
    "a computed key": ONE % "y[m, o] = sum[i](x[chosen[m] + m, i] / (2 + x[m, i]) * w[(chosen[m] + m) % 7, i, o])",
    "summed picks": TWO % "y[m, o] = sum[c, i](x[m, i] * w[chosen[m, c], i, o])",
    "two keys": TWO % "y[m, o] = sum[i](x[m, i] * w[chosen[m, 0], i, o] + x[m, i] * w[chosen[m, 1], i, o])",
    "experts for each head": "(x: float[M, 2, I], w: float[2, X, I, O], chosen: i32[M, 2]) -> (y: float[M, 2, O]) {"
    "y[m, h, o] = sum[i](x[m, h, i] * w[h, chosen[m, h], i, o]) }",
    "a few rows for each key": "(x: float[M, 3, I], w: float[X, I, O], chosen: i32[M]) -> (y: float[M, 3, O]) {"
    "y[m, t, o] = sum[i](x[m, t, i] * w[chosen[m], i, o]) }",
    "swiglu": SWIGLU,
}
SIZES = {"M": 150, "I": 17, "O": 18, "X": 5}
KERNEL_TARGETS = pytest.mark.parametrize("target", ["triton", "wgsl"])


@pytest.fixture
def always():
    with always_grouped():
        yield


def picks(shape, among=(-3, -1, 0, 0, 0, 0, 0, 2, 4, 5, 2**31 - 1)):
    return np.random.default_rng(0).choice(among, shape).astype(np.int32)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def plan_of(text, gradient=False, **sizes):
    source = Source.of(definition_of(f"op main{text}"))
    return pipeline.plan(source.vjp() if gradient else source, Variant(DType.BF16, sizes), H100)


@pytest.mark.parametrize("case", SPELLINGS)
def test_every_spelling_is_grouped_in_both_passes(case, always):
    program = program_of(SPELLINGS[case])
    chosen = next(node for node in program.inputs if node.name == "chosen")
    assert grouped_forms(check(program, given={"chosen": picks((SIZES["M"], *chosen.shape[1:]))}, **SIZES))
    gradient = backward(program, **SIZES)
    assert grouped_forms(gradient)
    assert not [scatter for scatter in nodes_of(gradient, Scatter) if len(scatter.shape) > 2]


@pytest.mark.parametrize("rows", [0, 1, 128, 700])
@pytest.mark.parametrize("among", [(3,), (-1,), (0, 1, 2, 3, 4)])
@pytest.mark.parametrize("is_fixed", [False, True])
def test_any_spread_of_rows(rows, among, is_fixed, always):
    """With no limit on the rows, a slot finds its block by bisection."""
    program = program_of(EXPERTS, **{"M": rows} if is_fixed else {})
    check(program, given={"chosen": picks(rows, among)}, **SIZES | {"M": rows})


def test_weights_that_depend_on_the_value_of_a_key_out_of_range_are_not_grouped(always):
    program = program_of(ONE % "y[m, o] = sum[i](x[m, i] * (w[chosen[m], i, o] + chosen[m]))")
    assert not grouped_forms(check(program, given={"chosen": picks(150, (-3, -1, 2, 5, 9))}, **SIZES))


def test_all_products_of_both_passes_share_one_sort(always):
    program = program_of(SWIGLU)
    tables = [
        {node for node in nodes_of(each, Reduce) if node.label.startswith("chosen_")}
        for each in (forward(program, **SIZES), backward(program, **SIZES))
    ]
    assert tables[0] == tables[1]
    assert len(tables[0]) == len({table.label for table in tables[0]})


@pytest.mark.parametrize(("tokens", "products"), [(1, 0), (4096, 2)])
def test_packed_weights_are_grouped_for_a_prompt_and_not_for_one_token(tokens, products):
    program = program_of("selected_pair_u4", DType.BF16, M=tokens, K=8, X=64, O=1536, I=4096)
    assert len(grouped_forms(forward(program))) == products


def test_the_gradients_are_matrix_products_with_no_atomic_adds():
    plan = plan_of(EXPERTS, gradient=True, M=16384, I=2048, O=1024, X=32)
    statements = [statement for launch in plan.launches for statement in all_statements(launch.kernel.body)]
    assert sum(isinstance(statement, MatMul) for statement in statements) >= 2
    assert not any(isinstance(statement, Store) and statement.accumulate for statement in statements)
    assert len(plan.launches) <= 9
    weight_gradient = next(launch for launch in plan.launches if "grad_w" in [b.name for b in launch.kernel.writes])
    assert weight_gradient.report.matrix_operations < 1.5 * (2 * 16384 * 2048 * 1024)
    assert "chosen_found_next" in emit_module(plan)


def test_explain_says_that_a_product_is_grouped(tmp_path):
    (tmp_path / "experts.dragon").write_text(f"op main{EXPERTS}")
    options = "explain", tmp_path / "experts.dragon", "--dtype", "bf16", "--dim", "I=2048,O=1024,X=32"
    assert "experts.dragon:2 is grouped: tiles of 128 sorted rows" in succeeds(*options, "--dim", "M=4096")
    assert "grouped" not in succeeds(*options, "--dim", "M=1")


@KERNEL_TARGETS
def test_a_nan_stays_in_its_group(target, always):
    op = dragonc.parse(f"op main{EXPERTS}")["main"]
    x, w, chosen, cotangent = normal(200, 20), normal(5, 20, 24), picks(200, (-1, 1, 1, 1, 2, 3, 7)), normal(200, 24)
    x[np.argmax(chosen == 1), 1], w[2, 3, 4], cotangent[np.argmax(chosen == 3), 5] = np.nan, np.nan, np.inf
    w[[0, 4]] = np.nan  # Nobody picks these, but they are the nearest to the picks out of range.
    compiled = op.compile(target)
    actual = (compiled(x, w, chosen), *compiled.vjp()(x, w, chosen, cotangent))
    for result, expected in zip(actual, (op(x, w, chosen), *op.vjp()(x, w, chosen, cotangent)), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)


def test_the_example_layer_and_its_gradients(always):
    op = dragonc.load(EXAMPLES / "mixture_of_experts.dragon")["mixture_of_experts"]
    weights = normal(5, 16, 20) / 4, normal(5, 16, 21)[..., 1:] / 4, normal(5, 20, 16) / 4
    arguments, cotangent = (normal(37, 16), normal(16, 5) / 4, *weights), normal(37, 17)[:, 1:]
    actual, expected = ((f(*arguments), *f.vjp()(*arguments, d_y=cotangent)) for f in (op.compile("triton"), op))
    for result, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-4)


@KERNEL_TARGETS
@pytest.mark.parametrize("bits", [4, 8])
def test_packed_weights(bits, target, always):
    op = getattr(dragonc.ops, f"selected_pair_u{bits}")
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (2, 5, 20, 128 * bits // 32)).astype(np.int32)
    scales, biases = normal(2, 5, 20, 2) / 2**bits, normal(2, 5, 20, 3)[..., 1:]
    arguments = normal(41, 128), picks((41, 2)), words[0], scales[0], biases[0], words[1], scales[1], biases[1]
    np.testing.assert_allclose(op.compile(target)(*arguments), op(*arguments), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [5001, 300_000])
def test_a_cuda_graph_follows_new_picks_in_both_passes(rows):
    op = dragonc.parse(f"op main{EXPERTS}")["main"]
    x, w, cotangent = (torch.randn(s, device="cuda").bfloat16() for s in ((rows, 520), (9, 520, 264), (rows, 264)))
    w[0] = torch.nan
    chosen = torch.ones(rows, dtype=torch.int32, device="cuda")
    gradients, graph = op.vjp(), torch.cuda.CUDAGraph()
    op(x, w, chosen), gradients(x, w, chosen, cotangent)
    with torch.cuda.graph(graph):
        found = op(x, w, chosen), *gradients(x, w, chosen, cotangent)
    chosen.copy_(torch.from_numpy(picks(rows, (-1, 1, 2, 2, 2, 2, 5, 8, 9))))
    graph.replay()
    y, d_x, d_w = expected = [torch.zeros_like(result, dtype=torch.float32) for result in found]
    for expert in range(1, 9):
        own, weights = chosen == expert, w[expert].float()
        y[own], d_x[own] = x[own].float() @ weights, cotangent[own].float() @ weights.T
        d_w[expert] = x[own].float().T @ cotangent[own].float()
    for result, wanted in zip(found, expected, strict=True):
        assert (result - wanted).abs().max() < 1e-2 * wanted.abs().max()


def test_no_slot_ranks_a_whole_block_again_among_a_million_rows():
    plan = gradient_plan("selected_affine", {"M": 1024, "K": 1024, "X": 64, "I": 1024, "O": 1024}, wrt=["x"])
    assert "selected_affine_vjp_selected_place" in [launch.kernel.name for launch in plan.launches]
