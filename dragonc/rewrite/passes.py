"""The order of the passes.

Each pass is deterministic, and decides from a tensor and what it reads. So a forward tensor comes out as the same node
whether it is rewritten alone or inside its backward program, and the two can share it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import TypeAlias

from dragonc.driver.options import Options
from dragonc.ir.nodes import Note, Tensor
from dragonc.ir.program import Program, SizeFacts
from dragonc.ir.scan_forms import TYPICAL_RATES, ScanRates
from dragonc.ir.types import DType
from dragonc.rewrite.contractions import order_sums, split_sums
from dragonc.rewrite.factor import factor_contractions
from dragonc.rewrite.grouping.cost import GroupingCosts
from dragonc.rewrite.grouping.products import gather_before_summing, group_products
from dragonc.rewrite.groups import sum_by_groups
from dragonc.rewrite.hoist import hoist_factors
from dragonc.rewrite.masks import normalise_masks
from dragonc.rewrite.merge import merge_equal_tensors
from dragonc.rewrite.padding import drop_range_checks
from dragonc.rewrite.quotients import mark_exact_quotients
from dragonc.rewrite.ranks.rankings import expand_rankings
from dragonc.rewrite.scans.elementwise import cut_long_scans
from dragonc.rewrite.scans.forms import FormChooser
from dragonc.rewrite.scans.parts import split_long_walks
from dragonc.rewrite.scans.trivial import simplify_scans
from dragonc.rewrite.scatter import solve_equalities
from dragonc.rewrite.shifts import detach_shifts
from dragonc.rewrite.simplify import simplify
from dragonc.rewrite.ties import share_compared_values

Pass: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor]]


def _clean_up(merge: Pass, sizes: SizeFacts, rates: ScanRates) -> list[Pass]:
    return [
        partial(expand_rankings, sizes=sizes, rates=rates),
        mark_exact_quotients,
        simplify,
        simplify_scans,
        merge,
        share_compared_values,
    ]


def _algebra(merge: Pass, sizes: SizeFacts, precision: DType, rates: ScanRates) -> list[Pass]:
    costs = GroupingCosts(sizes, precision, rates)
    return [
        simplify,
        solve_equalities,
        partial(gather_before_summing, costs=costs),
        normalise_masks,
        partial(split_sums, sizes=sizes),
        partial(sum_by_groups, costs=costs),
        partial(order_sums, sizes=sizes, precision=precision),
        simplify,
        partial(hoist_factors, sizes=sizes, precision=precision),
        simplify,
        merge,
    ]


def _run(passes: Sequence[Pass], program: Program) -> Program:
    return program.with_roots(reduce(lambda roots, rewrite: rewrite(roots), passes, program.roots))


def before_derivative(
    program: Program, sizes: SizeFacts, options: Options, rates: ScanRates = TYPICAL_RATES, derivatives: int = 1
) -> Program:
    """Return the same values and the same next `derivatives`, in the form that gives the cheapest backward pass."""
    forms = replace(_chooser(program, sizes, options, rates), derivatives=derivatives).apply
    merge = partial(merge_equal_tensors, join_notes=True)
    shifts = partial(detach_shifts, sizes=sizes, precision=program.precision)
    algebra = [shifts, forms, *_algebra(merge, sizes, program.precision, rates)] if options.rewrite else [forms]
    return _run([*_clean_up(merge, sizes, rates), *algebra], program)


def before_schedule(program: Program, sizes: SizeFacts, options: Options, rates: ScanRates = TYPICAL_RATES) -> Program:
    """Return the same values, in the form that the scheduler does best with. The program has no gradient marks."""
    forms = _chooser(program, sizes, options, rates).apply
    finishing: list[Pass] = [partial(drop_range_checks, sizes=sizes), partial(factor_contractions, sizes=sizes)]
    finishing += [partial(split_long_walks, sizes=sizes, rates=rates)]
    finishing += [partial(group_products, costs=GroupingCosts(sizes, program.precision, rates))]
    merge = merge_equal_tensors
    algebra = [*_algebra(merge, sizes, program.precision, rates), *finishing] if options.rewrite else [simplify]
    return _run([*_clean_up(merge, sizes, rates), forms, partial(cut_long_scans, sizes=sizes), *algebra], program)


def scan_forms(
    program: Program, sizes: SizeFacts, options: Options, rates: ScanRates = TYPICAL_RATES
) -> list[tuple[Note, str]]:
    """Return the form that each scan of an unrewritten program takes. One whose carries go apart has several."""
    chooser = _chooser(program, sizes, options, rates)
    _run([*_clean_up(merge_equal_tensors, sizes, rates), chooser.apply], program)
    return [(note, form.text) for note, form in chooser.chosen]


def _chooser(program: Program, sizes: SizeFacts, options: Options, rates: ScanRates) -> FormChooser:
    return FormChooser(sizes, program.precision, options.scans if options.rewrite else "sequential", rates)
