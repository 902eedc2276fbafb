import shutil
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from tests.support.commands import succeeds

FLAGS = ["--enable-unsafe-webgpu", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *message):
        pass


@pytest.fixture(scope="package")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "the browser tests need Chromium on PATH: apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture(scope="package")
def url_of(tmp_path_factory):
    """The address at which a temporary folder is served."""
    root = tmp_path_factory.getbasetemp()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=root)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield lambda folder: f"http://127.0.0.1:{server.server_port}/{folder.relative_to(root).as_posix()}/"
        server.shutdown()


@pytest.fixture(scope="module")
def page(browser, url_of, tmp_path_factory):
    page = browser.new_page()
    page.goto(url_of(tmp_path_factory.mktemp("blank")))
    yield page
    page.close()


SCRIPT = """async ([folder, names]) => {
    const runtime = await import(`${folder}dragonc-runtime.js`);
    const { DragonError, defaultDevice, loadSafetensors, record, upload } = runtime;
    const device = await (await navigator.gpu.requestAdapter()).requestDevice();
    const load = async (name, on) => (await import(`${folder}${name}.js`)).load(on);
    const ops = {};
    for (const name of names) ops[name] = await load(name, device);
    const f32 = (values, ...shape) => ({ data: Float32Array.from(values), shape });
    const i32 = (values, ...shape) => ({ data: Int32Array.from(values), shape });
    const values = async (tensor) => [...(tensor.read ? await tensor.read() : tensor).data];
    const fault = async (work) => {
        try { await work(); } catch (error) { return error instanceof DragonError ? error.message : `${error}!`; }
    };
    const lowerLimits = (changes) => {
        const limits = {};
        for (const name in device.limits) limits[name] = changes[name] ?? device.limits[name];
        Object.defineProperty(device, "limits", { value: limits });
    };
    try { return await (async () => { BODY })(); } finally { device.destroy(); }
}"""


@pytest.fixture
def script(page, url_of, tmp_path):
    """Compiles a program, and runs JavaScript that has its `ops` on a `device` with WebGPU's default limits."""

    def run(source, body, *options):
        (tmp_path / "ops.dragon").write_text(source)
        succeeds("compile", tmp_path / "ops.dragon", "--target", "wgsl", "-o", tmp_path, *options)
        names = [manifest.stem for manifest in tmp_path.glob("*.json")]
        return page.evaluate(SCRIPT.replace("BODY", body), [url_of(tmp_path), names])

    return run
