"""The library's recurrent layers in plain PyTorch, one token at a time, and arguments on which they are stable."""

import torch
from torch.nn import functional


def _for_every_head(x, heads):
    return x.repeat_interleave(heads // x.shape[2], 2)


def memory(q, k, v, start, gate=None, beta=None, erase=None, replace=None, scale=1.0):
    q, k = (_for_every_head(x, v.shape[2]) for x in (q, k))
    state, rows = start, []
    for t in range(q.shape[1]):
        before, key, value = state, k[:, t, :, :, None], v[:, t, :, None]
        if gate is not None:
            state = state * gate[:, t].exp().reshape(*v[:, t].shape[:2], -1, 1)
        if beta is not None:
            value = beta[:, t, :, None, None] * (value - key.mT @ state)
        if erase is not None:
            state = state + replace[:, t, :, :, None] @ erase[:, t, :, None] @ before
        state = state + key @ value
        rows.append(scale * (q[:, t, :, None] @ state)[:, :, 0])
    return torch.stack(rows, 1), state


def mamba(x, step, rate, write, read, start, skip, step_bias):
    dt, state, rows = functional.softplus(step + step_bias)[..., None], start, []
    for t in range(x.shape[1]):
        state = (dt[:, t] * rate).exp() * state + dt[:, t] * x[:, t, :, None] * write[:, t, None]
        rows.append((state * read[:, t, None]).sum(-1))
    return torch.stack(rows, 1) + skip * x, state


def mamba2(x, step, rate, write, read, start, skip, step_bias, least_step, greatest_step):
    dt = functional.softplus(step + step_bias).clamp(least_step, greatest_step)
    y, state = memory(read, write, dt[..., None] * x, start.mT, dt * rate)
    return y + skip[:, None] * x, state.mT


FORMULAS = dict.fromkeys(("gated_delta", "kda", "gla", "simple_gla", "rwkv7"), memory) | {
    "mamba": mamba,
    "mamba2": mamba2,
}


def draw(layer, B=2, T=7, H=4, G=2, K=4, V=6, states=None):
    """Returns the tensors that have a token's axes, and all the other arguments."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    def keys(heads):
        return functional.normalize(normal(B, T, heads, K), dim=-1)

    states = B if states is None else states
    if layer == "mamba":
        tokens = {"x": normal(B, T, H), "step": normal(B, T, H), "write": normal(B, T, K), "read": normal(B, T, K)}
        return tokens, {
            "rate": -normal(H, K).exp(),
            "start": normal(states, H, K),
            "skip": normal(H),
            "step_bias": normal(H),
        }
    if layer == "mamba2":
        tokens = {"x": normal(B, T, H, V), "step": normal(B, T, H) - 2, "write": keys(G), "read": keys(G)}
        heads = {"rate": -normal(H).exp(), "skip": normal(H), "step_bias": normal(H) / 4}
        return tokens, heads | {"start": normal(states, H, V, K), "least_step": 0.0625, "greatest_step": 0.25}
    G = H if layer == "rwkv7" else G
    gate = normal(B, T, H) if layer in ("gated_delta", "simple_gla") else normal(B, T, H, K)
    tokens = {"q": keys(G), "k": keys(G), "v": normal(B, T, H, V), "gate": functional.logsigmoid(gate + 3)}
    if layer in ("gated_delta", "kda"):
        tokens["beta"] = normal(B, T, H).sigmoid()
    if layer == "rwkv7":
        tokens |= {"erase": -tokens["k"], "replace": tokens["k"] * normal(B, T, H, K).sigmoid()}
    return tokens, {"start": normal(states, H, K, V), "scale": 0.5}


def by_documents(formula, offsets, tokens, start, **others):
    """The tokens are one row. No document is empty."""
    lengths = offsets.diff().tolist()
    parts = zip(*(x.split(lengths, 1) for x in tokens.values()), strict=True)
    found = [
        formula(**dict(zip(tokens, part, strict=True)), start=s[None], **others)
        for part, s in zip(parts, start, strict=True)
    ]
    return torch.cat([y for y, _ in found], 1), torch.cat([state for _, state in found])
