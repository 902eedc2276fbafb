"""Trains the model on each library's kernels, from the same weights on the same batches: python -m examples.deltanet"""

import sys
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean, median
from typing import Annotated, Literal, NamedTuple

import torch
import typer

from dragonc import DragonError

from . import kernels
from .model import Config, DeltaNet
from .text import Batch, batches, read_documents

_LIBRARIES = {"dragonc": kernels.of_dragonc, "fla": kernels.of_fla}
# The first steps compile kernels and fill the allocator's pools.
_WARM_UP = 3
_RISING_STEPS = 20
_LOSS_WINDOWS = 8


class Run(NamedTuple):
    losses: list[float]
    step_ms: float


def train(model: DeltaNet, data: Sequence[Batch], rate: float) -> Run:
    """On a GPU it uses bf16 autocast."""
    device = model.gain.device
    optimiser = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1 / _RISING_STEPS, total_iters=_RISING_STEPS)
    losses, seconds = [], []
    for batch in data:
        start = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = model(*(tensor.to(device) for tensor in batch))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        losses.append(loss.item())  # Reading the loss waits for the whole step.
        seconds.append(time.perf_counter() - start)
    return Run(losses, 1e3 * median(seconds[_WARM_UP:]))


def compare(
    files: Annotated[list[Path] | None, typer.Argument(help="UTF-8 text. Default: Python's standard library.")] = None,
    steps: Annotated[int, typer.Option(min=_WARM_UP + 1)] = 200,
    only: Literal["dragonc", "fla"] | None = None,
    sequences: Annotated[int, typer.Option(min=1)] = 4,
    length: Annotated[int, typer.Option(min=1)] = 4096,
    layers: Annotated[int, typer.Option(min=1)] = Config.layers,
    rate: float = 3e-4,
) -> None:
    """Compare the time of a step, the peak memory and the loss curves."""
    if not torch.cuda.is_available():
        sys.exit("error: this needs a CUDA device, and torch finds none")
    if not (documents := read_documents(files or ())):
        sys.exit("error: the text has no document of two bytes or more")
    data, runs = list(islice(batches(documents, sequences, length), steps)), {}
    for name in [only] if only else _LIBRARIES:
        torch.manual_seed(0)
        torch.cuda.reset_peak_memory_stats()
        with torch.device("cuda"):
            model = DeltaNet(Config(layers), _LIBRARIES[name]())
        run = runs[name] = train(model, data, rate)
        millions, window = sum(weight.numel() for weight in model.parameters()) / 1e6, -(-steps // _LOSS_WINDOWS)
        del model
        print(f"{name}: {millions:.0f}M parameters, {run.step_ms:.1f} ms a step", end=", ")
        print(f"peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
        means = (fmean(run.losses[first : first + window]) for first in range(0, steps, window))
        print("  mean loss by part of the run:", *(f"{mean:.3f}" for mean in means), flush=True)
    if not only:
        ours, theirs = runs.values()
        gap = fmean(abs(a - b) / b for a, b in zip(ours.losses, theirs.losses, strict=True))
        print(f"dragonc runs at {theirs.step_ms / ours.step_ms:.2f}x; the losses differ by {gap:.1%} on average")


if __name__ == "__main__":
    try:
        typer.run(compare)
    except (DragonError, OSError, UnicodeDecodeError) as error:
        sys.exit(f"error: {error}")
