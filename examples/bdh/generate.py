"""Generates text from a checkpoint, one byte at a time, with carried state."""

import codecs
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import checkpoint
import console
import torch
import training
from model import BDH
from typer import Argument, BadParameter, Option

# A long prompt is read in pieces, so that memory does not grow with it.
_PROMPT_PIECE = 512


@torch.inference_mode()
def sample(model: BDH, prompt: bytes, count: int, temperature: float) -> Iterator[int]:
    """The bytes that follow. At temperature 0 each is the likeliest."""
    tokens, state = torch.tensor([list(prompt)], device=model.encoder.device), None
    for _ in range(count):
        for piece in tokens.split(_PROMPT_PIECE, dim=1):
            logits, state = model.extend(piece, state)
        scores = logits[:, -1].float()
        if temperature:
            tokens = torch.multinomial((scores / temperature).softmax(-1), 1)
        else:
            tokens = scores.argmax(-1, keepdim=True)
        yield int(tokens)


def generate(
    path: Annotated[Path, Argument(help="A checkpoint with the published tensor names.")] = Path("bdh.safetensors"),
    prompt: str = "The ",
    count: Annotated[int, Option(min=0, help="How many bytes to generate.")] = 200,
    temperature: Annotated[float, Option(min=0)] = 0.8,
    layers: Annotated[int | None, Option(min=1, help="Default: the checkpoint's, or 6 if it does not say.")] = None,
    target: Annotated[str | None, Option(help="interp, triton or wgsl. Default: triton on a GPU, or interp.")] = None,
    seed: int = 0,
) -> None:
    """Continue a prompt."""
    if not prompt:
        raise BadParameter("the model needs at least one byte to continue from", param_hint="--prompt")
    saved = checkpoint.read(path)
    model = BDH(replace(saved.config, layers=layers or saved.config.layers), target=target)
    saved.load_weights(model)
    torch.manual_seed(seed)
    generated = sample(model.to(training.default_device()), prompt.encode(), count, temperature)
    print(prompt, end="")
    for text in codecs.iterdecode((bytes([byte]) for byte in generated), "utf-8", "replace"):
        print(text, end="", flush=True)
    print()


if __name__ == "__main__":
    console.run(generate)
