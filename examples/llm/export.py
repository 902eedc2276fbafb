"""Exports a Llama-style model as a static chat page that runs on WebGPU."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

from safetensors.numpy import save
from typer import Argument, BadParameter, Option

from dragonc import DragonError
from dragonc.cli.output import write_files

from . import console
from .chat import cache_length, encode, read_tokenizer
from .checkpoint import DEFAULT_MODEL, Config, locate, read_tensors
from .model import PIECE, SOURCE
from .weights import GROUP, prepare

_PAGE = Path(__file__).with_name("page")
# Each of Hugging Face's packages that the page carries, with its version and its ES module.
_LIBRARIES = {"tokenizers": ("0.2.0", "dist/tokenizers.min.mjs"), "jinja": ("0.5.13", "dist/index.js")}


def export(
    model: Annotated[str, Argument(help="A folder, or a model's name on the Hugging Face Hub.")] = DEFAULT_MODEL,
    output: Annotated[Path, Option("-o", "--output", help="The folder to serve.")] = Path("chat-page"),
    int4: Annotated[bool, Option("--int4", help="Quantise the weights to 4 bits.")] = False,
    context: Annotated[int | None, Option(min=2, help="Tokens in the cache. Default: 2048, or all that fit.")] = None,
    count: Annotated[int, Option(min=1, help="The most tokens in one answer.")] = 512,
    top_k: Annotated[int, Option(min=1, help="Draw from this many of the likeliest tokens.")] = 40,
) -> None:
    """Write a page that needs only a static file server. It takes its tokenizer library from npm."""
    folder = locate(model)
    if output.resolve() == folder.resolve():
        raise BadParameter("the page would overwrite files of the model", param_hint="--output")
    config = Config.read(folder)
    context = cache_length(context, config)
    tokenizer = read_tokenizer(folder, config)
    # A template that cannot be rendered is refused here, and not in a visitor's browser.
    encode(tokenizer, [{"role": "user", "content": "Hello"}])
    files = {source.name: source.read_bytes() for source in _PAGE.iterdir()} | _libraries()
    files["weights.safetensors"] = save(prepare(config, read_tensors(folder, config), int4))
    print("Compiling for wgsl...", file=sys.stderr)
    files |= _modules(config, int4, context, min(top_k, config.words))
    files["tokenizer.json"] = tokenizer.backend_tokenizer.to_str().encode()
    settings = {
        "name": Path(model).resolve().name,
        "format": "int4" if int4 else "bf16",
        "layers": config.layers,
        "epsilon": config.epsilon,
        "tied": config.tied,
        "cacheShape": [2, config.cached_heads, context, config.head_width],
        "context": context,
        "piece": PIECE,
        "count": count,
        "stopTokens": config.stop_tokens,
        "template": tokenizer.get_chat_template(),
        "specialTokens": tokenizer.special_tokens_map,
    }
    files["settings.json"] = json.dumps(settings, indent=1).encode()
    write_files(output, files)
    print(f"Wrote {output}. Serve it with `python -m http.server -d {output}` and open http://localhost:8000")


def _libraries() -> dict[str, bytes]:
    if (npm := shutil.which("npm")) is None:
        raise DragonError("the page's tokenizer library comes from npm, which is not on PATH; install Node.js")
    packages = [f"@huggingface/{name}@{version}" for name, (version, _) in _LIBRARIES.items()]
    files = {}
    with tempfile.TemporaryDirectory() as folder:
        _run("npm install", npm, "install", "--prefix", folder, "--ignore-scripts", "--no-audit", *packages)
        for name, (_, module) in _LIBRARIES.items():
            package = Path(folder, "node_modules", "@huggingface", name)
            files[f"{name}.js"] = (package / module).read_bytes()
            files[f"{name}.LICENSE.txt"] = (package / "LICENSE").read_bytes()
    return files


def _modules(config: Config, int4: bool, context: int, top_k: int) -> dict[str, bytes]:
    """Return the runtime, and a module for each op. Those that read a prompt are compiled for a piece of it too."""
    suffix, group = ("_int4", {"group": GROUP}) if int4 else ("", {})
    table = {"V": config.words, "E": config.width}
    embed = table | {"N": config.head_width}
    layer = {"E": config.width, "G": config.cached_heads, "S": context, "N": config.head_width, "F": config.hidden}
    modules = {
        "head": (f"head{suffix}", table | {"T": 1}, group),
        "sample": ("sample", {"V": config.words}, {"K": top_k}),
    }
    for use, length in (("token", 1), ("piece", PIECE)):
        modules[f"embed-{use}"] = f"embed{suffix}", embed | {"T": length}, group
        modules[f"layer-{use}"] = f"layer{suffix}", layer | {"T": length}, group | {"H": config.heads}

    files = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, (op, dims, consts) in modules.items():
            options = [f"--op={op}", "--target=wgsl", "--dtype=bf16", f"--output={folder}"]
            options += [f"--dim={dim}={size}" for dim, size in dims.items()]
            options += [f"--set={const}={value}" for const, value in consts.items()]
            _run(f"compiling {op}", sys.executable, "-m", "dragonc.cli", "compile", str(SOURCE), *options)
            files[f"{name}.js"] = Path(folder, f"{op}.js").read_bytes()
        return files | {"dragonc-runtime.js": Path(folder, "dragonc-runtime.js").read_bytes()}


def _run(action: str, *command: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise DragonError(f"{action} failed: {done.stderr.strip()}")


if __name__ == "__main__":
    console.run(export)
