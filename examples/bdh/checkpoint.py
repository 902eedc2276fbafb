"""Checkpoints: one safetensors file with the published tensors and, under `training.`, what resuming needs."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from weights import Config, Weights, rope_frequencies

_LOSSES = "training.losses"
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class CheckpointError(Exception):
    pass


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: Config
    settings: dict
    """The options of the run that wrote it. Empty for a published file."""
    tensors: dict[str, Tensor]

    @property
    def resumable(self) -> bool:
        return _LOSSES in self.tensors

    def load_weights(self, model: Weights) -> None:
        names = model.state_dict()
        model.load_state_dict({name: self._tensor(name, like.shape) for name, like in names.items()})

    def resume(self, model: Weights, optimizer: torch.optim.Optimizer) -> list[float]:
        """Restores the weights and the optimiser, and returns the loss of each step so far."""
        self.load_weights(model)
        state = {
            position: {
                key: self._tensor(f"training.{name}.{key}", () if key == "step" else p.shape) for key in _MOMENTS
            }
            for position, (name, p) in enumerate(model.named_parameters())
        }
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        return self.tensors[_LOSSES].tolist()

    def _tensor(self, name: str, shape: Sequence[int]) -> Tensor:
        if name not in self.tensors:
            raise CheckpointError(f"{self.path} has no tensor '{name}'")
        if list(self.tensors[name].shape) != list(shape):
            raise CheckpointError(
                f"{self.path}: '{name}' has shape {list(self.tensors[name].shape)}, not {list(shape)}"
            )
        return self.tensors[name]


def read(path: Path) -> Checkpoint:
    """Sizes come from the tensors. A published file does not say how many layers it has, so it gets the paper's."""
    try:
        with safe_open(path, "pt") as file:
            # A model that was saved under torch.compile has this prefix.
            tensors = {name.removeprefix("_orig_mod."): file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            notes = json.loads((file.metadata() or {}).get("bdh", "{}"))
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot read {path} as safetensors: {error}") from error
    if "encoder" not in tensors or tensors["encoder"].ndim != 3:
        raise CheckpointError(f"{path} is not a BDH checkpoint: it has no tensor 'encoder' of shape [H, E, N]")
    heads, width, neurons = tensors["encoder"].shape
    config = replace(Config(**notes.get("config", {})), heads=heads, width=width, neurons=neurons)
    return Checkpoint(path, config, notes.get("settings", {}), tensors)


def write(path: Path, model: Weights, optimizer: torch.optim.Optimizer, losses: list[float], settings: dict) -> None:
    """An interrupted write leaves the previous file whole."""
    tensors = dict(model.state_dict())
    # Nothing here reads it, but the published model expects it, in turns per token.
    radians = rope_frequencies(model.config.neurons, torch.float32, torch.device("cpu"))
    tensors["attn.freqs"] = (radians / math.tau).repeat_interleave(2).view(1, 1, 1, -1)
    tensors[_LOSSES] = torch.tensor(losses)
    for name, parameter in model.named_parameters():
        tensors |= {f"training.{name}.{key}": optimizer.state[parameter][key] for key in _MOMENTS}
    partial = path.with_name(f"{path.name}.partial")
    save_file(tensors, partial, {"bdh": json.dumps({"config": asdict(model.config), "settings": settings})})
    partial.replace(path)
