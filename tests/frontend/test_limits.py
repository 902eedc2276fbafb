import cProfile
import pstats

import pytest

from dragonc.frontend import SourceError, limits, parse_definitions
from dragonc.ir.verify import verify

TYPES = "(x: float[N]) -> (y: float[N])"


def vector_op(expression, name="f"):
    return f"op {name}{TYPES} {{ y[i] = {expression} }}\n"


def chained_layers(count):
    layer = "op layer(x: float[T, E], w: float[E, E]) -> (y: float[T, E]) { y[t, n] = relu(sum[e](x[t, e] * w[e, n])) }"
    calls = "\n".join(f"x{i + 1} = layer(x{i}, w)" for i in range(count))
    return f"{layer}\nop f(x0: float[T, E], w: float[E, E]) -> (x{count}: float[T, E]) {{ {calls} }}"


def work(text):
    """Calls made, which unlike seconds do not depend on the machine's load."""
    with cProfile.Profile() as profile:
        parse_definitions(text)
    return pstats.Stats(profile).total_calls


def test_work_grows_linearly_with_chained_layers():
    parse_definitions(chained_layers(1))
    assert work(chained_layers(100)) < 11 * work(chained_layers(10))


REFUSED = {
    "longer than the limit": "#" * (limits.SOURCE_CHARACTERS + 1),
    "nested deeper than the limit": vector_op("(" * 100_000 + "1" + ")" * 100_000),
    "17 axes": f"op f(x: float[{'N, ' * 17}]) -> (y: f32) {{ y = 1 }}",
    "`z` has 17 axes": f"op f{TYPES} {{ z[{', '.join(f'i{n} < 2' for n in range(17))}] = 1 }}",
    "indices are in scope": vector_op("sum[j < 2](" * 40 + "1" + ")" * 40),
    "limit of 64 terms": vector_op(f"sum[j < {'(N + 1) * ' * 40}N](1)"),
    "`g.*` is larger than the limit": "fn g0(x) = x\n"
    + "".join(f"fn g{n + 1}(x) = g{n}(g{n}(x))\n" for n in range(60)),
    "`f.*` is larger than the limit": vector_op("tanh(x[i])", "f0")
    + "".join(f"op f{n + 1}{TYPES} {{ h = f{n}(x)\ny = f{n}(h) }}\n" for n in range(60)),
    "does not fit i32": vector_op("9" * 10_000),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_program_past_a_limit_is_refused(words):
    with pytest.raises(SourceError, match=words):
        parse_definitions(REFUSED[words])


ACCEPTED = {
    "long sum": vector_op(" + ".join(["x[i]"] * 1500)),
    "deep brackets": vector_op("tanh(" * 190 + "x[i]" + ")" * 190),
    "deep functions": "fn g0(x) = x\n"
    + "".join(f"fn g{n + 1}(x) = tanh(g{n}(x))\n" for n in range(500))
    + vector_op("g500(x[i])"),
    "deep quotients": vector_op("x[i" + " // 2" * 500 + "]"),
    "doubling quotients": "fn g(n) = n // (n + 1)\n" + vector_op("g(" * 40 + "N" + ")" * 40),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_depth_within_the_limits_is_no_obstacle(name):
    program = parse_definitions(ACCEPTED[name])["f"].program
    verify(program)
    assert program.roots[0].label == "y"
