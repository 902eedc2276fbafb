"""BDH's sizes, and its parameters under their published names."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

VOCABULARY = 256
ROPE_BASE = 65536.0
_INITIAL_SPREAD = 0.02


@dataclass(frozen=True)
class Config:
    """`neurons` counts those of one head. The defaults are the paper's."""

    layers: int = 6
    width: int = 256
    heads: int = 4
    neurons: int = 8192
    dropout: float = 0.1


class Weights(nn.Module):
    """All layers share one set. Subclasses add the forward pass."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        heads, width, neurons = config.heads, config.width, config.neurons
        self.embed = nn.Embedding(VOCABULARY, width)
        self.encoder = nn.Parameter(torch.empty(heads, width, neurons))
        self.encoder_v = nn.Parameter(torch.empty(heads, width, neurons))
        self.decoder = nn.Parameter(torch.empty(heads * neurons, width))
        self.lm_head = nn.Parameter(torch.empty(width, VOCABULARY))
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=_INITIAL_SPREAD)

    def embedded(self, tokens: Tensor) -> Tensor:
        """[B, T] bytes as the first layer's input, [B, 1, T, E]."""
        return layer_norm(self.embed(tokens)).unsqueeze(1)

    def logits(self, x: Tensor) -> Tensor:
        return x.squeeze(1) @ self.lm_head


def layer_norm(x: Tensor) -> Tensor:
    return nn.functional.layer_norm(x, x.shape[-1:], eps=1e-5)


def rope_frequencies(neurons: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Radians per token, for each pair of neurons."""
    return ROPE_BASE ** (-torch.arange(0, neurons, 2, dtype=dtype, device=device) / neurons)
