"""Reports products to torch's `FlopCounterMode`.

A counter copies torch's formulas when it is made, which may be before any op has run and defined its operators. So
this is imported along with torch's module, and one operator that does nothing carries every count.
"""

from collections.abc import Callable

import torch
from torch.utils import flop_counter
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_LIBRARY = torch.library.Library("dragonc", "FRAGMENT")
_LIBRARY.define("products(SymInt flops) -> ()")
_LIBRARY.impl("products", lambda flops: None, "CompositeExplicitAutograd")
flop_counter.register_flop_formula(torch.ops.dragonc.products)(lambda flops, **_: flops)


def report(flops: Callable[[], int]) -> None:
    """Nothing is counted or traced unless a counter is listening."""
    if any(isinstance(mode, flop_counter._FlopCounterMode) for mode in _get_current_dispatch_mode_stack()):
        torch.ops.dragonc.products(flops())
