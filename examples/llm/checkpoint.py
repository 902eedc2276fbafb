"""Finds a Llama checkpoint in Hugging Face's format, and reads its sizes and tensors."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_FLOATS = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}
# What llama.dragon computes, in the words of config.json.
_SUPPORTED = {"model_type": "llama", "hidden_act": "silu", "attention_bias": False, "mlp_bias": False}


class CheckpointError(Exception):
    """A model that cannot be found, read or run."""


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    heads: int
    cached_heads: int
    head_width: int
    hidden: int
    words: int
    positions: int
    epsilon: float
    tied: bool
    rope: dict[str, Any]
    stop_tokens: tuple[int, ...] = ()

    @classmethod
    def read(cls, folder: Path) -> Self:
        from huggingface_hub.errors import StrictDataclassError
        from transformers import LlamaConfig

        path = folder / "config.json"
        if not path.is_file():
            raise CheckpointError(f"{folder} has no config.json")
        stated = _read_json(path)
        for key, value in _SUPPORTED.items():
            found = stated.get(key, None if key == "model_type" else value)
            if found != value:
                raise CheckpointError(f"{path}: {key} is {found!r}, and only {value!r} is supported")
        if "quantization_config" in stated:
            raise CheckpointError(f"{path}: the weights are quantised already; start from floating ones")
        try:
            config = LlamaConfig.from_dict(stated)
        except (StrictDataclassError, ArithmeticError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"{path}: {' '.join(str(error).split())}") from error
        heads, cached, rope = config.num_attention_heads, config.num_key_value_heads, config.rope_parameters
        if rope["rope_type"] not in ("default", "llama3"):
            raise CheckpointError(f"{path}: rope_type is {rope['rope_type']!r}; 'default' and 'llama3' are supported")
        if rope.get("partial_rotary_factor", 1) != 1 or config.head_dim % 2:
            raise CheckpointError(f"{path}: the rotary embedding must cover whole heads of an even width")
        if cached < 1 or heads % cached:
            raise CheckpointError(f"{path}: {heads} attention heads cannot share {cached} key-value heads")
        generation = folder / "generation_config.json"
        stop = (_read_json(generation) if generation.is_file() else {}).get("eos_token_id", config.eos_token_id)
        return cls(
            layers=config.num_hidden_layers,
            width=config.hidden_size,
            heads=heads,
            cached_heads=cached,
            head_width=config.head_dim,
            hidden=config.intermediate_size,
            words=config.vocab_size,
            positions=config.max_position_embeddings,
            epsilon=config.rms_norm_eps,
            tied=config.tie_word_embeddings,
            rope=rope,
            stop_tokens=() if stop is None else tuple(np.ravel(stop).tolist()),
        )

    def frequencies(self) -> np.ndarray:
        """Return the angle that each entry of a head turns by for one position. Both halves turn alike."""
        half = self.rope["rope_theta"] ** -(np.arange(0, self.head_width, 2) / self.head_width)
        if self.rope["rope_type"] == "llama3":
            # Slow rotations are slowed further, fast ones are kept, and those between are blended.
            turns = self.rope["original_max_position_embeddings"] * half / (2 * np.pi)
            bounds = self.rope["low_freq_factor"], self.rope["high_freq_factor"]
            half = half * np.interp(turns, bounds, (1 / self.rope["factor"], 1))
        return np.tile(half, 2).astype(np.float32)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each tensor that the checkpoint must hold."""
        queries, keys = self.heads * self.head_width, self.cached_heads * self.head_width
        layer = {
            "input_layernorm": (self.width,),
            "self_attn.q_proj": (queries, self.width),
            "self_attn.k_proj": (keys, self.width),
            "self_attn.v_proj": (keys, self.width),
            "self_attn.o_proj": (self.width, queries),
            "post_attention_layernorm": (self.width,),
            "mlp.gate_proj": (self.hidden, self.width),
            "mlp.up_proj": (self.hidden, self.width),
            "mlp.down_proj": (self.width, self.hidden),
        }
        shapes = {"model.embed_tokens": (self.words, self.width), "model.norm": (self.width,)}
        shapes |= {f"model.layers.{i}.{name}": shape for i in range(self.layers) for name, shape in layer.items()}
        shapes |= {} if self.tied else {"lm_head": (self.words, self.width)}
        return {f"{name}.weight": shape for name, shape in shapes.items()}


def locate(model: str) -> Path:
    """Return the folder of that name, or download the model of that name from the Hugging Face Hub."""
    from huggingface_hub import hf_hub_download, snapshot_download

    if Path(model).is_dir():
        return Path(model)
    try:
        # A model that cannot run is refused before its weights are fetched.
        Config.read(Path(hf_hub_download(model, "config.json")).parent)
        wanted = ["*.json", "*.jinja", "tokenizer.model", "model*.safetensors"]
        return Path(snapshot_download(model, allow_patterns=wanted, ignore_patterns="*/*"))
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise CheckpointError(f"{model} is not a folder, and could not be downloaded: {reason}") from error


def read_tensors(folder: Path, config: Config) -> dict[str, np.ndarray]:
    """Return the tensors of `config.shapes()`, from one file or from shards."""
    paths, shapes, tensors = sorted(folder.glob("model*.safetensors")), config.shapes(), {}
    if not paths:
        raise CheckpointError(f"{folder} has no model.safetensors")
    for path in paths:
        try:
            with safe_open(path, "numpy") as file:
                # Old checkpoints hold the rotary frequencies, and some hold a tied head.
                extra = [
                    name for name in file.keys() - shapes.keys() if not name.endswith(("inv_freq", "lm_head.weight"))
                ]
                if extra:
                    raise CheckpointError(f"{path} holds {min(extra)}, which config.json does not describe")
                for name in sorted(shapes.keys() & file.keys()):
                    header = file.get_slice(name)
                    if header.get_dtype() not in _FLOATS:
                        raise CheckpointError(f"{path}: {name} is {header.get_dtype()}, not {' or '.join(_FLOATS)}")
                    if tuple(header.get_shape()) != shapes[name]:
                        raise CheckpointError(
                            f"{path}: {name} has shape {header.get_shape()}, but config.json gives {list(shapes[name])}"
                        )
                    tensors[name] = file.get_tensor(name)
        except SafetensorError as error:
            raise CheckpointError(f"{path} is truncated or is not a safetensors file: {error}") from error
    if missing := [name for name in shapes if name not in tensors]:
        raise CheckpointError(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    return tensors


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path} is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return content
