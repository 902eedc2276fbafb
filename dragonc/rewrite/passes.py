"""The order of the passes."""

from typing import TypeAlias

from dragonc.ir.nodes import Note
from dragonc.ir.program import Program, SizeFacts
from dragonc.rewrite.hoist import hoist_factors
from dragonc.rewrite.merge import merge_equal_tensors
from dragonc.rewrite.quotients import mark_exact_quotients
from dragonc.rewrite.simplify import simplify

ScanForm: TypeAlias = str | int | None


def before_derivative(program: Program, sizes: SizeFacts, scan_form: ScanForm = None) -> Program:
    roots = simplify(mark_exact_quotients(program.roots))
    return program.with_roots(merge_equal_tensors(simplify(hoist_factors(roots, sizes))))


before_schedule = before_derivative


def scan_forms(program: Program, sizes: SizeFacts, scan_form: ScanForm = None) -> list[tuple[Note, str]]:
    return []
