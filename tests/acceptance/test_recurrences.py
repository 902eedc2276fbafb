"""The recurrences that people train, in their chunked forms, against a loop over the tokens in float64.

Planning one of these gradients takes ten seconds or more, so each case runs on the interpreter and one compiled target.
`--all-recurrences` runs each on every target, under every condition.
"""

import json
from unittest.mock import patch

import numpy as np
import pytest
import torch

import dragonc
from dragonc.runtime import sizes
from tests.support.commands import succeeds
from tests.support.formulas import EXAMPLES, HALF, HALF_TOLERANCE, Draw, assert_matches, assert_near_in_norm, widened
from tests.support.rewriting import chunks_of

FAMILIES = EXAMPLES / "benchmarks" / "recurrences.dragon"
WITH_STATES = EXAMPLES / "gated_delta_rule.dragon"
B, H, K, V = 1, 2, 16, 24
TOLERANCE = 1e-3
USUAL_TARGETS = {"gla": "triton", "gated_delta": "triton", "kda": "wgsl", "rwkv7": "wgsl"}


def pytest_generate_tests(metafunc):
    def targets(usual):
        return ["interp", "triton", "wgsl"] if metafunc.config.getoption("all_recurrences") else ["interp", usual]

    if "family_and_target" in metafunc.fixturenames:
        pairs = [(family, target) for family, usual in USUAL_TARGETS.items() for target in targets(usual)]
        metafunc.parametrize("family_and_target", pairs, ids="-".join)
    elif "some_target" in metafunc.fixturenames:
        metafunc.parametrize("some_target", targets("wgsl"))


def token_by_token(q, k, v, g, beta=None, a=None, c=None, start=None):
    """The outputs and the final state of any of the families."""
    state, outputs = q.new_zeros(B, H, K, V) if start is None else start, []
    for t in range(q.shape[1]):
        now = np.s_[:, t, :, None]
        recalled = 0.0 if a is None else c[now].mT @ (a[now] @ state)
        state = g[:, t].exp().reshape(B, H, -1, 1) * state
        value = v[now] if beta is None else beta[now][..., None] * (v[now] - k[now] @ state)
        state = state + recalled + k[now].mT @ value
        outputs.append(q[now] @ state)
    return torch.cat(outputs, 2).transpose(1, 2), state


def arguments_of(family, length, gates="mild"):
    draw = Draw(length)

    def unit(common=0.0):
        x = draw.normal(B, length, H, K) + draw.normal(K, scale=common)
        return x / np.linalg.norm(x, axis=-1, keepdims=True)

    g = -draw.uniform(B, length, H, *[K] * (family != "gated_delta"), high=0.1)
    if gates == "steep":  # Over a chunk, every other channel decays by far more than f32 can express.
        g[..., ::2] *= 300
    elif gates == "cleared":
        g[draw.uniform(*g.shape) < 0.02] = -np.inf
    elif gates == "open":
        g[:] = 0
    elif gates == "mixed":  # The first head stays mild.
        g[:, :, 1] *= 300 ** draw.uniform(*g[:, :, 1].shape)
        g[:, 9::25, 1] = -np.inf
    # Keys that are alike, and never forgotten, are the hardest case for the triangular solve.
    k = unit(common=3.0 * (gates == "open"))
    arguments = {"q": unit(), "k": k, "v": draw.normal(B, length, H, V), "g": g}
    if family == "rwkv7":
        return arguments | {"a": -k, "c": k * draw.uniform(*k.shape)}
    return arguments if family == "gla" else arguments | {"beta": draw.uniform(B, length, H, high=2.0)}


def leaves_of(arguments):
    return {name: widened(value).requires_grad_() for name, value in arguments.items()}


@pytest.fixture
def one_plan_for_every_length():
    """Planning takes most of these tests' time."""
    with (
        patch.object(sizes.SizePolicy, "fixes", lambda policy, name, size: name != "T"),
        patch.object(sizes, "bucket", lambda size: (192, 256)),
    ):
        yield


CONDITIONS = [(70, "mixed"), (150, "mild"), (150, "steep"), (150, "cleared"), (150, "open"), (63, "mild"), (1, "mild")]


def test_values_and_gradients_at_every_length_and_gate(family_and_target, one_plan_for_every_length, pytestconfig):
    family, target = family_and_target
    # Without a GPU, Triton takes seconds for each call.
    is_slow = target == "triton" and not torch.cuda.is_available() and not pytestconfig.getoption("all_recurrences")
    op = dragonc.load(FAMILIES)[family].compile(target, scans="chunked")
    gradient = op.vjp()
    for length, gates in CONDITIONS[: 1 if is_slow else None]:
        arguments, d_y = arguments_of(family, length, gates), Draw(1).normal(B, length, H, V)
        leaves = leaves_of(arguments)
        y, _ = token_by_token(**leaves)
        found, gradients = op(**arguments), gradient(**arguments, d_y=d_y)
        assert_matches(f"y, T={length}, {gates}", found, y, TOLERANCE)
        names = ["q", "g", "k", "v", "a", "c"] if family == "rwkv7" else list(arguments)
        expected = torch.autograd.grad(y, [leaves[name] for name in names], widened(d_y))
        for name, actual, wanted in zip(names, gradients, expected, strict=True):
            assert_matches(f"gradient of {name}, T={length}, {gates}", actual, wanted, TOLERANCE)


def with_states(target, dtype):
    """Results and gradients through autograd, each beside the loop's."""
    device = "cuda" if target == "triton" and torch.cuda.is_available() else "cpu"
    arguments = arguments_of("gated_delta", 70) | {"start": Draw(2).normal(B, H, K, V)}
    tensors = {
        name: torch.tensor(x, device=device, dtype=None if name in ("g", "start") else dtype, requires_grad=True)
        for name, x in arguments.items()
    }
    leaves = leaves_of(tensors)
    found = dragonc.load(WITH_STATES)["gated_delta_rule"].compile(target, scans="chunked")(*tensors.values())
    expected = token_by_token(**leaves)
    seeds = [torch.tensor(Draw(3).normal(*result.shape)).to(result) for result in found]
    found += torch.autograd.grad(found, list(tensors.values()), seeds)
    expected += torch.autograd.grad(expected, list(leaves.values()), [widened(seed) for seed in seeds])
    return zip(["y", "state", *(f"gradient of {name}" for name in tensors)], found, expected, strict=True)


def test_initial_and_final_states_through_autograd(some_target):
    for name, actual, expected in with_states(some_target, torch.float32):
        assert_matches(name, actual, expected, TOLERANCE)


def test_half_precision_on_triton():
    for name, actual, expected in with_states("triton", HALF):
        assert_near_in_norm(name, actual, expected, HALF_TOLERANCE[HALF])


def test_second_derivative(some_target):
    arguments, draw = arguments_of("gated_delta", 70), Draw(4)
    d_y, d_grad_v = draw.normal(B, 70, H, V), draw.normal(B, 70, H, V)
    leaves = leaves_of(arguments)
    (grad_v,) = torch.autograd.grad(token_by_token(**leaves)[0], leaves["v"], widened(d_y), create_graph=True)
    expected = torch.autograd.grad(grad_v, [leaves["k"], leaves["g"]], widened(d_grad_v))
    second = dragonc.load(FAMILIES)["gated_delta"].vjp(["v"]).vjp(["k", "g"]).compile(some_target, scans="chunked")
    for name, actual, wanted in zip("kg", second(*arguments.values(), d_y, d_grad_v), expected, strict=True):
        assert_matches(name, actual, wanted, TOLERANCE)


@pytest.mark.parametrize(
    ("family", "solves", "splits"),
    [
        ("simple_gla", False, False),
        ("gla", False, True),
        ("gated_delta", True, False),
        ("kda", True, True),
        ("rwkv7", True, True),
    ],
)
def test_explain_names_the_form(family, solves, splits):
    options = ["--dim", "B=4,T=4096,H=32,K=64,V=64", "--dtype", "bf16"]
    report = json.loads(succeeds("explain", FAMILIES, "--op", family, *options, "--json"))
    (form,) = {scan["form"] for scan in report["scans"] if scan["form"].startswith("chunked")}
    assert ("triangular solve" in form, "decay along i" in form) == (solves, splits)


DOCUMENTS = """
op documents(
    q: float[T, N], k: float[T, N], v: float[T, N], g: float[T], beta: float[T], new: bool[T],
) -> (y: float[T, N]) {
    s[i < N, j < N] = 0.0
    scan t < T {
        s[i, j] = where(new[t], 0.0, exp(g[t]) * s[i, j])
        u[j] = beta[t] * (v[t, j] - sum[i](k[t, i] * s[i, j]))
        s[i, j] = s[i, j] + k[t, i] * u[j]
        y[t, j] = sum[i](q[t, i] * s[i, j])
    }
}
"""


def test_nan_passes_a_reset_only_within_its_chunk(some_target):
    op, draw, steps = dragonc.parse(DOCUMENTS)["documents"], Draw(5), np.arange(61)
    clean = {name: draw.normal(61, 4, scale=0.4) for name in "qkv"}
    clean |= {"g": -draw.uniform(61, high=0.2), "beta": draw.uniform(61)}
    spoiled = {name: value.copy() for name, value in clean.items()}
    for value in spoiled.values():
        value[[24, 35]] = np.nan
    new, far, d_y = np.isin(steps, [21, 38]), (steps < 16) | (steps >= 48), draw.normal(61, 4)
    with chunks_of(16):
        compiled = op.compile(some_target)
        found = [compiled(**spoiled, new=new), *compiled.vjp()(**spoiled, new=new, d_y=d_y)]
    expected = [op(**clean, new=new), *op.vjp()(**clean, new=new, d_y=d_y)]
    for name, actual, wanted in zip(["y", *clean], found, expected, strict=True):
        np.testing.assert_allclose(actual[far], wanted[far], rtol=1e-4, atol=1e-4, equal_nan=False, err_msg=name)
