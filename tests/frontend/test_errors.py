"""Each program marks with `§` where its error must point."""

import pickle

import pytest

from dragonc.frontend import SourceError, parse_definitions

HELPERS = """
op pair(x: float[M], n: const = 1) -> (a: float[M], b: i32) { a[i] = x[i]\nb = 2 ** n }
op both(x: float[M], z: float[M]) -> (y: float[M]) { y[i] = x[i] + z[i] }
op halves(x: float[2 * M], m: float[M] = 0.0) -> (y: f32) { y = x[0] }
op thirds(x: float[M], s: float[M // 3] = 0.0) -> (y: f32) { y = x[0] }
"""

BODIES = [
    ("y[i] = §xx[i]", "did you mean `x`?"),
    ("y[i] = x[§j]", "bind it on the left side"),
    ("y[i] = §later[i]; later[i] = x[i]", "line 3"),
    ("y[i] = §y[i]", "before it is read"),
    ("y[i] = §sigmod(x[i])", "did you mean `sigmoid`?"),
    ("y[i] = §max(x[i], 0)", "`maximum(a, b)`"),
    ("y[i] = §exp[i]", "write `exp(...)`"),
    ("y[i] = §exp(x[i], 2)", "takes 1 argument"),
    ("y[i] = clamp(x[i], 0, §hi=1)", "no named arguments"),
    ("y[i] = §random()", "at least 1"),
    ("y[i] = random(1, §x[i])", "must be an integer"),
    ("y[i] = §to_code(1, 1, 1, 1)", "no function or op"),
    ("y[i] = §x", "give it 1 index"),
    ("y[i] = §x[i, i]", "given 2 indices"),
    ("§y = 1.0", "give it 1 index"),
    ("y[i] = §N[i]", "takes no indices"),
    ("y[x] = §x[x]", "an index hides"),
    ("y[i] = x[i §/ 2]", "divide with `//`"),
    ("y[i] = w[§i]", "over N in `y`, but over M in `w`"),
    ("z[§i] = x[i + 1]", "`i < N`"),
    ("y[i] = sum[§j](x[i])", "range of `j` is unknown"),
    ("y[i] = sum[j < §i](x[j])", "mask it"),
    ("y[i] = sum[j < §k[0]](x[j])", "a size must be made of"),
    ("y[i] = sum[j, §j](x[j])", "appears twice"),
    ("y[i] = §sum[](1)", "at least one index"),
    ("y[i] = §argmax[a, b](x[a] * x[b])", "exactly one index"),
    ("y[i] = §summ[j](x[j])", "did you mean `sum`?"),
    ("y[i] = §x[i](1 + 2)", "write `*`"),
    ("y[i §+ 1] = x[i]", "only the name of an index"),
    ("y[i] = §3000000000", "does not fit i32"),
    ("y[i] = 1; §y[i] = 2", "already defined"),
    ("§x[i] = 1", "parameter `x` cannot be assigned"),
    ("§N = 1", "dimension `N` cannot be assigned"),
    ("a, §b = 1", "only by the call of an op"),
    ("y[i] = §both(x, x)", "statement of its own"),
    ("§y = pair(x)", "has 2 results"),
    ("a, §a = pair(x)", "appears twice"),
    ("y = both(x, §w)", "needs the shape [N], but is given [M]"),
    ("§y = both(w, w)", "declared with the shape [N]"),
    ("y = both(x, §k)", "is given an integer tensor"),
    ("y = both(x, §1.0)", "pass the name of a tensor"),
    ("y = §both(x)", "needs an argument for `z`"),
    ("y = both(x, x, §x)", "too many arguments"),
    ("y = both(x, §zz=x)", "did you mean `z`?"),
    ("y = both(x, §x=x)", "given twice"),
    ("y = both(z=x, §x)", "follows a named one"),
    ("y, b = pair(x, §k[0])", "known at compile time"),
    ("y, b = §pair(x, -1)", "const power -1"),
    ("s = §halves(x)", "size `M` of `halves` is unknown"),
    ("four[i < 4] = 0.0; s = §thirds(four)", "4 is not a multiple of 3"),
    ("scan t < N { scan §u < N { } }", "do not nest"),
    ("scan t < N { z = §both(x, x) }", "inside a scan"),
    ("scan t < N { §x[i] = 0.0 }", "cannot be assigned"),
    ("scan t < N { §t = 0 }", "counter"),
    ("scan t < N { y[§t < 2] = 0 }", "already gives"),
    ("y[i] = 0.0; scan t < N { §y[t] = 1.0 }", "both carried and stacked"),
    ("scan t < N { §y[i] = x[t] }", "one step only"),
    ("scan t < N { y[t] = §y[t] }", "before it is read"),
    ("scan t < N {; y[t] = 0; z = y[t §- 1]; }", "only at the current `t`"),
    ("scan t < N {; z[t] = 0; §z = 1; }", "other indices"),
    ("scan t < N { g = x[t] }; y[i] = §g", "lived for one step"),
    ("s = 0; scan t < N { §s = s + x[t] }", "such as `0.0`"),
    ("s[i] = x[i]; scan t < N { §s[i < M] = 0.0 }", "keeps the shape [N]"),
    ("y[i] = x[i] §^ 2", "`**`"),
    ("y[i] = x[i]§\xa0+ 1", "NO-BREAK SPACE"),
    ("y[i] = x[i] +§; 1", "wrap a long expression"),
    ("y[i] = x[i]; §+ 1", "wrap a long expression"),
    ("y[i] = exp§(x[i]; z = 1", "never closed"),
    ("y[i] = x[i]§)", "found `)`"),
    ("y[i] = 2 §x[i]", "an operator"),
    ("y[i] = 1 §if x[i] else 0", "where("),
    ("y[i] §+= 1", "there is no `+=`"),
    ("for §t in N { }", "scan t < T"),
    ("§packed = 1", "reserved word"),
    ("scan §= 1", "reserved word"),
]

PROGRAMS = [
    ("op f(x: §flaot[N]) -> (y: f32) { y = 1 }", "did you mean `float`?"),
    ("op f(x: §int[N]) -> (y: f32) { y = 1 }", "did you mean `i32`?"),
    ("op f(x: §f64) -> (y: f32) { y = 1 }", "is not a type"),
    ("op f(x§) -> (y: f32) { y = 1 }", "give it a type"),
    ("op f(x: f32) §{ }", "name the results"),
    ("op §f(x: f32) -> () { }", "has no results"),
    ("op f(x: f32) -> (§x: f32) { }", "appears twice"),
    ("op f() -> (§out: f32) { outt = 1 }", "did you mean `outt`?"),
    ("op f() -> (y: i8) { §y = 1.5 }", "cast it with `i8(...)`"),
    ("op f() -> (y: bool) { §y = 1 }", "`bool(...)`"),
    ("op f(x: f32[N]) -> (y: f32[§M]) { }", "must stand alone"),
    ("op f(x: f32[2 * §N]) -> (y: f32) { }", "must stand alone"),
    ("op f(n: i32, x: f32[§n]) -> (y: f32) { }", "`n: const`"),
    ("op f(x: f32[7 §// 2]) -> (y: f32) { }", "divide exactly"),
    ("op f(x: f32[§-1]) -> (y: f32) { }", "negative"),
    ("op f(x: f32[N|§2]) -> (y: f32) { }", "only 1"),
    ("op f(x: f32[N]) -> (y: f32[§N|1]) { }", "drop the `|1`"),
    ("op f(x: §u4[N]) -> (y: f32) { }", "only packed"),
    ("op f(x: f32[packed §N]) -> (y: f32) { }", "cannot be packed"),
    ("op f(x: i8[packed M, packed §N]) -> (y: f32) { }", "only one axis"),
    ("op f(x: i8[packed §N|1]) -> (y: f32) { }", "cannot be broadcast"),
    ("op f(x: i8 = §200) -> (y: f32) { }", "from -128 to 127"),
    ("op f(x: i32 = §0.5) -> (y: f32) { }", "does not fit i32"),
    ("op f(a: f32, x: f32 = §a) -> (y: f32) { }", "plain number"),
    ("op f(§c: const = 0.5) -> (y: f32) { }", "integer or a boolean"),
    ("op f(c: const[§4]) -> (y: f32) { }", "no axes"),
    ("op f() -> (y: f32 = §1) { }", "cannot have a default"),
    ("op f() -> (y: §const) { }", "cannot be a const"),
    ("op f() -> (y: f32) §{\ny = 1\n", "never closed"),
    ("op f() -> (y: f32) §{\ny = 1\nop g() -> (y: f32) { y = 1 }", "never closed"),
    ("§def f(x) = x", "expected `op`, `fn` or `import`"),
    ("fn f(x) = x\nfn §f(x) = x", "already defined on line 1"),
    ("fn f(x, §x) = x", "appears twice"),
    ("fn g(v) = v * §N\nop f(x: f32[N]) -> (y: f32) { y = g(1) }", "sees only its parameters"),
    ("fn f(x) = g(x)\nfn g(x) = §f(x)", "f -> g -> f"),
    ("op f(x: f32) -> (y: f32) { y = §f(x) }", "f -> f"),
    ("import §'a.dragon'", "double quotes"),
]


SEGMENTS = [
    ("scan t < T by n in §x { y[t] = 1 }", "vector of integers"),
    ("scan t < T by n in §offset { y[t] = 1 }", "did you mean `offsets`?"),
    ("scan t < T by §t in offsets { y[t] = 1 }", "appears twice"),
    ("scan t < T by n §offsets { y[t] = 1 }", "by n in offsets"),
    ("scan t < T by n in offsets§[0] { y[t] = 1 }", "by n in offsets"),
    ("scan t < T reverse §by n in offsets { y[t] = 1 }", "`reverse` comes last"),
    ("s = 0.0; scan t < T by n in offsets { §s = s + x[t] }", "needs `n` on its left side"),
    ("s[n < T] = 0.0; scan t < T by n in offsets { s[§n] = x[t] }", "N + 1 offsets"),
    ("s[n < N] = 0.0; scan t < T by n in offsets { s[n] = s[n §- 1] }", "nothing passes between segments"),
    ("scan t < T by n in offsets { y[t] = 1; §n = 1 }", "counter `n` cannot be assigned"),
]
RANKS = [
    ("y[c] = §argtop[i](x[i])", "a rank as its second argument"),
    ("y[c] = §argtop[i, j](x[i] * x[j], c)", "exactly one index"),
    ("y[c] = argtop[i](x[i], §i)", "the rank cannot use `i`"),
    ("y[c] = argtop[i](x[i], §x[c])", "must be an integer"),
    ("y[c] = argmax[i](x[i], §c)", "takes one argument"),
]
UPDATES = [
    ("§x[t] = 1", "declare it `inout`"),
    ("scan t < T { §a[t] = 1 }", "inside a scan"),
    ("§a[t, t] = 1", "given 2 indices"),
    ("a[§x[t]] = 1", "must be an integer"),
    ("a[§i + 1] = 1", "range of `i` is unknown"),
    ("a[§N < 2] = 1", "here it is a value"),
    ("§count = 0.5", "cast"),
    ("fill(x, §x)", "own `inout` parameters"),
    ("fill(§a, a)", "passed twice"),
    ("§z = fill(x, a)", "has 0 results"),
    ("§exp(1.0)", "not used"),
]
INOUT_DECLARATIONS = [
    ("op §f(x: f32) -> () { }", "mark a parameter `inout`"),
    ("op f(inout x: f32 = §0.0) -> () { }", "cannot have a default"),
    ("op f(inout x: §const) -> () { }", "cannot be `inout`"),
    ("op f(inout x: u8[packed §N]) -> () { }", "cannot be packed"),
    ("op f(inout x: f32[§N|1]) -> () { }", "has one size"),
    ("op f(x: f32) -> (inout §y: f32) { }", "a result cannot be `inout`"),
    ("op g(inout x: f16) -> () { x = 0 }\nop f(inout x: f32) -> () { g(§x) }", "nothing is converted in place"),
]


def _serving_program(body):
    return f"""op f(x: float[T], offsets: i32[N + 1], inout a: float[T], inout count: i32) -> (y: float[T]) {{
{body.replace("; ", chr(10))}
}}
op fill(x: float[T], inout a: float[T]) -> () {{ a[t] = x[t] }}"""


def _program(body):
    return f"op f(x: float[N], w: float[M], k: i32[N]) -> (y: float[N]) {{\n{body.replace('; ', chr(10))}\n}}{HELPERS}"


MARKED = [
    *((_program(body), words) for body, words in BODIES),
    *((_serving_program(body), words) for body, words in SEGMENTS + RANKS + UPDATES),
    *PROGRAMS,
    *INOUT_DECLARATIONS,
]


@pytest.mark.parametrize(("marked", "words"), MARKED)
def test_the_error_points_at_the_fault_and_explains_it(marked, words):
    before = marked[: marked.index("§")].split("\n")
    with pytest.raises(SourceError) as caught:
        parse_definitions(marked.replace("§", ""), "a.dragon")
    assert words in f"{caught.value.message} {caught.value.fix}"
    assert str(caught.value).startswith(f"a.dragon:{len(before)}:{len(before[-1]) + 1}: ")


def test_the_caret_lines_up_under_tabs_and_the_error_survives_pickling():
    with pytest.raises(SourceError) as caught:
        parse_definitions("op f(scale: f32) -> (y: f32) {\r\n\ty =\tscal\r\n}")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.file, error.line, error.column) == ("<text>", 2, 6)
    assert str(error).split("\n") == [
        "<text>:2:6: `scal` is not defined",
        "        y = scal",
        "            ^",
        "  fix: did you mean `scale`?",
    ]


def test_a_very_long_line_is_cut_around_the_caret():
    with pytest.raises(SourceError) as caught:
        parse_definitions(f"fn f(x) = {'x + ' * 200}z{' + x' * 200}")
    _, line, caret, _ = str(caught.value).split("\n")
    assert len(line) < 250
    assert line[caret.index("^")] == "z"
