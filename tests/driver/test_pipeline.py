import ml_dtypes
import numpy as np
import pytest

from dragonc import DragonError
from dragonc.driver import pipeline
from dragonc.driver.source import Source
from dragonc.driver.variant import Variant, round_float
from dragonc.frontend import parse_definitions, standard_definitions
from dragonc.ir.dims import symbol
from dragonc.ir.printer import format_program
from dragonc.ir.traverse import all_nodes
from dragonc.ir.types import DType
from dragonc.ir.verify import verify


def standard(name):
    return Source.of(standard_definitions()[name])


@pytest.mark.parametrize("lower", [pipeline.as_written, pipeline.optimised])
def test_a_program_has_the_inputs_of_its_specialised_signature(lower):
    source = standard("relu_lowrank").vjp(["x", "mask"])
    ((_, own),) = source.signature.parameters[0].broadcast
    variant = Variant(DType.BF16, {"E": 16, own: 1}, absent=frozenset({"mask", "threshold"}))
    program, signature = lower(source, variant), variant.signature(source.signature)
    verify(program)
    assert program.inputs == tuple(parameter.input for parameter in signature.parameters)
    assert [node.name for node in program.inputs] == ["x", "w", "d_y"]
    assert (program.inputs[0].shape, program.inputs[0].dtype) == ((symbol("B"), 1, symbol("T"), 16), DType.BF16)
    assert [output.tensor.shape for output in program.outputs] == [result.shape for result in signature.results]


def test_fixed_sizes_must_divide():
    with pytest.raises(DragonError, match="100 // 64"):
        pipeline.as_written(standard("selected_affine"), Variant(fixed={"I": 100}))


def test_equal_variants_hash_alike():
    assert len({Variant(fixed={"A": 1, "B": 2}), Variant(fixed={"B": 2, "A": 1}), Variant(fixed={"A": 2})}) == 2


def test_a_result_without_a_cotangent_costs_no_backward_work():
    text = "op f(x: float[N]) -> (a: float[N], b: float[N]) {\n a[n] = x[n] * x[n]\n b[n] = sin(x[n])\n}"
    training = pipeline.Training(Source.of(parse_definitions(text)["f"]), Variant(), ("x",), True, None)
    whole, partial = training.backward(("a", "b")), training.backward(("a",))
    assert "cos" in format_program(whole) and "cos" not in format_program(partial)
    assert len(all_nodes(partial.roots)) < len(all_nodes(whole.roots))


@pytest.mark.parametrize("dtype, like", [("f32", np.float32), ("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_numbers_round_as_numpy_does(dtype, like):
    for value in (0.1, -1 - 2**-8, 1 + 3 * 2**-8, 65519.0, 65520.0, 3.4e38, -1e39, 1e-7, 1e-44, -np.inf):
        with np.errstate(over="ignore"):
            assert round_float(value, DType(dtype)) == float(like(value))
