from dragonc.ir.analysis.products import is_matrix_product, matrix_factors, matrix_operands, operands_of
from dragonc.ir.analysis.zeros import masked, selection, support, vanishes
from dragonc.ir.nodes import Axis, Input, Note, Reduce
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import all_of, apply, guarded, where
from dragonc.ir.tensors import read
from dragonc.ir.types import DType

m, n, k = (Axis(name, 32, 0) for name in "mnk")
CAUSAL, INSIDE = apply("le", k, m), apply("le", 0, k - 1)


def at(name, *indices):
    return read(Input(name, (32,) * len(indices), DType.F32, None), indices)


def test_a_product_is_zero_with_one_factor_only_if_the_other_is_finite():
    product = guarded(CAUSAL, at("a", m, k)) * at("x", k - 1)
    assert support(product) == [CAUSAL]
    assert selection(product) == []
    assert not vanishes(product, CAUSAL) and not vanishes(product, INSIDE)


def test_a_value_vanishes_where_all_its_operands_do():
    assert vanishes(apply("relu", at("x", k - 1)) * at("y", k - 1) - at("z", k - 1), INSIDE)
    assert not vanishes(apply("exp", at("x", k - 1)), INSIDE)
    assert not vanishes(at("x", k - 1) / at("y", k - 1), INSIDE)
    assert vanishes(where(apply("not", CAUSAL), 0.0, at("a", m, k)), CAUSAL)


def test_a_mask_loses_only_the_checks_that_a_read_makes_itself():
    shifted = at("a", m, k - 1)
    assert masked(all_of([CAUSAL, INSIDE]), shifted) is guarded(CAUSAL, shifted)
    assert masked(INSIDE, -shifted) is guarded(INSIDE, -shifted)


def test_every_question_recognises_a_guarded_product():
    a, b = at("a", m, k), at("b", k, n)
    body = where(apply("not", CAUSAL), 0.0, a * b)
    assert is_matrix_product([a, b, CAUSAL], (m, n), (k,), SizeFacts())
    assert matrix_operands(body, (k,)) == [a, b]
    assert matrix_factors(body, m, n, k) == ([a, b], [CAUSAL])
    assert operands_of(Reduce("sum", (m, n), (k,), body, Note())) == ([[a], [b]], [CAUSAL])


def test_no_question_takes_a_part_over_all_three_axes_for_a_product():
    a, b = at("a", m, k), at("b", m, k, n)
    assert not is_matrix_product([a, b], (m, n), (k,), SizeFacts())
    assert not matrix_operands(a * b, (k,))
    assert matrix_factors(a * b, m, n, k) is None
    assert operands_of(Reduce("sum", (m, n), (k,), a * b, Note())) is None
