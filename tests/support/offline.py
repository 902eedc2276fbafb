"""Compiles a plan's kernels for a GPU that is not there. It needs a process without TRITON_INTERPRET."""

import re
import subprocess
import tempfile
from dataclasses import replace

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dragonc.backends.triton import emit_module
from dragonc.ir.types import Kind
from dragonc.runtime.triton_launch import import_source
from dragonc.schedule.tile import Role

POINTERS = {"f32": "*fp32", "f16": "*fp16", "bf16": "*bf16", "i32": "*i32", "i8": "*i8", "u8": "*u8", "bool": "*i1"}


def compile_launch(plan, launch, card):
    module = import_source(emit_module(replace(plan, steps=(launch,)), card=card))
    (function,) = (value for name, value in vars(module).items() if name.endswith("_kernel"))
    kernel = launch.kernel
    types = [
        ("fp32" if buffer.dtype.kind is Kind.FLOAT else "i32")
        if buffer.role is Role.NUMBER
        else POINTERS[buffer.dtype.value]
        for buffer in dict.fromkeys(kernel.reads + kernel.writes)
    ] + ["i32"] * len(kernel.sizes)
    aligned = {(position,): [["tt.divisibility", 16]] for position, name in enumerate(types) if name.startswith("*")}
    source = ASTSource(function, dict(zip(function.arg_names, types, strict=True)), attrs=aligned)
    gpu = GPUTarget("hip", card.name, 64) if card.name.startswith("gfx") else GPUTarget("cuda", int(card.name[3:]), 32)
    limit = {"maxnreg": kernel.registers} if kernel.registers else {}
    return triton.compile(
        source, target=gpu, options={"num_warps": kernel.threads // card.warp, "num_stages": kernel.stages, **limit}
    )


def disassemble(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def early_reads(sass):
    """The instructions that read a warp group's accumulator while its product may still be running."""
    groups, open_group, found = [], set(), []
    for instruction in re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?);", sass):
        if product := re.search(r"[HI]GMMA\.64x(\d+)x\S+ R(\d+)", instruction):
            open_group.update(range(int(product[2]), int(product[2]) + int(product[1]) // 2))
            if "gsb0" in instruction:
                groups, open_group = [*groups, open_group], set()
        elif wait := re.search(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d)", instruction):
            groups = groups[max(len(groups) - int(wait[1]), 0) :]
        elif set(map(int, re.findall(r"\bR(\d+)", instruction.partition(",")[2]))) & open_group.union(*groups):
            found.append(instruction)
    return found
