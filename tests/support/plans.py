"""Plans for a GPU that is not there."""

from dragonc.backends.triton import H100
from dragonc.driver import pipeline
from dragonc.driver.options import Options
from dragonc.driver.source import Source
from dragonc.driver.variant import Variant
from dragonc.frontend import load_definitions, parse_definitions, standard_definitions
from dragonc.ir.types import DType, Kind
from dragonc.kernel_ir.kernel import all_statements
from dragonc.schedule import schedule
from tests.support.formulas import EXAMPLES


def definition_of(op):
    """`op` is the name of a standard op, `file:name` in the examples, or a program whose op is `main`."""
    if "{" in op:
        return parse_definitions(op)["main"]
    file, _, name = op.rpartition(":")
    return (load_definitions(EXAMPLES / f"{file}.dragon") if file else standard_definitions())[name]


def variant_of(op, sizes, precision=DType.BF16, shared=False, absent=(), scans="auto"):
    own = [size for p in op.signature.parameters for _, size in p.broadcast]
    ones, full = (dict.fromkeys(own, 1), ()) if shared else ({}, own)
    return Variant(precision, sizes | ones, frozenset(full), frozenset(absent), options=Options(scans=scans))


def forward_plan(op, sizes, card=H100, **options):
    definition = definition_of(op)
    return pipeline.plan(Source.of(definition), variant_of(definition, sizes, **options), card)


def gradient_plan(op, sizes, card=H100, wrt=None, **options):
    """The plan of the op's `vjp`, which has no forward pass to save anything for it."""
    source = Source.of(definition_of(op)).vjp(wrt)
    return pipeline.plan(source, variant_of(source, sizes, **options), card)


def training_plans(op, sizes, wrt, card=H100, **options):
    """The forward plan that saves tensors, and the backward plan that reads them."""
    definition = definition_of(op)
    variant = variant_of(definition, sizes, **options)
    training = pipeline.Training(Source.of(definition), variant, tuple(wrt), True, card)
    used = tuple(result.name for result in definition.signature.results if result.dtype.kind is Kind.FLOAT)
    programs = training.forward, training.backward(used)
    return [schedule(program, definition.signature.name, card, variant.facts, variant.layouts) for program in programs]


def scan_over_rows(update):
    """The second state makes `k` the last axis of the kernel's tiles."""
    return f"""op main(x: float[T, N, K]) -> (u: float[N, K], s: float[N]) {{
        s[i < N] = 1.0
        u[i < N, k < K] = 0.0
        scan t < T {{
            s[i] = {update}
            u[i, k] = tanh(u[i, k] + x[t, i, k])
        }}
    }}"""


# The loop over s loads `z`, which reaches no product.
BESIDE_PRODUCTS = {
    name: f"""op main(q: float[T, N], k: float[S, N], z: float[{axes.upper()}]) -> (y: float[T, N]) {{
        score[t, s] = sum[n](q[t, n] * k[s, n])
        y[t, d] = sum[s](tanh(score[t, s]) * k[s, d]) + sum[s](score[t, s] * z[{axes}])
    }}"""
    for name, axes in (("vector", "s"), ("matrix", "t, s"))
}
PER_HEAD_PROJECTION = """op main(x: float[T, H, E], w: float[H, E, N]) -> (y: float[T, H, N]) {
    y[t, h, n] = sum[e](x[t, h, e] * w[h, e, n])
}"""


def statements(plan, kind):
    return [s for launch in plan.launches for s in all_statements(launch.kernel.body) if isinstance(s, kind)]
