"""Random arguments for the ops of dense.dragon, on torch's default device."""

import torch

from examples.benchmarks.inputs import normal
from examples.benchmarks.peers import Arguments


def matmul(M: int, K: int, N: int) -> Arguments:
    return {"a": normal(M, K), "b": normal(K, N, scale=K**-0.5)}


def gqa(B: int, H: int, G: int, T: int, N: int) -> Arguments:
    return {"q": normal(B, H, T, N), "k": normal(B, G, T, N), "v": normal(B, G, T, N)}


def windowed(H: int, T: int, N: int, width: int) -> Arguments:
    """The scores are spread widely enough that leaving out the soft cap is a wrong result."""
    return {"q": normal(H, T, N, scale=4.0), "k": normal(H, T, N), "v": normal(H, T, N), "width": width}


def head_loss(T: int, E: int, V: int) -> Arguments:
    return {"x": normal(T, E), "w": normal(V, E, scale=E**-0.5), "labels": torch.randint(V, (T,)).int()}


def elman(B: int, T: int, N: int) -> Arguments:
    """With weights of this size the state forgets, so rounding errors do not grow along the sequence."""
    return {"x": normal(B, T, N), "w": normal(N, N, scale=N**-0.5)}
