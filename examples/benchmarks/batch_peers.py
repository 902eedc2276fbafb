"""What the ops of batches.dragon are measured against."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from examples.benchmarks import batch_formulas
from examples.benchmarks.peers import Arguments, Contender, fla_op


def with_block_mask(q: Tensor, k: Tensor, v: Tensor, is_seen: Callable[..., Tensor]) -> Arguments:
    mask = torch.compile(create_block_mask)(is_seen, None, None, q.shape[1], k.shape[1], device=q.device)
    return {"query": q[None], "key": k[None], "value": v[None], "block_mask": mask}


def _with_documents(q: Tensor, k: Tensor, v: Tensor, doc: Tensor) -> Arguments:
    def is_seen(batch: Tensor, head: Tensor, t: Tensor, s: Tensor) -> Tensor:
        return (s <= t) & (doc[s] == doc[t])

    return with_block_mask(q, k, v, is_seen)


FLEX = Contender("flex_attention", flex_attention, _with_documents, lambda y, arguments: y[0], "default")


def _grouped_mm(x: Tensor, w: Tensor, chosen: Tensor) -> Tensor:
    keys, order = chosen.sort()
    ends = torch.searchsorted(keys, torch.arange(len(w), dtype=keys.dtype, device=x.device), right=True).int()
    rows = torch._grouped_mm(x[order], w, ends)
    return torch.empty_like(rows).index_copy(0, order, rows)


GROUPED_MM = Contender("argsort and torch._grouped_mm", _grouped_mm, compile_mode="default")


def _packed_delta(**arguments: Any) -> tuple[Tensor, Tensor]:
    y, state = fla_op("gated_delta_rule")(**arguments, scale=1.0, output_final_state=True)
    return y[0], state


def _as_one_row(offsets: Tensor, start: Tensor, **tokens: Tensor) -> Arguments:
    return {name: x[None] for name, x in tokens.items()} | {"cu_seqlens": offsets.long(), "initial_state": start}


FLA_PACKED = Contender("fla chunk_gated_delta_rule", _packed_delta, _as_one_row, uses_triton_autotuner=True)


def _in_order_of_ties(picks: Any, arguments: Arguments) -> Tensor:
    """torch.topk promises no order among equal values, so its picks count where their values are the right ones."""
    expected = batch_formulas.top(**arguments)
    return torch.where(picks.values == arguments["x"].gather(1, expected.long()), expected, -1)


TOPK = Contender("torch.topk", lambda x, count: x.topk(count), restore=_in_order_of_ties)
SDPA = Contender("scaled_dot_product_attention", batch_formulas.decode)
