"""Chats with a Llama-style model in the terminal."""

import random
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import Annotated

from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from typer import Argument, BadParameter, Option

from . import console
from .checkpoint import DEFAULT_MODEL, CheckpointError, Config, locate, read_tensors
from .devices import Target, open_device
from .model import Llama
from .weights import prepare

Message = dict[str, str]


def chat(
    model: Annotated[str, Argument(help="A folder, or a model's name on the Hugging Face Hub.")] = DEFAULT_MODEL,
    target: Annotated[Target | None, Option(help="Default: triton if PyTorch has a GPU, or wgsl.")] = None,
    int4: Annotated[bool, Option("--int4", help="Quantise the weights to 4 bits.")] = False,
    context: Annotated[int | None, Option(min=2, help="Tokens in the cache. Default: 2048, or all that fit.")] = None,
    count: Annotated[int, Option(min=1, help="The most tokens in one answer.")] = 512,
    temperature: Annotated[float, Option(min=0, max=100, help="0 always takes the likeliest token.")] = 0.4,
    top_k: Annotated[int, Option(min=1, help="Draw from this many of the likeliest tokens.")] = 40,
    seed: Annotated[int | None, Option(help="Default: another in each run.")] = None,
) -> None:
    """Answer each line of input. Ctrl-C cuts an answer short, and Ctrl-D ends the chat."""
    device, folder = open_device(target), locate(model)
    config = Config.read(folder)
    context = cache_length(context, config)
    tokenizer = read_tokenizer(folder, config)
    weights = prepare(config, read_tensors(folder, config), int4)
    print(f"Compiling for {device.target}...", file=sys.stderr)
    llama = Llama(config, weights, device, context, top_k)
    del weights

    seeds, history = random.Random(seed), []
    for line in _lines():
        messages = [*history, {"role": "user", "content": line}]
        # The oldest exchanges are forgotten to leave room for an answer.
        while len(prompt := encode(tokenizer, messages)) > context - min(count, context // 4) and len(messages) > 1:
            del messages[:2]
        if len(prompt) > context:
            print(f"That takes {len(prompt)} tokens, and --context is {context}.", file=sys.stderr)
            continue
        tokens = islice(llama.generate(prompt, temperature, seeds.getrandbits(31)), count)
        answer = _show(tokenizer, takewhile(lambda token: token not in config.stop_tokens, tokens))
        history = [*messages, {"role": "assistant", "content": answer}]


def cache_length(context: int | None, config: Config) -> int:
    context = context or min(2048, config.positions)
    if context > config.positions:
        raise BadParameter(f"the model has {config.positions} positions", param_hint="--context")
    return context


def read_tokenizer(folder: Path, config: Config) -> PreTrainedTokenizerBase:
    if not (folder / "tokenizer.json").is_file():
        raise CheckpointError(f"{folder} has no tokenizer.json")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises no narrower class.
        raise CheckpointError(f"the tokenizer in {folder} cannot be read: {error}") from error
    if not tokenizer.chat_template:
        raise CheckpointError(f"{folder} has no chat template; choose a model that is tuned to follow instructions")
    if len(tokenizer) > config.words:
        raise CheckpointError(f"the tokenizer in {folder} has {len(tokenizer)} tokens, but the model {config.words}")
    return tokenizer


def encode(tokenizer: PreTrainedTokenizerBase, messages: list[Message]) -> list[int]:
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    except TemplateError as error:
        raise CheckpointError(f"the model's chat template failed: {error}") from error


def _lines() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        if line:
            yield line


def _show(tokenizer: PreTrainedTokenizerBase, tokens: Iterator[int]) -> str:
    """Print the text as it comes, then the rate after the first token, and return the text."""
    stream, pieces, times = DecodeStream(skip_special_tokens=True), [], []
    with suppress(KeyboardInterrupt):
        for token in tokens:
            times.append(time.perf_counter())
            pieces.append(stream.step(tokenizer.backend_tokenizer, token) or "")
            print(pieces[-1], end="", flush=True)
    print(flush=True)
    if len(times) > 1:
        print(f"[{len(times)} tokens, {(len(times) - 1) / (times[-1] - times[0]):.1f} a second]", file=sys.stderr)
    return "".join(pieces)


if __name__ == "__main__":
    console.run(chat)
