import pytest

from dragonc.frontend import standard_definitions
from dragonc.ir.nodes import Tensor
from dragonc.ir.types import Kind
from tests.support.rewriting import check, forward, nodes_of, program_of

SIZES = {"B": 2, "H": 2, "T": 5, "E": 4, "N": 4, "D": 3, "M": 2, "K": 2, "X": 3, "O": 3, "I": 64}


@pytest.mark.parametrize("name", standard_definitions())
def test_standard_ops_keep_their_values_and_gradients_and_settle(name):
    program = program_of(name, shared=True)
    has_gradients = any(output.dtype.kind is Kind.FLOAT for output in program.outputs)
    rewritten = check(program, 2, gradients=has_gradients, **SIZES)
    assert forward(rewritten, 2, **SIZES) == rewritten == forward(program, 2, **SIZES)


def test_long_chain_of_shared_products_stays_linear():
    layers = [f"u{k + 1}[n] = u{k}[n] * (u{k}[n] * s + u{k}[n]) * sum[m](u{k}[m] * s)" for k in range(100)]
    body = "\n".join([*layers, "y = sum[n](u100[n])"])
    rewritten = forward(program_of(f"(u0: float[N], s: float) -> (y: float) {{\n{body}\n}}"))
    assert len(nodes_of(rewritten, Tensor)) < 10 * len(layers)
