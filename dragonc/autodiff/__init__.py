"""Reverse-mode differentiation, from tensor IR to tensor IR."""

from dragonc.autodiff.program import differentiate, drop_gradient_marks

__all__ = ["differentiate", "drop_gradient_marks"]
