"""The parts of a training run: text, batches, the optimiser and one step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor
from weights import Config

WEIGHT_DECAY = 0.1


@dataclass(frozen=True)
class Preset:
    config: Config
    batch: int
    length: int
    rate: float = 1e-3


PAPER = Preset(Config(), batch=32, length=512)
# The paper's sizes need a card like the H100. Without a GPU the layer runs on the interpreter.
SMALL_GPU = Preset(Config(neurons=2048), batch=16, length=256)
CPU = Preset(Config(layers=2, width=32, heads=2, neurons=32), batch=8, length=16, rate=1e-2)
_PAPER_BYTES = 22 * 2**30


def preset_for(device: torch.device) -> Preset:
    if device.type != "cuda":
        return CPU
    return PAPER if torch.cuda.get_device_properties(device).total_memory >= _PAPER_BYTES else SMALL_GPU


def default_device(index: int = 0) -> torch.device:
    return torch.device("cuda", index) if torch.cuda.is_available() else torch.device("cpu")


def read_text(path: Path | None) -> np.ndarray:
    """The file's bytes, or those of the language reference that ships with Python."""
    data = path.read_bytes() if path else "\n".join(dict.fromkeys(topics.values())).encode()
    return np.frombuffer(data, np.uint8)


def draw_batch(text: np.ndarray, batch: int, length: int, seed: int, step: int) -> Tensor:
    """[batch, length + 1] bytes. They depend on just the seed and the step, so a resumed run sees the same."""
    starts = np.random.default_rng([seed, step]).integers(len(text) - length, size=batch)
    return torch.from_numpy(text[starts[:, None] + np.arange(length + 1)]).long()


def make_optimizer(model: torch.nn.Module, rate: float) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), lr=rate, weight_decay=WEIGHT_DECAY, fused=True)


def mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def train_step(model: Callable[[Tensor], Tensor], optimizer: torch.optim.Optimizer, rows: Tensor) -> Tensor:
    """The loss, in nats per byte."""
    with mixed_precision(rows.device):
        loss = torch.nn.functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def plot_losses(curves: Mapping[str, Sequence[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, losses in curves.items():
        axes.plot(range(1, len(losses) + 1), losses, label=label, linewidth=1)
    axes.set(xlabel="step", ylabel="loss (nats per byte)", title="BDH training")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=150)
