"""Makes Triton's autotuner, on which fla relies, take seconds in place of minutes. Every candidate still competes."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch
from zlib import crc32

import torch

FINALISTS = 3


def compile_one_share(share: int, shares: int) -> None:
    """From now on a tuned kernel runs its share of the candidates once each, and chooses none. Results mean nothing."""
    from triton.runtime.autotuner import Autotuner

    def run(tuner: Any, *arguments: Any, **options: Any) -> None:
        torch.cuda.empty_cache()  # The processes share the card's memory.
        tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
        tuner.do_bench = lambda kernel, quantiles: kernel()
        candidates = tuner.prune_configs(options) if len(tuner.configs) > 1 else tuner.configs
        # The name shifts the shares, so that kernels with few candidates do not all fall to the first.
        first = (share + crc32(tuner.base_fn.__name__.encode())) % shares
        for candidate in candidates[first::shares]:
            tuner._bench(*arguments, config=candidate, **options)

    Autotuner.run = run


def screen_candidates() -> None:
    """From now on each candidate is timed for 5 ms, and only the fastest few for the autotuner's usual 100 ms."""
    from triton.runtime.autotuner import Autotuner
    from triton.testing import do_bench

    every: Callable[..., list[Any]] = Autotuner.prune_configs

    def finalists(tuner: Any, options: dict[str, Any]) -> list[Any]:
        candidates = every(tuner, options)
        if len(candidates) <= FINALISTS:
            return candidates
        with patch.dict(vars(tuner), do_bench=partial(do_bench, warmup=1, rep=5)):
            times = [tuner._bench(*tuner.nargs.values(), config=candidate, **options) for candidate in candidates]
        return [candidates[place] for place in sorted(range(len(times)), key=times.__getitem__)[:FINALISTS]]

    Autotuner.prune_configs = finalists
