import pytest

from dragonc.ir.dims import (
    at_least_one,
    ceil_div,
    evaluate_dim,
    extent,
    is_multiple,
    never_negative,
    substitute_dim,
    symbol,
    symbols,
)
from dragonc.ir.program import SizeFacts

M, N = symbol("M"), symbol("N")


def test_equal_sizes_have_one_form():
    assert (M + 1) * (N - 1) == N * M + N - M - 1
    assert M - M == 0
    assert (4 * M + 6) // 2 == 2 * M + 3


@pytest.mark.parametrize("m, n", [(0, 0), (7, 0), (7, 3), (64, 64)])
def test_substituting_and_evaluating_agree_with_python(m, n):
    dim, sizes = ceil_div(M, 8) * (N - 2) + M // N, {"M": m, "N": n}
    assert evaluate_dim(dim, sizes) == substitute_dim(dim, sizes) == -(-m // 8) * (n - 2) + (m // n if n else 0)


def test_a_negative_range_is_empty():
    assert extent(N - 1, {"N": 0}) == 0


@pytest.mark.parametrize("n", [0, 1, 2, 3, 9, 2**31 - 1])
def test_at_least_one(n):
    assert [evaluate_dim(at_least_one(dim), {"N": n}) for dim in (N, N - 2, n)] == [max(n, 1), max(n - 2, 1), max(n, 1)]


def test_what_is_provable():
    assert never_negative(M * N + M // 3)
    assert not never_negative(M - 1)
    assert is_multiple(8 * M + 16, 8)
    assert not is_multiple(8 * M + 4, 8)


def test_symbols_and_text():
    assert symbols(N, (M + 1) // N) == ["N", "M"]
    assert str(2 * M * N - (M + 1) // 4) == "2 * M * N - ((M + 1) // 4)"


def test_size_facts():
    facts = SizeFacts(typical={"M": 10}, limit={"M": 16})
    assert facts.elements((M, 3, N)) == 10 * 3 * 1024
    assert (facts.upper_bound(ceil_div(M, 5)), facts.upper_bound(N)) == (4, None)
