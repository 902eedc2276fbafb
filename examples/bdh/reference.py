"""BDH in plain PyTorch: what the compiled model is checked and timed against."""

import torch
from torch import Tensor
from torch.nn.functional import dropout, relu
from weights import Weights, layer_norm, rope_frequencies


class Reference(Weights):
    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedded(tokens)
        for _ in range(self.config.layers):
            active = relu(x @ self.encoder)
            turned = rope(active)
            context = layer_norm((turned @ turned.mT).tril(-1) @ x)
            gated = dropout(active * relu(context @ self.encoder_v), self.config.dropout, self.training)
            update = gated.transpose(1, 2).flatten(2).unsqueeze(1) @ self.decoder
            x = layer_norm(x + layer_norm(update))
        return self.logits(x)


def rope(a: Tensor) -> Tensor:
    length, neurons = a.shape[-2:]
    wide = torch.promote_types(a.dtype, torch.float32)
    angles = torch.arange(length, dtype=wide, device=a.device)[:, None] * rope_frequencies(neurons, wide, a.device)
    cos, sin = angles.cos(), angles.sin()
    even, odd = a[..., 0::2], a[..., 1::2]
    return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).flatten(-2).to(a.dtype)
