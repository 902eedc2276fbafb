"""What dragonc is measured against. Each peer gets its arguments in the layout it likes best, outside the timing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from examples.benchmarks import formulas

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Contender:
    """Only `function` is timed. `arrange` makes its arguments, and `restore` gives its results the op's meaning."""

    name: str
    function: Callable[..., Any]
    arrange: Callable[..., Arguments] = dict
    restore: Callable[[Any, Arguments], Any] = lambda results, arguments: results
    compile_mode: str | None = None
    uses_triton_autotuner: bool = False

    def build(self) -> Callable[..., Any]:
        if self.compile_mode is None:
            return self.function
        torch.compiler.reset()
        return torch.compile(self.function, mode=self.compile_mode, fullgraph=True, dynamic=False)


def compiled(eager: Contender) -> tuple[Contender, ...]:
    # CUDA graphs would add a copy of every argument to the time.
    return (
        replace(eager, name=f"{eager.name}, max-autotune", compile_mode="max-autotune-no-cudagraphs"),
        replace(eager, name=f"{eager.name}, compiled", compile_mode="default"),
    )


def pytorch(formula: Callable[..., Any]) -> tuple[Contender, ...]:
    eager = Contender("PyTorch", formula)
    return (*compiled(eager), eager)


def _relu_lowrank_einsum(x: Tensor, w: Tensor, threshold: float, mask: Tensor) -> Tensor:
    """One matrix product for all heads, which leaves its result in the order [B, T, H, N]."""
    return torch.relu(torch.einsum("bte,hen->bhtn", x[:, 0], w) - threshold) * mask


RELU_LOWRANK = (*pytorch(formulas.relu_lowrank), compiled(Contender("PyTorch einsum", _relu_lowrank_einsum))[0])


def _scaled_int_mm(x: Tensor, w: Tensor, scale: float) -> Tensor:
    return torch._int_mm(x, w.T) * scale


def _lowrank_matrices(x: Tensor, w: Tensor, x_scale: float, w_scale: float) -> Arguments:
    rows, columns = formulas.unpacked_rows(x), formulas.unpacked_rows(w.mT)
    return {"x": rows.flatten(0, 2), "w": columns.flatten(0, 1), "scale": x_scale * w_scale}


def _lowrank_result(y: Tensor, arguments: Arguments) -> Tensor:
    return y.view(len(arguments["x"]), -1, len(arguments["w"]), arguments["w"].shape[2]).transpose(1, 2)


def _tail_matrices(x: Tensor, w: Tensor, x_scale: float, w_scale: float) -> Arguments:
    rows, columns = formulas.unpacked_rows(x.transpose(1, 2)), formulas.unpacked_rows(w.permute(2, 0, 1))
    return {"x": rows.flatten(2).flatten(0, 1), "w": columns.flatten(1), "scale": x_scale * w_scale}


def _tail_result(y: Tensor, arguments: Arguments) -> Tensor:
    return y.unflatten(0, (len(arguments["x"]), 1, -1))


INT_MM_LOWRANK = compiled(Contender("torch._int_mm", _scaled_int_mm, _lowrank_matrices, _lowrank_result))
INT_MM_TAIL = compiled(Contender("torch._int_mm", _scaled_int_mm, _tail_matrices, _tail_result))


@cache
def fla_op(name: str) -> Callable[..., Any]:
    # On Hopper before Triton 3.7.1, fla refuses its gated backward pass, which can be miscompiled. Here it is checked.
    import_module("fla.ops.common.chunk_o").TRITON_ABOVE_3_7_1 = True  # type: ignore[attr-defined]
    return getattr(import_module(f"fla.ops.{name}"), f"chunk_{name}")


def _fla_chunked(name: str, arrange: Callable[..., Arguments] = dict, **options: Any) -> Contender:
    """fla's `chunk_<name>`, without a final state. It takes the op's arguments by name, unless they are arranged."""
    return Contender(
        f"fla chunk_{name}",
        lambda **arguments: fla_op(name)(**arguments, **options)[0],
        arrange,
        uses_triton_autotuner=True,
    )


def _writes_as_steps(q: Tensor, g: Tensor, **writes: Tensor) -> Arguments:
    return {"q": q, "g": g} | {name: tensor.flatten(1, 2) for name, tensor in writes.items()}


FLA_RECURRENCES = {
    "gated_delta": _fla_chunked("gated_delta_rule", scale=1.0),
    "gla": _fla_chunked("gla", scale=1.0),
    "kda": _fla_chunked("kda", scale=1.0),
    "rwkv7": _fla_chunked("rwkv7", lambda q, g, c, **rest: {"r": q, "w": g, "b": c, **rest}, scale=1.0),
    "simple_gla": _fla_chunked("simple_gla", scale=1.0),
    "hgrn": _fla_chunked("hgrn"),
    "comba": _fla_chunked("comba", scale=1.0),
    "delta_product": _fla_chunked("gated_delta_product", _writes_as_steps, num_householder=2, scale=1.0),
    "rwkv6": _fla_chunked("rwkv6", lambda q, g, bonus, **rest: {"r": q, "w": g, "u": bonus, **rest}, scale=1.0),
    "gdn2": _fla_chunked("gdn2", lambda erase, **rest: {"b": erase, **rest}, scale=1.0),
    "retention": _fla_chunked("retention", lambda gamma, **rest: rest, scale=1.0),
}


def _chunk_simple_gla(q: Tensor, v: Tensor, k: Tensor | None = None, **gates: Tensor) -> tuple[Tensor, Tensor]:
    return fla_op("simple_gla")(q, q if k is None else k, v, scale=1.0, output_final_state=True, **gates)


def _time_major(**tensors: Tensor) -> Arguments:
    return {name: tensor.transpose(1, 2).contiguous() for name, tensor in tensors.items()}


def _head_major(results: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    return results[0].transpose(1, 2), results[1]


_fla = partial(Contender, "fla chunk_simple_gla", _chunk_simple_gla, uses_triton_autotuner=True)
FLA_DECAYED = _fla(
    lambda q, v, decay: _time_major(q=q, v=v) | {"g_gamma": decay.log()},
    lambda results, arguments: formulas.read_before_write(*_head_major(results), **arguments),
)
FLA_GATED = _fla(
    lambda q, k, v, gate: _time_major(q=q, k=k, v=v, g=gate),
    lambda results, arguments: _head_major(results),
)


def _causal_sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    grouped = q.shape[1] != k.shape[1]
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)


SDPA = (
    Contender("scaled_dot_product_attention, cuDNN", partial(_causal_sdpa, SDPBackend.CUDNN_ATTENTION)),
    Contender("scaled_dot_product_attention, flash", partial(_causal_sdpa, SDPBackend.FLASH_ATTENTION)),
)
