"""The ops of dense.dragon in plain PyTorch."""

import torch
from torch import Tensor

from examples.benchmarks import formulas


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch.matmul(a, b)


def gqa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return formulas.causal_attention(q, *(x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v)))


def soft_capped(score: Tensor) -> Tensor:
    return 30 * torch.tanh(score / 30)


def windowed(q: Tensor, k: Tensor, v: Tensor, width: int) -> Tensor:
    """Each block of queries meets only its own keys and the block before, since all T x T scores would not fit."""
    position, rows = torch.arange(q.shape[1], device=q.device), []
    for start in range(0, q.shape[1], width):
        own, near = slice(start, start + width), slice(max(start - width, 0), start + width)
        behind = position[own, None] - position[near]
        score = soft_capped(q[:, own] @ k[:, near].mT * q.shape[2] ** -0.5)
        rows.append(score.masked_fill((behind < 0) | (behind >= width), -torch.inf).softmax(2) @ v[:, near])
    return torch.cat(rows, 1)


def head_loss(x: Tensor, w: Tensor, labels: Tensor) -> Tensor:
    return formulas.cross_entropy(x @ w.T, labels)


def elman(x: Tensor, w: Tensor) -> Tensor:
    states = [torch.zeros_like(x[:, 0])]
    for token in x.unbind(1):
        states.append(torch.tanh(token + states[-1] @ w.T))
    return torch.stack(states[1:], 1)
