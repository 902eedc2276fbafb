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
            turned = self.turned(active)
            context = layer_norm((turned @ turned.mT).tril(-1) @ x)
            gated = dropout(active * relu(context @ self.encoder_v), self.config.dropout, self.training)
            update = gated.transpose(1, 2).flatten(2).unsqueeze(1) @ self.decoder
            x = layer_norm(x + layer_norm(update))
        return self.logits(x)

    def turned(self, active: Tensor) -> Tensor:
        return rope(active)


class FastReference(Reference):
    """The same function as `original`, for up to `length` tokens, in the fastest form known for torch.compile.

    Each head's even neurons come first, so a pair is half a row apart and the rotation reads contiguous memory.
    If it is made under autocast, its table of sines and cosines has autocast's type.
    """

    cos: Tensor
    sin: Tensor

    def __init__(self, original: Weights, length: int) -> None:
        super().__init__(original.config)
        heads, neurons = self.config.heads, self.config.neurons
        device, dtype = original.encoder.device, original.encoder.dtype
        order = torch.arange(neurons, device=device).view(-1, 2).T.flatten()
        weights = original.state_dict()
        weights["encoder"], weights["encoder_v"] = weights["encoder"][..., order], weights["encoder_v"][..., order]
        weights["decoder"] = weights["decoder"].unflatten(0, (heads, neurons))[:, order].flatten(0, 1)
        self.to(device, dtype).load_state_dict(weights)
        # If the forward pass made the table, the compiler could compute it again in every kernel that reads it.
        angles = _angles(length, neurons, dtype, device)
        if torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
        self.register_buffer("cos", angles.cos().to(dtype), persistent=False)
        self.register_buffer("sin", angles.sin().to(dtype), persistent=False)

    def turned(self, active: Tensor) -> Tensor:
        cos, sin = self.cos[: active.shape[-2]], self.sin[: active.shape[-2]]
        even, odd = active.chunk(2, -1)
        return torch.cat((even * cos - odd * sin, odd * cos + even * sin), -1)


def _angles(length: int, neurons: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    wide = torch.promote_types(dtype, torch.float32)
    return torch.arange(length, dtype=wide, device=device)[:, None] * rope_frequencies(neurons, wide, device)


def rope(a: Tensor) -> Tensor:
    length, neurons = a.shape[-2:]
    angles = _angles(length, neurons, a.dtype, a.device)
    cos, sin = angles.cos(), angles.sin()
    even, odd = a[..., 0::2], a[..., 1::2]
    return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).flatten(-2).to(a.dtype)
