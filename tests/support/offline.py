"""Compiles a plan's kernels for a GPU that is not there. It needs a process without TRITON_INTERPRET."""

import re
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.runtime.jit import create_function_from_signature

from dragonc.backends.triton import H100, emit_module
from dragonc.backends.triton.emit.module import kernel_parameters
from dragonc.backends.triton.passes.descriptors import Descriptor
from dragonc.ir.dims import Poly
from dragonc.ir.types import Kind
from dragonc.kernel_ir.kernel import Role
from dragonc.runtime.triton.launch import import_source

POINTERS = {"f32": "*fp32", "f16": "*fp16", "bf16": "*bf16", "i32": "*i32", "i8": "*i8", "u8": "*u8", "bool": "*i1"}


class Compiled(NamedTuple):
    """`sass` begins with the resources that the kernel uses."""

    name: str
    shared_bytes: int
    stages: int
    ttgir: str
    ptx: str
    sass: str
    tensor_columns: int
    defers_products: bool


def compile_plans(make_plans, card, size=16, listing=False, planned_for=None):
    """Every kernel of the plan, or the plans, that `make_plans(card=planned_for or card)` gives."""
    plans = make_plans(card=planned_for or card)
    found = []
    for plan in plans if isinstance(plans, list) else [plans]:
        for launch in plan.launches:
            binary = compile_launch(plan, launch, card, size)
            texts = (binary.asm["ttgir"], binary.asm["ptx"], disassemble(binary)) if listing else ("", "", "")
            columns = getattr(binary.metadata, "tmem_size", 0)
            kernel, shared = launch.kernel, binary.metadata.shared
            found.append(Compiled(kernel.name, shared, kernel.stages, *texts, columns, kernel.defers_products))
    return found


def compile_launch(plan, launch, card, size=3):
    """Specialised as Triton would for aligned tensors, and for run-time sizes that all equal `size`."""
    plan = replace(plan, steps=(launch,))
    function, kernel = _kernel_of(plan, card), launch.kernel
    parameters = kernel_parameters(plan, kernel)
    types = [_type_of(parameter, size, kernel) for parameter in parameters]
    sizes = [n for n, parameter in enumerate(parameters) if isinstance(parameter, str)]
    constants = {(n,): 1 for n in sizes if size == 1} | {(n,): kernel.stages for n in function.constexprs}
    types += ["constexpr"] * len(function.constexprs)
    aligned = [n for n, name in enumerate(types) if name.startswith("*") or (n in sizes and size % 16 == 0)]
    aligned += [n for n, parameter in enumerate(parameters) if isinstance(parameter, Poly)]
    source = (GluonASTSource if kernel.specialises_warps else ASTSource)(
        function,
        dict(zip(function.arg_names, types, strict=True)),
        constexprs=constants,
        attrs={(n,): [["tt.divisibility", 16]] for n in aligned},
    )
    options = {"num_warps": card.launched_warps(kernel), "num_stages": kernel.stages, "enable_fp_fusion": True}
    options |= {"maxnreg": kernel.most_registers} if kernel.most_registers else {}
    return triton.compile(source, target=_gpu_of(card), options=options)


def _type_of(parameter, size, kernel):
    if isinstance(parameter, str):
        return "constexpr" if size == 1 else "i32"
    if isinstance(parameter, Poly):
        return "i32"
    if isinstance(parameter, Descriptor):
        layout = f",{NVMMASharedLayout(parameter.swizzled_bytes, parameter.buffer.dtype.bits, len(parameter.block))!r}"
        block = f"{POINTERS[parameter.buffer.dtype.value][1:]}{list(parameter.block)}"
        return f"tensordesc<{block}{layout * kernel.specialises_warps}>"
    if parameter.role is Role.NUMBER:
        return "fp32" if parameter.dtype.kind is Kind.FLOAT else "i32"
    return POINTERS[parameter.dtype.value]


def bound_arguments(make_plan):
    """Binds the first kernel's arguments as a launch on a GPU does, and returns how many were bound."""
    plan = make_plan()
    function = _kernel_of(replace(plan, steps=plan.launches[:1]), H100)
    bind = create_function_from_signature(function.signature, function.params, make_backend(_gpu_of(H100)))
    return len(bind(*[2] * len(function.params), num_warps=4, num_stages=1, debug=False)[0])


def _kernel_of(plan, card):
    # The module asks torch whose GPU it is on, and the comment keeps each card's module apart.
    with patch("torch.version.hip", "6.4" if _gpu_of(card).backend == "hip" else None):
        module = import_source(emit_module(plan, card=card) + f"# {card.name}\n")
    (function,) = (value for name, value in vars(module).items() if name.endswith("_kernel"))
    return function


def _gpu_of(card):
    return GPUTarget("hip", card.name, 64) if card.name.startswith("gfx") else GPUTarget("cuda", int(card.name[3:]), 32)


def disassemble(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def hazards(kernel):
    """By kind, the known faults of the toolchain that the listings of a kernel show."""
    found = {
        "early uses": early_uses(kernel.sass),
        "clobbered operands": clobbered_operands(kernel.sass, kernel.defers_products),
        "overwritten operands": overwritten_operands(kernel.ttgir, kernel.stages),
        "stale accumulators": stale_accumulators(kernel.ttgir),
        "overlaid descriptors": overlaid_descriptors(kernel.ptx),
        "unset descriptors": unset_descriptors(kernel.sass) if "GMMA" in kernel.sass else [],
        "products in TF32": re.findall(r"mma\S*\.tf32\S*", kernel.ptx),
    }
    return {kind: places[:3] for kind, places in found.items() if places}


def overwritten_operands(ttgir, stages):
    """The products that may still be reading a pipeline's buffer when the next load into it starts."""
    short, running, found = set(), [], []
    for line in ttgir.splitlines():
        result, *operands = re.findall(r"%\w+", line) or [None]
        if buffers := re.search(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x", line):
            short |= {result} if int(buffers[1]) < stages else set()
        elif "ttg.memdesc_" in line and operands[0] in short:
            short.add(result)
        elif "warp_group_dot " in line:
            running.append(result if short.intersection(operands) else None)
        elif wait := re.search(r"pendings = (\d+)", line) if "warp_group_dot_wait" in line else None:
            running = running[max(len(running) - int(wait[1]), 0) :]
        elif "copy_global_to_local" in line and short.intersection([result, *operands]):
            found += filter(None, running)
    return found


def stale_accumulators(ttgir):
    """The reads of tensor memory that a product may still be writing. Each loop is followed twice."""
    lines, starts, running, found = [], [], {}, []
    for line in ttgir.splitlines():
        lines.append(line)
        if " scf.for " in line:
            starts.append((len(line) - len(line.lstrip()), len(lines)))
        elif starts and line.startswith(" " * starts[-1][0] + "}"):
            lines += lines[starts.pop()[1] : -1]
    for line in lines:
        names = re.findall(r"%[\w#]+", line)
        if "tc_gen5_mma " in line and "is_async" in line:
            running[names[2]] = names[-2]  # Its accumulator and its barrier.
        elif "wait_barrier" in line and ("deps" in line or names[0] in running.values()):  # Others wait for loads.
            running.clear()
        elif "tmem_load" in line and names[1] in running:
            found.append(names[0])
    return found


def early_uses(sass):
    """The instructions that read a warp group's accumulator, or write its left operand, while it may be running.

    Each loop is followed twice, since a product may run on into the next iteration.
    """
    listing = [(int(address, 16), text) for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)]
    position_of = {address: position for position, (address, _) in enumerate(listing)}
    groups, started, found, repeated, position = [], set(), [], set(), 0
    while position < len(listing):
        address, text = listing[position]
        position += 1
        if product := re.search(r"[HI]GMMA\.64x(\d+)x\S+ R(\d+), (?:R(\d+))?", text):
            started |= {("read", int(product[2]) + n) for n in range(int(product[1]) // 2)}
            started |= {("write", int(product[3]) + n) for n in range(4)} if product[3] else set()
            if "gsb0" in text:
                groups, started = [*groups, started], set()
        elif wait := re.search(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d)", text):
            groups = groups[max(len(groups) - int(wait[1]), 0) :]
        elif (branch := re.search(r"BRA (0x\w+)", text)) and int(branch[1], 16) < address and address not in repeated:
            repeated.add(address)
            position = position_of[int(branch[1], 16)]
        else:
            written, _, read = text.partition(",")
            uses = {("read", int(number)) for number in re.findall(r"\bR(\d+)", read)}
            uses |= {("write", int(number)) for number in re.findall(r" R(\d+)$", written)}
            if uses & started.union(*groups):
                found.append(text)
    return found


def clobbered_operands(sass, defers=False):
    """The instructions of a loop that write a left operand which the loop got from outside, and will read again.

    With `defers`, a loop's last product is meant to get its operand from the iteration before.
    """
    listing = [(int(address, 16), text) for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)]
    found = []
    for end, closing in listing:
        branch = re.search(r"BRA(?:\.U !?UP\d,)? (0x\w+)", closing)
        body = [text for address, text in listing if branch and int(branch[1], 16) <= address <= end]
        if defers:
            ends = [at for at, text in enumerate(body) if "GMMA" in text and "gsb0" in text]
            body = [text for at, text in enumerate(body) if "GMMA" not in text or at <= max(ends[:-1], default=-1)]
        written, from_outside = set(), set()
        # A wait for a barrier jumps back from the kernel's end, and each role returns to the start.
        for text in [] if any(re.search(r"USETMAXREG|^EXIT", text) for text in body) else body:
            if product := re.search(r"[HI]GMMA\S+ R\d+, R(\d+),", text):
                from_outside |= {int(product[1]) + n for n in range(4)} - written
            elif result := re.match(r"(?:@\S+ )?(\S+) (?:P\w, )?R(\d+),", text):
                width = (
                    4 if re.search(r"\.128|M?88\.4", result[1]) else 2 if re.search(r"\.64|WIDE|CS2R", result[1]) else 1
                )
                written |= (registers := {int(result[2]) + n for n in range(width)})
                found += [text] * bool(registers & from_outside)
    return found


def overlaid_descriptors(ptx):
    """The addresses in shared memory that serve matrix operands of two layouts, one of them with short rows."""
    layouts = defaultdict(set)
    for address, constant in re.findall(r"(?:or\.b64|add\.s64)\s+%rd\d+, (%rd\d+), (-?\d{18,})", ptx):
        layouts[address].add(int(constant) >> 32)
    return [address for address, found in layouts.items() if len(found) > 1 and min(found) < 0]


def unset_descriptors(sass):
    """The instructions that build a matrix descriptor from a uniform register that nothing has written yet."""
    written, found = set(), []
    for text in re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?);", sass):
        first, _, rest = text.partition(",")
        if re.search(r"UIADD3|UMOV|ULOP3", first) and not written.issuperset(map(int, re.findall(r"UR(\d+)", rest))):
            found.append(text)
        if result := re.search(r" UR(\d+)$", first) or re.search(r" UP\w+, UR(\d+)", text):
            written |= {int(result[1]) + n for n in range(2 if ".64" in first or ".WIDE" in first else 1)}
    return found
