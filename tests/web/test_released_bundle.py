"""A bundle that version 0.1.0 wrote, with today's runtime beside it."""

import json
import shutil

import numpy as np

import dragonc
from dragonc.cli.web import runtime_files
from tests.support.commands import succeeds
from tests.support.formulas import REPOSITORY

RELEASED = REPOSITORY / "tests" / "compatibility" / "released"
RUN = """async ({ url, args }) => {
    const op = await (await import(url)).load();
    for (const tensor of Object.values(args)) tensor.data = Float32Array.from(tensor.data);
    const results = [await op.run({ x: args.x, w: args.w }), await op.gradient.run(args)];
    return results.flatMap(Object.values).map(({ data }) => [...data]);
}"""


def test_a_version_1_bundle_runs(browser, url_of, tmp_path):
    shutil.copytree(RELEASED / "bundle", tmp_path, dirs_exist_ok=True)
    (tmp_path / "dragonc-runtime.js").write_text(runtime_files()["dragonc-runtime.js"])
    op, url = dragonc.load(RELEASED / "model.dragon")["plain"], url_of(tmp_path) + "plain.js"
    shapes = {"x": (3, 1, 2), "w": (2, 2), "d_y": (3, 2), "d_top": (3,)}
    given = {name: np.float32(np.random.default_rng(shape).normal(size=shape)) for name, shape in shapes.items()}
    args = {name: {"data": array.ravel().tolist(), "shape": list(array.shape)} for name, array in given.items()}
    with browser.new_page() as page:
        page.goto(url_of(tmp_path))
        found = page.evaluate(RUN, {"url": url, "args": args})
    for result, expected in zip(found, [*op(given["x"], given["w"]), op.vjp("bias")(**given)], strict=True):
        np.testing.assert_allclose(result, expected.ravel(), rtol=1e-4, atol=1e-5)


def test_what_version_1_could_say_is_still_written_in_it(tmp_path):
    options = ["--op", "plain", "--target", "wgsl", "--grad", "--wrt", "bias", "--dim", "E=2,H=2"]
    succeeds("compile", RELEASED / "model.dragon", *options, "-o", tmp_path)
    new, old = (json.loads((folder / "plain.json").read_text()) for folder in (tmp_path, RELEASED / "bundle"))
    assert (new["format"], new["version"]) == (old["format"], 1)
    for part in ("forward", "gradient"):
        assert new[part].keys() >= old[part].keys()
        for key in ("parameters", "results", "sizes", "requirements"):
            assert new[part][key] == old[part][key]
