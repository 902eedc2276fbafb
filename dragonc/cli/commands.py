"""The commands and their options. Each imports its own work, so that `compile` starts quickly."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from dragonc.cli.options import OPTIONS, UsageError, choices_of
from dragonc.cli.selection import Job, definitions_in, select


def _jobs(given: Namespace) -> list[Job]:
    return select(given.file, given.op, choices_of(given), getattr(given, "grad", None))


def _one_job(given: Namespace) -> Job:
    jobs = _jobs(given)
    if len(jobs) > 1:
        raise UsageError(f"--op: choose one of {', '.join(job.name for job in jobs)}")
    return jobs[0]


def _compile(given: Namespace) -> None:
    """Write kernels that run without dragonc. Needs no GPU."""
    from dragonc.cli.emit import compile_jobs

    compile_jobs(_jobs(given), given.target, given.arch, given.output)


def _check(given: Namespace) -> None:
    """Report the first fault in a program."""
    checked = [definition.signature.name for definition in definitions_in(given.file).values()]
    print(f"{given.file or 'the standard ops'}: no faults in {', '.join(checked) or 'a file with no ops'}")


def _run(given: Namespace) -> None:
    """Run an op on the tensors in a file."""
    from dragonc.cli.execute import run_on_file

    if given.output is None and (given.intermediates or not given.find_faults):
        raise UsageError("-o/--output is required, unless --find-faults is all that is asked for")
    job, converts = _one_job(given), given.dtype is not None
    run_on_file(job, given.target, given.inputs, given.output, converts, given.intermediates, given.find_faults)


def _verify(given: Namespace) -> None:
    """Compare values and gradients with the interpreter's, on random arguments or those in a file."""
    from dragonc.cli.verify import verify_jobs, verify_on_file

    if given.inputs is None:
        verify_jobs(_jobs(given), given.target, abs(given.seed))
    elif given.dim or given.shared or given.without:
        raise UsageError("--inputs decides the arguments and their sizes, so leave out --dim, --shared and --without")
    else:
        verify_on_file(_one_job(given), given.target, abs(given.seed), given.inputs, converts=given.dtype is not None)


def _explain(given: Namespace) -> None:
    """Show each launch: its source lines, bytes, operations and scans. Needs no GPU."""
    from dragonc.cli.explain import explain_jobs

    explain_jobs(_jobs(given), given.target, given.arch, given.json)


def _bench(given: Namespace) -> None:
    """Time each kernel on the device, and show how far it is from the device's floor."""
    from dragonc.cli.bench import bench_jobs

    bench_jobs(_jobs(given), given.target, given.json)


def _parser() -> ArgumentParser:
    about = "Compiles tensor mathematics to fused Triton and WGSL kernels, forward and backward."
    parser = ArgumentParser("dragonc", description=about)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(work: Callable[[Namespace], None], targets: Sequence[str] = (), options: str = "") -> Callable[..., Any]:
        """The first of `targets` is the default."""
        name, text = work.__name__.lstrip("_"), work.__doc__
        command = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        command.set_defaults(work=work, parser=command)
        command.add_argument("file", nargs="?", type=Path, metavar="FILE", help="left out: the standard ops")
        if targets:
            command.add_argument("--op", metavar="NAME", help="left out: all the file's ops")
            command.add_argument("--target", choices=targets, default=targets[0], help=f"default: {targets[0]}")
        for option in options.split():
            command.add_argument(option, **OPTIONS[option])
        return command.add_argument

    variant = "--dtype --dim --set --shared --without --wrt --tune --scans --no-rewrite --deterministic"
    to_compile = add(_compile, ("triton", "wgsl", "ir"), f"--grad {variant} --arch")
    to_compile("-o", "--output", type=Path, metavar="DIR", help="left out: standard output")
    add(_check)
    running = "--grad --dtype --set --wrt --tune --scans --no-rewrite --deterministic --intermediates --find-faults"
    to_run = add(_run, ("interp", "triton", "wgsl"), running)
    to_run("--inputs", type=Path, metavar="FILE", required=True, help="arguments by name, in .safetensors or .npz")
    to_run("-o", "--output", type=Path, metavar="FILE", help="the .safetensors or .npz file to write")
    to_verify = add(_verify, ("triton", "wgsl", "interp"), f"{variant} --seed")
    to_verify("--inputs", type=Path, metavar="FILE", help="arguments by name, as `run` takes; left out: random ones")
    add(_explain, ("triton", "wgsl"), f"--grad {variant} --arch --json")
    add(_bench, ("triton", "wgsl"), f"--grad {variant} --json")
    return parser


def run_command() -> None:
    given = _parser().parse_args()
    try:
        given.work(given)
    except UsageError as error:
        given.parser.error(str(error))
