"""Compiles a program and its gradient for a GPU that is not there, to show faults that the CPU interpreter hides."""

from contextlib import nullcontext

from dragonc.backends.triton import TARGETS
from dragonc.backends.triton.cost.cards import with_gluon
from dragonc.ir.types import DType, Kind
from dragonc.kernel_ir.kernel import MatMul
from tests.differential.compare import chunks_of, data_followed, prices_shaken
from tests.support.gluon import warps_specialised
from tests.support.offline import compile_plans, hazards
from tests.support.plans import definition_of, forward_plan, gradient_plan, statements


def _plans(case, card):
    signature = definition_of(case.source).signature
    floats = [p.name for p in signature.parameters if p.dtype.kind is Kind.FLOAT and p.name in case.arguments]
    differentiable = floats and any(result.dtype.kind is Kind.FLOAT for result in signature.results)
    sizes = case.sizes if case.knowledge == "fixed" else {}
    card, warps = (with_gluon(card), warps_specialised(0)) if case.specialises_warps else (card, nullcontext())
    with chunks_of(case.chunk), data_followed(case.follows_data), prices_shaken(case.shake), warps:
        makers = [forward_plan, gradient_plan] if differentiable else [forward_plan]
        return [make(case.source, sizes, card, precision=DType(case.precision)) for make in makers]


def _check_for(case, card):
    plans = _plans(case, card)
    asks_for_tf32 = any(product.operand_type is DType.TF32 for plan in plans for product in statements(plan, MatMul))
    kernels = compile_plans(lambda card: plans, card, listing=card.name == "sm_90")
    for kernel in kernels:
        assert kernel.shared_bytes <= card.shared_bytes, f"on {card.name}, {kernel.name} needs {kernel.shared_bytes} B"
        found = hazards(kernel)
        if asks_for_tf32:
            found.pop("products in TF32", None)
        assert not found, f"on {card.name}, {kernel.name} has {found}"
    return len(kernels)


def check_offline(case, cards):
    """The number of kernels checked. It needs a process without TRITON_INTERPRET."""
    return sum(_check_for(case, TARGETS[name]) for name in cards)
