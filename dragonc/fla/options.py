"""What fla's optional arguments mean here: a formula, nothing at all, or a refusal."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dragonc.errors import ArgumentError

if TYPE_CHECKING:
    from torch import Tensor

# These only steer fla's kernels, and change no result.
_HINTS = ("chunk_size",)
_INSTEAD = {
    "cp_context": "pass DTensors that are sharded along time",
    "head_first": "pass tensors as [B, T, H, K]",
    "out": "use the returned tensor",
    "reverse": "copy the layer's formula and write `scan t < T reverse`",
    "gv": "copy the layer's formula and add that decay",
    "gk": "use fused_recurrent_kda",
}


def refuse(function: str, **arguments: Any) -> None:
    """Raise an error for the first of these that is in use."""
    for name, value in arguments.items():
        if value is not None and value is not False and name not in _HINTS:
            instead = f"; {_INSTEAD[name]}" if name in _INSTEAD else ""
            raise ArgumentError(f"{function}: argument '{name}' is not supported{instead}")


def v_first(state_v_first: bool, others: dict[str, Any]) -> bool:
    """Take the older name of this option out of `others`."""
    return bool(others.pop("transpose_state_layout", False) or state_v_first)


def beta_formula(function: str, use_beta_sigmoid_in_kernel: bool, allow_neg_eigval: bool) -> str | None:
    if use_beta_sigmoid_in_kernel:
        return "2 * sigmoid({})" if allow_neg_eigval else "sigmoid({})"
    if allow_neg_eigval:
        raise ArgumentError(f"{function}: argument 'allow_neg_eigval' needs use_beta_sigmoid_in_kernel=True")
    return None


def head_gate(function: str, g: Tensor | None, A_log: Tensor | None, dt_bias: Tensor | None) -> dict[str, Any]:
    """Return the keywords that activate a gate for each head."""
    if g is None or A_log is None:
        missing = "g" if g is None else "A_log"
        raise ArgumentError(f"{function}: argument '{missing}' is missing, and use_gate_in_kernel=True needs it")
    constants = {"A_log": ("[H]", A_log), "dt_bias": ("[H]", dt_bias)}
    return {"gate_formula": "-exp(A_log[h]) * softplus({} + dt_bias[h])", "constants": constants}


def key_gate(g: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None) -> dict[str, Any]:
    """Return the keywords that activate a gate for each entry of the key."""
    constants: dict[str, tuple[str, Any]] = {
        "A_log": ("[H]", None if A_log is None else A_log.flatten()),
        "dt_bias": ("[H, K]", None if dt_bias is None else dt_bias.reshape(-1, g.shape[-1])),
    }
    if lower_bound is None:
        return {"gate_formula": "-exp(A_log[h]) * softplus({} + dt_bias[h, i])", "constants": constants}
    formula = "lower_bound * sigmoid(exp(A_log[h]) * ({} + dt_bias[h, i]))"
    return {"gate_formula": formula, "constants": constants | {"lower_bound": ("", lower_bound)}}
