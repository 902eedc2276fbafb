"""`dragonc compile`."""

from collections.abc import Iterator
from pathlib import Path

from dragonc import pipeline
from dragonc.cli.output import write_files
from dragonc.cli.selection import Job, kernel_target
from dragonc.errors import DragonError
from dragonc.ir.printer import format_program

# What standard output shows of a target's files, and how it marks their names.
_PRINTED = {"ir": (".ir", "#"), "triton": (".py", "#"), "wgsl": (".wgsl", "//")}


def compile_jobs(jobs: list[Job], target: str, arch: str, folder: Path | None) -> None:
    files = compiled_files(jobs, target, arch)
    if folder is not None:
        write_files(folder, {name: text.encode() for name, text in files.items()})
        print("\n".join(str(folder / name) for name in files))
        return
    suffix, comment = _PRINTED[target]
    shown = {name: text for name, text in files.items() if name.endswith(suffix)}
    print("\n\n".join(f"{comment} --- {name}\n" * (len(shown) > 1) + text for name, text in shown.items()), end="")


def compiled_files(jobs: list[Job], target: str, arch: str = "sm_90") -> dict[str, str]:
    files: dict[str, str] = {}
    for job in jobs:
        for name, text in _files_of(job, target, arch):
            if files.setdefault(name, text) != text:
                raise DragonError(f"two ops would both write {name}; rename one, or compile them apart with --op")
    return files


def _files_of(job: Job, target: str, arch: str) -> Iterator[tuple[str, str]]:
    parts = [job, job.gradient] if job.gradient else [job]
    if target == "ir":
        for part in parts:
            yield f"{part.name}.ir", format_program(pipeline.optimised(part.source, part.variant()))
        return
    plans = [part.plan(kernel_target(target, arch)) for part in parts]
    if target == "triton":
        from dragonc.backends.triton import emit_module

        for plan, signature in plans:
            yield f"{signature.name}.py", emit_module(plan, signature)
    else:
        from dragonc.backends.wgsl import emit_bundle
        from dragonc.cli.web import emit_es_module

        yield from emit_bundle(*plans[0], *plans[1:]).items()
        yield from emit_es_module(*(signature for _, signature in plans)).items()
