"""BDH with its layer compiled by dragonc."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from weights import Config, Weights

import dragonc

SOURCE = Path(__file__).with_name("bdh.dragon")
OPS = dragonc.load(SOURCE)


class State(NamedTuple):
    """What the tokens so far have left behind: their count, and one [B, H, N, E] memory for each layer."""

    position: int
    memories: tuple[Tensor, ...]


class BDH(Weights):
    """Without a `target`, CUDA tensors run on Triton and others on the interpreter. `tune` implies Triton."""

    def __init__(self, config: Config, int8: bool = False, target: str | None = None, tune: bool = False) -> None:
        super().__init__(config)
        ops = OPS["int8_layer" if int8 else "layer"], OPS["layer_with_state"]
        self.layer, self.layer_with_state = (
            op.compile(target or "triton", tune=tune) if target or tune else op for op in ops
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """The logits of the byte after each of `tokens`."""
        x, weights = self.embedded(tokens), self._layer_weights()
        for _ in range(self.config.layers):
            if self.training and self.config.dropout:
                seed = torch.randint(2**31 - 1, (), dtype=torch.int32, device=tokens.device)
                x = self.layer(x, *weights, self.config.dropout, seed)
            else:
                x = self.layer(x, *weights)
        return self.logits(x)

    def extend(self, tokens: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """The logits for `tokens` as they follow `state`, in time that does not depend on how many came before."""
        position, memories = state or (0, (None,) * self.config.layers)
        x, weights, updated = self.embedded(tokens), self._layer_weights(), []
        for memory in memories:
            x, memory = self.layer_with_state(x, *weights, memory, position)
            updated.append(memory)
        return self.logits(x), State(position + tokens.shape[1], tuple(updated))

    def _layer_weights(self) -> list[Tensor]:
        weights = [self.encoder, self.encoder_v, self.decoder.view(self.config.heads, -1, self.config.width)]
        device = self.encoder.device.type
        if torch.is_autocast_enabled(device):  # The op would cast them too, but once for each layer.
            weights = [weight.to(torch.get_autocast_dtype(device)) for weight in weights]
        return weights
