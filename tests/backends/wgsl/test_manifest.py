import json
import re
import subprocess
import sys

import pytest

from dragonc.backends.wgsl import WEBGPU, emit_bundle
from dragonc.backends.wgsl.emit.manifest import evaluate_size
from dragonc.driver import pipeline
from dragonc.driver.source import Source
from dragonc.driver.variant import Variant
from dragonc.frontend import parse_definitions, standard_definitions


def planned(source, **fixed):
    variant = Variant(fixed=fixed)
    return pipeline.plan(source, variant, WEBGPU), variant.signature(source.signature)


def standard(name):
    return Source.of(standard_definitions()[name])


def test_the_manifest_describes_both_programs_with_open_sizes():
    source = standard("relu_lowrank")
    files = emit_bundle(*planned(source, E=8), planned(source.vjp(["w"]), E=8))
    manifest = json.loads(files.pop("relu_lowrank.json"))
    module = files.pop("relu_lowrank.js")
    assert all(json.dumps(shader) in module for shader in files.values())
    forward, gradient = manifest["forward"], manifest["gradient"]
    assert (manifest["format"], manifest["version"]) == ("dragonc-wgsl", 1)
    assert sorted(files) == sorted(kernel["file"] for kernel in forward["kernels"] + gradient["kernels"])
    x, *_, mask = forward["parameters"]
    assert (x["shape"], x["broadcast"][0]["axis"], mask["default"]) == (["B", "H", "T", 8], 1, 1.0)
    assert [result["name"] for result in gradient["results"]] == ["grad_w"]
    for rows, padded in ((3, 112), (0, 16)):
        sizes = dict.fromkeys(forward["sizes"], 1) | {"T": rows, "N": 9}
        assert evaluate_size(forward["buffers"]["y"]["bytes"], sizes) == padded


def test_an_infinite_default_is_valid_json_and_names_stay_clear_of_wgsl():
    text = """op loop(select: f32[N], uniforms: f32 = inf) -> (exchange: f32[N]) {
        exchange[let] = minimum(select[let], uniforms)
    }"""
    files = emit_bundle(*planned(Source.of(parse_definitions(text)["loop"])))
    manifest = json.loads(files.pop("loop.json"), parse_constant=pytest.fail)
    assert manifest["forward"]["parameters"][1]["default"] == "inf"
    (shader,) = (text for name, text in files.items() if name.endswith(".wgsl"))
    assert not {"select", "uniforms", "exchange"} & set(re.findall(r"var<storage.*> (\w+):", shader))


@pytest.mark.parametrize(
    ("name", "instruction"),
    [("relu_lowrank", "array<vec4f>"), ("packed_lowrank", "dot4I8Packed"), ("packed_decoder_tail", "dot4I8Packed")],
)
def test_large_products_are_register_tiles_within_the_default_limits(name, instruction):
    plan, signature = planned(standard(name), B=2, H=4, T=512, E=256, N=8192)
    shader = next(text for text in emit_bundle(plan, signature).values() if "matrix product" in text)
    assert instruction in shader
    assert "pack_bytes" not in shader
    assert int(re.search(r"(\d+) sums to a thread", shader)[1]) >= 32
    assert int(re.search(r"var<workgroup> exchange: array<vec4\w, (\d+)>", shader)[1]) * 16 <= 16384
    assert int(re.search(r"@workgroup_size\((\d+)\)", shader)[1]) <= 256


def test_a_gated_layer_of_4_bit_weights_copies_nothing_and_has_no_barrier_in_a_loop():
    weights = "{0}: u4[F, packed E], {0}_scale: f32[F, E // 32], {0}_bias: f32[F, E // 32]"
    product = "sum[e](normal[e] * ({0}[f, e] * {0}_scale[f, e // 32] + {0}_bias[f, e // 32]))"
    text = f"""op f(x: f32[E], gain: f32[E], {weights.format("a")}, {weights.format("b")}) -> (y: f32[F]) {{
        normal[e] = x[e] * gain[e] * rsqrt(mean[i](x[i] ** 2))
        y[f] = relu({product.format("a")}) * {product.format("b")}
    }}"""
    files = emit_bundle(*planned(Source.of(parse_definitions(text)["f"]), E=1536, F=1536))
    assert "copy" not in [step["op"] for step in json.loads(files["f.json"])["forward"]["steps"]]
    assert "        workgroupBarrier" not in files["f.js"]


def test_emitting_imports_no_gpu_library():
    code = (
        "import sys, dragonc.backends.wgsl; sys.exit(any(name in sys.modules for name in ('wgpu', 'torch', 'numpy')))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
