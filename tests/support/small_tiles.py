"""Runs on small tensors the mechanisms that only large ones would call for."""

from contextlib import contextmanager
from dataclasses import asdict
from unittest.mock import patch

import torch

import dragonc
from dragonc.backends.triton import H100, Card
from dragonc.ir.program import SizeFacts
from dragonc.ir.types import DType
from dragonc.runtime import stages
from dragonc.runtime.sizes import SizePolicy
from dragonc.runtime.triton import launch as triton_launch
from tests.differential.compare import assert_same, poisoned
from tests.support.arguments import random_arguments, results_and_gradients
from tests.support.plans import definition_of

TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2}


class _Narrow(Card):
    """Its tiles are as small as matrix instructions allow, so that a small tensor has several."""

    def prices(self, work, every=False):
        side = 32 if any(product.dtype is DType.I8 for product in work.products) else 16
        sides = [a.vector for a in work.accesses] + [max(p.m, p.n, p.k) for p in work.products]
        tiles = [work.largest_tile, *(access.elements for access in work.accesses)]
        if max(sides, default=1) > side or max(tiles) > side * side:
            return []
        # Each tile takes the interpreter a millisecond, so they should be no smaller than that.
        delay = 1e-7 * work.programs * (1 + work.iterations)
        return [price._replace(seconds=price.seconds + delay) for price in super().prices(work, every)]


NARROW = _Narrow(**asdict(H100))


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


@contextmanager
def planning_for(card, typical):
    """Calls are planned for `card`, as if the sizes in `typical` were that large. It gives the plans that get made."""
    plans, load_plan = [], triton_launch.load_plan
    with (
        patch.object(triton_launch, "target_for", lambda device: card),
        patch.object(triton_launch, "load_plan", lambda plan, card: plans.append(plan) or load_plan(plan, card)),
        patch.object(SizePolicy, "fixes", lambda policy, name, size: name not in typical),
        patch.object(stages, "facts_for", lambda sizes: SizeFacts(typical, typical)),
        poisoned(),
    ):
        yield plans


def assert_all_same(found, expected, precision=torch.float32):
    """Infinities and NaNs must be in the same places."""
    for position, (a, b) in enumerate(zip(found, expected, strict=True)):
        a, b = a.detach().cpu(), b.detach().cpu()
        finite = b.isfinite()
        torch.testing.assert_close(a[~finite], b[~finite], equal_nan=True)
        assert_same(f"result {position}", a[finite], b[finite], TOLERANCES[precision])


def check(op, *all_sizes, typical=None, card=NARROW, precision=torch.float32, gradients=False, shared=False, **given):
    """Compares Triton with the interpreter at each of the sizes, and returns the plans."""
    definition = definition_of(op)
    loaded = dragonc.Op(definition)
    with planning_for(card, typical or {}) as plans:
        for sizes in all_sizes:
            arguments = random_arguments(definition.signature, sizes, precision, shared) | given
            runs = [loaded.compile(target) for target in ("triton", "interp")]
            assert_all_same(*(results_and_gradients(run, arguments, gradients) for run in runs), precision)
    return plans
