"""Trains BDH on the bytes of a text file. Under torchrun it splits each batch among the processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, TypeVar

import checkpoint
import console
import numpy as np
import torch
import torch.distributed as distributed
import training
from model import BDH
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from typer import Argument, BadParameter, Option
from weights import Config

T = TypeVar("T", Config, "Settings")
Size = Annotated[int | None, Option(min=1, help="Default: what suits this machine, or the checkpoint's.")]


@dataclass(frozen=True)
class Settings:
    """Kept in the checkpoint, so that a resumed run goes on as it began."""

    batch: int
    length: int
    rate: float
    seed: int = 0
    int8: bool = False
    text: str | None = None


def train(
    text: Annotated[Path | None, Argument(help="Default: the language reference that ships with Python.")] = None,
    output: Annotated[Path, Option(help="The checkpoint. If it exists, training resumes.")] = Path("bdh.safetensors"),
    init: Annotated[Path | None, Option(help="Start a new run from these weights.")] = None,
    steps: Annotated[int, Option(min=1, help="Stop after this many, counting earlier runs.")] = 300,
    save_every: Annotated[int, Option(min=1)] = 100,
    int8: Annotated[bool | None, Option(help="Run the projections in int8.")] = None,
    target: Annotated[str | None, Option(help="interp, triton or wgsl. Default: triton on a GPU, or interp.")] = None,
    layers: Size = None,
    width: Size = None,
    heads: Size = None,
    neurons: Size = None,
    batch: Size = None,
    length: Size = None,
    dropout: Annotated[float | None, Option(min=0, max=0.99)] = None,
    rate: Annotated[float | None, Option(min=0, help="AdamW's learning rate.")] = None,
    seed: Annotated[int | None, Option(min=0)] = None,
    tune: Annotated[bool, Option(help="Choose dragonc's kernels by timing them on this GPU.")] = False,
) -> None:
    """Train BDH, and write a checkpoint with a plot of the loss beside it."""
    device = training.default_device(int(os.environ.get("LOCAL_RANK", 0)))
    preset, earlier = training.preset_for(device), _earlier_run(output, init)
    config = earlier.config if earlier else preset.config
    config = _with(config, layers=layers, width=width, heads=heads, neurons=neurons, dropout=dropout)
    settings = Settings(preset.batch, preset.length, preset.rate)
    if earlier and not init:
        settings = Settings(**earlier.settings)
    path = str(text.resolve()) if text else None
    settings = _with(settings, batch=batch, length=length, rate=rate, seed=seed, int8=int8, text=path)
    if config.neurons % 2:
        raise BadParameter("neurons are turned in pairs, so their number must be even", param_hint="--neurons")

    torch.manual_seed(settings.seed)
    model = BDH(config, settings.int8, target, tune).to(device)
    optimizer, losses = training.make_optimizer(model, settings.rate), []
    if earlier and init:
        earlier.load_weights(model)
    elif earlier:
        losses = earlier.resume(model, optimizer)
    output.parent.mkdir(parents=True, exist_ok=True)
    with _processes(device) as rank, _progress_bar(hidden=rank > 0) as progress:
        task = progress.add_task("training", total=steps, completed=len(losses), loss="")
        for loss in _steps(model, optimizer, settings, range(len(losses), steps)):
            losses.append(loss)
            progress.update(task, advance=1, loss=f"loss {loss:.3f}")
            if rank == 0 and (len(losses) % save_every == 0 or len(losses) == steps):
                checkpoint.write(output, model, optimizer, losses, asdict(settings))
                training.plot_losses({"int8" if settings.int8 else "float": losses}, output.with_suffix(".png"))
    if rank == 0:
        print(f"{output} holds step {len(losses)}, at a loss of {losses[-1]:.3f}. Raise --steps to go on.")


def _earlier_run(output: Path, init: Path | None) -> checkpoint.Checkpoint | None:
    if output.suffix != ".safetensors":
        raise BadParameter("the name must end in .safetensors", param_hint="--output")
    if not output.exists():
        return checkpoint.read(init) if init else None
    if init:
        raise BadParameter(f"{output} exists; leave out --init to resume it, or choose another", param_hint="--output")
    found = checkpoint.read(output)
    if not found.resumable:
        raise BadParameter(f"{output} holds no run to resume; start from it with --init", param_hint="--output")
    return found


def _with(defaults: T, **options: object) -> T:
    return replace(defaults, **{name: value for name, value in options.items() if value is not None})


def _steps(model: BDH, optimizer: torch.optim.Optimizer, settings: Settings, steps: range) -> Iterator[float]:
    """Trains, and yields each step's loss over the whole batch."""
    text = training.read_text(Path(settings.text) if settings.text else None)
    if len(text) <= settings.length:
        raise BadParameter(f"the text has only {len(text)} bytes, and must be longer than this", param_hint="--length")
    parallel = distributed.is_initialized()
    rank, count = (distributed.get_rank(), distributed.get_world_size()) if parallel else (0, 1)
    if settings.batch % count:
        raise BadParameter(f"{settings.batch} rows do not split among {count} processes", param_hint="--batch")
    forward = torch.nn.parallel.DistributedDataParallel(model) if parallel else model
    for step in steps:
        torch.manual_seed(int(np.random.SeedSequence([settings.seed, step, rank]).generate_state(1)[0]))  # For dropout.
        rows = training.draw_batch(text, settings.batch, settings.length, settings.seed, step)[rank::count]
        loss = training.train_step(forward, optimizer, rows.to(model.encoder.device))
        if parallel:
            distributed.all_reduce(loss)
        yield loss.item() / count


@contextmanager
def _processes(device: torch.device) -> Iterator[int]:
    """Joins torchrun's process group, if there is one, and gives this process's rank."""
    if "RANK" not in os.environ:
        yield 0
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield distributed.get_rank()
    finally:
        distributed.destroy_process_group()


def _progress_bar(hidden: bool) -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[loss]}"))
    return Progress(*columns, disable=hidden)


if __name__ == "__main__":
    console.run(train)
