import subprocess
import sys

SCRIPT = """
import numpy as np
import dragonc

double = dragonc.parse("op double(x: float[N]) -> (y: float[N]) { y[n] = 2 * x[n] }")["double"]
for target in ("wgsl", "triton", "wgsl"):
    print(double.compile(target)(np.float32([1, 2])).tolist())
"""


def test_triton_can_be_imported_after_wgsl_has_run():
    """Triton and Mesa each bring an LLVM, and only a fresh process shows whether they clash."""
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).splitlines() == ["[2.0, 4.0]"] * 3
