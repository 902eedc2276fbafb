"""Finds a model's recurrent layers, and gives each a class whose `forward` calls our kernels.

transformers' own `forward` stays, since it manages a cache whose interface changes between versions. It calls its
kernels as globals of its module, so it is taken from a second copy of that module, in which those are replaced. Models
that were not patched keep the first copy.
"""

import sys
from collections import Counter
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.metadata import version
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any, NamedTuple

from torch import nn

from dragonc.errors import ArgumentError, TargetError
from dragonc.patching import kernels


class _Mixer(NamedTuple):
    model: str
    layer: str
    kernels: dict[str, Callable[..., Any]]

    @property
    def module(self) -> str:
        return f"transformers.models.{self.model}.modeling_{self.model}"


_CONVOLUTION: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": kernels.convolution,
    "causal_conv1d_update": kernels.convolution_step,
}
_MIXERS = {
    "Qwen3NextGatedDeltaNet": _Mixer(
        "qwen3_next",
        "gated_delta",
        _CONVOLUTION
        | dict.fromkeys(("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"), kernels.gated_delta),
    ),
    "MambaMixer": _Mixer(
        "mamba",
        "mamba",
        {
            "causal_conv1d_fn": kernels.convolution_of_whole_rows,
            "causal_conv1d_update": kernels.convolution_step,
            "mamba_inner_fn": kernels.no_shortcut,
            "mamba_selective_scan": kernels.mamba,
            "mamba_selective_state_update": kernels.mamba_step,
        },
    ),
    "Mamba2Mixer": _Mixer(
        "mamba2",
        "mamba2",
        _CONVOLUTION
        | {
            "mamba2_split_conv1d_scan_combined": kernels.no_shortcut,
            "mamba2_chunk_scan": kernels.mamba2,
            "mamba2_selective_state_update": kernels.mamba2_step,
        },
    ),
}


def switch_layers(model: nn.Module, quiet: bool) -> dict[str, str]:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"patch: argument 'model' is a {type(model).__name__}; expected a torch.nn.Module")
    found = {name: module for name, module in model.named_modules() if _is_mixer(module)}
    if not found:
        raise ArgumentError(f"patch: {type(model).__name__} has none of transformers' {', '.join(_MIXERS)}")
    for name, module in found.items():
        # accelerate's hooks wrap `forward` too, but say where the original is.
        if "forward" in vars(module) and "_old_forward" not in vars(module):
            raise ArgumentError(f"patch: something has already replaced the `forward` of {name}; patch the model first")
    classes = {name: _patched_class(type(module).__name__) for name, module in found.items()}
    for name, module in found.items():
        module.__class__ = classes[name]
        if "_old_forward" in vars(module):
            module._old_forward = classes[name].forward.__get__(module)
    if not quiet:
        for kind, count in Counter(type(module).__name__ for module in found.values()).items():
            print(f"dragonc: {count} x {kind} now use dragonc.layers.{_MIXERS[kind].layer} and short_conv")
    return {name: _MIXERS[type(module).__name__].layer for name, module in found.items()}


def _is_mixer(module: nn.Module) -> bool:
    """A subclass may compute something else, so it does not count."""
    kind = type(module)
    return kind.__name__ in _MIXERS and kind.__module__ in (_MIXERS[kind.__name__].module, __name__)


@cache
def _patched_class(name: str) -> type[nn.Module]:
    mixer = _MIXERS[name]
    original = import_module(mixer.module)
    if missing := [function for function in mixer.kernels if not hasattr(original, function)]:
        raise TargetError(
            f"patch: transformers {version('transformers')} has no {missing[0]} for {name}; "
            "dragonc knows the versions from 5.17 to 5.27"
        )
    spec = spec_from_file_location(f"{mixer.module}_on_dragonc", original.__file__)
    assert spec is not None and spec.loader is not None
    # torch.compile finds a function's globals by the name of its module.
    copy = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(copy)
    # `kernels` wraps some functions as modules, and sends a call of one to the layer's own, which is from the first
    # copy. It goes by identity, so a new wrapper calls its own function.
    wrappers = {key: type(value)() for key, value in vars(copy).items() if isinstance(value, nn.Module)}
    vars(copy).update(wrappers | mixer.kernels)
    return type(name, (getattr(original, name),), {"forward": getattr(copy, name).forward, "__module__": __name__})


def __getattr__(name: str) -> type[nn.Module]:
    """The pickle of a patched model names its classes here."""
    if name not in _MIXERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _patched_class(name)
