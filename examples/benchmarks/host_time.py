"""The host time of a cached call on Triton, in microseconds.    python examples/benchmarks/host_time.py

"No launches" runs all of a call but its kernels, for which it only allocates results. It needs no GPU.
"""

import os
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

import dragonc
from dragonc.runtime import targets

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# Few enough that the device's queue never fills and makes the host wait.
_CALLS, _ROUNDS = 100, 30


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


@contextmanager
def skippable_launches() -> Iterator[dict[str, bool]]:
    """While `skip` is set, each plan that has run once returns empty tensors like its results."""
    switch, load = {"skip": False}, targets.load

    def load_skippable(*plan: Any) -> Callable[..., Any]:
        kernels, results = load(*plan), []

        def run(*arguments: Any, sizes: Any) -> Any:
            if switch["skip"] and results:
                return [torch.empty_like(result) for result in results]
            found = kernels(*arguments, sizes=sizes)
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


if __name__ == "__main__":
    main()
