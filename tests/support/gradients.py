"""Runs source text and its derivatives on the interpreter, straight from the IR."""

import numpy as np

from dragonc.autodiff import differentiate
from dragonc.frontend import parse_definitions
from dragonc.interpreter import interpret
from dragonc.ir.dims import extent
from dragonc.ir.nodes import Input
from dragonc.ir.program import Output, Program, SizeFacts
from dragonc.ir.traverse import all_nodes, resize
from dragonc.ir.types import Kind
from dragonc.ir.verify import verify


def program_of(signature, body, **fixed):
    """The op's program. Sizes stay symbols unless `fixed` names them."""
    program = parse_definitions(f"op f{signature} {{\n{body}\n}}")["f"].program
    nodes = resize([*program.inputs, *program.roots], fixed)
    count = len(program.inputs)
    return Program(tuple(nodes[:count]), program.with_roots(nodes[count:]).outputs)


def floats_of(program):
    return [tensor for tensor in program.inputs if tensor.kind is Kind.FLOAT]


def gradient_of(program, sizes=None, wrt=None):
    """The derivative, from all floating outputs. It takes `d_<output>` and gives `grad_<input>`."""
    outputs = [output for output in program.outputs if output.dtype.kind is Kind.FLOAT]
    cotangents = {o.name: Input(f"d_{o.name}", o.tensor.shape, o.dtype, None) for o in outputs}
    wanted = [(f"grad_{x.name}", x) for x in floats_of(program) if wrt is None or x.name in wrt]
    gradient = differentiate(program, wanted, cotangents, SizeFacts(sizes or {}))
    verify(gradient)
    return gradient


def random_arrays(program, sizes, seed=0, **given):
    """Floats of magnitude below 1, and integers that fall on both sides of a small range."""
    rng = np.random.default_rng(seed)
    arrays = {}
    for tensor in program.inputs:
        shape = [extent(dim, sizes) for dim in tensor.shape]
        low, high = (0, 2) if tensor.kind is Kind.BOOL else (-1, 6)
        arrays[tensor.name] = (
            rng.uniform(-0.9, 0.9, shape) if tensor.kind is Kind.FLOAT else rng.integers(low, high, shape)
        )
    return {**arrays, **given}


def run_gradient(program, sizes=None, **arrays):
    """Each gradient by its input's name. A cotangent that is not given is all ones."""
    gradient = gradient_of(program, sizes)
    ones = {x.name: np.ones([extent(dim, sizes or {}) for dim in x.shape]) for x in gradient.inputs}
    results = interpret(gradient, {**ones, **arrays}, sizes or {})
    return {x.name: result for x, result in zip(floats_of(program), results, strict=True)}


def check_by_differences(program, sizes, order=2, typical=None, **given):
    """Compares each gradient with a central difference along a random direction, and then the gradients' gradients."""
    gradient = gradient_of(program, typical or sizes)
    arrays = random_arrays(gradient, sizes, **given)
    directions = random_arrays(program, sizes, seed=1)

    def loss(name, step):
        values = interpret(program, {**arrays, name: arrays[name] + step * directions[name]}, sizes)
        return sum(np.sum(v * arrays.get(f"d_{o.name}", 0)) for o, v in zip(program.outputs, values, strict=True))

    for x, result in zip(floats_of(program), interpret(gradient, arrays, sizes), strict=True):
        expected = (loss(x.name, 1e-6) - loss(x.name, -1e-6)) / 2e-6
        assert result.shape == np.shape(arrays[x.name])
        assert np.isclose(np.sum(result * directions[x.name]), expected, rtol=1e-6, atol=1e-7), x.name
    if order > 1:
        renamed = (Output(f"{o.name}{order}", o.tensor, o.dtype) for o in gradient.outputs)
        check_by_differences(Program(gradient.inputs, tuple(renamed)), sizes, order - 1, typical, **given)


def nodes_of(program, kind):
    return [node for node in all_nodes(program.roots) if isinstance(node, kind)]
