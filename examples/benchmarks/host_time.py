"""The host time of a cached call on Triton, in microseconds.    python examples/benchmarks/host_time.py

"No launches" runs all of a call but its kernels, for which it only allocates results. It needs no GPU.
With one, some small layers are also timed with their backward pass, beside eager PyTorch and torch.compile.
"""

import os
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.nn import functional

import dragonc
from dragonc.runtime import targets

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# Few enough that the device's queue never fills and makes the host wait.
_CALLS, _ROUNDS = 100, 30
# Some ops of common.dragon, each in PyTorch and with the shapes of its arguments.
_LAYERS: dict[str, tuple[Callable[..., torch.Tensor], list[tuple[int, ...]]]] = {
    "residual_norm": (
        lambda x, update, gain, bias: functional.layer_norm(x + update, gain.shape, gain, bias),
        [(64, 256), (64, 256), (256,), (256,)],
    ),
    "average_pool": (partial(functional.avg_pool2d, kernel_size=2), [(2, 8, 16, 16)]),
    "convolution": (partial(functional.conv2d, padding=1), [(2, 16, 16, 16), (16, 16, 3, 3)]),
}


def calls() -> dict[str, Callable[[], Any]]:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.float16, device=DEVICE)

    lowrank, attention = (op.compile("triton") for op in (dragonc.ops.relu_lowrank, dragonc.ops.recurrent_attention))
    x, w, q = normal(1, 1, 16, 16), normal(2, 16, 16), normal(1, 2, 1, 16)
    trained, state, decay = w.clone().requires_grad_(), normal(1, 2, 16, 16).float(), normal(2).float()
    return {
        "relu_lowrank": lambda: lowrank(x, w),
        "relu_lowrank, with a number": lambda: lowrank(x, w, threshold=0.1),
        "relu_lowrank, recording for autograd": lambda: lowrank(x, trained),
        "recurrent_attention, one step": lambda: attention(q, q, state, decay),
    }


def microseconds(call: Callable[[], Any]) -> float:
    call()
    wait = torch.cuda.synchronize if ON_GPU else "pass"
    return min(timeit.repeat(call, wait, number=_CALLS, repeat=_ROUNDS)) / _CALLS * 1e6


def training_microseconds(layer: Callable[..., Any], shapes: list[tuple[int, ...]]) -> float:
    leaves = [torch.randn(shape, dtype=torch.bfloat16, device=DEVICE, requires_grad=True) for shape in shapes]
    cotangent = torch.randn_like(layer(*leaves))
    return microseconds(lambda: torch.autograd.grad(layer(*leaves), leaves, cotangent))


def print_layers() -> None:
    ops = dragonc.load(Path(__file__).with_name("common.dragon"))
    print(f"{'forward and backward':40}{'dragonc':>12}{'eager':>12}{'compiled':>12}")
    for name, (eager, shapes) in _LAYERS.items():
        times = [training_microseconds(layer, shapes) for layer in (ops[name], eager, torch.compile(eager))]
        print(f"{name:40}" + "".join(f"{time:12.0f}" for time in times))


@contextmanager
def skippable_launches() -> Iterator[dict[str, bool]]:
    """While `skip` is set, each plan that has run once returns empty tensors like its results."""
    switch, load = {"skip": False}, targets.load

    def load_skippable(*plan: Any) -> Callable[..., Any]:
        kernels, results = load(*plan), []

        def run(*arguments: Any, **options: Any) -> Any:
            if switch["skip"] and results:
                return [torch.empty_like(result) for result in results]
            found = kernels(*arguments, **options)
            if not results:
                results.extend(result.detach() for result in found)
            return found

        return run

    with patch.object(targets, "load", load_skippable):
        yield switch


def main() -> None:
    if not ON_GPU:
        os.environ.setdefault("TRITON_INTERPRET", "1")
    print(f"{torch.cuda.get_device_name() if ON_GPU else 'CPU'}, torch {torch.__version__}")
    print(f"{'':40}{'no launches':>12}{'whole call':>12}")
    with skippable_launches() as switch:
        for name, call in calls().items():
            switch["skip"] = False
            whole = f"{microseconds(call):.1f}" if ON_GPU else "-"
            switch["skip"] = True
            print(f"{name:40}{microseconds(call):12.1f}{whole:>12}")
    one = torch.ones(1, device=DEVICE)
    print(f"{'for scale, torch.add':40}{'':12}{microseconds(lambda: one + one):12.1f}")
    if ON_GPU:
        print_layers()


if __name__ == "__main__":
    main()
