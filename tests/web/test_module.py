"""Compiled bundles in headless Chromium, against the interpreter."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import dragonc
from dragonc.cli.verify import compare
from dragonc.driver.source import floating
from dragonc.runtime.binding import ArrayInfo, bind
from tests.support.commands import succeeds
from tests.support.formulas import Draw, as_tuple, each
from tests.support.size_cases import CONDITIONS, GRID, OFFSETS, condition_program, offset_program
from tests.support.standard_cases import STANDARD_CASES

ARRAYS = {
    "float32": "Float32Array",
    "float16": "Uint16Array",
    "bfloat16": "Uint16Array",
    "int32": "Int32Array",
    "uint32": "Uint32Array",
    "int8": "Int8Array",
    "uint8": "Uint8Array",
}
STORED = {"f32": "float32", "f16": "float16", "bf16": ml_dtypes.bfloat16, "i32": "int32", "i8": "int8", "u8": "uint8"}

# Tensors cross to the page as bytes.
RUN = """async ({ url, args, gradient }) => {
    const op = await (await import(url)).load();
    for (const value of Object.values(args)) {
        if (value.bytes) value.data = new globalThis[value.array](Uint8Array.from(value.bytes).buffer);
    }
    const results = Object.values(await (gradient ? op.gradient : op).run(args));
    return results.map(({ data, shape, dtype }) => ({ bytes: [...new Uint8Array(data.buffer)], shape, dtype }));
}"""

SMALL = """
op affine(
    x: float[B, H|1, N], w: float[H, N], bias: float[N] = 0.3, codes: i4[packed N] = -3, shift: i8 = 0,
) -> (y: float[B, H, N]) {
    y[b, h, n] = x[b, h, n] * w[h, n] + bias[n] + codes[n] + shift
}
"""


@pytest.fixture
def affine(tmp_path, url_of):
    """Compiles the small op with some options, and gives its module's address."""

    def compiled(*options):
        (tmp_path / "small.dragon").write_text(SMALL)
        succeeds("compile", tmp_path / "small.dragon", "--target", "wgsl", "-o", tmp_path, *options)
        return url_of(tmp_path) + "affine.js"

    return compiled


def assert_page_matches(page, url, op, arguments, consts=None, gradient=False, tolerance=1e-4):
    def sent(value):
        if not isinstance(value, np.ndarray):
            return value
        return {"bytes": list(value.tobytes()), "array": ARRAYS[value.dtype.name], "shape": list(value.shape)}

    args = {name: sent(value) for name, value in arguments.items()}
    returned = page.evaluate(RUN, {"url": url, "args": args, "gradient": gradient})
    expected = as_tuple(op(**arguments, **(consts or {})))
    for result, wanted in zip(returned, expected, strict=True):
        actual = np.frombuffer(bytes(result["bytes"]), STORED[result["dtype"]]).reshape(result["shape"])
        agree, finding, *_ = compare(actual, wanted, tolerance)
        assert agree, finding
    return expected


def one_case_per_op():
    """The largest of each op's cases that is still quick to send, or else its smallest."""

    def elements(case):
        return sum(np.size(value) for value in case.arguments.values())

    by_size = sorted(STANDARD_CASES, key=elements)
    smallest = {case.op: case for case in reversed(by_size)}
    return (smallest | {case.op: case for case in by_size if elements(case) < 3_000}).values()


@each(one_case_per_op())
def test_standard_op_and_its_gradient(case, page, url_of, tmp_path):
    signature, op = case.signature, case.load()
    consts = {p.name: case.arguments.get(p.name, p.default) for p in signature.parameters if p.is_const}
    arguments = {name: value for name, value in case.arguments.items() if name not in consts}
    # Open sizes get large tiles, which the browser's software adapter takes seconds to compile.
    given = (case.arguments.get(parameter.name) for parameter in signature.parameters)
    described = [ArrayInfo(v.shape, v.dtype.name) if isinstance(v, np.ndarray) else type(v) for v in given]
    options = [f"--dim={name}={size}" for name, size in bind(signature, described, [*consts.values()]).sizes.items()]
    options += [f"--set={name}={value}" for name, value in consts.items()]
    differentiable = bool(floating(signature.parameters) and floating(signature.results))
    succeeds("compile", "--op", case.op, "--target", "wgsl", "-o", tmp_path, *options, *["--grad"] * differentiable)

    url = f"{url_of(tmp_path)}{case.op}.js"
    results = assert_page_matches(page, url, op, arguments, consts)
    if differentiable:
        named = zip(signature.results, results, strict=True)
        cotangents = {f"d_{result.name}": np.asarray(Draw(2).normal(*value.shape)) for result, value in named}
        assert_page_matches(page, url, op.vjp(), arguments | cotangents, consts, gradient=True)


def test_a_matrix_product_at_open_sizes(page, url_of, tmp_path):
    succeeds("compile", "--op", "decoder_tail", "--target", "wgsl", "-o", tmp_path)
    for t, n, e in ((3, 5, 2), (131, 21, 70)):
        arguments = {"x": Draw(t).normal(1, 2, t, n), "w": Draw(n).normal(2, n, e)}
        assert_page_matches(page, url_of(tmp_path) + "decoder_tail.js", dragonc.ops.decoder_tail, arguments)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 1e-6), ("f16", 1e-3), ("bf16", 1e-2)])
def test_one_bundle_serves_every_size_and_fills_in_defaults(page, affine, dtype, tolerance):
    url, op, draw = affine("--dtype", dtype), dragonc.parse(SMALL)["affine"], Draw(5)
    for b, heads, h, n in ((3, 1, 4, 9), (2, 5, 5, 70), (0, 1, 2, 3)):
        arguments = {"x": draw.normal(b, heads, n).astype(STORED[dtype]), "w": draw.normal(h, n).astype(STORED[dtype])}
        assert_page_matches(page, url, op, arguments | {"shift": -7}, tolerance=tolerance)


def test_results_stay_on_the_device_in_flat_memory(page, affine):
    script = """async (url) => {
        const { load, upload } = await import(url);
        const op = await load();
        const w = op.device.createBuffer({ size: 16, usage: GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_DST });
        op.device.queue.writeBuffer(w, 0, Float32Array.of(1, 1));
        const bias = upload(op.device, { data: Float32Array.of(4, 5), shape: [2] });
        let x = upload(op.device, { data: new Float32Array(2), shape: [1, 1, 2] });
        const createBuffer = op.device.createBuffer.bind(op.device);
        let created = 0;
        for (let call = 0; call < 1000; call++) {
            if (call === 10) op.device.createBuffer = (descriptor) => (created++, createBuffer(descriptor));
            const { y } = op.dispatch({ x, w: { buffer: w, shape: [1, 2] }, bias });
            x.release();
            x = y;
        }
        delete op.device.createBuffer;
        return { created, values: [...(await x.read()).data] };
    }"""
    assert page.evaluate(script, affine()) == {"created": 0, "values": [1000, 2000]}


def fault_of(page, url, body):
    script = f"""async (url) => {{
        const module = await import(url);
        const ones = (...shape) => ({{ data: new Float32Array(shape.reduce((a, b) => a * b)).fill(1), shape }});
        try {{ {body} }} catch (error) {{ return error instanceof module.DragonError ? error.message : `${{error}}!`; }}
    }}"""
    return page.evaluate(script, url)


def test_wrong_arguments_are_named(page, affine):
    url, fine = affine(), "x: ones(1, 2, 3), w: ones(2, 3)"
    for arguments, message in {
        "x: ones(1, 2, 3)": "argument 'w' is missing",
        f"{fine}, bais: ones(3)": "argument 'bais' is not one of its parameters (x, w, bias, codes, shift)",
        "x: ones(1, 4, 3), w: ones(2, 3)": "argument 'x' has shape [1, 4, 3]; expected [1, 2, 3]",
        "x: ones(2, 3), w: ones(2, 3)": "argument 'x' has shape [2, 3]; expected 3 axes",
        f"{fine}, bias: 1": "argument 'bias' is a number; expected { data, shape } or { buffer, shape }",
        f"{fine}, shift: 200": "argument 'shift' is 200, which i8 cannot hold",
        f"{fine}, codes: ones(1)": (
            "argument 'codes' has its data in a Float32Array; expected Int32Array or Uint32Array"
        ),
        f"{fine}, bias: {{ ...ones(2), shape: [3] }}": "argument 'bias' has 2 elements, which is not the shape [3]",
    }.items():
        assert fault_of(page, url, f"await (await module.load()).run({{ {arguments} }});") == f"affine: {message}"


def test_a_fault_on_the_device_rejects_the_next_read(page, affine):
    body = """const op = await module.load();
        const w = module.upload(op.device, ones(2, 3));
        w.buffer.destroy();
        const { y } = op.dispatch({ x: ones(1, 2, 3), w });
        await op.run({ x: y, w: ones(2, 3) });"""
    assert "destroyed" in fault_of(page, affine(), body)


LOAD_FILES = """const { loadOp } = await import(new URL("dragonc-runtime.js", url));
    const op = await loadOp(url.replace(/js$/, "json"));"""


def test_a_faulty_shader_is_named_with_its_line(page, affine, tmp_path):
    url = affine()
    shader = next(Path(tmp_path).glob("*.wgsl"))
    shader.write_text("\nnonsense\n" + shader.read_text())
    assert fault_of(page, url, LOAD_FILES).startswith(f"{shader.name}:2:1")


def test_a_manifest_of_another_version_is_refused(page, affine, tmp_path):
    url = affine()
    (tmp_path / "affine.json").write_text('{"format": "dragonc-wgsl", "version": 0}')
    assert "compile the op again" in fault_of(page, url, LOAD_FILES)


FACTORS = [f"x{number}" for number in range(12)]
MANY_TENSORS = f"""op steps({", ".join(f"{name}: float[N]" for name in FACTORS)}) -> (y: float[N]) {{
    y[n] = {" * ".join(f"{name}[n]" for name in FACTORS)}
}}"""
WHOLE_STATE_MIXES = """op steps(x0: float[N], T: const = 5) -> (y: float[N]) {
    y[n] = x0[n]
    scan t < T { y[n] = tanh(y[n - 1] + y[n + 1] + t) }
}"""


@pytest.mark.parametrize(
    ("step", "source", "names"),
    [("copy", MANY_TENSORS, FACTORS), ("repeat", WHOLE_STATE_MIXES, ["x0"])],
    ids=["copy", "repeat"],
)
def test_manifest_steps_beyond_dispatches(step, source, names, page, url_of, tmp_path):
    (tmp_path / "steps.dragon").write_text(source)
    succeeds("compile", tmp_path / "steps.dragon", "--target", "wgsl", "-o", tmp_path)
    assert f'"op": "{step}"' in (tmp_path / "steps.json").read_text()
    arguments = {name: Draw(seed).normal(301) for seed, name in enumerate(names)}
    assert_page_matches(page, url_of(tmp_path) + "steps.js", dragonc.parse(source)["steps"], arguments)


@pytest.fixture
def compiled_f(tmp_path, url_of):
    def compiled(source):
        (tmp_path / "f.dragon").write_text(source)
        succeeds("compile", tmp_path / "f.dragon", "--target", "wgsl", "-o", tmp_path)
        return url_of(tmp_path) + "f.js"

    return compiled


def first_element_or_fault(page, url, array, lengths):
    tensors = ", ".join(f"{name}: {{ data: new {array}({n}), shape: [{n}] }}" for name, n in lengths.items())
    return fault_of(page, url, f"return (await (await module.load()).run({{ {tensors} }})).y.data[0];")


@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_requirement_is_checked(condition, page, compiled_f):
    url = compiled_f(condition_program(condition))
    for a, b in GRID:
        found = first_element_or_fault(page, url, "Float32Array", {"a": a, "b": b})
        if CONDITIONS[condition](a, b):
            assert found == a
        else:
            assert found.startswith(f"f: f.dragon:4 requires {condition}, but ") and f"A = {a}" in found


@pytest.mark.parametrize("parameters, lengths, size", OFFSETS)
def test_a_size_from_an_offset(parameters, lengths, size, page, compiled_f):
    found = first_element_or_fault(page, compiled_f(offset_program(parameters)), "Int32Array", lengths)
    assert found == (size if size >= 0 else f"f: an argument is too short: N would be {size}")


def test_uint32_saturates(page, compiled_f):
    source = "op f(x: i32[N], w: u8[packed 4]) -> (y: i32[N]) { y[n] = x[n] - w[3] }"
    arguments = {"x": np.uint32([7, 2**31, 2**32 - 1]), "w": np.uint32([0xF0000000])}
    assert_page_matches(page, compiled_f(source), dragonc.parse(source)["f"], arguments)


def test_a_manifest_without_conditions_loads(page, compiled_f, tmp_path):
    url = compiled_f("op f(a: i32[N]) -> (y: i32) { y = N }")
    manifest = json.loads((tmp_path / "f.json").read_text())
    assert (manifest["version"], manifest["forward"].pop("conditions")) == (1, [])
    (tmp_path / "f.json").write_text(json.dumps(manifest))
    call = "return (await op.run({ a: { data: new Int32Array(3), shape: [3] } })).y.data[0];"
    assert fault_of(page, url, LOAD_FILES + call) == 3
