import json

import pytest

from tests.support.commands import succeeds
from tests.support.formulas import EXAMPLES

SEQUENCES = ["--dim", "B=4,H=16,T=8192,N=128,D=128", "--dtype", "bf16"]


@pytest.mark.parametrize("target", ["triton", "wgsl"])
def test_counts_the_work_of_a_fused_product(target):
    options = ["--op", "relu_lowrank", "--target", target, "--dim", "B=2,H=4,T=512,E=256,N=1024", "--shared", "x"]
    report = json.loads(succeeds("explain", *options, "--json"))
    (kernel,) = report["kernels"]
    assert report["scratch_bytes"] == 0
    assert kernel["matrix_operations"] == 2 * (2 * 4 * 512 * 256 * 1024)
    assert kernel["bytes"] >= 4 * (2 * 4 * 512 * 1024)
    assert {place["file"] for place in kernel["lines"]} == {"standard_ops.dragon"}


def test_grad_describes_the_vjp_op(program):
    report = json.loads(succeeds("explain", program, "--op", "scaled", "--dim", "B=4,H=2,N=64", "--grad", "--json"))
    assert {"grad_x", "grad_w", "grad_bias"} <= {name for kernel in report["kernels"] for name in kernel["writes"]}


def test_shows_specialised_warps_where_a_call_gets_them_and_a_module_does_not():
    attention = [EXAMPLES / "benchmarks/dense.dragon", "--op", "gqa", "--dim", "B=2,H=32,G=8,T=8192,N=128"]
    attention += ["--dtype", "bf16"]
    for arch, expected in (("sm_90", True), ("sm_80", False)):
        kernels = json.loads(succeeds("explain", *attention, "--arch", arch, "--json"))["kernels"]
        assert any(kernel["specialised_warps"] for kernel in kernels) is expected
    assert "one loads" in succeeds("explain", *attention)
    assert "gluon" not in succeeds("compile", *attention)


def test_shows_the_form_of_a_scan():
    text = succeeds("explain", EXAMPLES / "gated_linear_attention.dragon", *SEQUENCES)
    assert "chunk" in text
    assert "gated_linear_attention.dragon:" in text


def test_shows_a_quadratic_form_though_no_scan_remains():
    options = ["--op", "recurrent_attention", "--dim", "B=8,H=4,T=512,N=8192,D=256", "--dtype", "bf16", "--json"]
    assert [scan["form"] for scan in json.loads(succeeds("explain", *options))["scans"]] == ["quadratic"]


def test_says_why_a_scan_stayed_sequential():
    report = json.loads(succeeds("explain", EXAMPLES / "gru.dragon", "--dim", "B=4,T=100,E=32,N=32", "--json"))
    (form,) = {form for kernel in report["kernels"] for form in kernel["scans"]}
    assert "sequential" in form
    assert "not linear" in form
