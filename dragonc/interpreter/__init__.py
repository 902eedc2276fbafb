"""The reference: the tensor IR evaluated with NumPy in float64."""

from dragonc.interpreter.evaluate import interpret

__all__ = ["interpret"]
