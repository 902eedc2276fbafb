"""Algebraic rewrites of the tensor IR. Start with `passes`."""

from dragonc.rewrite.passes import before_derivative, before_schedule, scan_forms
from dragonc.rewrite.scans.forms import ScanForm

__all__ = ["ScanForm", "before_derivative", "before_schedule", "scan_forms"]
