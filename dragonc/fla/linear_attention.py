"""fla's functions for gated sums of outer products."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dragonc.errors import ArgumentError
from dragonc.fla import options
from dragonc.fla.adapters import run

if TYPE_CHECKING:
    from torch import Tensor


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    return_intermediate_states: bool = False,
) -> tuple[Tensor, Tensor | None]:
    name = "chunk_gla"
    options.refuse(name, return_intermediate_states=return_intermediate_states)
    return run(
        name,
        "gla",
        {"q": ("q", q), "k": ("k", k), "v": ("v", v), "gate": ("g", g)},
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        state_v_first=state_v_first,
    )


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    name = "fused_recurrent_gla"
    state_v_first = options.v_first(state_v_first, kwargs)
    options.refuse(name, gv=gv, reverse=reverse, out=out, **kwargs)
    return run(
        name,
        "gla",
        {"q": ("q", q), "k": ("k", k), "v": ("v", v), "gate": ("gk", gk)},
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        state_v_first=state_v_first,
    )


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    name = "chunk_simple_gla"
    state_v_first = options.v_first(state_v_first, kwargs)
    options.refuse(name, **kwargs)
    return run(
        name,
        "simple_gla",
        {"q": ("q", q), "k": ("k", k), "v": ("v", v), "gate": _one_gate(name, g, g_gamma)},
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        state_v_first=state_v_first,
    )


def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    name = "fused_recurrent_simple_gla"
    state_v_first = options.v_first(state_v_first, kwargs)
    options.refuse(name, reverse=reverse, out=out, **kwargs)
    return run(
        name,
        "simple_gla",
        {"q": ("q", q), "k": ("k", k), "v": ("v", v), "gate": _one_gate(name, g, g_gamma)},
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        state_v_first=state_v_first,
    )


def _one_gate(function: str, g: Tensor | None, g_gamma: Tensor | None) -> tuple[str, Tensor | None]:
    if g is not None and g_gamma is not None:
        raise ArgumentError(f"{function}: argument 'g_gamma' is not supported together with 'g'; add it to 'g'")
    return ("g", g) if g_gamma is None else ("g_gamma", g_gamma)
