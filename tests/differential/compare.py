"""Runs one program on a target, through the public API, and compares values and gradients with the interpreter's."""

import random
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import torch

import dragonc
from dragonc.backends.triton.cost import cards
from dragonc.backends.wgsl.cost.target import WebGpuTarget
from dragonc.ir.program import SizeFacts
from dragonc.runtime import sizes
from dragonc.runtime.triton import launch as triton_launch
from dragonc.runtime.wgsl.memory import Pool
from dragonc.schedule.fusion import alongside, search
from dragonc.schedule.fusion.group import Group
from dragonc.schedule.lower import expressions, tile_lists
from dragonc.schedule.nest import masks
from dragonc.schedule.prepare import outline, relayout
from tests.support.gluon import warps_specialised
from tests.support.rewriting import always_grouped, chunks_of
from tests.support.single_precision import allowed_errors, largest_error

PRECISIONS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# The largest error, relative to the largest element of the result or to 1.
TOLERANCES = {"f32": 1e-4, "f16": 1e-2, "bf16": 6e-2}


@contextmanager
def sizes_known(knowledge):
    """A first call has its sizes "fixed", later ones are "bucketed", and ahead of time they have "no limit"."""
    with ExitStack() as patches:
        if knowledge != "fixed":
            patches.enter_context(patch.object(sizes.SizePolicy, "fixes", lambda policy, name, size: False))
        if knowledge == "no limit":
            patches.enter_context(
                patch.object(sizes, "SizeFacts", lambda typical, limit, varying=(): SizeFacts(typical, {}, varying))
            )
        yield


@contextmanager
def prices_shaken(seed):
    """Small sizes always favour the same few plans. Random prices reach those of large sizes, and of tuning."""
    rng, seconds = random.Random(seed), Group.seconds.fget
    factor_of_group = cache(lambda group: 2 ** rng.uniform(0, 4))

    def shaken(prices):
        def cheapest_first(target, work, every=False):
            factor = 2 ** rng.uniform(0, 2)
            return sorted(
                p._replace(seconds=p.seconds * factor * rng.uniform(1, 2)) for p in prices(target, work, True)
            )

        return cheapest_first

    with ExitStack() as patches:
        if seed is not None:
            patches.enter_context(patch.object(Group, "seconds", property(lambda g: seconds(g) * factor_of_group(g))))
            patches.enter_context(patch.object(cards, "_DESCRIPTOR_SECONDS", 0))
            patches.enter_context(patch.multiple(alongside, _FEWEST_TERMS=0, _CHUNK_LENGTHS=(2, 3, 16)))
            patches.enter_context(patch.multiple(search, _MOST_CACHED_TERMS=0, _PIVOT_PART_LENGTHS=(3, 16)))
            patches.enter_context(patch.object(expressions, "band_height", lambda *kernel: 3))
            patches.enter_context(patch.object(relayout, "MATRIX_SIDE", 4))
            for target in (cards.Card, WebGpuTarget):
                patches.enter_context(patch.object(target, "prices", shaken(target.prices)))
        yield


@contextmanager
def data_followed(always):
    with ExitStack() as patches:
        if always:
            patches.enter_context(always_grouped())
            for module in (masks, outline, tile_lists):
                patches.enter_context(patch.object(module, "LONGEST_UNLISTED", 16))
        yield


@contextmanager
def poisoned():
    """Memory that a kernel should have written, and did not, holds NaN or -1."""
    empty, take = torch.empty, Pool.take

    def poisoned_empty(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        tensor.untyped_storage().fill_(0xFF)
        return tensor

    def poisoned_take(pool, size):
        memory = take(pool, size)
        for buffer in memory:
            pool._device.queue.write_buffer(buffer, 0, b"\xff" * buffer.size)
        return memory

    with (
        patch.object(torch, "empty", poisoned_empty),
        patch.object(triton_launch._QUICK_TORCH, "empty", poisoned_empty),
        patch.object(Pool, "take", poisoned_take),
    ):
        yield


def _tensors(case, device):
    declarations = case.source[case.source.index("op main") :]
    tensors = {name: torch.from_numpy(value.copy("K")).to(device) for name, value in case.arguments.items()}
    precision = PRECISIONS[case.precision]
    return {name: x.to(precision) if f"{name}: float" in declarations else x for name, x in tensors.items()}


def _as_list(results):
    """An op without arguments gives NumPy arrays."""
    return [torch.as_tensor(result) for result in (results if isinstance(results, tuple) else [results])]


def run(case, target):
    """The results and then the gradients, by name."""
    device = "cuda" if target == "triton" and torch.cuda.is_available() else "cpu"
    op, arguments = dragonc.parse(case.source)["main"].compile(target), _tensors(case, device)
    wrt = [name for name, x in arguments.items() if x.is_floating_point()]
    for name in wrt:
        arguments[name].requires_grad_(case.through_autograd)
    results = dict(zip(case.results, _as_list(op(**arguments)), strict=True))
    floats = {name: y for name, y in results.items() if y.is_floating_point()}
    if wrt and floats:
        rng = np.random.default_rng(1)
        cotangents = [torch.tensor(rng.integers(-8, 9, y.shape) / 8).to(y) for y in floats.values()]
        if case.through_autograd:
            inputs = [arguments[name] for name in wrt]
            gradients = torch.autograd.grad(list(floats.values()), inputs, cotangents, materialize_grads=True)
        else:
            named = {f"d_{name}": d for name, d in zip(floats, cotangents, strict=True)}
            gradients = _as_list(op.vjp(wrt)(**arguments, **named))
        results |= {f"grad_{name}": gradient for name, gradient in zip(wrt, gradients, strict=True)}
    return {name: value.detach().cpu() for name, value in results.items()}


def assert_same(name, found, expected, tolerance):
    """NaN equals nothing, not even NaN."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), f"{name} has another shape or type"
    if expected.numel():
        error = (found.double() - expected.double()).abs().max().item()
        allowed = tolerance * max(expected.abs().max().item(), 1) if expected.is_floating_point() else 0
        assert error <= allowed, f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed"


def _fixed_bar(case):
    expected = run(case, "interp")
    return lambda where, name, found: assert_same(where, found, expected[name], TOLERANCES[case.precision])


def _bar_of_f32(case):
    """What is not finite in an argument is masked, so any other value in its place gives the same results."""
    clean = {name: np.nan_to_num(x, nan=0.5, posinf=0.5, neginf=0.5) for name, x in case.arguments.items()}
    case = replace(case, arguments={name: np.asarray(x) for name, x in clean.items()})
    expected = run(case, "interp")
    allowed = allowed_errors(lambda: run(case, "interp"), expected)

    def assert_close(where, name, found):
        error = largest_error(found, expected[name])
        assert error <= allowed[name], f"{where} is off by {error:.3g}, where {allowed[name]:.3g} is allowed"

    return assert_close


def check(case, targets):
    assert_close = (_bar_of_f32 if case.is_hard else _fixed_bar)(case)
    with poisoned(), chunks_of(case.chunk), sizes_known(case.knowledge), data_followed(case.follows_data):
        for target in ["interp"] * case.is_hard + list(targets):
            # Each target starts its prices afresh, so that it fails alike without the others, or on another card.
            with prices_shaken(case.shake), warps_specialised(0) if case.specialises_warps else nullcontext():
                results = run(case, target)
            for name, found in results.items():
                assert_close(f"on {target}, {name}", name, found)
