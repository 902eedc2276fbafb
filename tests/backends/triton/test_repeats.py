"""Packed weights beside a matrix product load each word and each scale once."""

import re
from dataclasses import asdict

import pytest

from dragonc.backends.triton import H100, Card, emit_module
from tests.support.plans import forward_plan
from tests.support.small_tiles import check

ALONG_ROWS = """op main(x: float[M, I], w: %s[O, packed I], s: float[O, G]) -> (y: float[M, O]) {
    y[m, o] = sum[i](x[m, i] * tanh(w[o, i + %d] * s[o, i // 16]))
}"""
DOWN_COLUMNS = """op main(x: float[M, I], w: u4[packed I, O], s: float[G, O]) -> (y: float[M, O]) {
    y[m, o] = sum[i](x[m, i] * tanh(w[i, o] * s[i // 96, o]))
}"""


class _Unpacking(Card):
    """Its only kernels multiply by an operand that they compute, 32 terms at a time."""

    def prices(self, work, every=False):
        fits = work.products and all(p.k == 32 and not all(p.loaded) for p in work.products)
        return [price._replace(seconds=price.seconds + (not fits)) for price in super().prices(work, every)]


@pytest.mark.parametrize(
    ("source", "repeats"),
    [(ALONG_ROWS % ("u4", 0), 2), (ALONG_ROWS % ("i2", 0), 2), (ALONG_ROWS % ("u4", 3), 1), (DOWN_COLUMNS, 1)],
    ids=["u4", "i2", "words that start within a tile", "down columns"],
)
def test_tiles_of_packed_weights_at_ragged_sizes(source, repeats):
    card, sizes = _Unpacking(**asdict(H100)), [{"M": 20, "I": length, "O": 19, "G": 6} for length in (5, 101)]
    (plan,) = check(source, *sizes, typical={"M": 64, "I": 4096, "O": 64, "G": 256}, card=card)
    assert len(re.findall(r"_repeated = .*\brepeat_columns\(", emit_module(plan, card=card))) == repeats


@pytest.mark.parametrize(("tokens", "unpacks_first"), [(256, False), (4096, True)])
def test_experts_unpack_in_their_products_unless_many_tiles_share_them(tokens, unpacks_first):
    plan = forward_plan("selected_pair_u4", {"M": tokens, "K": 8, "X": 64, "O": 1536, "I": 4096})
    assert "repeat_columns(gate_codes, 8)" in emit_module(plan)
    assert (plan.scratch_bytes({}) > 2**20) == unpacks_first
