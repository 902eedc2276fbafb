from dragonc.frontend import standard_definitions
from tests.support.formulas import check, check_in_half_precision, each
from tests.support.standard_cases import STANDARD_CASES


def test_every_standard_op_has_a_case():
    assert {case.op for case in STANDARD_CASES} == set(standard_definitions())


@each(STANDARD_CASES)
def test_matches_its_formula(case, target):
    check(case, target)


# The last differentiable case of each op is its largest.
@each({case.op: case for case in STANDARD_CASES if case.wrt}.values())
def test_half_precision_on_triton(case):
    check_in_half_precision(case)
