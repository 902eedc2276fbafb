"""Switches the recurrent layers of a model from transformers to the library's ops."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

__all__ = ["patch"]


def patch(model: nn.Module, *, quiet: bool = False) -> dict[str, str]:
    """Switch the recurrent layers of a Qwen3-Next, Mamba or Mamba2 model to dragonc, in place.

    Return the library's layer for each module that now uses it, by the module's name. Unless `quiet`, also print how
    many there are. The parameters and the state dict stay as they are.
    """
    # It imports torch, without which `from dragonc import *` must work.
    from dragonc.patching.models import switch_layers

    return switch_layers(model, quiet)
