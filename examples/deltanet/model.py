"""The model: layers of a gated DeltaNet memory and a SwiGLU block, over bytes."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .kernels import Kernels

_BYTES = 256
_TAPS = 4


@dataclass(frozen=True)
class Config:
    """The defaults make 404 million parameters."""

    layers: int = 29
    width: int = 1024
    heads: int = 8
    hidden: int = 2816


class Layer(nn.Module):
    def __init__(self, config: Config, kernels: Kernels) -> None:
        super().__init__()
        width, heads, self.kernels = config.width, config.heads, kernels
        self.memory_gain, self.block_gain = (nn.Parameter(torch.ones(width)) for _ in range(2))
        self.qkv = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in "qkv")
        self.taps = nn.ParameterList(torch.empty(width, _TAPS).uniform_(-0.5, 0.5) for _ in "qkv")
        self.forget, self.write = (nn.Linear(width, heads, bias=False) for _ in range(2))
        # The heads start with memories from a few tokens to about a thousand.
        self.A_log = nn.Parameter(torch.linspace(1, 16, heads).log())
        self.dt_bias = nn.Parameter(torch.logspace(-3, -1, heads).expm1().log())
        self.read_gain = nn.Parameter(torch.ones(width // heads))
        self.read_gate, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, config.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(config.hidden, width, bias=False)

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        kernels, head_width = self.kernels, len(self.read_gain)
        normal = kernels.norm(x, self.memory_gain)
        q, k, v = (
            kernels.convolution(project(normal), taps, offsets).view(1, len(x), -1, head_width)
            for project, taps in zip(self.qkv, self.taps, strict=True)
        )
        read, _ = kernels.delta_rule(
            q,
            k,
            v,
            self.forget(normal)[None],
            self.write(normal)[None],
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            cu_seqlens=offsets,
        )
        read = kernels.gated_norm(
            read.view(-1, head_width), self.read_gate(normal).view(-1, head_width), self.read_gain
        )
        x = x + self.out(read.view_as(x))
        normal = kernels.norm(x, self.block_gain)
        return x + self.down(kernels.swiglu(self.gate(normal), self.up(normal)))


class DeltaNet(nn.Module):
    def __init__(self, config: Config, kernels: Kernels) -> None:
        super().__init__()
        self.kernels, self.embed = kernels, nn.Embedding(_BYTES, config.width)
        self.layers = nn.ModuleList(Layer(config, kernels) for _ in range(config.layers))
        self.gain, self.head = nn.Parameter(torch.ones(config.width)), nn.Linear(config.width, _BYTES, bias=False)

    def forward(self, tokens: Tensor, labels: Tensor, offsets: Tensor) -> Tensor:
        """Return the mean loss. Document n holds the tokens from `offsets[n]` up to `offsets[n + 1]`."""
        x = self.embed(tokens)
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        for layer in self.layers:
            x = layer(x, offsets)
        return nn.functional.cross_entropy(self.head(self.kernels.norm(x, self.gain)), labels)
