"""All that the model computes besides its linear layers, from either library. Tokens are one row, `[T, ...]`."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

import dragonc
from examples.benchmarks.peers import fla_op

_EPSILON = 1e-6


class Kernels(NamedTuple):
    norm: Callable[[Tensor, Tensor], Tensor]
    gated_norm: Callable[[Tensor, Tensor, Tensor], Tensor]
    convolution: Callable[[Tensor, Tensor, Tensor], Tensor]
    swiglu: Callable[[Tensor, Tensor], Tensor]
    delta_rule: Callable[..., tuple[Tensor, Tensor | None]]


def of_dragonc() -> Kernels:
    layers, swiglu = dragonc.layers, dragonc.load(Path(__file__).with_name("swiglu.dragon"))["swiglu"]
    return Kernels(
        layers.rms_norm, layers.gated_rms_norm, layers.short_conv_packed, swiglu, dragonc.fla.chunk_gated_delta_rule
    )


def of_fla() -> Kernels:
    from fla.modules.activations import swiglu
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from fla.modules.norm.layernorm import rms_norm

    return Kernels(
        lambda x, gain: rms_norm(x, gain, None, eps=_EPSILON),
        lambda x, gate, gain: rms_norm_gated(x, gate, gain, None, eps=_EPSILON),
        lambda x, taps, offsets: causal_conv1d(x[None], taps, activation="silu", cu_seqlens=offsets)[0].squeeze(0),
        swiglu,
        fla_op("gated_delta_rule"),
    )
