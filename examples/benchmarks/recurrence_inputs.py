"""Random arguments for the ops of recurrences.dragon, as a trained model has them, on torch's default device."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from examples.benchmarks.peers import Arguments


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _unit(*shape: int) -> Tensor:
    return functional.normalize(torch.randn(shape), dim=-1).bfloat16()


def _gates(*shape: int) -> Tensor:
    return functional.logsigmoid(torch.randn(shape) + 3)


def with_steep_gates(make: Callable[..., Arguments], **sizes: int) -> Arguments:
    arguments = make(**sizes)
    arguments["g"].uniform_(-5, 0)
    return arguments


def simple_gla(B: int, T: int, H: int, K: int, V: int) -> Arguments:
    return {"q": _unit(B, T, H, K), "k": _unit(B, T, H, K), "v": _normal(B, T, H, V), "g": _gates(B, T, H)}


def gla(B: int, T: int, H: int, K: int, V: int) -> Arguments:
    return simple_gla(B, T, H, K, V) | {"g": _gates(B, T, H, K)}


def gated_delta(B: int, T: int, H: int, K: int, V: int) -> Arguments:
    return simple_gla(B, T, H, K, V) | {"beta": _normal(B, T, H).sigmoid()}


def kda(B: int, T: int, H: int, K: int, V: int) -> Arguments:
    return gated_delta(B, T, H, K, V) | {"g": _gates(B, T, H, K)}


def rwkv7(B: int, T: int, H: int, K: int, V: int) -> Arguments:
    removed = _unit(B, T, H, K)
    rest = {"g": _gates(B, T, H, K).bfloat16(), "a": -removed, "c": removed * _normal(B, T, H, K).sigmoid()}
    return simple_gla(B, T, H, K, V) | rest


def hgrn(B: int, T: int, D: int) -> Arguments:
    return {"x": _normal(B, T, D), "g": _gates(B, T, D).bfloat16()}


def mamba(B: int, T: int, D: int, N: int) -> Arguments:
    """The rates are 1 to N and the steps near 0.02, as Mamba's are when training starts."""
    a_log = torch.arange(1.0, N + 1).log().repeat(D, 1)
    x, dt, bb, cc = _normal(B, T, D), _normal(B, T, D) - 4, _normal(B, T, N), _normal(B, T, N)
    return {"x": x, "dt": dt, "a_log": a_log, "bb": bb, "cc": cc}


def comba(B: int, T: int, H: int, K: int, V: int) -> Arguments:
    arguments = gated_delta(B, T, H, K, V)
    return arguments | {"p": arguments["k"] * _normal(H, 1).sigmoid()}


def delta_product(B: int, T: int, H: int, K: int, V: int) -> Arguments:
    writes = {"k": _unit(B, T, 2, H, K), "v": _normal(B, T, 2, H, V), "beta": _normal(B, T, 2, H).sigmoid()}
    return {"q": _unit(B, T, H, K), "g": _gates(B, T, H), **writes}


def rwkv6(B: int, T: int, H: int, K: int, V: int) -> Arguments:
    return simple_gla(B, T, H, K, V) | {"g": _gates(B, T, H, K).bfloat16(), "bonus": _normal(H, K)}


def gdn2(B: int, T: int, H: int, K: int, V: int) -> Arguments:
    return gla(B, T, H, K, V) | {"erase": _normal(B, T, H, K).sigmoid(), "w": _normal(B, T, H, V).sigmoid()}


def retention(B: int, T: int, H: int, K: int, V: int) -> Arguments:
    """The decays are RetNet's, which fla's kernel has built in."""
    tokens = {"q": _unit(B, T, H, K), "k": _unit(B, T, H, K), "v": _normal(B, T, H, V)}
    return tokens | {"gamma": 1 - 2 ** (-5.0 - torch.arange(H))}
