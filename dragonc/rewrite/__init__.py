"""Algebraic rewrites of the tensor IR. Start with `passes`."""

from dragonc.rewrite.grouping.products import grouped_forms
from dragonc.rewrite.logarithms import stabilise_logarithms
from dragonc.rewrite.passes import before_derivative, before_schedule, scan_forms

__all__ = ["before_derivative", "before_schedule", "grouped_forms", "scan_forms", "stabilise_logarithms"]
