"""Times a model of SmolLM2-135M's shapes, with random weights."""

import statistics
import time
from collections.abc import Iterator
from typing import Annotated

import numpy as np
from typer import BadParameter, Option

from dragonc.cli.timing import kernel_milliseconds

from . import console
from .checkpoint import Config
from .devices import Target, open_device
from .model import Llama
from .weights import prepare, random_tensors

SMOL_LM2 = Config(
    layers=30,
    width=576,
    heads=9,
    cached_heads=3,
    head_width=64,
    hidden=1536,
    words=49152,
    positions=8192,
    epsilon=1e-5,
    tied=True,
    rope={"rope_type": "default", "rope_theta": 100_000},
)
_TIMED_TOKENS = 64


def benchmark(
    target: Annotated[Target | None, Option(help="Default: triton if PyTorch has a GPU, or wgsl.")] = None,
    int4: Annotated[bool, Option("--int4", help="Quantise the weights to 4 bits.")] = False,
    context: Annotated[int, Option(min=2 * _TIMED_TOKENS, help="Tokens in the cache.")] = 2048,
    kernels: Annotated[bool, Option("--kernels", help="Also show each Triton kernel's time in a token.")] = False,
) -> None:
    """Show the time of a token, sampled and read back, in an empty cache and in a full one, and that of a prompt."""
    device = open_device(target)
    if kernels and device.target != "triton":
        raise BadParameter("only Triton's kernels can be profiled", param_hint="--kernels")
    llama = Llama(SMOL_LM2, prepare(SMOL_LM2, random_tensors(SMOL_LM2), int4), device, context)
    prompt = np.random.default_rng(0).integers(SMOL_LM2.words, size=context - _TIMED_TOKENS).tolist()

    # The first replay of a recording is slower than the rest.
    next(llama.generate(prompt[-2:]))
    empty = _median_milliseconds(llama.generate(prompt[:1], temperature=1))
    start, tokens = time.perf_counter(), llama.generate(prompt, temperature=1)
    next(tokens)
    reading, full = time.perf_counter() - start, _median_milliseconds(tokens)
    if not np.isfinite(llama.logits()).all():
        raise SystemExit("error: the logits are not finite")

    print(f"{device.target}, {'int4' if int4 else 'bf16'}, a cache of {context}")
    print(f"a token: {full:.3f} ms when the cache is full, and {empty:.3f} ms when it is empty")
    print(f"a prompt of {len(prompt)} tokens: {reading * 1e3:.1f} ms")
    if kernels:
        tokens = llama.generate(prompt, temperature=1)
        next(tokens)
        for name, milliseconds in kernel_milliseconds(lambda: next(tokens)):
            print(f"{milliseconds:8.4f} ms  {name}")


def _median_milliseconds(tokens: Iterator[int]) -> float:
    times = [time.perf_counter() for _ in zip(range(_TIMED_TOKENS), tokens, strict=False)]
    return 1e3 * statistics.median(np.diff(times))


if __name__ == "__main__":
    console.run(benchmark)
