"""Runs a layer of the library on fla's arguments, through a small op that prepares them.

That op is written for each set of options and types, so that all of a call is compiled together: normalising,
activating the gates, converting and transposing cost no launches of torch's.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dragonc.errors import ArgumentError
from dragonc.op import Op, parse

if TYPE_CHECKING:
    from torch import Tensor

# What follows batch and time in each tensor that a layer takes.
_GROUPED = {"q": "G, K", "k": "G, K", "v": "H, V"}
_FAMILIES = {
    "gated_delta": _GROUPED | {"gate": "H", "beta": "H"},
    "kda": _GROUPED | {"gate": "H, K", "beta": "H"},
    "gla": _GROUPED | {"gate": "H, K"},
    "simple_gla": _GROUPED | {"gate": "H"},
    "rwkv7": dict.fromkeys(("q", "k", "gate", "erase", "replace"), "H, K") | {"v": "H, V"},
}
_TYPES = {"torch.float16": "f16", "torch.bfloat16": "bf16"}
# These follow the working precision, and so autocast. Gates and states keep the type in which they come.
_OPERANDS = ("q", "k", "v", "erase", "replace")
_SAME_AT_EVERY_STEP = "g_gamma"
_ops: dict[str, Op] = {}


def run(
    function: str,
    layer: str,
    tokens: dict[str, tuple[str, Tensor | None]],
    *,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
    state_v_first: bool = False,
    unit_length: bool = False,
    gate_formula: str | None = None,
    beta_formula: str | None = None,
    constants: dict[str, tuple[str, Tensor | float | None]] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`tokens` gives fla's name and the value for each tensor of the layer.

    A formula says what the layer gets, in terms of `{}`, which is the given element, and of the `constants`. Those
    come with their axes, and are 0 if they are None.
    """
    given = {role: (name, x) for role, (name, x) in tokens.items() if x is not None}
    values: dict[str, Any] = dict(given.values())
    precision, keys = values["v"].dtype, values["k"].shape[-1]
    if cu_seqlens is not None:
        for name in [name for name in values if name != _SAME_AT_EVERY_STEP]:
            if values[name].shape[0] != 1:
                raise ArgumentError(
                    f"{function}: argument '{name}' has a batch of {len(values[name])}, but with cu_seqlens it must "
                    "be 1; join the sequences along the second axis"
                )
            values[name] = values[name].squeeze(0)
        values["cu_seqlens"] = cu_seqlens
    declared = tuple(
        (role, name, "float" if role in _OPERANDS and x.dtype == precision else _type_of(x))
        for role, (name, x) in given.items()
    )
    others = tuple((name, axes, _type_of(x)) for name, (axes, x) in (constants or {}).items())
    values |= {name: x for name, (_, x) in (constants or {}).items()}
    key = _built(
        function,
        layer,
        declared,
        others,
        cu_seqlens is not None,
        _type_of(initial_state),
        bool(output_final_state),
        bool(state_v_first),
        bool(unit_length),
        gate_formula,
        beta_formula,
    )
    results = _ops[key](**values, initial_state=initial_state, scale=keys**-0.5 if scale is None else scale)
    output, final_state = results if output_final_state else (results, None)
    return output if cu_seqlens is None else output.unsqueeze(0), final_state


def _type_of(value: Any) -> str:
    return _TYPES.get(str(getattr(value, "dtype", None)), "f32")


def _built(*options: Any) -> str:
    """Return the key of the op for these options. torch.compile can take a string from here, but no op."""
    key = repr(options)
    if key not in _ops:
        _ops[key] = parse(_source(*options), "dragonc.fla")[options[0]]
    return key


# What torch.compiler.assume_constant_result does, without the seconds that importing the tracer takes.
_built._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _source(
    function: str,
    layer: str,
    tokens: tuple[tuple[str, str, str], ...],
    constants: tuple[tuple[str, str, str], ...],
    is_packed: bool,
    state_type: str,
    returns_state: bool,
    state_v_first: bool,
    unit_length: bool,
    gate_formula: str | None,
    beta_formula: str | None,
) -> str:
    steps, states = ("T", "N") if is_packed else ("B, T", "B")
    state_shape = f"[{states}, H, V, K]" if state_v_first else f"[{states}, H, K, V]"
    state_index = "[n, h, j, i]" if state_v_first else "[n, h, i, j]"
    formulas = {"gate": gate_formula, "beta": beta_formula}
    parameters, statements, passed = [], [], ["start=start", "scale=scale"]
    for role, name, dtype in tokens:
        shape = f"{steps}, {_FAMILIES[layer][role]}"
        axes = "H" if name == _SAME_AT_EVERY_STEP else shape
        element = f"{name}[{_indices(axes)}]"
        if unit_length and role in ("q", "k"):
            element += f" * rsqrt(sum[m]({element.replace('i]', 'm]')} ** 2) + 1e-6)"
        parameters.append(f"{name}: {dtype}[{axes}]")
        ranges = ", ".join(f"{_indices(dim)} < {dim}" for dim in shape.split(", "))
        statements.append(f"{role}_[{ranges}] = {(formulas.get(role) or '{}').format(element)}")
        passed.append(f"{role}={role}_")
    parameters += [f"{name}: {dtype}{axes} = 0.0" for name, axes, dtype in constants]
    parameters += [f"initial_state: {state_type}{state_shape} = 0.0", "scale: f32"]
    if is_packed:
        parameters.append("cu_seqlens: i32[N + 1]")
        passed.append("offsets=cu_seqlens")
    statements.append(f"start[n, h, i, j] = initial_state{state_index}")
    statements.append(f"o, state = {layer}{'_packed' * is_packed}({', '.join(passed)})")
    results = [f"o: float[{steps}, H, V]"]
    if returns_state:
        results.append(f"final_state: f32{state_shape}")
        statements.append(f"final_state{state_index} = state[n, h, i, j]")
    body = "".join(f"    {statement}\n" for statement in statements)
    return (
        f'import "dragonc:{layer}"\n\nop {function}({", ".join(parameters)}) -> ({", ".join(results)}) {{\n{body}}}\n'
    )


def _indices(axes: str) -> str:
    return axes.translate(str.maketrans("BTHGKV", "nthuij"))
