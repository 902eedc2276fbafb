"""Runs a program through the rewrites and compares it with the program as written, on the interpreter."""

from unittest.mock import patch

import numpy as np

from dragonc.autodiff import differentiate, drop_gradient_marks
from dragonc.driver.options import DEFAULT_OPTIONS
from dragonc.driver.pipeline import _derive
from dragonc.driver.source import Source
from dragonc.driver.variant import Variant
from dragonc.frontend import parse_definitions, standard_definitions
from dragonc.interpreter import interpret
from dragonc.ir.dims import extent
from dragonc.ir.nodes import Input, Reduce, Scan
from dragonc.ir.program import SizeFacts
from dragonc.ir.traverse import all_nodes
from dragonc.ir.types import DType, Kind
from dragonc.ir.verify import verify
from dragonc.rewrite import before_derivative, before_schedule, passes
from dragonc.rewrite.grouping.cost import GroupingCosts
from dragonc.rewrite.scans.forms import FormChooser


def program_of(text, precision=DType.F64, absent=(), **fixed):
    """`text` is one op's source after its name, or the name of a standard op. Other sizes stay symbols."""
    definition = standard_definitions()[text] if text.isidentifier() else parse_definitions(f"op f{text}")["f"]
    own = {name for parameter in definition.signature.parameters for _, name in parameter.broadcast}
    shared = dict.fromkeys(own, 1) if fixed.pop("shared", False) else {}
    variant = Variant(precision, fixed | shared, frozenset(own - set(shared)), frozenset(absent))
    return _derive(Source.of(definition), variant, rewrite=False)


def gradient_of(program, facts, wrt=None):
    inputs = [node for node in program.inputs if node.kind is Kind.FLOAT and (wrt is None or node.name in wrt)]
    outputs = [output for output in program.outputs if output.dtype.kind is Kind.FLOAT]
    cotangents = {o.name: Input(f"d_{o.name}", o.tensor.shape, o.dtype, None) for o in outputs}
    return differentiate(program, [(f"grad_{node.name}", node) for node in inputs], cotangents, facts)


def chunks_of(form):
    """Forces a chunk length or "quadratic". Users can only ask for chunks of 64 steps, which few tests would fill."""
    return patch.object(
        passes, "FormChooser", lambda sizes, dtype, asked, rates: FormChooser(sizes, dtype, form or asked, rates)
    )


def always_grouped():
    """Small products are grouped too."""
    return patch.object(GroupingCosts, "pays", lambda *_, **__: True)


def forward(program, form=None, **typical):
    with chunks_of(form):
        return before_schedule(drop_gradient_marks(program), SizeFacts(typical), DEFAULT_OPTIONS)


def backward(program, form=None, wrt=None, **typical):
    facts = SizeFacts(typical)
    with chunks_of(form):
        primal = before_derivative(program, facts, DEFAULT_OPTIONS)
    return forward(gradient_of(primal, facts, wrt), form, **typical)


def nodes_of(program, kind):
    return [node for node in all_nodes(program.roots) if isinstance(node, kind)]


def sums(program):
    return [node for node in nodes_of(program, Reduce) if node.op == "sum"]


def forms(program):
    return [scan.form.text for scan in nodes_of(program, Scan)]


def _random_array(node, sizes, generator):
    shape = [extent(dim, sizes) for dim in node.shape]
    if node.kind is Kind.FLOAT:
        return generator.uniform(-1, 1, shape)
    return generator.integers(0, 2 if node.kind is Kind.BOOL else 4, shape).astype([bool, np.int32][node.kind])


def _assert_same(rewritten, plain, given, sizes):
    verify(rewritten)
    generator = np.random.default_rng(0)
    arrays = {node.name: _random_array(node, sizes, generator) for node in plain.inputs}
    arrays |= {name: np.asarray(array) for name, array in given.items()}
    results = zip(plain.outputs, interpret(rewritten, arrays, sizes), interpret(plain, arrays, sizes), strict=True)
    for output, actual, expected in results:
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-11 * scale, err_msg=output.name, strict=True)


def check(program, form=None, given=None, gradients=True, **sizes):
    """Asserts that values and gradients are kept, and returns the rewritten forward program."""
    rewritten = forward(program, form, **sizes)
    _assert_same(rewritten, drop_gradient_marks(program), given or {}, sizes)
    if gradients:
        plain = drop_gradient_marks(gradient_of(program, SizeFacts(sizes)))
        _assert_same(backward(program, form, **sizes), plain, given or {}, sizes)
    return rewritten
