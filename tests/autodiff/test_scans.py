from dataclasses import replace

import numpy as np
import pytest
import torch

from dragonc.ir.nodes import Apply, Reduce, Scan, Scatter, Stack
from dragonc.ir.program import SizeFacts
from dragonc.ir.scan_forms import ScanForm, ScanKind
from dragonc.ir.traverse import transform
from tests.support.gradients import check_by_differences, gradient_of, nodes_of, program_of, random_arrays, run_gradient

SEQUENCE = "(x: float[T, N], w: float[N, N], h0: float[N], k: i32[T]) -> (y: float[T, N], h: float[N])"
MEMORY = "(q: float[T, N], k: float[T, N], v: float[T, D], a: float[T], w: float[N], s0: float[N, D], at: i32[T])"
MEMORY += " -> (y: float[T, D], s: float[N, D])"
SMALL_STATES = {
    "rnn": "h[n] = tanh(x[t, n] + sum[m](h[m] * w[m, n]))\ny[t, n] = h[n]",
    "read first": "y[t, n] = h[n] * x[t - 1, n]\nh[n] = h[n] * x[t, n]",
    "two carries": "g[n] = sin(g[n] + h[n] * x[t, n])\nh[n] = g[n] - h[n] * w[n, n]\ny[t, n] = h[n]",
    "swap": "old[n] = h[n]\nh[n] = g[n]\ng[n] = old[n] * x[t, n]\ny[t, n] = g[n]",
    "overwritten": "y[t, n] = h[n] * x[t, n]\nh[n] = w[0, n]",
    "transposed outsider": "y[t, n] = sum[j](m[n, j] * h[j])\nm[n, j] = flipped[n, j]\nh[n] = y[t, n] * 0.5",
    "running maximum": "top = max[n](h[n] + x[t, n])\nh[n] = h[n] * 0.5 + top * w[n, 0]\ny[t, n] = top",
    "pointer": "p = (p + k[t]) % T\nh[n] = h[n] * 0.7 + x[p, n]\ny[t, n] = h[(n + p) % N]",
    "stack only": "y[t, n] = x[t, n] * h0[n] * t",
}
DELTA_RULE = "e[d] = v[t, d] - sum[n](k[t, n] * s[n, d])\ns[n, d] = s[n, d] + 0.3 * a[t] * k[t, n] * e[d]"
LARGE_STATES = {
    "delta rule": DELTA_RULE,
    "selective": "s[n, d] = exp(-softplus(a[t]) * exp(w[n])) * s[n, d] + k[t, n] * v[t - 1, d]",
    "zero is singular": "s[n, d] = s[n, d] * 0.5 + k[t, n] * v[t, d] / sqrt(sum[m](k[t, m] ** 2))",
    "gathered": "p = (p + at[t]) % T\ns[n, d] = sin(s[n, d]) + k[p, n] * v[at[t], d] * sum[m](w[m] ** 2)",
}


def sequence(step, direction=""):
    start = "h[n] = h0[n]\ng[n < N] = 0.5\np = 0\nm[n, j] = w[n, j]\nflipped[n, j] = w[j, n]"
    return program_of(SEQUENCE, f"{start}\nscan t < T {direction} {{\n{step}\n}}")


def memory(step, direction=""):
    body = f"s[n, d] = s0[n, d]\np = 0\nscan t < T {direction} {{\n{step}\ny[t, d] = sum[n](q[t, n] * s[n, d])\n}}"
    return program_of(MEMORY, body)


def largest_stack(program, sizes):
    return max(SizeFacts(sizes).elements(stack.shape) for stack in nodes_of(program, Stack))


@pytest.mark.parametrize("direction", ["", "reverse"])
@pytest.mark.parametrize("name", SMALL_STATES)
def test_scans_that_keep_every_state(name, direction):
    for length in (0, 1):
        check_by_differences(sequence(SMALL_STATES[name], direction), {"T": length, "N": 3}, order=1)
    check_by_differences(sequence(SMALL_STATES[name], direction), {"T": 4, "N": 3})


@pytest.mark.parametrize("direction", ["", "reverse"])
@pytest.mark.parametrize("name", LARGE_STATES)
def test_checkpointed_scans_hold_at_any_length(name, direction):
    program, typical = memory(LARGE_STATES[name], direction), {"T": 20, "N": 32, "D": 32}
    assert any(scan.form.kind is ScanKind.CHECKPOINTED for scan in nodes_of(gradient_of(program, typical), Scan))
    for length in (0, 1, 4, 9):
        check_by_differences(program, {"T": length, "N": 2, "D": 3}, order=1, typical=typical)


@pytest.mark.parametrize("name", ["delta rule", "gathered"])
def test_second_order_through_checkpoints(name):
    check_by_differences(memory(LARGE_STATES[name]), {"T": 6, "N": 2, "D": 2}, typical={"T": 20, "N": 32, "D": 32})


def test_a_delta_rule_agrees_with_pytorch():
    program, sizes = memory(DELTA_RULE), {"T": 21, "N": 6, "D": 7}
    arrays = random_arrays(program, sizes)
    q, k, v, a, s = tensors = [torch.tensor(arrays[name], requires_grad=True) for name in ("q", "k", "v", "a", "s0")]
    loss = 0
    for t in range(21):
        s = s + 0.3 * a[t] * torch.outer(k[t], v[t] - k[t] @ s)
        loss = loss + (q[t] @ s).sum()
    found = run_gradient(program, sizes, **arrays)
    for name, expected in zip(("q", "k", "v", "a", "s0"), torch.autograd.grad(loss + s.sum(), tensors), strict=True):
        np.testing.assert_allclose(found[name], expected, rtol=1e-10, atol=1e-12, equal_nan=False)


@pytest.mark.parametrize("length", [4096, 16384])
def test_a_delta_rule_stores_root_t_states(length):
    sizes = {"T": length, "N": 256, "D": 256}
    gradient = gradient_of(memory(DELTA_RULE), sizes)
    assert largest_stack(gradient, sizes) == length**0.5 * 256 * 256
    assert not nodes_of(gradient, Scatter)


def test_weights_get_one_contraction_after_the_scan():
    sizes = {"T": 1000, "N": 64}
    gradient = gradient_of(sequence(SMALL_STATES["rnn"]), sizes, wrt=["w"])
    assert [len(scan.carries) for scan in nodes_of(gradient, Scan) if scan.reverse] == [1]
    assert largest_stack(gradient, sizes) == 1000 * 64
    assert isinstance(gradient.roots[0], Reduce)
    assert len([node for node in nodes_of(gradient, Reduce) if any(loop for loop in node.loops)]) == 2


def test_a_chunked_scan_has_a_chunked_adjoint_with_no_checkpoints():
    def chunked(node):
        return (
            Scan(*node.__reduce__()[1][:-2], ScanForm(ScanKind.ACROSS_CHUNKS, "chunked"), None)
            if isinstance(node, Scan)
            else None
        )

    program = memory("s[n, d] = a[t] * s[n, d] + k[t, n] * v[t, d]")
    gradient = gradient_of(program.with_roots(transform(program.roots, chunked)))
    assert [(scan.form.text, scan.reverse) for scan in sorted(nodes_of(gradient, Scan), key=lambda s: s.reverse)] == [
        ("chunked", False),
        ("chunked", True),
    ]
    assert all(stack.value in stack.scan.carries for stack in nodes_of(gradient, Stack))
    assert not [node for node in nodes_of(gradient, Reduce) if node.loops]


def test_a_running_product_never_divides():
    program = program_of("(x: float[T]) -> (p: float)", "p = 1.0\nscan t < T {\np = p * x[t]\n}")
    assert not [node for node in nodes_of(gradient_of(program), Apply) if node.op == "div"]
    np.testing.assert_array_equal(run_gradient(program, {"T": 3}, x=np.array([2.0, 0, 5]))["x"], [0, 10, 0])


def test_a_state_that_no_gradient_needs_gets_no_backward_scan():
    program = memory(DELTA_RULE)
    gradient = gradient_of(replace(program, outputs=program.outputs[:1]), {"T": 8}, wrt=["q"])
    assert [scan.reverse for scan in nodes_of(gradient, Scan)] == [False]


@pytest.mark.parametrize("length", [4, 40])
def test_a_guard_protects_a_reduction_that_is_the_same_at_every_step(length):
    program = memory("s[n, d] = s[n, d] * 0.5 + where(a[t] > 2, sum[m](sqrt(w[m])), v[t, d])")
    sizes = {"T": length, "N": 8, "D": 8}
    assert not run_gradient(program, sizes, **random_arrays(program, sizes, w=-np.ones(8)))["w"].any()
