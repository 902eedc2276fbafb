"""The ES module under Vite, in a Worker, in Node and before TypeScript."""

import json
import subprocess

import pytest

from tests.support.commands import succeeds

PACKAGES = ["vite@7", "typescript@5.9", "@webgpu/types@0.1"]
PROGRAM = """
op double(x: float[N]) -> (y: float[N]) { y[n] = 2 * x[n] }
op mixed(a: f32[N], h: f16[N], b: bf16[N], ids: i32[N]) -> (y: f32[N], z: bf16[N], n: i32[N]) {
    y[i] = a[i] + h[i]
    z[i] = b[i]
    n[i] = ids[i]
}
op advance(inout at: i32) -> () { at = at + 1 }
"""


def run(*command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """An npm project with the modules in `ops`, and none of the manifests or shaders."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "package.json").write_text(json.dumps({"private": True, "type": "module"}))
    run("npm", "install", "--no-package-lock", "--no-audit", "--no-fund", *PACKAGES, folder=folder)
    (folder / "ops.dragon").write_text(PROGRAM)
    succeeds("compile", folder / "ops.dragon", "--target", "wgsl", "-o", folder / "ops")
    for file in [*folder.glob("ops/*.json"), *folder.glob("ops/*.wgsl")]:
        file.unlink()
    return folder


DOUBLED = """import { load } from "./ops/double.js";
export const doubled = async (value) => {
    const { y } = await (await load()).run({ x: { data: Float32Array.of(value), shape: [1] } });
    return y.data[0];
};"""
WORKER = 'import { doubled } from "./doubled.js"; doubled(4).catch(String).then(postMessage);'
PAGE = """<script type="module">
import { doubled } from "./doubled.js";
const worker = new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
window.found = Promise.all([doubled(3), new Promise((resolve) => (worker.onmessage = ({ data }) => resolve(data)))]);
</script>"""


def test_a_vite_production_build_runs_an_op_in_the_page_and_in_a_worker(project, browser, url_of):
    for name, text in {"doubled.js": DOUBLED, "worker.js": WORKER, "index.html": PAGE}.items():
        (project / name).write_text(text)
    run("node_modules/.bin/vite", "build", "--base=./", folder=project)
    with browser.new_page() as page:
        page.goto(url_of(project / "dist"))
        assert page.evaluate("window.found") == [6, 8]


def test_node_imports_the_module_and_asks_for_a_device(project):
    code = 'import { load } from "./ops/double.js"; await load().catch((error) => console.log(error.message));'
    assert "pass a device to load()" in run("node", "--input-type=module", "-e", code, folder=project)


TYPED = """
import { DeviceTensor, load, loadSafetensors, record, upload } from "./ops/mixed.js";
import { load as loadAdvance } from "./ops/advance.js";
import type { HostTensor } from "./ops/dragonc-runtime.js";

const op = await load();
const [device, shape] = [op.device, [1]];
const host = <Data>(data: Data) => ({ data, shape });
const a = upload(device, host(new Float32Array(1)));
const h = upload(device, host(new Uint16Array(1)));
const b = upload(device, { data: new Uint16Array(1), shape, dtype: "bf16" });
const ids = upload(device, host(new Uint32Array(1)));
const fine = { a, h, b, ids };
const { y, z, n } = record(device, () => op.dispatch(fine)).replay();
op.dispatch({ a: y, h: host(new Uint16Array(1)), b: z, ids: n });
op.dispatch({ ...fine, a: { buffer: a.buffer, offset: 256, shape }, b: (await op.run(fine)).z });
op.dispatch({ ...fine, a: (await loadSafetensors(device, "weights")).tensors.a });
ids.write(3);
const loose: DeviceTensor = y;
const named: DeviceTensor<Float32Array> = a;
const plain: HostTensor<Float32Array> = await y.read();
for (const tensor of [loose, named, plain, upload(device, plain)]) op.dispatch({ ...fine, a: tensor });

// @ts-expect-error
op.dispatch({ ...fine, a: n });
// @ts-expect-error
op.dispatch({ ...fine, ids: named });
// @ts-expect-error
op.dispatch({ ...fine, h: z });
// @ts-expect-error
op.dispatch({ ...fine, b: upload(device, host(new Uint16Array(1))) });
// @ts-expect-error
a.write(new Int32Array(1));

const advance = await loadAdvance();
advance.dispatch({ at: n });
// @ts-expect-error
advance.dispatch({ at: 1 });
// @ts-expect-error
await advance.run({ at: host(new Uint32Array(1)) });
"""
WITH_HALVES = """
op.dispatch({ ...fine, h: host(new Float16Array(1)) });
op.dispatch({ ...fine, h: upload(device, host(new Float16Array(1))) });
// @ts-expect-error
op.dispatch({ ...fine, b: host(new Float16Array(1)) });
"""


@pytest.mark.parametrize(
    ("library", "code"), [("es2022", TYPED), ("esnext", TYPED + WITH_HALVES)], ids=["es2022", "esnext"]
)
def test_the_types_take_what_the_runtime_takes(project, library, code):
    (project / "typed.ts").write_text(code)
    options = ["--strict", "--noEmit", "--skipDefaultLibCheck", "--module", "nodenext", "--types", "@webgpu/types"]
    run("node_modules/.bin/tsc", *options, "--target", library, "typed.ts", folder=project)
