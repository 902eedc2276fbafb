"""The ops of batches.dragon in plain PyTorch, one document or expert at a time."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from examples.benchmarks import recurrence_formulas

_ROWS_AT_ONCE = 2048


def _last_rows(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).tril(k.shape[1] - q.shape[1])
    return (q @ k.mT * q.shape[2] ** -0.5).masked_fill(~seen, -torch.inf).softmax(2) @ v


def documents(q: Tensor, k: Tensor, v: Tensor, doc: Tensor) -> Tensor:
    """The ids must be in order."""
    rows = []
    for first, end in pairwise([0, *doc.bincount().cumsum(0).tolist()]):
        for start in range(first, end, _ROWS_AT_ONCE):
            stop = min(start + _ROWS_AT_ONCE, end)
            parts = q[:, start:stop], k[:, first:stop], v[:, first:stop]
            rows.append(checkpoint(_last_rows, *parts, use_reentrant=False))
    return torch.cat(rows, 1)


def packed_delta(offsets: Tensor, start: Tensor, **tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Steps that only write the rows of the first state come first, and steps that only read the last one follow."""
    heads, keys = start.shape[1:3]
    unit = torch.eye(keys).to(start)[:, None].expand(-1, heads, -1)
    ones, outputs, states = start.new_ones(keys, heads), [], []
    for state, (first, end) in zip(start, pairwise(offsets.tolist()), strict=True):
        before = {"q": unit, "k": unit, "v": state.transpose(0, 1), "g": 0 * ones, "beta": ones}
        after = before | {"beta": 0 * ones}
        steps = {name: torch.cat([before[name], x[first:end], after[name]])[None] for name, x in tokens.items()}
        (y,) = recurrence_formulas.gated_delta(**steps)
        outputs.append(y[keys:-keys])
        states.append(y[-keys:].transpose(0, 1))
    return torch.cat(outputs), torch.stack(states)


def experts(x: Tensor, w: Tensor, chosen: Tensor) -> Tensor:
    order, counts = chosen.argsort(), chosen.bincount(minlength=len(w)).tolist()
    return torch.cat([rows @ own for rows, own in zip(x[order].split(counts), w, strict=True)])[order.argsort()]


def top(x: Tensor, count: int) -> Tensor:
    return x.argsort(dim=1, descending=True, stable=True)[:, :count].int()


def selected_pair(x: Tensor, selected: Tensor, gate_w: Tensor, up_w: Tensor) -> tuple[Tensor, Tensor]:
    rows = x.repeat_interleave(selected.shape[1], 0)
    gate, up = (experts(rows, w.mT, selected.flatten()).unflatten(0, selected.shape) for w in (gate_w, up_w))
    return gate, up


def selected_pair_u4(x: Tensor, selected: Tensor, group: int, **banks: Tensor) -> tuple[Tensor, Tensor]:
    def weights(bank: str) -> Tensor:
        words, scales, biases = (banks[f"{bank}_{part}"][..., None] for part in ("codes", "scales", "biases"))
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=x.device)
        return (((words >> shifts) & 15).flatten(-2).unflatten(-1, (-1, group)) * scales + biases).flatten(-2)

    return selected_pair(x, selected, weights("gate"), weights("up"))


def delta_step(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, slot: Tensor, pool: Tensor) -> Tensor:
    """It leaves the pool as it is, so that the op starts from the same one."""
    state = g.exp()[..., None, None] * pool[slot]
    state = state + k[..., None] * (beta[..., None] * (v - (k[..., None] * state).sum(2)))[:, :, None]
    return (q[..., None] * state).sum(2)


def decode(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(q[:, :, None], k, v, enable_gqa=True)[:, :, 0]
