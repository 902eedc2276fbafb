"""What the ops of dense.dragon are measured against."""

from dataclasses import replace

import torch
from torch import Tensor

from examples.benchmarks import batch_peers, dense_formulas
from examples.benchmarks.peers import Arguments, Contender

CUBLAS = Contender("torch.matmul, cuBLAS", dense_formulas.matmul)
COMPILED_LOSS = Contender("PyTorch, compiled", dense_formulas.head_loss, compile_mode="default")


def _soft_cap(score: Tensor, batch: Tensor, head: Tensor, t: Tensor, s: Tensor) -> Tensor:
    return dense_formulas.soft_capped(score)


def _with_window(q: Tensor, k: Tensor, v: Tensor, width: int) -> Arguments:
    def is_seen(batch: Tensor, head: Tensor, t: Tensor, s: Tensor) -> Tensor:
        return (s <= t) & (t - s < width)

    return batch_peers.with_block_mask(q, k, v, is_seen) | {"score_mod": _soft_cap}


FLEX = replace(batch_peers.FLEX, arrange=_with_window)


def _as_rnn(x: Tensor, w: Tensor) -> Arguments:
    """PyTorch cannot turn off cuDNN's input weight, so it is the identity.

    Beyond the op's work, cuDNN multiplies x and its gradient by that weight, and finds that weight's own gradient.
    """
    batch, _, size = x.shape
    # cuDNN keeps both weights and room for two biases in one buffer. Any other layout is copied on every call.
    flat = torch.cat([torch.eye(size).to(w), w, w.new_zeros(2, size)]).half()
    steps = x.transpose(0, 1).contiguous().half()
    start = steps.new_zeros(1, batch, size)
    return {"x": steps, "start": start, "identity": flat[:size].detach(), "w": flat[size : 2 * size]}


def _rnn(x: Tensor, start: Tensor, identity: Tensor, w: Tensor) -> Tensor:
    """This is the call that nn.RNN makes. The module itself would cut the gradient off from the op's own weight."""
    layer = {"has_biases": False, "num_layers": 1, "dropout": 0.0, "bidirectional": False, "batch_first": False}
    return torch.rnn_tanh(x, start, [identity, w], train=x.requires_grad or w.requires_grad, **layer)[0]


CUDNN_RNN = Contender("nn.RNN, cuDNN in f16", _rnn, _as_rnn, lambda y, arguments: y.transpose(0, 1))
