"""The ops of recurrences.dragon in plain PyTorch, in few enough launches to serve as float64 references."""

from collections.abc import Callable
from math import isqrt

import torch
from torch import Tensor
from torch.nn import functional


def _scan(step: Callable[..., tuple[Tensor, Tensor]], **tokens: Tensor) -> Tensor:
    """The outputs of `step`, which is linear in the state and the values `v`, and treats their columns alike.

    All blocks of tokens take their steps together. The state gets further columns, which start as the identity and
    have zeros for values. They come to hold what the block makes of the state that enters it.
    """
    (batch, length, heads, keys), values = tokens["q"].shape, tokens["v"].shape[-1]
    block = isqrt(length)
    tokens["v"] = functional.pad(tokens["v"], (keys, 0))
    padded = (functional.pad(x.movedim(1, -1), (0, -length % block)).movedim(-1, 1) for x in tokens.values())
    state, reads = torch.eye(keys, keys + values).to(tokens["v"]), []
    for token in zip(*(x.unflatten(1, (-1, block)).unbind(2) for x in padded), strict=True):
        state, read = step(state, **dict(zip(tokens, token, strict=True)))
        reads.append(read)
    entering, outputs = state.new_zeros(batch, heads, keys, values), []
    for rows in torch.cat([state, torch.stack(reads, 3)], 3).unbind(1):
        entering, output = (rows[..., :keys] @ entering + rows[..., keys:]).split([keys, block], 2)
        outputs.append(output)
    return torch.cat(outputs, 2)[:, :, :length].transpose(1, 2)


def _read(state: Tensor, probe: Tensor) -> Tensor:
    return (probe[..., None, :] @ state).squeeze(-2)


def _outer(key: Tensor, value: Tensor) -> Tensor:
    return key[..., None] * value[..., None, :]


def _decayed(state: Tensor, gate: Tensor) -> Tensor:
    """The gate is one number for each head, or one for each key."""
    return state * gate.exp().reshape(*gate.shape[:3], -1, 1)


def _corrected(state: Tensor, k: Tensor, v: Tensor, beta: Tensor) -> Tensor:
    return state + _outer(k, beta[..., None] * (v - _read(state, k)))


def _read_after(update: Callable[..., Tensor], **tokens: Tensor) -> Tensor:
    def step(state: Tensor, q: Tensor, **token: Tensor) -> tuple[Tensor, Tensor]:
        state = update(state, **token)
        return state, _read(state, q)

    return _scan(step, **tokens)


def gla(**tokens: Tensor) -> Tensor:
    return _read_after(lambda s, k, v, g: _decayed(s, g) + _outer(k, v), **tokens)


def gated_delta(**tokens: Tensor) -> Tensor:
    return _read_after(lambda s, k, v, g, beta: _corrected(_decayed(s, g), k, v, beta), **tokens)


simple_gla, kda = gla, gated_delta


def rwkv7(**tokens: Tensor) -> Tensor:
    return _read_after(lambda s, g, k, v, a, c: _decayed(s, g) + _outer(c, _read(s, a)) + _outer(k, v), **tokens)


def comba(**tokens: Tensor) -> Tensor:
    def update(state: Tensor, k: Tensor, v: Tensor, p: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        return _decayed(state, g) + _outer(k, beta[..., None] * (v - _read(state, p)))

    return _read_after(update, **tokens)


def delta_product(**tokens: Tensor) -> Tensor:
    def update(state: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        state = _decayed(state, g)
        for write in zip(k.unbind(2), v.unbind(2), beta.unbind(2), strict=True):
            state = _corrected(state, *write)
        return state

    return _read_after(update, **tokens)


def rwkv6(bonus: Tensor, **tokens: Tensor) -> Tensor:
    def step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        return _decayed(state, g) + _outer(k, v), _read(state + _outer(bonus * k, v), q)

    return _scan(step, **tokens)


def gdn2(v: Tensor, w: Tensor, **tokens: Tensor) -> Tensor:
    def update(state: Tensor, k: Tensor, v: Tensor, g: Tensor, erase: Tensor) -> Tensor:
        state = _decayed(state, g)
        return state + _outer(k, v - _read(state, erase * k))

    return _read_after(update, v=w * v, **tokens)


def retention(gamma: Tensor, **tokens: Tensor) -> Tensor:
    return gla(g=gamma.log().expand(tokens["q"].shape[:3]), **tokens)


def hgrn(x: Tensor, g: Tensor) -> Tensor:
    """A scan by doubling."""
    for level in range((x.shape[1] - 1).bit_length()):
        reach = 2**level
        earlier, gate = (torch.cat([torch.zeros_like(part[:, :reach]), part[:, :-reach]], 1) for part in (x, g))
        x, g = x + g.exp() * earlier, g + gate
    return x


def mamba(x: Tensor, dt: Tensor, a_log: Tensor, bb: Tensor, cc: Tensor) -> Tensor:
    step = functional.softplus(dt)
    return (hgrn(_outer(step * x, bb), -step[..., None] * a_log.exp()) * cc[:, :, None]).sum(-1)
