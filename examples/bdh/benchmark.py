"""Trains the compiled model and the PyTorch one under torch.compile, from the same weights on the same batches."""

import gc
import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from statistics import fmean, median
from typing import Annotated

import console
import torch
import training
from model import BDH
from reference import FastReference
from typer import Option
from weights import Weights

# The first steps compile kernels and fill the allocator's pools.
_WARM_UP = 3
_LOSS_WINDOWS = 6
_KERNELS_SHOWN = 40


class Contender(StrEnum):
    dragonc = "dragonc"
    pytorch = "pytorch"


@dataclass(frozen=True)
class Result:
    first_step_seconds: float
    step_ms: float
    peak_gib: float | None
    losses: list[float]


def benchmark(
    steps: Annotated[int, Option(min=_WARM_UP + 1, help="300 is enough to compare the loss curves.")] = 20,
    only: Contender | None = None,
    profile: Annotated[bool, Option(help="Also print the time of each kernel in one step.")] = False,
    int8: Annotated[bool, Option(help="Run dragonc's projections in int8.")] = False,
    output: Annotated[Path | None, Option(help="A directory for bdh.json and bdh.png.")] = None,
    tune: Annotated[bool, Option(help="Choose dragonc's kernels by timing them on this GPU.")] = False,
) -> None:
    """Compare step time, peak memory and loss."""
    device = training.default_device()
    preset = training.preset_for(device)
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    setup = f"{machine}, torch {version('torch')}, Triton {version('triton')}, {preset}"
    print(setup)
    results = {}
    for contender in [only] if only else Contender:
        results[contender.value] = result = _measure(
            _stepper(contender, preset, device, int8, tune), steps, device, profile
        )
        memory = "" if result.peak_gib is None else f", peak {result.peak_gib:.2f} GiB"
        print(f"{contender}: {result.step_ms:.1f} ms a step{memory}, first step {result.first_step_seconds:.1f} s")
        print(f"  mean loss by part of the run: {_window_means(result.losses)}", flush=True)
    if not only:
        _compare(results["dragonc"], results["pytorch"])
    if output:
        output.mkdir(parents=True, exist_ok=True)
        report = {"setup": setup, **{name: asdict(result) for name, result in results.items()}}
        (output / "bdh.json").write_text(json.dumps(report))
        training.plot_losses({name: result.losses for name, result in results.items()}, output / "bdh.png")


def _stepper(
    contender: Contender, preset: training.Preset, device: torch.device, int8: bool, tune: bool
) -> Callable[[int], float]:
    torch.manual_seed(0)
    model: Weights
    if contender is Contender.dragonc:
        model = BDH(preset.config, int8, tune=tune).to(device)
    else:
        with training.mixed_precision(device):
            model = FastReference(Weights(preset.config).to(device), preset.length)
    forward = model if contender is Contender.dragonc else torch.compile(model)
    optimizer, text = training.make_optimizer(model, preset.rate), training.read_text(None)

    def step(number: int) -> float:
        rows = training.draw_batch(text, preset.batch, preset.length, 0, number).to(device)
        return training.train_step(forward, optimizer, rows).item()  # Reading the loss waits for the whole step.

    return step


def _measure(step: Callable[[int], float], steps: int, device: torch.device, profile: bool) -> Result:
    on_gpu, losses, seconds = device.type == "cuda", [], []
    for number in range(steps):
        if on_gpu and number == _WARM_UP:
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        losses.append(step(number))
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None
    if profile:
        _print_kernels(lambda: step(steps), on_gpu)
    return Result(seconds[0], median(seconds[_WARM_UP:]) * 1e3, peak, losses)


def _print_kernels(step: Callable[[], float], on_gpu: bool) -> None:
    activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profiler:
        step()
    rows = [
        ((event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e3, event.count, event.key)
        for event in profiler.key_averages()
    ]
    print(f"{'total ms':>10} {'calls':>6} {'ms each':>9}  kernel ({sum(row[0] for row in rows):.1f} ms in all)")
    for total, calls, name in sorted((row for row in rows if row[0]), reverse=True)[:_KERNELS_SHOWN]:
        print(f"{total:10.3f} {calls:6} {total / calls:9.3f}  {name[:90]}")


def _window_means(losses: list[float]) -> str:
    width = -(-len(losses) // _LOSS_WINDOWS)
    return " ".join(f"{fmean(losses[start : start + width]):.3f}" for start in range(0, len(losses), width))


def _compare(ours: Result, theirs: Result) -> None:
    gap = fmean(abs(a - b) / b for a, b in zip(ours.losses, theirs.losses, strict=True))
    memory = f" with {ours.peak_gib / theirs.peak_gib:.0%} of the memory" if ours.peak_gib and theirs.peak_gib else ""
    print(f"dragonc runs at {theirs.step_ms / ours.step_ms:.2f}x{memory}; the losses differ by {gap:.1%} on average")


if __name__ == "__main__":
    console.run(benchmark)
