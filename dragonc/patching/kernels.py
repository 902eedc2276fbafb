"""The library's layers with the arguments that transformers gives its kernels, which include all a model's keywords."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dragonc.errors import ArgumentError
from dragonc.fla import chunk_gated_delta_rule
from dragonc.op import load

# The ops are loaded here because torch.compile cannot trace that.
_short_conv, _short_conv_packed, _short_conv_step = load("dragonc:short_conv").values()
_mamba2, _mamba2_packed, _mamba2_step = load("dragonc:mamba2").values()
_gated_mamba, _gated_mamba_step = load(Path(__file__).with_name("gated_mamba.dragon")).values()
_SILU = ("silu", "swish")


def no_shortcut(*arguments: Any, **keywords: Any) -> None:
    """It stands for a kernel of a whole layer, whose None makes transformers go through the parts."""


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **keywords: Any
) -> Tensor:
    tokens, offsets = x.transpose(1, 2).to(weight.dtype), _offsets(keywords)
    if offsets is None:
        y = _short_conv(tokens, weight, bias, activation in _SILU)
    else:
        y = _short_conv_packed(tokens.flatten(0, 1), weight, offsets, bias, activation in _SILU).view(tokens.shape)
    return _activated(y, activation).transpose(1, 2).to(x.dtype)


def convolution_of_whole_rows(*arguments: Any, **keywords: Any) -> Tensor:
    """It is for a layer that does not pass the documents on to its scan, where they would run into each other."""
    for name in ("seq_idx", "cu_seq_lens_q"):
        if keywords.get(name) is not None:
            raise ArgumentError(f"argument '{name}' is not supported: transformers keeps it from this model's scan")
    return convolution(*arguments, **keywords)


def convolution_step(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    if not _can_write(state, x, weight, bias):
        window = torch.cat([state, x], dim=2)
        state.copy_(window[:, :, 1:])
        return convolution(window, weight, bias, activation)[:, :, -1:].to(x.dtype)
    token, taps, bias = (None if part is None else part.to(state.dtype) for part in (x.squeeze(2), weight, bias))
    y = _short_conv_step(token, taps, _every_slot(state), state, bias, activation in _SILU)
    return _activated(y, activation).unsqueeze(2).to(x.dtype)


def gated_delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    offsets = _offsets(keywords)
    shape = v.shape
    if offsets is not None:
        q, k, v, g, beta = (x.flatten(0, 1).unsqueeze(0) for x in (q, k, v, g, beta))
    y, state = chunk_gated_delta_rule(
        q,
        k,
        v,
        g,
        beta,
        initial_state=_before_update(initial_state),
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        cu_seqlens=offsets,
    )
    return y.view(shape), state


def mamba(
    x: Tensor,
    step: Tensor,
    rate: Tensor,
    write: Tensor,
    read: Tensor,
    *,
    D: Tensor,
    z: Tensor,
    delta_bias: Tensor | None,
    return_last_state: bool = False,
    **keywords: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    x, step, write, read, z = (part.transpose(1, 2).to(x.dtype) for part in (x, step, write, read, z))
    y, state = _gated_mamba(x, step, rate, write, read, z, skip=D, step_bias=delta_bias)
    return (y.transpose(1, 2), state) if return_last_state else y.transpose(1, 2)


def mamba_step(
    state: Tensor,
    x: Tensor,
    step: Tensor,
    rate: Tensor,
    write: Tensor,
    read: Tensor,
    skip: Tensor,
    *,
    z: Tensor,
    dt_bias: Tensor | None,
    **keywords: Any,
) -> Tensor:
    step, write, read, z, skip = *(part.to(x.dtype) for part in (step, write, read, z)), skip.float()
    if state.dtype is torch.float32 and _can_write(state, x, step, rate, write, read, skip, z, dt_bias):
        return _gated_mamba_step(x, step, rate, write, read, z, _every_slot(state), state, skip, dt_bias)
    x, step, write, read, z = (part.unsqueeze(1) for part in (x, step, write, read, z))
    y, after = _gated_mamba(x, step, rate, write, read, z, _before_update(state), skip, dt_bias)
    state.copy_(after)
    return y.squeeze(1)


def mamba2(
    x: Tensor,
    step: Tensor,
    rate: Tensor,
    write: Tensor,
    read: Tensor,
    *,
    D: Tensor,
    dt_bias: Tensor,
    initial_states: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    return_final_states: bool = False,
    **keywords: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    offsets = _offsets(keywords)
    tokens = [(part if offsets is None else part.flatten(0, 1)).to(x.dtype) for part in (x, step, write, read)]
    rest = (_before_update(initial_states), D.float(), dt_bias.float(), *dt_limit)
    if offsets is None:
        y, state = _mamba2(*tokens[:2], rate, *tokens[2:], *rest)
    else:
        y, state = _mamba2_packed(*tokens[:2], rate, *tokens[2:], offsets, *rest)
    return (y.view(x.shape), state) if return_final_states else y.view(x.shape)


def mamba2_step(
    state: Tensor,
    x: Tensor,
    step: Tensor,
    rate: Tensor,
    write: Tensor,
    read: Tensor,
    skip: Tensor,
    *,
    dt_bias: Tensor,
    **keywords: Any,
) -> Tensor:
    """What belongs to a head comes repeated along the axes of its state."""
    step, write, read = (part.to(x.dtype) for part in (step[:, :, 0], write, read))
    rate, skip, bias = rate[:, 0, 0], skip[:, 0].float(), dt_bias[:, 0].float()
    if state.dtype is torch.float32 and _can_write(state, x, step, rate, write, read, skip, bias):
        return _mamba2_step(x, step, rate, write, read, _every_slot(state), state, skip, bias)
    x, step, write, read = (part.unsqueeze(1) for part in (x, step, write, read))
    y, after = _mamba2(x, step, rate, write, read, _before_update(state), skip, bias)
    state.copy_(after)
    return y.squeeze(1)


def _offsets(keywords: dict[str, Any]) -> Tensor | None:
    """Return where the documents start along the rows joined together, if the rows are packed."""
    for name in ("cu_seqlens", "cu_seq_lens_q"):
        if keywords.get(name) is not None:
            return keywords[name]
    if (document := keywords.get("seq_idx")) is None:
        return None
    starts = document.diff(prepend=document[:, :1] - 1).flatten().nonzero().flatten()
    return torch.nn.functional.pad(starts, (0, 1), value=document.numel())


def _activated(y: Tensor, activation: str | None) -> Tensor:
    from transformers.activations import ACT2FN

    return y if activation is None or activation in _SILU else ACT2FN[activation](y)


def _can_write(*tensors: Tensor | None) -> bool:
    """An op that writes in place has no gradient."""
    return not (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors))


def _before_update(state: Tensor | None) -> Tensor | None:
    """The cache overwrites its state, which a backward pass still needs."""
    return None if state is None else state.to(torch.float32, copy=torch.is_grad_enabled())


def _every_slot(pool: Tensor) -> Tensor:
    return torch.arange(len(pool), dtype=torch.int32, device=pool.device)
