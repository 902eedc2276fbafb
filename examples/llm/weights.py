"""Turns a checkpoint's tensors into the arguments of the ops in llama.dragon."""

from collections.abc import Mapping

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

import dragonc

from .checkpoint import CheckpointError, Config

# This many 4-bit weights share a scale and a bias.
GROUP = 32

# Each parameter of a layer, and the tensors whose rows it joins.
_LAYER = {
    "attention_gain": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "out": ["self_attn.o_proj"],
    "mlp_gain": ["post_attention_layernorm"],
    "gate": ["mlp.gate_proj"],
    "up": ["mlp.up_proj"],
    "down": ["mlp.down_proj"],
}


def prepare(
    config: Config, tensors: Mapping[str, np.ndarray], int4: bool = False, dtype: DTypeLike = ml_dtypes.bfloat16
) -> dict[str, np.ndarray]:
    """Return arrays named embed.PARAMETER, layers.INDEX.PARAMETER and head.PARAMETER.

    A tied head has no table of its own.
    """
    sources = {"embed.table": ["model.embed_tokens"], "head.gain": ["model.norm"]}
    sources |= {} if config.tied else {"head.table": ["lm_head"]}
    for i in range(config.layers):
        for name, parts in _LAYER.items():
            sources[f"layers.{i}.{name}"] = [f"model.layers.{i}.{part}" for part in parts]

    weights = {"embed.frequencies": config.frequencies()}
    for name, parts in sources.items():
        array = np.concatenate([tensors[f"{part}.weight"] for part in parts]).astype(dtype, copy=False)
        if not int4 or array.ndim == 1:
            weights[name] = array
        elif array.shape[1] % GROUP:
            raise CheckpointError(
                f"int4 needs rows of a multiple of {GROUP} weights, but {parts[0]} has {array.shape[1]}"
            )
        else:
            codes, scales, biases = dragonc.quantize_affine(array, bits=4, group=GROUP)
            weights |= {f"{name}_codes": codes, f"{name}_scales": scales, f"{name}_biases": biases}
    return weights


def random_tensors(config: Config, seed: int = 0) -> dict[str, np.ndarray]:
    """Return a checkpoint's tensors, drawn so that each layer's values stay near 1."""
    rng = np.random.default_rng(seed)
    tensors = {}
    for name, shape in config.shapes().items():
        uniform = rng.random(shape, np.float32) - 0.5
        tensors[name] = 1 + uniform if len(shape) == 1 else uniform * np.float32((12 / shape[1]) ** 0.5)
    return tensors
