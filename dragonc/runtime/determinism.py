"""What the caller has set in torch, found without importing it.

While another thread imports torch, `sys.modules` holds a module that lacks most of its names.
"""

import sys
from dataclasses import replace

from dragonc.driver.options import Options


def options_in_force(options: Options) -> Options:
    """`torch.use_deterministic_algorithms(True)` implies `deterministic`."""
    torch = sys.modules.get("torch")
    warns = getattr(torch, "is_deterministic_algorithms_warn_only_enabled", None)
    if options.deterministic or not (torch and warns and torch.are_deterministic_algorithms_enabled()):
        return options
    return replace(options, deterministic=True, warn_only=warns())
