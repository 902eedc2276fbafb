"""Compiles a program and its gradient for a GPU that is not there, to show faults that the CPU interpreter hides."""

from functools import partial

from dragonc.backends.triton import TARGETS
from dragonc.ir.types import DType, Kind
from tests.differential.compare import chunks_of, prices_shaken
from tests.support.offline import compile_plans, hazards
from tests.support.plans import definition_of, forward_plan, gradient_plan


def _plans(case, card):
    signature = definition_of(case.source).signature
    floats = [p.name for p in signature.parameters if p.dtype.kind is Kind.FLOAT and p.name in case.arguments]
    differentiable = floats and any(result.dtype.kind is Kind.FLOAT for result in signature.results)
    sizes = case.sizes if case.knowledge == "fixed" else {}
    with chunks_of(case.chunk), prices_shaken(case.shake):
        makers = [forward_plan, gradient_plan] if differentiable else [forward_plan]
        return [make(case.source, sizes, card, precision=DType(case.precision)) for make in makers]


def check_offline(case, cards):
    """The number of kernels checked. It needs a process without TRITON_INTERPRET."""
    checked = 0
    for name in cards:
        card, is_hopper = TARGETS[name], name == "sm_90"
        for kernel in compile_plans(partial(_plans, case), card, listing=is_hopper):
            assert kernel.shared_bytes <= card.shared_bytes, f"on {name}, {kernel.name} needs {kernel.shared_bytes} B"
            assert not (found := hazards(kernel)), f"on {name}, {kernel.name} has {found}"
            checked += 1
    return checked
