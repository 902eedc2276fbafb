"""`dragonc compile`."""

from collections.abc import Iterator
from pathlib import Path

from dragonc.cli.output import write_files
from dragonc.cli.selection import Job, card_named
from dragonc.driver import pipeline
from dragonc.driver.cache import cached
from dragonc.errors import DragonError
from dragonc.ir.printer import format_conditions, format_program
from dragonc.ir.signature import Signature
from dragonc.kernel_ir.plan import Plan

# What standard output shows of a target's files, and how it marks their names.
_PRINTED = {"ir": (".ir", "#"), "wgsl": (".wgsl", "//")}


def compile_jobs(jobs: list[Job], target: str, arch: str, folder: Path | None) -> None:
    if folder is not None:
        files = _compiled_files(jobs, target, arch)
        write_files(folder, {name: text.encode() for name, text in files.items()})
        print("\n".join(str(folder / name) for name in files))
    elif target == "triton":
        print(_triton_module(jobs, arch), end="")
    else:
        suffix, comment = _PRINTED[target]
        shown = {name: text for name, text in _compiled_files(jobs, target, arch).items() if name.endswith(suffix)}
        print("\n".join(f"{comment} --- {name}\n" * (len(shown) > 1) + text for name, text in shown.items()), end="")


def _compiled_files(jobs: list[Job], target: str, arch: str) -> dict[str, str]:
    files: dict[str, str] = {}
    for job in jobs:
        for name, text in _files_of(job, target, arch):
            if files.setdefault(name, text) != text:
                raise DragonError(f"two ops would both write {name}; rename one, or compile them apart with --op")
    return files


def _files_of(job: Job, target: str, arch: str) -> Iterator[tuple[str, str]]:
    if target == "ir":
        for part in job.parts:
            variant = part.variant()
            conditions = format_conditions(variant.signature(part.source.signature))
            yield f"{part.name}.ir", "\n".join([*conditions, format_program(pipeline.optimised(part.source, variant))])
    elif target == "triton":
        yield f"{job.name}.py", _triton_module([job], arch)
    else:
        from dragonc.backends.wgsl import WEBGPU, emit_bundle
        from dragonc.cli.web import emit_es_module

        plans = [part.plan(WEBGPU) for part in job.parts]
        yield from cached(("bundle", plans), lambda: emit_bundle(*plans[0], *plans[1:])).items()
        yield from emit_es_module(*(signature for _, signature in plans)).items()


def _triton_module(jobs: list[Job], arch: str) -> str:
    from dragonc.backends.triton import Gradient, emit_library

    card = card_named(arch)
    plans: list[tuple[Plan, Signature]] = []
    gradients = []
    for job in jobs:
        if job.gradient:
            derivative = job.gradient.source.derivatives[-1]
            cotangents = {result: cotangent.name for result, cotangent in derivative.cotangents}
            gradients.append(Gradient(len(plans), len(plans) + 1, [name for _, name in derivative.wrt], cotangents))
        plans += [part.plan(card) for part in job.parts]
    return cached(("Triton library", plans, card, gradients), lambda: emit_library(plans, card, gradients))
