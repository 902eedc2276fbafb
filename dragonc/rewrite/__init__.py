"""Algebraic rewrites of the tensor IR. Start with `passes`."""

from dragonc.rewrite.passes import ScanForm, before_derivative, before_schedule, scan_forms

__all__ = ["ScanForm", "before_derivative", "before_schedule", "scan_forms"]
