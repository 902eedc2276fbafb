"""Each op in plain PyTorch. In f32 these are the references; in bf16 and compiled, most are also peers."""

import torch
from torch import Tensor
from torch.nn import functional


def relu_lowrank(x: Tensor, w: Tensor, threshold: float, mask: Tensor) -> Tensor:
    return torch.relu(x @ w - threshold) * mask


def decoder_tail(x: Tensor, w: Tensor) -> Tensor:
    return torch.einsum("bhtn,hne->bte", x, w)[:, None]


def quantize_pack(x: Tensor, scale: float) -> Tensor:
    steps = x.float() / scale
    return (steps.sign() * (steps.abs() + 0.5).floor()).clamp(-127, 127).to(torch.int8).view(torch.int32)


def unpacked_rows(words: Tensor) -> Tensor:
    """The i8 values of words packed along the last axis."""
    return words.contiguous().view(torch.int8)


def packed_lowrank(x: Tensor, w: Tensor, x_scale: float, w_scale: float) -> Tensor:
    return unpacked_rows(x).float() @ unpacked_rows(w.mT).mT.float() * (x_scale * w_scale)


def packed_decoder_tail(x: Tensor, w: Tensor, x_scale: float, w_scale: float) -> Tensor:
    return packed_lowrank(x, w, x_scale, w_scale).sum(1, keepdim=True)


def row_l1_attention(q: Tensor, v: Tensor, slopes: Tensor) -> Tensor:
    position = torch.arange(q.shape[2], device=q.device)
    raw = q @ q.mT / q.shape[3] ** 0.5 + slopes[:, None, None] * (position - position[:, None])
    return (raw / (raw.abs().sum(-1, keepdim=True) + 1e-6)).to(v.dtype) @ v


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    future = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT / q.shape[3] ** 0.5).masked_fill(future, -torch.inf).softmax(-1) @ v


def stateless_attention(q: Tensor, v: Tensor) -> Tensor:
    return (q @ q.mT).tril(-1) @ v


def gated_linear_attention(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, chunk: int = 128) -> tuple[Tensor, Tensor]:
    state = q.new_zeros(*q.shape[:2], q.shape[3], v.shape[3])
    reads = []
    for qs, ks, vs, gates in zip(*(x.split(chunk, 2) for x in (q, k, v, gate)), strict=True):
        total = gates.cumsum(2)[..., None]
        between = (total - total.mT).tril().exp().tril()
        reads.append(total.exp() * qs @ state + (qs @ ks.mT * between) @ vs)
        state = total[:, :, -1:].exp() * state + (ks * (total[:, :, -1:] - total).exp()).mT @ vs
    return torch.cat(reads, 2), state


def read_before_write(y: Tensor, state: Tensor, q: Tensor, v: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
    """Turns the results of gated linear attention with k = q into those of `recurrent_attention`."""
    return y.float() - q.float().square().sum(-1, keepdim=True) * v, state * decay[:, None, None]


def recurrent_attention(q: Tensor, v: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
    gate = decay.log()[:, None].expand(q.shape[:3])
    return read_before_write(*gated_linear_attention(q, q, v, gate), q, v, decay)


def decode_step(q: Tensor, v: Tensor, rho: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
    context = (q.mT * rho).sum(2, keepdim=True).to(q.dtype)
    return context, (rho + q.mT.float() * v) * decay[:, None, None]


def selected_pair_u4(x: Tensor, selected: Tensor, group: int, **banks: Tensor) -> tuple[Tensor, Tensor]:
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=x.device)

    def project(bank: str) -> Tensor:
        words, scales, biases = (banks[f"{bank}_{part}"][selected][..., None] for part in ("codes", "scales", "biases"))
        codes = ((words >> shifts) & 15).flatten(-2).unflatten(-1, (-1, group))
        weights = (codes * scales.float() + biases).flatten(-2)
        return (weights * x[:, None, None]).sum(-1).to(x.dtype)

    return project("gate"), project("up")


def rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    return functional.rms_norm(x, gain.shape, gain, 1e-6)


def residual_norm(x: Tensor, update: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x + update, gain.shape, gain, bias)


def batch_norm(x: Tensor, gain: Tensor) -> Tensor:
    return functional.batch_norm(x, None, None, gain, training=True)


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), labels.long())


def swiglu(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return (functional.silu(x @ gate) * (x @ up)) @ down


def convolution(x: Tensor, w: Tensor) -> Tensor:
    return functional.conv2d(x, w, padding=1)


def average_pool(x: Tensor) -> Tensor:
    return functional.avg_pool2d(x, 2)


def embedding_bag(table: Tensor, ids: Tensor) -> Tensor:
    return table.float()[ids].mean(1).to(table.dtype)


def gated_average(x: Tensor, gate: Tensor) -> Tensor:
    """A scan by doubling."""
    kept = gate.float().sigmoid()
    average, reach = x * (1 - kept), 1
    while reach < x.shape[1]:
        earlier, kept_earlier = (functional.pad(part, (0, 0, reach, -reach)) for part in (average, kept))
        average, kept, reach = average + kept * earlier, kept * kept_earlier, 2 * reach
    return average.to(x.dtype)
