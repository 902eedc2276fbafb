import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dragonc.interpreter.expressions import Frame
from dragonc.ir.dims import evaluate_dim, symbol
from dragonc.ir.nodes import Apply, Axis, Const, Input, Read, Size
from dragonc.ir.scalars import FALSE, TRUE, all_of, apply, conjuncts, from_linear_form, in_range, linear_form, where
from dragonc.ir.traverse import transform
from dragonc.ir.types import DType, Kind

N = symbol("N")
i, j, n = Axis("i", 4, 0), Axis("j", 7, 0), Axis("n", N, 0)
x = Read(Input("x", (4,), DType.F32, None), (i,))


def test_equal_nodes_are_one_object_and_constants_keep_their_type():
    assert x * 2 + i is x * 2 + i
    assert len({Const(1), Const(1.0), Const(True), Const(0.0), Const(-0.0)}) == 5


def test_operands_are_promoted():
    assert [(i + j).kind, (i / j).kind, (x + i).kind] == [Kind.INT, Kind.FLOAT, Kind.FLOAT]
    assert (apply("lt", i, j) + 1).kind is Kind.INT


def test_folds_keep_nan_and_infinity():
    assert isinstance(x * 0, Apply)
    assert isinstance(x - x, Apply)
    assert i * 0 is i - i is Const(0)


def test_ranges_decide_comparisons():
    assert in_range(n, N) is in_range(i + j, 10) is TRUE
    assert apply("lt", n, 0) is FALSE
    assert in_range(n - 1, N) is apply("le", 0, n - 1)
    assert where(apply("lt", i, 4), x, 0.0) is x


def test_division_undoes_a_split():
    assert ((j * 4 + i) // 4, (j * 4 + i) % 4) == (j, i)


def test_conditions_and_sums_come_apart():
    a, b = apply("lt", i, j), apply("lt", 0, x)
    assert conjuncts(all_of([a, TRUE, all_of([b, a])])) == [a, b]
    assert linear_form(3 * (i - j) + j + 2) == ({i: 3, j: -2}, 2)
    assert from_linear_form({i: 3, j: -2}, 2) is i * 3 + 2 - j * 2


def unfolded_integers(operands):
    def nodes(ops, arity):
        return st.builds(Apply, st.sampled_from(ops), st.tuples(*[operands] * arity))

    binary = nodes(["add", "sub", "mul", "floordiv", "mod", "minimum", "maximum"], 2)
    tests = nodes(["lt", "le", "eq", "ne"], 2)
    picked = st.builds(Apply, st.just("where"), st.tuples(tests, operands, operands))
    return binary | picked | nodes(["neg", "abs", "sign", "relu", "i4", "u2"], 1) | nodes(["clamp"], 3)


LEAVES = st.sampled_from([i, j, n, Size(N), *map(Const, [-3, -1, 0, 1, 2, 4, 8, 2**30])])


@pytest.mark.parametrize("size", [1, 5])
@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(expr=st.recursive(LEAVES, unfolded_integers, max_leaves=8))
def test_folding_keeps_integer_values_and_bounds_hold(expr, size):
    (folded,) = transform([expr], lambda node: apply(node.op, *node.args) if isinstance(node, Apply) else None)
    frame = Frame({"N": size}, DType.F32, {})
    with np.errstate(all="ignore"):
        expected, found = frame.evaluate(frame.grid([i, j, n]), expr, folded)
    assert (expected == found).all()
    for low, high in (expr.bounds, folded.bounds):
        assert low is None or evaluate_dim(low, frame.sizes) <= expected.min()
        assert high is None or evaluate_dim(high, frame.sizes) >= expected.max()
