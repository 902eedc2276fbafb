"""Fresh random arguments for each op, on torch's default device. Each function takes the op's sizes by name."""

import torch
from torch import Tensor

from examples.benchmarks.peers import Arguments

_SCALES = {"x_scale": 0.02, "w_scale": 0.003}


def normal(*shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape) * scale).bfloat16()


def _words(*shape: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, shape).int()


def _decays(H: int) -> Tensor:
    return 0.9 + 0.099 * torch.rand(H)


def relu_lowrank(B: int, H: int, T: int, E: int, N: int) -> Arguments:
    mask = (torch.rand(N) < 0.9).bfloat16()
    return {"x": normal(B, 1, T, E), "w": normal(H, E, N, scale=E**-0.5), "threshold": 0.125, "mask": mask}


def decoder_tail(B: int, H: int, T: int, E: int, N: int) -> Arguments:
    return {"x": normal(B, H, T, N), "w": normal(H, N, E, scale=N**-0.5)}


def quantize_pack(B: int, H: int, T: int, E: int) -> Arguments:
    return {"x": normal(B, H, T, E), "scale": 2**-6}


def packed_lowrank(B: int, H: int, T: int, E: int, N: int) -> Arguments:
    return {"x": _words(B, 1, T, E // 4), "w": _words(H, E // 4, N), **_SCALES}


def packed_decoder_tail(B: int, H: int, T: int, E: int, N: int) -> Arguments:
    return {"x": _words(B, H, T, N // 4), "w": _words(H, N // 4, E), **_SCALES}


def stateless_attention(B: int, H: int, T: int, N: int, D: int) -> Arguments:
    return {"q": normal(B, H, T, N, scale=N**-0.5), "v": normal(B, 1, T, D)}


def row_l1_attention(B: int, H: int, T: int, N: int, D: int) -> Arguments:
    return {"q": normal(B, H, T, N), "v": normal(B, 1, T, D), "slopes": torch.rand(H) / T}


def recurrent_attention(B: int, H: int, T: int, N: int, D: int) -> Arguments:
    return {"q": normal(B, H, T, N, scale=N**-0.5), "v": normal(B, H, T, D), "decay": _decays(H)}


def decode_step(B: int, H: int, T: int, N: int, D: int) -> Arguments:
    return stateless_attention(B, H, T, N, D) | {"rho": torch.randn(B, H, N, D), "decay": _decays(H)}


def causal_attention(B: int, H: int, T: int, N: int, D: int) -> Arguments:
    return {"q": normal(B, H, T, N), "k": normal(B, H, T, N), "v": normal(B, H, T, D)}


def gated_linear_attention(B: int, H: int, T: int, N: int, D: int) -> Arguments:
    return causal_attention(B, H, T, N, D) | {"gate": torch.nn.functional.logsigmoid(torch.randn(B, H, T) + 3)}


def selected_pair_u4(M: int, K: int, X: int, O: int, I: int) -> Arguments:  # noqa: E741
    group = 64
    arguments = {"x": normal(M, I), "selected": torch.rand(M, X).argsort(1)[:, :K].int(), "group": group}
    for bank in ("gate", "up"):
        arguments[f"{bank}_codes"] = _words(X, O, I // 8)
        arguments[f"{bank}_scales"] = normal(X, O, I // group, scale=0.01)
        arguments[f"{bank}_biases"] = normal(X, O, I // group, scale=0.05)
    return arguments


def rms_norm(T: int, E: int) -> Arguments:
    return {"x": normal(T, E), "gain": normal(E)}


def residual_norm(T: int, E: int) -> Arguments:
    return rms_norm(T, E) | {"update": normal(T, E), "bias": normal(E)}


def batch_norm(B: int, C: int, S: int) -> Arguments:
    return {"x": normal(B, C, S), "gain": normal(C)}


def softmax(T: int, V: int) -> Arguments:
    return {"x": normal(T, V)}


def cross_entropy(T: int, V: int) -> Arguments:
    return {"logits": normal(T, V), "labels": torch.randint(V, (T,)).int()}


def swiglu(T: int, E: int, N: int) -> Arguments:
    wide = {name: normal(E, N, scale=E**-0.5) for name in ("gate", "up")}
    return {"x": normal(T, E), **wide, "down": normal(N, E, scale=N**-0.5)}


def convolution(B: int, C: int, O: int, H: int, W: int) -> Arguments:  # noqa: E741
    return {"x": normal(B, C, H, W), "w": normal(O, C, 3, 3, scale=(9 * C) ** -0.5)}


def average_pool(B: int, C: int, H: int, W: int) -> Arguments:
    return {"x": normal(B, C, H, W)}


def embedding_bag(V: int, E: int, B: int, K: int) -> Arguments:
    return {"table": normal(V, E), "ids": torch.randint(V, (B, K)).int()}


def gated_average(B: int, T: int, E: int) -> Arguments:
    return {"x": normal(B, T, E), "gate": normal(B, T, E)}
