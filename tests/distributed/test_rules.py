"""Which cuts an op allows, and that the devices' results add up to the whole. No process group is needed."""

import pytest
import torch

import dragonc
from dragonc.driver import pipeline
from dragonc.driver.variant import Variant
from dragonc.ir.types import DType
from dragonc.ir.verify import verify
from dragonc.sharding import Whole
from tests.differential.programs import cases
from tests.differential.search import Search
from tests.support.arguments import random_arguments, results_and_gradients
from tests.support.devices import layouts_of, on_devices
from tests.support.formulas import assert_near_in_norm, widened
from tests.support.recurrent_layers import FORMULAS, draw

SUM, COPY = Whole.PARTIAL_SUM, Whole.COPY
SIZES = {"T": 7, "E": 5, "N": 4, "B": 3, "H": 4, "G": 2, "K": 4, "V": 3, "W": 2, "S": 5}


def main(signature, *statements):
    return dragonc.parse("\n".join([f"op main{signature} {{", *statements, "}"]))["main"]


def drawn(op, **sizes):
    return random_arguments(op._runtime.signature, SIZES | sizes)


def assert_adds_up(op, arguments, *mesh, gradients=True, tolerance=1e-10):
    """In float64, unless the op has a target."""
    if op._target is None:
        arguments = {
            name: widened(x) if torch.is_tensor(x) and x.is_floating_point() else x for name, x in arguments.items()
        }
    found = results_and_gradients(lambda **given: on_devices(op, given, *mesh), arguments, gradients)
    expected = results_and_gradients(op.compile("interp"), arguments, gradients)
    for position, (actual, wanted) in enumerate(zip(found, expected, strict=True)):
        assert_near_in_norm(f"value {position}", actual, widened(wanted), tolerance)
    layout = layouts_of(op, arguments, *mesh)[(0,) * len(mesh)]
    for stage in layout.stages:
        verify(stage.source.definition.program)
    return layout


LINEAR = (
    "(x: float[T, E], w: float[E, N], b: float[N]) -> (y: float[T, N])",
    "y[t, n] = sum[e](x[t, e] * w[e, n]) + b[n]",
)
ROWS = "(x: float[T, E]) -> (y: float[T, E])"
CUTS = {
    "rows": (LINEAR, {"x": 0}, [0]),
    "columns": (LINEAR, {"w": 1}, [1]),
    "a sum, with its bias once": (LINEAR, {"x": 1, "w": 0}, [SUM]),
    "the cheaper of two": (LINEAR, {"x": 0, "b": 0}, [0]),
    "a mean of the whole": (("(x: float[T]) -> (y: f32)", "y = 1 - 2 * mean[t](x[t] ** 2)"), {"x": 0}, [SUM]),
    "positions and random numbers": ((ROWS, "y[t, e] = x[t, e] * random(1, t, e) + t / T"), {"x": 0}, [0]),
    "results that do not depend on it": (
        (
            "(x: float[T], c: float) -> (y: float[T], z: float, n: i32, m: i32)",
            "y[t] = c * x[t]",
            "z = c * c",
            "n = T",
            "m = sum[t](0 < x[t])",
        ),
        {"x": 0},
        [0, SUM, COPY, SUM],
    ),
    "one of two uses of a size": (
        ("(q: float[T], k: float[T]) -> (y: float[T])", "y[t] = sum[s](where(s <= t, tanh(q[t] * k[s]), 0.0))"),
        {"q": 0},
        [0],
    ),
    "a shared head": (
        ("(x: float[H, T], w: float[H|1, T]) -> (y: float[H])", "y[h] = sum[t](x[h, t] * w[h, t])"),
        {"w": 0},
        [0],
    ),
    "a scatter's entries": (
        ("(x: float[T], to: i32[T]) -> (y: float[4])", "y[i] = sum[t](where(to[t] == i, x[t], 0.0))"),
        {"x": 0},
        [SUM],
    ),
}
UNCUT = {
    "a function of the sum": (ROWS, "y[t, e] = tanh(sum[i](x[t, i]))"),
    "a sum that meets the shards": (ROWS, "y[t, e] = x[t, e] * sum[i](x[t, i])"),
    "a product of sums": (ROWS, "y[t, e] = sum[i](x[t, i]) * sum[i](x[t, i] ** 2)"),
    "a maximum": (ROWS, "y[t, e] = max[i](x[t, i])"),
    "a neighbour": (ROWS, "y[t, e] = x[t, e - 1]"),
    "a rank": (ROWS, "y[t, e] = argtop[i](x[t, i], 1)"),
    "a recurrence that is not affine": (
        ROWS, "s[t < T] = 0.0", "scan e < E {", "s[t] = tanh(s[t] + x[t, e])", "y[t, e] = s[t]", "}",
    ),
    "a reset, which must stop a NaN": (
        ROWS, "s[t < T] = 0.0", "scan e < E {", "s[t] = where(x[t, e] < 0, 0.0, s[t]) + x[t, e]", "y[t, e] = s[t]", "}",
    ),
}  # fmt: skip


@pytest.mark.parametrize(("program", "cut", "results"), CUTS.values(), ids=CUTS)
def test_a_cut_gives_these_results(program, cut, results):
    op = main(*program)
    # Five devices leave the last of them without a share.
    for devices in (2, 5):
        layout = assert_adds_up(op, drawn(op), (devices, cut))
        assert list(layout.axes[0].results) == results and not layout.uncut


@pytest.mark.parametrize("program", UNCUT.values(), ids=UNCUT)
def test_an_axis_that_cannot_be_cut_is_gathered(program):
    op = main(*program)
    layout = assert_adds_up(op, drawn(op), (2, {"x": 1}))
    assert not layout.axes[0].is_cut and layout.uncut == [("x", 1)]


@pytest.mark.parametrize(("groups", "devices", "keys"), [(2, 2, 1), (4, 3, 1), (1, 2, COPY), (2, 4, COPY)])
def test_keys_follow_their_heads_where_the_groups_line_up(groups, devices, keys):
    op = dragonc.layers.attention
    layout = assert_adds_up(op, drawn(op, G=groups) | {"window": 3}, (devices, {"q": 1, "k": 1}))
    assert layout.axes[0].arguments["k"] == keys and list(layout.axes[0].results) == [1]


@pytest.mark.parametrize(("cut", "results"), [({"x": 0}, [0, SUM, SUM]), ({"x": 1}, [1, 0, SUM])])
def test_a_vjp_op_is_cut_like_its_op(cut, results):
    op = main(*LINEAR).vjp()
    assert list(assert_adds_up(op, drawn(op), (2, cut)).axes[0].results) == results


def test_a_pool_is_written_where_it_lies():
    tokens, others = draw("gated_delta", T=1)
    pool, op = others.pop("start"), dragonc.layers.gated_delta_step
    arguments = {name: x[:, 0] for name, x in tokens.items()} | {"slot": torch.tensor([1, 0])}
    (found,) = on_devices(op, arguments | {"pool": (sharded := pool.clone())}, (2, {"pool": 1}))
    torch.testing.assert_close((found, sharded), (op(**arguments, pool=pool), pool))
    with pytest.raises(dragonc.DragonError, match="'pool' is `inout`, but the op cannot run on it as it lies"):
        layouts_of(op, arguments | {"pool": pool}, (2, {"pool": 0}))


# For B = 2, H = 4, K = 4 and V = 6. An axis along which the map is the same has one entry.
TRANSITIONS = {
    "gated_delta": [4, 2, 4, 4, 1],
    "kda": [4, 2, 4, 4, 1],
    "rwkv7": [4, 2, 4, 4, 1],
    "gla": [2, 4, 4, 1],
    "simple_gla": [2, 4, 1, 1],
    "mamba": [2, 4, 4],
    "mamba2": [2, 4, 1, 1],
}


@pytest.mark.parametrize("layer", FORMULAS)
def test_a_layer_split_along_time_sends_only_a_state_and_a_transition(layer):
    tokens, others = draw(layer)
    layout = assert_adds_up(getattr(dragonc.layers, layer), tokens | others, (3, dict.fromkeys(tokens, 1)))
    sizes = {"B": 2, "H": 4, "E": 4, "K": 4, "V": 6}
    sent = [[sizes.get(str(dim), dim) for dim in result.shape] for result in layout.stages[0].signature.results]
    assert sent == [list(others["start"].shape), TRANSITIONS[layer]]
    assert list(layout.axes[0].results) == [1, SUM]


def test_the_summary_of_a_delta_rule_is_chunked():
    tokens, others = draw("gated_delta")
    summary = layouts_of(dragonc.layers.gated_delta, tokens | others, (2, {"v": 1}))[(0,)].stages[0]
    sizes = {"B": 1, "T": 8192, "T_shard": 4096, "H": 32, "G": 32, "K": 128, "V": 128}
    forms = pipeline.forms_of_scans(summary.source, Variant(DType.BF16, sizes))
    assert [text.startswith("chunked") for _, text in forms] == [True, True]


SEQUENCE = "(x: float[T, E], a: float[T, E]) -> (y: float[T, E], s: float[E])"
ALONG_TIME = {
    "reverse": ("s[e] = 1.0", "scan t < T reverse {", "s[e] = a[t, e] * s[e] + x[t, e] * t", "y[t, e] = s[e]", "}"),
    "skipped steps": (
        "s[e] = 1.0", "scan t < T {", "s[e] = where(x[t, e] < 0, s[e], s[e] / (2 + a[t, e]) - 1)",
        "y[t, e] = s[e]", "}",
    ),
    "a rotation": (
        "s[e] = 1.0", "other[e < E] = 0.5", "scan t < T {", "old[e] = s[e]",
        "s[e] = cos(a[t, e]) * s[e] - sin(a[t, e]) * other[e] + x[t, e]",
        "other[e] = sin(a[t, e]) * old[e] + cos(a[t, e]) * other[e]", "y[t, e] = tanh(other[e])", "}",
    ),
    "a shift register": ("s[e] = 1.0", "scan t < T {", "s[e] = a[t, e] * s[e - 1] + x[t, e]", "y[t, e] = s[e]", "}"),
    "one scan after another": (
        "r[e < E] = 0.0", "scan t < T {", "r[e] = r[e] + x[t, e]", "u[t, e] = tanh(r[e])", "}",
        "s[e] = 0.0", "scan t < T reverse {", "s[e] = u[t, e] * s[e] + a[t, e]", "y[t, e] = s[e]", "}",
    ),
}  # fmt: skip


@pytest.mark.parametrize("statements", ALONG_TIME.values(), ids=ALONG_TIME)
def test_any_affine_recurrence_splits_along_time(statements):
    op = main(SEQUENCE, *statements)
    assert assert_adds_up(op, drawn(op), (5, {"x": 0})).time_axis == 0


@pytest.mark.parametrize("gate", [0.0, -30.0, -torch.inf])
def test_a_split_along_time_holds_for_extreme_gates(gate):
    tokens, others = draw("kda")
    tokens["gate"][:, 2:5] = gate
    assert_adds_up(dragonc.layers.kda, tokens | others, (3, {"v": 1}))


def test_a_split_along_time_holds_while_a_transition_is_in_range():
    op = main(SEQUENCE, "s[e] = 1e-30", "scan t < T {", "s[e] = a[t, e] * s[e]", "y[t, e] = x[t, e] * s[e]", "}")
    growth = torch.tensor([[1e19], [1e19], [1e-19], [1e-19]])
    y, _ = on_devices(op.compile("triton"), {"x": torch.ones(4, 1), "a": growth}, (2, {"x": 0}))
    torch.testing.assert_close(y, (1e-30 * growth.double().cumprod(0)).float(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("cuts", [(1, 2), (0, 1), (2, 2)], ids=str)
def test_each_axis_of_a_mesh_has_its_own_rule(cuts):
    tokens, others = draw("gated_delta", G=4)
    layout = assert_adds_up(dragonc.layers.gated_delta, tokens | others, *((2, {"v": at}) for at in cuts))
    assert [axis.results[0] for axis in layout.axes] == list(cuts)


@pytest.mark.parametrize("target", ["triton", "wgsl"])
def test_the_stages_run_as_kernels(target):
    op = main(SEQUENCE, *ALONG_TIME["reverse"]).compile(target)
    assert_adds_up(op, drawn(op, T=8), (2, {"x": 0}), tolerance=1e-5)


def check_every_cut(case):
    op = dragonc.parse(case.source)["main"]
    arguments = {name: torch.from_numpy(value.copy()) for name, value in case.arguments.items()}
    for name, tensor in arguments.items():
        for dimension in range(tensor.ndim):
            if layouts_of(op, arguments, (2, {name: dimension}))[(0,)].axes[0].is_cut:
                assert_adds_up(op, arguments, (2, {name: dimension}), tolerance=1e-7)


def test_random_programs_add_up_along_every_axis_that_has_a_rule():
    search = Search(cases(smooth=True, sizes=(3, 5, 2, 1, 4)), check_every_cut)
    search.run(0)
    for case, error in search.failures:
        raise AssertionError(f"the smallest failing program:\n{case}") from error
    assert search.clean >= 15
