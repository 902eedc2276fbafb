"""Chromium refuses much that wgpu accepts, so it sees the parts of shaders that no standard op has."""

import numpy as np

import dragonc
from dragonc.backends.wgsl.emit.library import functions
from dragonc.backends.wgsl.emit.manifest import Description
from dragonc.backends.wgsl.emit.storage import Limits
from dragonc.ir.nodes import Const
from dragonc.ir.scalars import TRUE, apply
from dragonc.ir.types import I32_MIN, Kind
from dragonc.kernel_ir.kernel import For, LaneReduce, Store
from tests.support.commands import succeeds
from tests.support.tiles import TileProgram

ERRORS = """async (code) => {
    const device = await (await navigator.gpu.requestAdapter()).requestDevice();
    const { messages } = await device.createShaderModule({ code }).getCompilationInfo();
    return messages.filter(({ type }) => type === "error").map(({ lineNum, message }) => `${lineNum}: ${message}`);
}"""

WITHOUT_PACKED_DOT = """async ({ url, x, w }) => {
    Object.defineProperty(navigator.gpu, "wgslLanguageFeatures", { value: new Set() });
    const op = await (await import(url)).load();
    const tensor = (values, shape) => ({ data: Int8Array.from(values), shape });
    const { y } = await op.run({ x: tensor(x, [1, 1, 64, 64]), w: tensor(w, [1, 64, 64]), x_scale: 1, w_scale: 1 });
    return [...y.data];
}"""


def awkward_shader():
    """Bounds from a reduction, constants that overflow, atomics, and arrays that are paged or shared."""
    p = TileProgram(32, i=128)
    stop = p.add(LaneReduce(p.value(kind=Kind.INT), "max", p.load(np.zeros(128, np.int8), p.i)))
    x = sum(p.load(np.zeros(128, np.float16), p.i) for _ in range(7))
    for constant in (apply("log", 0.0), apply("div", 1.0, 0.0), Const(float(np.finfo(np.float32).max))):
        p.store(x + constant, p.i)
    p.store(apply("exp", apply("where", apply("lt", p.i, stop), x, -np.inf) - x), p.i)
    p.store(stop // 0 + I32_MIN, dtype=np.int8)
    total = LaneReduce(p.value(), "sum", x)
    p.add(
        For(p.value(kind=Kind.INT), Const(0), stop, (), (total, Store(p.results[0], (stop,), total.result, TRUE, True)))
    )
    (source,) = Description(p.plan, Limits(binding_bytes=1024), {}).files.values()
    return source


def test_chromium_accepts_the_library_and_an_awkward_shader(browser, url_of, tmp_path):
    with browser.new_page() as page:
        page.goto(url_of(tmp_path))
        assert page.evaluate(ERRORS, "\n".join(function.source for function in functions().values())) == []
        assert page.evaluate(ERRORS, awkward_shader()) == []


def test_a_browser_without_packed_dot_products(browser, url_of, tmp_path):
    sizes = "B=1,H=1,T=64,E=64,N=64"
    succeeds("compile", "--op", "int8_lowrank", "--target", "wgsl", "--dim", sizes, "-o", tmp_path)
    assert any("dot4I8Packed" in path.read_text() for path in tmp_path.glob("*.wgsl"))
    x, w = (np.random.default_rng(0).integers(-128, 128, shape, np.int8) for shape in ((1, 1, 64, 64), (1, 64, 64)))
    with browser.new_page() as page:
        page.goto(url_of(tmp_path))
        given = {"url": url_of(tmp_path) + "int8_lowrank.js", "x": x.ravel().tolist(), "w": w.ravel().tolist()}
        y = page.evaluate(WITHOUT_PACKED_DOT, given)
    np.testing.assert_array_equal(y, dragonc.ops.int8_lowrank(x, w, 1.0, 1.0).ravel())
