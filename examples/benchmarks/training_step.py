"""The BDH row: runs that example's own benchmark, and brings its figures into the shape of the other rows."""

import json
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from examples.benchmarks.measure import Measurement
from examples.benchmarks.report import Result
from examples.benchmarks.rows import OURS, TRAINING

NAME = "bdh"
_SCRIPT = Path(__file__).parents[1] / "bdh" / "benchmark.py"
_TARGET = 1.45
# The two models draw different dropout masks, so their losses only agree on average.
_LOSS_TOLERANCE = 0.05


def _train(contender: str, *options: str) -> tuple[Measurement, float | None]:
    """The figures and the mean loss."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(_SCRIPT), "--only", contender, "--output", folder, *options]
        if status := subprocess.run(command).returncode:
            return Measurement(failure=f"{_SCRIPT.name} ended with status {status}"), None
        run = json.loads(Path(folder, "bdh.json").read_text())[contender]
    return Measurement(run["step_ms"], (run["peak_gib"] or 0) * 1024, error=0.0), fmean(run["losses"])


def measure_training_step(with_peer: bool, kernels: bool, tune: bool = False) -> Result:
    """Its peak memory includes the weights and the optimiser, and its error is that of the mean loss."""
    ours, loss = _train("dragonc", *["--profile"] * kernels, *["--tune"] * tune)
    measured = {OURS: ours}
    if with_peer:
        measured["PyTorch, compiled"], expected = _train("pytorch")
        if loss is not None and expected is not None:
            ours.error = abs(loss - expected) / expected
            if not ours.error <= _LOSS_TOLERANCE:
                ours.failure = f"wrong result: a mean loss of {loss:.3f}, against {expected:.3f}"
    about: Result = {"row": f"{NAME} training step", "group": "main", "pass": TRAINING, "sizes": {}, "neighbour": None}
    return about | {"target": _TARGET, "contenders": {name: asdict(found) for name, found in measured.items()}}
