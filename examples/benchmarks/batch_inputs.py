"""Random arguments for the ops of batches.dragon, on torch's default device."""

from collections.abc import Callable

import torch
from torch import Tensor

from examples.benchmarks import inputs, recurrence_inputs
from examples.benchmarks.peers import Arguments

_MEAN_DOCUMENT = 1024


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _document_ids(T: int, share_of_first: float) -> Tensor:
    """The lengths decide the time, so every run draws the same ones."""
    draws = torch.rand(T, generator=torch.Generator().manual_seed(0), device="cpu").to(torch.get_default_device())
    return ((draws < 1 / _MEAN_DOCUMENT) & (torch.arange(T) > share_of_first * T)).cumsum(0).int()


def documents(H: int, T: int, N: int, share_of_first: float = 0.0) -> Arguments:
    return {name: _normal(H, T, N) for name in "qkv"} | {"doc": _document_ids(T, share_of_first)}


def packed_delta(T: int, H: int, K: int, V: int, share_of_first: float = 0.0) -> Arguments:
    lengths = _document_ids(T, share_of_first).bincount()
    tokens = {name: tensor[0] for name, tensor in recurrence_inputs.gated_delta(1, T, H, K, V).items()}
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    return tokens | {"offsets": offsets, "start": torch.randn(len(lengths), H, K, V) * K**-0.5}


def experts(M: int, I: int, O: int, X: int) -> Arguments:  # noqa: E741
    return {"x": _normal(M, I), "w": _normal(X, I, O) * I**-0.5, "chosen": torch.randint(X, (M,)).int()}


def with_one_expert(make: Callable[..., Arguments], **sizes: int) -> Arguments:
    arguments = make(**sizes)
    arguments["chosen"].fill_(1)
    return arguments


def top(M: int, X: int, count: int) -> Arguments:
    return {"x": _normal(M, X), "count": count}


def selected_pair(M: int, K: int, X: int, O: int, I: int) -> Arguments:  # noqa: E741
    packed = inputs.selected_pair_u4(M, K, X, 1, I)
    return {"x": packed["x"], "selected": packed["selected"], "gate_w": _normal(X, O, I), "up_w": _normal(X, O, I)}


def delta_step(B: int, S: int, H: int, K: int, V: int) -> Arguments:
    tokens = {name: tensor[0] for name, tensor in recurrence_inputs.gated_delta(1, B, H, K, V).items()}
    return tokens | {"slot": torch.randperm(S)[:B].int(), "pool": torch.randn(S, H, K, V)}


def decode(B: int, H: int, G: int, S: int, N: int) -> Arguments:
    return {"q": _normal(B, H, N), "k": _normal(B, G, S, N), "v": _normal(B, G, S, N)}
