"""The operators that exported programs name. Their names and schemas are a stored format, and must never change.

They are defined as soon as both dragonc and torch are imported, so the compiler is imported only when one runs.

    op         the op as JSON: see `pickling/format.py`, which also gives its version
    precision  the autocast type at the call, such as "bf16", or ""
    kinds      a letter for each parameter: the list that holds its argument (t, i, f, w), or "-" for none

torch can save neither an empty list of numbers nor a mixed one. It cannot load an empty list of results, so an op with
none returns one empty tensor.
"""

from functools import partial
from importlib import import_module
from typing import Any

import torch

_PARAMETERS = "str op, str precision, str kinds, Tensor[] tensors, Scalar[]? integers, Scalar[]? floats"


def _run(kernel: str, *arguments: Any) -> Any:
    return getattr(import_module("dragonc.runtime.torch.exported"), kernel)(*arguments)


# They are no composites, so that `run_decompositions` leaves them whole: what they decompose into is no stored format.
_LIBRARY = torch.library.Library("dragonc", "FRAGMENT")
_LIBRARY.define(f"exported({_PARAMETERS}) -> Tensor[]")
_LIBRARY.define(f"exported_in_place({_PARAMETERS}, Tensor(a!)[] inout) -> Tensor[]")
for _name in ("exported", "exported_in_place"):
    _LIBRARY.impl(_name, partial(_run, "with_autograd"), "Autograd")
    _LIBRARY.impl(_name, partial(_run, "below_autograd"), "CompositeExplicitAutograd")
_LIBRARY.impl("exported", partial(_run, "with_autograd"), "FuncTorchDynamicLayerFrontMode")
