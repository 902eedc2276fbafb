"""fla's functions whose writes read the state. Arguments that only steer its kernels are accepted and unused."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dragonc.fla import options
from dragonc.fla.adapters import run

if TYPE_CHECKING:
    from torch import Tensor


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    name = "chunk_gated_delta_rule"
    A_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    gate = options.head_gate(name, g, A_log, dt_bias) if kwargs.pop("use_gate_in_kernel", False) else {}
    state_v_first = options.v_first(state_v_first, kwargs)
    options.refuse(name, cp_context=cp_context, return_intermediate_states=return_intermediate_states, **kwargs)
    return run(
        name,
        "gated_delta",
        {"q": ("q", q), "k": ("k", k), "v": ("v", v), "gate": ("g", g), "beta": ("beta", beta)},
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        state_v_first=state_v_first,
        unit_length=use_qk_l2norm_in_kernel,
        beta_formula=options.beta_formula(name, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        **gate,
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    name = "fused_recurrent_gated_delta_rule"
    gate = options.head_gate(name, g, A_log, dt_bias) if use_gate_in_kernel else {}
    state_v_first = options.v_first(state_v_first, kwargs)
    options.refuse(name, gk=gk, gv=gv, **kwargs)
    return run(
        name,
        "gated_delta",
        {"q": ("q", q), "k": ("k", k), "v": ("v", v), "gate": ("g", g), "beta": ("beta", beta)},
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        state_v_first=state_v_first,
        unit_length=use_qk_l2norm_in_kernel,
        beta_formula=options.beta_formula(name, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        **gate,
    )


def chunk_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    name = "chunk_delta_rule"
    options.refuse(name, **kwargs)
    return run(
        name,
        "gated_delta",
        {"q": ("q", q), "k": ("k", k), "v": ("v", v), "beta": ("beta", beta)},
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        unit_length=use_qk_l2norm_in_kernel,
    )


def fused_recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    return run(
        "fused_recurrent_delta_rule",
        "gated_delta",
        {"q": ("q", q), "k": ("k", k), "v": ("v", v), "beta": ("beta", beta)},
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        unit_length=use_qk_l2norm_in_kernel,
    )


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    name = "chunk_kda"
    A_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    gate = options.key_gate(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else {}
    state_v_first = options.v_first(state_v_first, kwargs)
    options.refuse(name, cp_context=cp_context, return_intermediate_states=return_intermediate_states, **kwargs)
    return run(
        name,
        "kda",
        {"q": ("q", q), "k": ("k", k), "v": ("v", v), "gate": ("g", g), "beta": ("beta", beta)},
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        state_v_first=state_v_first,
        unit_length=use_qk_l2norm_in_kernel,
        beta_formula=options.beta_formula(name, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        **gate,
    )


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    name = "fused_recurrent_kda"
    gate = options.key_gate(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else {}
    state_v_first = options.v_first(state_v_first, kwargs)
    options.refuse(name, **kwargs)
    return run(
        name,
        "kda",
        {"q": ("q", q), "k": ("k", k), "v": ("v", v), "gate": ("g", g), "beta": ("beta", beta)},
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        state_v_first=state_v_first,
        unit_length=use_qk_l2norm_in_kernel,
        beta_formula=options.beta_formula(name, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        **gate,
    )


def chunk_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    chunk_size: int | None = None,
    disable_recompute: bool = False,
    cp_context: Any = None,
    lower_bound: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    name = "chunk_rwkv7"
    options.refuse(name, cp_context=cp_context)
    return run(
        name,
        "rwkv7",
        {"q": ("r", r), "k": ("k", k), "v": ("v", v), "gate": ("w", w), "erase": ("a", a), "replace": ("b", b)},
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
    )


def fused_recurrent_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    return run(
        "fused_recurrent_rwkv7",
        "rwkv7",
        {"q": ("r", r), "k": ("k", k), "v": ("v", v), "gate": ("w", w), "erase": ("a", a), "replace": ("b", b)},
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
    )
