"""The programs that an op becomes at real sizes, in a form that can be run at small ones.

Many rewrites pay only when a dimension is large. A size that is left to run time has a typical value, which steers such
choices and promises nothing, so a program that was rewritten for a large value must be right at any size.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from dragonc.cli.selection import Job
from dragonc.driver import pipeline
from dragonc.driver.options import Options
from dragonc.driver.variant import Variant
from dragonc.ir.argument_roles import segment_counts
from dragonc.ir.dims import extent, symbols
from dragonc.ir.nodes import Loop
from dragonc.ir.printer import format_program
from dragonc.ir.program import Program, SizeFacts
from dragonc.ir.traverse import all_nodes
from dragonc.runtime.binding import Binding
from dragonc.runtime.stages import Runtime

_LARGE, _MODEST = 4096, 64
# Each is ragged, and the first that gives every loop two steps is taken, so that a scan crosses a chunk.
_SCAN_LENGTHS = (70, 300, 1100)


class Rewriting(NamedTuple):
    """One way to compile an op. Dimensions in `typical` are left to run time, and `lengths` are its scans' sizes."""

    label: str
    options: Options
    typical: Mapping[str, int]
    lengths: Mapping[str, int]


class AssumingRuntime(Runtime):
    """Rewrites an op as if the dimensions in `typical` had those sizes, whatever sizes a call has."""

    def __init__(self, job: Job, typical: Mapping[str, int]) -> None:
        super().__init__(job.source, job.choices.tune, job.choices.options)
        self._typical = typical

    def variant(self, target: str, binding: Binding) -> tuple[Variant, dict[str, int]]:
        variant, sizes = super().variant(target, binding)
        sizes |= {name: binding.sizes[name] for name in self._typical}
        return _assuming(variant, self._typical), sizes


def rewritings(job: Job) -> Iterator[Rewriting]:
    """Yield the distinct programs for a few mixes of real sizes, and the one with chunked scans."""
    options, dims = job.choices.options, job.open_dims
    scanned = symbols(*(loop.length for loop in _loops(job.source.definition.program)))
    scanned = [name for name in scanned if name not in segment_counts(job.source.definition.program)]
    # Some rewrites pay only where one dimension is much larger than its neighbour.
    groups = (dims, dims[::2], dims[1::2], scanned)
    *mixes, long_scans = ({name: _LARGE if name in large else _MODEST for name in dims} for large in groups)
    candidates = [(options, mix) for mix in mixes if mix and options.rewrite]
    if scanned and options.rewrite and options.scans == "auto":
        candidates.append((replace(options, scans="chunked"), long_scans))
    seen: set[str] = set()
    for chosen, typical in candidates:
        variant = job.with_options(chosen).with_dims(typical).variant(every_size_known=True)
        program = pipeline.optimised(job.source, _assuming(variant, typical))
        if (text := format_program(program)) not in seen:
            seen.add(text)
            sizes = ",".join(f"{name}={size}" for name, size in typical.items())
            label = f"as rewritten for {sizes}" if chosen is options else "with chunked scans"
            yield Rewriting(label, chosen, typical, _lengths(program, [name for name in dims if name in scanned]))


def _assuming(variant: Variant, typical: Mapping[str, int]) -> Variant:
    fixed = {name: size for name, size in variant.fixed.items() if name not in typical}
    return replace(variant, fixed=fixed, facts=SizeFacts(typical))


def _loops(program: Program) -> list[Loop]:
    return [node for node in all_nodes(program.roots) if type(node) is Loop]


def _lengths(program: Program, names: list[str]) -> dict[str, int]:
    steps = [loop.length for loop in _loops(program) if symbols(loop.length) and {*symbols(loop.length)} <= {*names}]
    tried = [dict.fromkeys(names, length) for length in _SCAN_LENGTHS]
    return next((sizes for sizes in tried if all(extent(count, sizes) > 1 for count in steps)), tried[0])
