"""`torch.vmap`, `torch.func` and `FlopCounterMode`."""

from functools import partial

import pytest
import torch
from torch import func, vmap
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import dragonc
from dragonc.driver import pipeline
from dragonc.driver.variant import Variant
from dragonc.ir.verify import verify
from dragonc.runtime.torch.launcher import Launcher
from tests.support.formulas import as_tuple

OPS = dragonc.parse("""
op dense(x: float[T, E], w: float[E, N], gain: f32 = 1.0, shift: const = 0) -> (y: float[T, N], total: f32) {
    y[t, n] = tanh(sum[e](x[t - shift, e] * w[e, n])) * gain
    total = sum[e, n](w[e, n])
}
op memory(q: float[T, K], k: float[T, K], decay: float[K], start: float[K, K]) -> (y: float[T, K], s: float[K, K]) {
    s[i, j] = start[i, j]
    d[i < K] = 1.0
    scan t < T reverse {
        d[i] = d[i] * decay[i]
        s[i, j] = s[i, j] * d[i] + k[t, i] * k[t, j]
        y[t, j] = sum[i](q[t, i] * s[i, j])
    }
}
op documents(x: float[T, E], start: float[N, E], offsets: i32[N + 1]) -> (y: float[T, E], s: float[N, E]) {
    s[n, e] = start[n, e]
    scan t < T by n in offsets {
        s[n, e] = 0.5 * s[n, e] + x[t, e]
        y[t, e] = s[n, e]
    }
}
op picks(x: float[BATCH, H|1, E], table: float[H, E], ids: i32[BATCH], codes: u4[packed E]) -> (
    y: float[BATCH, H, 2], best: i32[BATCH, H, 2], halves: u4[packed E],
) {
    best[b, h, c] = argtop[e](x[b, h, e] * table[h, e], c)
    y[b, h, c < 2] = table[ids[b], best[b, h, c]] * x[b, h, c] * codes[c]
    halves[e] = codes[e] // 2
}
op running(x: float[T], rate: float) -> (y: float[T]) {
    s = 0.0
    scan t < T {
        s = rate * s + x[t]
        y[t] = s
    }
}
op twice(a: float[T], b: float[T], rate: float) -> (y: float[T]) {
    first = running(a, rate)
    second = running(b, rate)
    y[t] = first[t] * second[t]
}
op attend(q: float[T, E], k: float[T, E], v: float[T, D]) -> (y: float[T, D]) {
    score[t, s] = sum[e](q[t, e] * k[s, e] / 2.0)
    norm[t] = sum[e](q[t, e] * q[t, e])
    y[t, d] = sum[s](where(s <= t, exp(score[t, s]) * v[s, d], 0.0)) / norm[t]
}
op store(x: float[E], inout cache: float[E]) -> () {
    cache[e] = x[e]
}
""")
DENSE, SAMPLES = OPS["dense"], 3
TRACED = {"backend": "aot_eager", "fullgraph": True}


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape) + sum(shape)))


# Each gives SAMPLES values of each argument.
ARGUMENTS = {
    "dense": (normal(3, 5, 4), normal(3, 4, 2), normal(3, 1)),
    "memory": (normal(3, 5, 2), normal(3, 5, 2).cos(), normal(3, 2).sigmoid(), normal(3, 2, 2)),
    "documents": (normal(3, 6, 4), normal(3, 2, 4), torch.tensor([[0, 2, 5]] * 3)),
    "picks": (
        normal(3, 4, 1, 8),
        normal(3, 2, 8),
        torch.tensor([[0, 1, 1, 7], [1, 1, 0, 0], [-1, 0, 1, 0]]),
        torch.tensor([[0x76543211], [0x1234567], [0x33]], dtype=torch.int32),
    ),
    "twice": (normal(3, 5), normal(3, 5).cos(), normal(3)),
}


def looped(function, in_dims, arguments):
    samples = [
        as_tuple(function(*(x if dim is None else x.select(dim, n) for x, dim in zip(arguments, in_dims, strict=True))))
        for n in range(SAMPLES)
    ]
    return tuple(map(torch.stack, zip(*samples, strict=True)))


def laid_out(name, in_dims):
    return [x[0] if dim is None else x.movedim(0, dim) for x, dim in zip(ARGUMENTS[name], in_dims, strict=True)]


def loss_of(op):
    return lambda *arguments: sum(y.sin().sum() for y in as_tuple(op(*arguments)) if y.is_floating_point())


def eager_gradients(function, positions):
    def gradients(*arguments):
        leaves = [x.detach().requires_grad_(position in positions) for position, x in enumerate(arguments)]
        return torch.autograd.grad(function(*leaves), [leaves[position] for position in positions])

    return gradients


def check_against_a_loop(name, in_dims, target):
    op, arguments = OPS[name], laid_out(name, in_dims)
    found = vmap(op.compile(target), in_dims)(*arguments)
    assert_close(as_tuple(found), looped(op, in_dims, arguments), rtol=1e-4, atol=1e-5)
    floats = tuple(position for position, x in enumerate(arguments) if x.is_floating_point())
    found = vmap(func.grad(loss_of(op.compile(target)), floats), in_dims)(*arguments)
    assert_close(found, looped(eager_gradients(loss_of(op), floats), in_dims, arguments), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "in_dims"),
    [
        (name, tuple(-1 if position == chosen else None for position in range(len(arguments))))
        for name, arguments in ARGUMENTS.items()
        for chosen in range(len(arguments))
        if (name, chosen) != ("documents", 2)
    ]
    + [("dense", (1, 0, 0)), ("picks", (2, 1, 0, 0))],
)
def test_values_and_per_sample_gradients_are_those_of_a_loop(name, in_dims):
    check_against_a_loop(name, in_dims, "interp")
    op = OPS[name]._runtime
    batched = op.batched(frozenset(n for n, dim in zip(op.names, in_dims, strict=False) if dim is not None))
    verify(pipeline.as_written(batched.source, Variant()))


@pytest.mark.parametrize(("name", "in_dims"), [("dense", (1, None, None)), ("documents", (0, None, None))])
def test_kernels_give_them_too(name, in_dims):
    check_against_a_loop(name, in_dims, "triton")


def test_nested_maps_are_one_launch_each_way(monkeypatch):
    launches, run = [], Launcher._on_host
    monkeypatch.setattr(Launcher, "_on_host", lambda self, *given: launches.append(self) or run(self, *given))
    x, w = normal(2, 5, 4).requires_grad_(), normal(3, 4, 6).requires_grad_()
    y = vmap(vmap(lambda x, w: DENSE(x, w, 0.5, shift=1)[0], (None, 0)), (0, None))(x, w)
    found = torch.autograd.grad(y.sum(), (x, w))
    assert len(launches) == 2
    expected = (torch.nn.functional.pad(x, (0, 0, 1, -1))[:, None] @ w).tanh() * 0.5
    assert_close((y, found), (expected, torch.autograd.grad(expected.sum(), (x, w))))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x, w: func.vjp(f, x, w)[1](torch.ones(5, 2)),
        lambda f: func.jacrev(f, (0, 1)),
        lambda f: func.jacrev(func.grad(loss_of(f), 1), (0, 1)),
        lambda f: func.grad(loss_of(lambda x, w: vmap(f, (0, None))(torch.stack([x, -2 * x]), w)), 1),
        lambda f: eager_gradients(loss_of(func.grad(loss_of(f))), (0, 1)),
        lambda f: torch.compile(vmap(func.grad(loss_of(lambda x, w: f(x[None], w)), 1), (0, None)), **TRACED),
    ],
    ids=["vjp", "jacobian", "hessian", "grad of vmap", "backward of grad", "compiled"],
)
def test_transforms_compose_as_on_torchs_own_functions(transform):
    x, w = normal(5, 4), normal(4, 2)
    assert_close(transform(lambda x, w: DENSE(x, w)[0])(x, w), transform(lambda x, w: (x @ w).tanh())(x, w))


def test_a_vjp_op_maps_with_numbers_among_its_arguments():
    gradients = partial(DENSE.vjp(), w=normal(4, 2), gain=0.5, d_y=normal(5, 2), d_total=2.0)
    assert_close(vmap(gradients)(normal(3, 5, 4)), looped(gradients, [0], [normal(3, 5, 4)]))


def test_gradients_keep_the_precision_of_autocast():
    def loss(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return DENSE(x, w)[0].float().sum()

    arguments = normal(3, 5, 4), normal(4, 2)
    found = vmap(func.grad(loss, (1,)), (0, None))(*arguments)
    assert_close(found, looped(eager_gradients(loss, (1,)), (0, None), arguments))


def test_what_cannot_be_transformed_is_refused():
    x, w, cache = normal(3, 5, 4), normal(4, 2), torch.zeros(4)
    with pytest.raises(dragonc.DragonError, match="'offsets' gives the offsets of a scan"):
        vmap(OPS["documents"])(*ARGUMENTS["documents"])
    with pytest.raises(dragonc.DragonError, match=r"'x' is under torch\.func.*`inout` parameter 'cache'"):
        vmap(OPS["store"], (0, None))(x[0], cache)
    assert not cache.any()
    with pytest.raises(dragonc.DragonError, match=r"dense: argument 'w' has shape \[4, 2\]; expected \[3, 2\]"):
        vmap(DENSE, (2, None))(x.transpose(0, 1), w)
    with pytest.raises(dragonc.DragonError, match="'shift' must be an integer"):
        vmap(lambda shift: DENSE(x[0], w, shift=shift))(torch.arange(2))
    with pytest.raises(dragonc.DragonError, match="'w' is under forward-mode"):
        func.jvp(lambda w: DENSE(x[0], w), (w,), (w,))
    with forward_ad.dual_level(), pytest.raises(dragonc.DragonError, match="'x' is under forward-mode"):
        vmap(DENSE, (0, None))(forward_ad.make_dual(x, x), w)


def flops(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_total_flops()


@pytest.mark.parametrize("wrt", [(0,), (2,), (0, 1, 2)])
def test_products_are_counted_as_torch_counts_them(wrt):
    def reference(q, k, v):
        return (q @ k.T / 2).exp().tril() @ v / (q * q).sum(1, keepdim=True)

    def counts(function):
        loss, arguments = loss_of(function), (normal(5, 4), normal(5, 4), normal(5, 3))
        stacked = [torch.stack([x, x]) for x in arguments]
        ways = function, eager_gradients(loss, wrt), func.grad(loss, wrt)
        return [*(flops(way, *arguments) for way in ways), flops(vmap(ways[2]), *stacked)]

    assert counts(OPS["attend"]) == counts(reference)


def test_counts_follow_the_results_used_and_the_steps_of_a_scan():
    x, w = normal(5, 4), normal(4, 2)
    for result, products in ((0, 3), (1, 1)):
        gradients = eager_gradients(lambda x, w, at=result: DENSE.compile("triton")(x, w)[at].sum(), (0, 1))
        assert flops(gradients, x, w) == products * 2 * 5 * 4 * 2
    read_out = 2 * 5 * 2 * 2
    assert flops(eager_gradients(loss_of(OPS["memory"]), (1,)), *(x[0] for x in ARGUMENTS["memory"])) == 2 * read_out
