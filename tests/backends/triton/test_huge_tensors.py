"""Sizes and strides at which a 32-bit offset or a 16-bit grid axis would overflow. Small integers keep sums exact."""

import pytest
import torch

import dragonc

pytestmark = pytest.mark.gpu

OPS = dragonc.parse("""
op double(x: float[N]) -> (y: float[N]) { y[n] = 2.0 * x[n] }
op total(x: float[N]) -> (y: f32) { y = sum[n](x[n]) }
op rows(x: float[T, E]) -> (y: float[T, E], sums: f32[T]) {
    y[t, e] = x[t, e] + 1.0
    sums[t] = sum[e](x[t, e])
}
op product(x: float[T, E], w: float[E, N]) -> (y: float[T, N]) { y[t, n] = sum[e](x[t, e] * w[e, n]) }
op pick(table: float[V, E], ids: i32[T]) -> (y: float[T, E]) { y[t, e] = table[ids[t], e] }
""")
PAST_32_BITS = 2**31 + 4099


@pytest.fixture(autouse=True)
def _free_memory():
    yield
    torch.cuda.empty_cache()


def small_integers(*shape, most=2):
    return torch.randint(-most, most + 1, shape, device="cuda", dtype=torch.int8).bfloat16()


def assert_equal_in_parts(found, formula, *inputs):
    for position, (part, *given) in enumerate(zip(*(x.chunk(16) for x in (found, *inputs)), strict=True)):
        assert torch.equal(part, formula(*given).to(part.dtype)), f"part {position} of 16 differs"


def test_a_map_over_one_long_axis():
    x = small_integers(PAST_32_BITS)
    assert_equal_in_parts(OPS["double"](x), lambda x: 2 * x, x)


def test_a_sum_over_one_long_axis():
    x = torch.zeros(PAST_32_BITS, device="cuda", dtype=torch.bfloat16)
    for weight, position in enumerate((0, 2**30, 2**31 - 1, 2**31, PAST_32_BITS - 1)):
        x[position] = 4**weight
    assert OPS["total"](x).item() == 341


def test_rows_past_the_limit():
    x = small_integers(2**21 + 3, 1027)
    y, sums = OPS["rows"](x)
    assert_equal_in_parts(y, lambda x: x + 1, x)
    assert_equal_in_parts(sums, lambda x: x.float().sum(1), x)


def test_a_gather_past_the_limit():
    table = small_integers(2**21 + 3, 1027)
    ids = torch.tensor([2**21 + 2, 0, 2**21 - 1], device="cuda", dtype=torch.int32)
    assert torch.equal(OPS["pick"](table, ids), torch.stack([table[row] for row in ids.tolist()]))


def test_a_product_with_a_huge_result_and_its_gradients():
    x, w = small_integers(2**18 + 5, 32).requires_grad_(), small_integers(32, 8200).requires_grad_()
    y = OPS["product"](x, w)
    d_y = small_integers(*y.shape, most=1)
    d_x, d_w = torch.autograd.grad(y, (x, w), d_y)
    x, w = x.detach().float(), w.detach().float()
    assert_equal_in_parts(y.detach(), lambda x: x @ w, x)
    assert_equal_in_parts(d_x, lambda d_y: d_y.float() @ w.T, d_y)
    expected = sum(rows.T @ part.float() for rows, part in zip(x.chunk(16), d_y.chunk(16), strict=True))
    torch.testing.assert_close(d_w.float(), expected, rtol=1e-2, atol=8)


@pytest.mark.parametrize("far_axis", [0, 1])
def test_a_view_with_a_stride_of_two_to_the_thirty(far_axis):
    storage = torch.zeros(4 * 2**30 + 40, device="cuda", dtype=torch.bfloat16)
    x = storage.as_strided((5, 40), (2**30, 1)).copy_(small_integers(5, 40)).movedim(0, far_axis)
    dense, w = x.contiguous(), small_integers(x.shape[1], 24)
    y, sums = OPS["rows"](x)
    assert torch.equal(y, dense + 1) and torch.equal(sums, dense.float().sum(1))
    assert torch.equal(OPS["product"](x, w).float(), dense.float() @ w.float())


def test_a_batch_of_seventy_thousand():
    q, v = small_integers(70_000, 2, 3, 8, most=1), small_integers(70_000, 1, 3, 5, most=1)
    context, state = dragonc.ops.recurrent_attention(q, v)
    assert torch.equal(context.float(), (q.float() @ q.float().mT).tril(-1) @ v.float())
    assert torch.equal(state, q.float().mT @ v.float())

    x, w = v.clone().requires_grad_(), small_integers(2, 5, 7)
    y = dragonc.ops.relu_lowrank(x, w)
    expected = (v.float() @ w.float()).relu()
    assert torch.equal(y.float(), expected)
    (d_x,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert torch.equal(d_x.float(), ((expected > 0).float() @ w.float().mT).sum(1, keepdim=True))
