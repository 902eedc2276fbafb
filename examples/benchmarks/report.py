"""The results as lines of text and as a chart. `python -m examples.benchmarks.report results.json` redraws both."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.torch_version import TorchVersion

from examples.benchmarks.rows import FORWARD, OURS, TRAINING

Result = dict[str, Any]
_WALL, _DEVICE = "milliseconds", "device_milliseconds"


def _valid_time(measurement: Result, clock: str = _WALL) -> float | None:
    return None if measurement["failure"] else measurement[clock]


def fastest_peer(result: Result, clock: str = _WALL) -> tuple[float, str] | None:
    times = {name: _valid_time(found, clock) for name, found in result["contenders"].items() if name != OURS}
    return min(((time, name) for name, time in times.items() if time), default=None)


def speedup(result: Result, clock: str = _WALL) -> float | None:
    ours, peer = _valid_time(result["contenders"][OURS], clock), fastest_peer(result, clock)
    return peer[0] / ours if ours and peer else None


def cost_beside_neighbour(result: Result, results: list[Result]) -> float | None:
    """The time per unit of work of a ragged row, over that of the row with round sizes."""
    for other in results:
        if (other["row"], other["pass"]) == (result["neighbour"], result["pass"]):
            ragged, regular = (_valid_time(entry["contenders"][OURS]) for entry in (result, other))
            return ragged / result["work"] / (regular / other["work"]) if ragged and regular else None
    return None


def _beside(ours: Result, peer: Result) -> str:
    """It is given for a wrong peer too, whose time is still of interest."""
    errors = ", ".join(f"{name} {ours['errors'][name] / error:.2f}x" for name, error in peer["errors"].items() if error)
    speed, memory = peer["milliseconds"] / ours["milliseconds"], ours["peak_mib"] / peer["peak_mib"]
    return f"{OURS} has {speed:.2f}x its speed, {memory:.2f}x its memory, and of its errors: {errors}"


def details(result: Result) -> Iterator[str]:
    yield f"{result['row']} {result['pass']}  " + " ".join(f"{name}{size}" for name, size in result["sizes"].items())
    for name, found in result["contenders"].items():
        figures = "{milliseconds:8.4f} ms {peak_mib:6.0f} MiB  error {error:.1e}  "
        timed = figures.format(**found) if found["milliseconds"] else ""
        timed += f"device {found['device_milliseconds']:.4f} ms  " if found["device_milliseconds"] else ""
        timed += f"first call {found['first_call_seconds']:.1f} s  " if found["first_call_seconds"] else ""
        yield f"  {name:36}{timed}{'FAILED: ' + found['failure'] if found['failure'] else ''}".rstrip()
        if len(errors := found.get("errors", {})) > 1:
            yield "      errors: " + ", ".join(f"{part} {error:.2e}" for part, error in errors.items())
        ours = result["contenders"][OURS]
        if name.startswith("fla") and errors and found["peak_mib"] and ours["peak_mib"]:
            yield f"      {_beside(ours, found)}"
        yield from (f"      {milliseconds:8.4f} ms  {kernel[:70]}" for kernel, milliseconds in found["kernels"])


def summary(results: list[Result]) -> Iterator[str]:
    for result in results:
        ours, peer, gain = result["contenders"][OURS], fastest_peer(result), speedup(result)
        parts = ["FAILED" if ours["failure"] else "{milliseconds:8.4f} ms {peak_mib:5.0f} MiB".format(**ours)]
        if gain and peer:
            parts.append(f"{gain:.2f}x {peer[1]} ({peer[0]:.4f} ms)")
        if gain and peer and result["target"]:
            target, met = f"target {result['target']:.2f}x", gain >= result["target"]
            if result.get("in_no_more_memory"):
                most = result["contenders"][peer[1]]["peak_mib"]
                target, met = f"{target} within {most:.0f} MiB", met and ours["peak_mib"] <= most
            parts.append(f"{target} {'met' if met else 'MISSED'}")
        if cost := cost_beside_neighbour(result, results):
            parts.append(f"{cost:.2f}x the time per unit of work")
        parts += [f"{name} failed" for name, found in result["contenders"].items() if found["failure"] and name != OURS]
        yield f"{result['row']:33}{result['pass']:8}" + ", ".join(parts)


def draw_chart(run: Result, path: Path) -> None:
    """Speed-ups in device time, which does not vary with the host. It draws nothing if no row has a peer."""
    from matplotlib.figure import Figure

    shown = [(result, gain) for result in run["results"] if (gain := speedup(result, _DEVICE))]
    shown = [entry for entry in shown if entry[0]["group"] == "main"] or shown
    if not shown:
        return
    figure = Figure(figsize=(9, 1.4 + 0.3 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for which, label, colour in ((FORWARD, "forward", "#4c78a8"), (TRAINING, "forward and backward", "#f58518")):
        bars = [(place, result, gain) for place, (result, gain) in enumerate(shown) if result["pass"] == which]
        drawn = axes.barh([bar[0] for bar in bars], [bar[2] for bar in bars], color=colour, label=label, zorder=2)
        texts = [f"{gain:.2f}x {peer[1]}" for _, result, gain in bars if (peer := fastest_peer(result, _DEVICE))]
        axes.bar_label(drawn, texts, padding=4, fontsize=8, bbox={"facecolor": "white", "linewidth": 0, "pad": 1})
    axes.axvline(1, color="grey", linewidth=1, zorder=1)
    axes.set_yticks(range(len(shown)), [result["row"] for result, _ in shown])
    axes.set(
        xlabel="speed-up over the fastest peer, in device time", xlim=(0, 1.6 * max(1, *(gain for _, gain in shown)))
    )
    axes.set_title("dragonc on {device}, bf16, torch {torch}, Triton {triton}".format(**run["machine"]), fontsize=10)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=130)


def publish(path: Path) -> None:
    run = json.loads(path.read_text())
    print("\n".join(summary(run["results"])), flush=True)
    trained = {name for result in run["results"] if result["pass"] == TRAINING for name in result["contenders"]}
    if any(name.startswith("fla") for name in trained) and TorchVersion(run["machine"]["triton"]) < "3.7.1":
        print("fla refuses its gated backward pass on Hopper with this Triton. That check was lifted.", flush=True)
    draw_chart(run, path.with_suffix(".png"))


if __name__ == "__main__":
    publish(Path(sys.argv[1]))
