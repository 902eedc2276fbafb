"""The benchmark table. Importing it needs no GPU."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import prod
from pathlib import Path
from typing import Any

import torch

import dragonc
from dragonc.frontend import parse_definitions, standard_definitions
from examples.benchmarks import (
    batch_formulas,
    batch_inputs,
    batch_peers,
    dense_formulas,
    dense_inputs,
    dense_peers,
    formulas,
    inputs,
    peers,
    recurrence_formulas,
    recurrence_inputs,
)
from examples.benchmarks.peers import Arguments, Contender

FORWARD, TRAINING = "fwd", "fwd+bwd"
OURS = "dragonc"


@dataclass(frozen=True)
class Row:
    """`targets` are speed-ups over the fastest peer, forward and then with the gradients of `wrt`.

    `op_name` is a standard op, or one in `file` under examples/. A ragged row is compared with its `neighbour`.
    A row with a `sample` is checked in float64, on only that many of the last entries along those dimensions.
    With `in_no_more_memory`, a target is met only if the peak memory is at most that peer's.
    """

    name: str
    op_name: str
    sizes: dict[str, int]
    make: Callable[..., Arguments]
    formula: Callable[..., Any]
    peers: tuple[Contender, ...]
    targets: tuple[float, ...] = ()
    wrt: tuple[str, ...] = ()
    file: str | None = None
    tolerance: float = 2e-2
    quadratic_in_time: bool = False
    neighbour: str | None = None
    sample: dict[str, int] = field(default_factory=dict)
    in_no_more_memory: bool = False

    @property
    def op(self) -> dragonc.Op:
        """A fresh op, which is compiled for this row's sizes, as the peers are."""
        if self.file is None:
            return dragonc.Op(standard_definitions()[self.op_name])
        return dragonc.load(Path(__file__).parents[1] / self.file)[self.op_name]

    @cached_property
    def dimensions(self) -> dict[str, tuple[str, ...]]:
        """The declared shape of each parameter and result, by name."""
        source = None if self.file is None else (Path(__file__).parents[1] / self.file).read_text()
        signature = (parse_definitions(source) if source else standard_definitions())[self.op_name].signature
        return {x.name: tuple(map(str, x.shape)) for x in (*signature.parameters, *signature.results)}

    @property
    def passes(self) -> tuple[str, ...]:
        return (FORWARD, TRAINING) if self.wrt else (FORWARD,)

    @property
    def work(self) -> int:
        return prod(self.sizes.values()) * (self.sizes["T"] if self.quadratic_in_time else 1)

    def arguments(self, device: str) -> Arguments:
        with torch.device(device):
            return self.make(**self.sizes)

    def contenders(self, tune: bool = False) -> tuple[Contender, ...]:
        return (Contender(OURS, self.op.compile("triton", tune=tune)), *self.peers)

    def resized(self, suffix: str, **sizes: int) -> Row:
        known = {name: size for name, size in sizes.items() if name in self.sizes}
        return replace(self, name=f"{self.name}.{suffix}", sizes=self.sizes | known)


def _row(name: str, sizes: dict[str, int], against: tuple[Contender, ...] = (), op: str = "", **rest: Any) -> Row:
    formula = getattr(formulas, name)
    return Row(name, op or name, sizes, getattr(inputs, name), formula, against or peers.pytorch(formula), **rest)


def _common(name: str, wrt: str, **sizes: int) -> Row:
    without_autotuning = peers.pytorch(getattr(formulas, name))[1:]
    return _row(name, sizes, without_autotuning, wrt=tuple(wrt.split()), file="benchmarks/common.dragon")


def _recurrence(name: str, wrt: str, targets: tuple[float, ...], **sizes: int) -> Row:
    return Row(
        name,
        name,
        sizes,
        getattr(recurrence_inputs, name),
        getattr(recurrence_formulas, name),
        (peers.FLA_RECURRENCES[name],) if targets else (),
        targets,
        tuple(wrt.split()),
        "benchmarks/recurrences.dragon",
        sample={"B": 1, "H": 1, "D": 128},
    )


def _conditions(row: Row) -> list[Row]:
    row = replace(row, targets=(1.0, 1.0))
    return [
        row.resized("long", B=2, T=16384, H=16),
        row.resized("few_heads", B=1, T=32768, H=4),
        replace(row.resized("steep"), make=partial(recurrence_inputs.with_steep_gates, row.make)),
    ]


def _batch(name: str, peer: Contender | None, wrt: str, targets: tuple[float, ...], **sizes: int) -> Row:
    make, formula, against = getattr(batch_inputs, name), getattr(batch_formulas, name), (peer,) if peer else ()
    return Row(name, name, sizes, make, formula, against, targets, tuple(wrt.split()), "benchmarks/batches.dragon")


def _dense(name: str, against: tuple[Contender, ...], wrt: str, targets: tuple[float, ...], **sizes: int) -> Row:
    make, formula = getattr(dense_inputs, name), getattr(dense_formulas, name)
    return Row(name, name, sizes, make, formula, against, targets, tuple(wrt.split()), "benchmarks/dense.dragon")


def _with_last_group(row: Row) -> Row:
    """The gradients of a group's keys and values come from all its heads, so the sample must have just those."""
    return replace(row, sample={"B": 1, "G": 1, "H": row.sizes["H"] // row.sizes["G"]})


def _skewed(row: Row, make: Callable[..., Arguments]) -> Row:
    return replace(row.resized("skewed"), make=make, targets=(1.0, 1.0))


def _ragged(row: Row, suffix: str = "ragged", **sizes: int) -> Row:
    return replace(row.resized(suffix, **sizes), peers=(), targets=(), neighbour=row.name)


def _small(row: Row, suffix: str = "small", T: int = 128) -> Row:
    return replace(row.resized(suffix, B=8, H=4, T=T, E=256, N=128, D=256), targets=(1.0,) * len(row.passes))


_PROJECTION = {"B": 8, "H": 4, "T": 512, "E": 256, "N": 8192}
_ATTENTION = {"B": 4, "H": 8, "T": 4096, "N": 64, "D": 64}
_LONG = {"B": 4, "H": 16, "T": 8192, "N": 128, "D": 128}
_WIDE = {"B": 8, "H": 4, "T": 512, "N": 8192, "D": 256}
_HEADS = {"B": 4, "T": 4096, "H": 32, "K": 128, "V": 128}
_NARROW_HEADS = _HEADS | {"H": 64, "K": 64, "V": 64}

_relu = _row("relu_lowrank", _PROJECTION, peers.RELU_LOWRANK, targets=(1.9, 1.5), wrt=("x", "w"))
_packed = _row("packed_lowrank", _PROJECTION, peers.INT_MM_LOWRANK, targets=(2.2,), tolerance=1e-5)
_packed_tail = _row("packed_decoder_tail", _PROJECTION, peers.INT_MM_TAIL, targets=(2.2,), tolerance=1e-5)
_row_l1 = _row("row_l1_attention", _ATTENTION, targets=(5.0, 3.0), wrt=("q", "v"), quadratic_in_time=True)
_long = _row("recurrent_attention", _LONG, (peers.FLA_DECAYED,), targets=(2.0, 1.8), wrt=("q", "v"))
_wide = _row(
    "stateless_attention",
    _WIDE,
    targets=(1.0, 2.5),
    wrt=("q", "v"),
    file="benchmarks/stateless_attention.dragon",
    quadratic_in_time=True,
)
_experts = _row("selected_pair_u4", {"M": 1, "K": 8, "X": 64, "O": 1536, "I": 4096}, targets=(1.8,))
_gated = _row(  # Its gate is one number for each head. That of `gla` has one for each key.
    "gated_linear_attention",
    _LONG,
    (peers.FLA_GATED,),
    targets=(1.0,),
    wrt=("q", "k", "v", "gate"),
    file="gated_linear_attention.dragon",
)
_causal = _row(
    "causal_attention",
    _ATTENTION,
    peers.SDPA,
    targets=(1 / 1.5, 1 / 1.5),
    wrt=("q", "k", "v"),
    file="softmax_attention.dragon",
    quadratic_in_time=True,
)
_tail = _row("decoder_tail", _PROJECTION, wrt=("x", "w"))
_quantize = _row("quantize_pack", {"B": 8, "H": 4, "T": 512, "E": 256}, tolerance=0.0)
_step = _row("decode_step", _WIDE, op="recurrent_attention")
_gated_delta = _recurrence("gated_delta", "q k v g beta", (1.8, 1.4), **_HEADS)
_gla = _recurrence("gla", "q k v g", (2.0, 2.0), **_HEADS)
_kda = _recurrence("kda", "q k v g beta", (1.7, 1.4), **_HEADS)
_documents = _batch("documents", batch_peers.FLEX, "q k v", (1.2, 1.1), H=16, T=32768, N=128)
_packed_delta = _batch(
    "packed_delta", batch_peers.FLA_PACKED, "q k v g beta start", (1.5, 1.2), T=16384, H=32, K=128, V=128
)
_documents, _packed_delta = (replace(row, sample={"H": 1}) for row in (_documents, _packed_delta))
_routed = _batch("experts", batch_peers.GROUPED_MM, "x w", (1.2, 1.2), M=16384, I=2048, O=1024, X=32)
_top = replace(_batch("top", batch_peers.TOPK, "", (1.0,), M=16384, X=256, count=8), tolerance=0.0)
_prompt = replace(_experts.resized("prompt", M=4096), formula=batch_formulas.selected_pair_u4, peers=(), targets=())
_windowed = _dense("windowed", (dense_peers.FLEX,), "q k v", (1.4, 1.4), H=16, T=32768, N=128, width=1024)
_head_loss = _dense("head_loss", (dense_peers.COMPILED_LOSS,), "x w", (1.0, 1.0), T=8192, E=2048, V=65536)

GROUPS = {
    "main": [_relu, _packed, _packed_tail, _row_l1, _long, _wide, _experts, _gated, _causal],
    "ragged": [
        *(_ragged(row, T=500, N=8000) for row in (_relu, _packed, _packed_tail, _wide)),
        *(_ragged(row, T=4000) for row in (_row_l1, _long, _gated, _causal)),
        _ragged(_long, "ragged_long", T=8000),
        _ragged(_experts, O=1500),
    ],
    "small": [
        *(_small(row) for row in (_relu, _packed, _packed_tail, _tail, _quantize, _row_l1, _wide)),
        *(_small(replace(row, wrt=()), "decode", T=1) for row in (_relu, _tail)),
        replace(_small(_step, T=1), name="recurrent_attention.decode"),
    ],
    "common": [
        _common("rms_norm", "x gain", T=16384, E=4096),
        _common("residual_norm", "x update gain bias", T=32768, E=768),
        _common("batch_norm", "x gain", B=64, C=256, S=3136),
        _common("softmax", "x", T=16384, V=4096),
        _common("cross_entropy", "logits", T=4096, V=32768),
        _common("swiglu", "x gate up down", T=8192, E=1024, N=4096),
        _common("convolution", "x w", B=32, C=128, O=128, H=56, W=56),
        _common("average_pool", "x", B=64, C=64, H=112, W=112),
        _common("embedding_bag", "table", V=100000, E=256, B=16384, K=32),
        _common("gated_average", "x gate", B=8, T=2048, E=2048),
    ],
    "recurrences": [
        _gated_delta,
        _gla,
        _kda,
        _recurrence("rwkv7", "q g k v a c", (2.5, 2.0), **_NARROW_HEADS),
        _recurrence("simple_gla", "q k v g", (1.8, 2.0), **_HEADS),
        _recurrence("hgrn", "x g", (3.0, 2.5), B=2, T=16384, D=2048),
        _recurrence("mamba", "x dt a_log bb cc", (), B=8, T=2048, D=2048, N=16),
    ],
    "recurrence_conditions": [*_conditions(_gated_delta), *_conditions(_gla), *_conditions(_kda)],
    "other_recurrences": [
        _recurrence("comba", "q k v p g beta", (1.0, 1.0), **_HEADS),
        _recurrence("delta_product", "q k v g beta", (1.0, 1.0), **_HEADS),
        _recurrence("rwkv6", "q k v g bonus", (1.0, 1.0), **_NARROW_HEADS),
        _recurrence("gdn2", "q k v g erase w", (1.0, 1.0), **_HEADS),
        _recurrence("retention", "q k v", (1.0, 1.0), **_HEADS),
    ],
    "batches": [
        _documents,
        _skewed(_documents, partial(_documents.make, share_of_first=0.9)),
        _packed_delta,
        _skewed(_packed_delta, partial(_packed_delta.make, share_of_first=0.9)),
        _routed,
        _skewed(_routed, partial(batch_inputs.with_one_expert, _routed.make)),
        _top,
        _top.resized("vocabulary", M=1, X=151936, count=40),
        _batch("selected_pair", None, "", (), **_prompt.sizes),
        replace(_prompt, neighbour="selected_pair"),
    ],
    "serving": [
        _batch("delta_step", None, "", (), B=256, S=1024, H=32, K=128, V=128),
        _batch("decode", batch_peers.SDPA, "", (1.0,), B=16, H=32, G=8, S=8192, N=128),
    ],
    "dense": [
        _dense("matmul", (dense_peers.CUBLAS,), "a b", (0.95, 0.95), M=8192, K=8192, N=8192),
        _with_last_group(_dense("gqa", peers.SDPA, "q k v", (0.95, 0.9), B=2, H=32, G=8, T=8192, N=128)),
        replace(_windowed, sample={"H": 1}),
        replace(_head_loss, in_no_more_memory=True),
        _dense("elman", (dense_peers.CUDNN_RNN,), "x w", (0.8, 0.8), B=64, T=1024, N=256),
    ],
}
ROWS = {row.name: row for group in GROUPS.values() for row in group}
