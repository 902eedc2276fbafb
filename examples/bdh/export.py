"""Exports a checkpoint as a static page that generates text with WebGPU."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import checkpoint
import console
import numpy as np
from safetensors.numpy import save
from typer import Argument, Exit, Option
from weights import VOCABULARY, Config, Weights

import dragonc
from dragonc.cli.output import write_files

_HERE = Path(__file__).parent
_INT8_MAX = 127


def quantize_columns(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[H, I, O] floats as int8 codes, and the [H, O] scales that restore them."""
    scales = np.maximum(np.abs(weights).max(1) / _INT8_MAX, 1e-12)
    return np.rint(weights / scales[:, None]).astype(np.int8), scales


def _page_tensors(model: Weights, int8: bool) -> dict[str, np.ndarray]:
    """Under the names of the parameters in web.dragon."""
    tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    tensors["table"] = tensors.pop("embed.weight")
    tensors["decoder"] = tensors["decoder"].reshape(model.config.heads, -1, model.config.width)
    for name in ("encoder", "encoder_v", "decoder") if int8 else ():
        codes, tensors[f"{name}_scales"] = quantize_columns(tensors[name])
        tensors[name] = dragonc.pack(codes, "i8", axis=1)
    return tensors


def _compiled(config: Config, step: str) -> dict[str, bytes]:
    ends, layer = f"V={VOCABULARY},E={config.width}", f"H={config.heads},N={config.neurons},E={config.width}"
    with tempfile.TemporaryDirectory() as folder:
        for op, dims in (("embed", ends), (step, layer), ("predict", ends)):
            options = ["--op", op, "--target", "wgsl", "--dim", dims, "-o", folder]
            command = [sys.executable, "-m", "dragonc.cli", "compile", str(_HERE / "web.dragon"), *options]
            if subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
                raise Exit(1)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def export(
    path: Annotated[Path, Argument(help="A checkpoint with the published tensor names.")] = Path("bdh.safetensors"),
    output: Annotated[Path, Option("-o", "--output", help="The folder to serve.")] = Path("bdh-page"),
    int8: Annotated[bool, Option(help="Store the layer's weights in int8.")] = False,
    layers: Annotated[int | None, Option(min=1, help="Default: the checkpoint's, or 6 if it does not say.")] = None,
) -> None:
    """Write a page that needs only a static file server."""
    saved = checkpoint.read(path)
    model = Weights(replace(saved.config, layers=layers or saved.config.layers))
    saved.load_weights(model)
    step = "int8_step" if int8 else "float_step"
    files = {source.name: source.read_bytes() for source in (_HERE / "page").iterdir()} | _compiled(model.config, step)
    files["weights.safetensors"] = save(_page_tensors(model, int8), {"layers": str(model.config.layers), "step": step})
    write_files(output, files)
    print(f"Wrote {output}. Serve it with `python -m http.server -d {output}` and open http://localhost:8000")


if __name__ == "__main__":
    console.run(export)
