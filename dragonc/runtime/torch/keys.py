"""Ops and their stages as text, which is all that a traced graph can hold.

torch.compile keeps graphs on disk and reuses them in other processes, so a key says what it means by its content
alone, and never by a number handed out in this process.
"""

import hashlib
import json
from collections.abc import Sequence
from functools import lru_cache

from dragonc.driver.cache import COMPILER_DIGEST
from dragonc.driver.variant import Variant
from dragonc.errors import TargetError
from dragonc.ir.printer import format_program
from dragonc.ir.program import SizeFacts
from dragonc.ir.types import DType
from dragonc.kernel_ir.target import ArgumentLayouts
from dragonc.runtime.stages import Request, Runtime

_KEYS_KEPT = 4096
# A graph may run at any later time and holds nothing but text, so these are never let go.
_traced: dict[str, Runtime] = {}


@lru_cache(_KEYS_KEPT)
def fingerprint(runtime: Runtime) -> str:
    source = runtime.source
    content = repr(
        (
            COMPILER_DIGEST,  # Another version may save other tensors for the backward pass.
            source.signature,
            source.derivatives,
            format_program(source.definition.program),
            runtime.tunes,
            runtime.options,
        )
    )
    key = f"{runtime.name}:{hashlib.sha256(content.encode()).hexdigest()[:20]}"
    _traced.setdefault(key, runtime)
    return key


def runtime_for(key: str) -> Runtime:
    if key not in _traced:
        raise TargetError(f"this graph was traced with the op {key} in another process; trace it again in this one")
    return _traced[key]


def encode(runtime: Runtime, request: Request, size_names: Sequence[str]) -> str:
    target, variant, device, wrt, used = request
    sets = [sorted(names) for names in (variant.full, variant.absent, variant.layouts.numbers)]
    tables = [variant.fixed, variant.facts.typical, variant.facts.limit, variant.facts.varying]
    fields = [fingerprint(runtime), target, device, wrt, used, size_names, variant.precision.value, *sets, *tables]
    return json.dumps(fields, sort_keys=True)


@lru_cache(_KEYS_KEPT)
def decode(key: str) -> tuple[Runtime, Request, list[str]]:
    op, target, device, wrt, used, size_names, precision, full, absent, numbers, *tables = json.loads(key)
    fixed, typical, limit, varying = tables
    facts, layouts = SizeFacts(typical, limit, tuple(varying)), ArgumentLayouts(frozenset(numbers))
    runtime = runtime_for(op)
    variant = Variant(DType(precision), fixed, frozenset(full), frozenset(absent), facts, layouts, runtime.options)
    return runtime, Request(target, variant, device, tuple(wrt), None if used is None else tuple(used)), size_names
