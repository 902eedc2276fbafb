"""The commands and their options. Each imports its own work, so that `compile` starts quickly."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from dragonc.cli.selection import Choices, assignments, definitions_in, listed, select
from dragonc.ir.types import DType

app = typer.Typer(
    help="Compiles tensor mathematics to fused Triton and WGSL kernels, forward and backward.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

File = Annotated[Path | None, Argument(metavar="[FILE]", help="A .dragon file. Left out: the standard ops.")]
OpName = Annotated[str | None, Option("--op", metavar="NAME", help="Left out: all the file's ops.")]
RunTarget = Annotated[Literal["interp", "triton", "wgsl"], Option(help="Where the op runs.")]
KernelTarget = Annotated[Literal["triton", "wgsl"], Option(help="Whose kernels.")]
Precision = Annotated[Literal["f32", "f16", "bf16"], Option("--dtype", help="The working precision.")]
Dims = Annotated[list[str] | None, Option("--dim", metavar="E=256,...", help="Fixes dimensions.")]
Consts = Annotated[list[str] | None, Option("--set", metavar="group=32,...", help="Gives values to consts.")]
Shared = Annotated[list[str] | None, Option(metavar="x,...", help="Arguments whose H|1 axes have one entry.")]
Without = Annotated[list[str] | None, Option(metavar="mask,...", help="Optional arguments that are left out.")]
Wrt = Annotated[list[str] | None, Option(metavar="x,w,...", help="The gradients. Left out: every floating argument's.")]
Arch = Annotated[str, Option(metavar="sm_90", help="The GPU that Triton kernels are scheduled for.")]
Json = Annotated[bool, Option("--json", help="Prints one JSON object.")]

Many = list[str] | None


def _choices(dtype: str, dims: Many, consts: Many, shared: Many, without: Many, wrt: Many) -> Choices:
    sizes, values = assignments("--dim", dims), assignments("--set", consts)
    return Choices(DType(dtype), sizes, values, listed(shared), listed(without), listed(wrt))


@app.command("compile")
def compile_(
    file: File = None,
    op: OpName = None,
    target: Annotated[Literal["triton", "wgsl", "ir"], Option(help="What to write.")] = "triton",
    grad: Annotated[bool, Option("--grad", help="Also writes the vjp op.")] = False,
    dtype: Precision = "f32",
    dims: Dims = None,
    consts: Consts = None,
    shared: Shared = None,
    without: Without = None,
    wrt: Wrt = None,
    arch: Arch = "sm_90",
    output: Annotated[Path | None, Option("-o", "--output", metavar="DIR", help="Left out: standard output.")] = None,
) -> None:
    """Writes kernels that run without dragonc. Needs no GPU."""
    from dragonc.cli.emit import compile_jobs

    jobs = select(file, op, _choices(dtype, dims, consts, shared, without, wrt), grad)
    compile_jobs(jobs, target, arch, output)


@app.command()
def check(file: File = None) -> None:
    """Reports the first fault in a program."""
    checked = [definition.signature.name for definition in definitions_in(file).values()]
    print(f"{file or 'the standard ops'}: no faults in {', '.join(checked) or 'a file with no ops'}")


@app.command()
def run(
    inputs: Annotated[Path, Option(metavar="FILE", help="A .safetensors or .npz file of arguments, by name.")],
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="A .safetensors or .npz file to write.")],
    file: File = None,
    op: OpName = None,
    target: RunTarget = "interp",
    grad: Annotated[bool, Option("--grad", help="Runs the vjp op.")] = False,
    dtype: Annotated[Literal["f32", "f16", "bf16"] | None, Option(help="Converts floats to this precision.")] = None,
    consts: Consts = None,
    wrt: Wrt = None,
) -> None:
    """Runs an op on the tensors in a file."""
    from dragonc.cli.execute import run_on_file

    jobs = select(file, op, _choices(dtype or "f32", None, consts, None, None, wrt), grad)
    if len(jobs) > 1:
        raise typer.BadParameter(f"choose one of {', '.join(job.name for job in jobs)}", param_hint="--op")
    run_on_file(jobs[0], target, inputs, output, converts=dtype is not None)


@app.command()
def verify(
    file: File = None,
    op: OpName = None,
    target: RunTarget = "triton",
    dtype: Precision = "f32",
    dims: Dims = None,
    consts: Consts = None,
    shared: Shared = None,
    without: Without = None,
    wrt: Wrt = None,
    seed: Annotated[int, Option(min=0, help="Seeds the random arguments.")] = 0,
) -> None:
    """Compares values and gradients with the interpreter's, on random arguments."""
    from dragonc.cli.verify import verify_jobs

    verify_jobs(select(file, op, _choices(dtype, dims, consts, shared, without, wrt), None), target, seed)


@app.command()
def explain(
    file: File = None,
    op: OpName = None,
    target: KernelTarget = "triton",
    grad: Annotated[bool, Option("--grad", help="Describes the vjp op.")] = False,
    dtype: Precision = "f32",
    dims: Dims = None,
    consts: Consts = None,
    shared: Shared = None,
    without: Without = None,
    wrt: Wrt = None,
    arch: Arch = "sm_90",
    json: Json = False,
) -> None:
    """Shows each launch: its source lines, bytes, operations and scans. Needs no GPU."""
    from dragonc.cli.explain import explain_jobs

    explain_jobs(select(file, op, _choices(dtype, dims, consts, shared, without, wrt), grad), target, arch, json)


@app.command()
def bench(
    file: File = None,
    op: OpName = None,
    target: KernelTarget = "triton",
    grad: Annotated[bool, Option("--grad", help="Times the vjp op.")] = False,
    dtype: Precision = "f32",
    dims: Dims = None,
    consts: Consts = None,
    shared: Shared = None,
    without: Without = None,
    wrt: Wrt = None,
    json: Json = False,
) -> None:
    """Times each kernel on the device, and shows how far it is from the device's floor."""
    from dragonc.cli.bench import bench_jobs

    bench_jobs(select(file, op, _choices(dtype, dims, consts, shared, without, wrt), grad), target, json)
