"""Writes a plan as a Python module that needs only torch and triton."""

import keyword
from collections.abc import Sequence
from typing import Any

from dragonc.backends.templates import templates
from dragonc.backends.triton.cost.cards import H100, LEAST_CAPABILITY, Card
from dragonc.backends.triton.emit.entry import describe_entry
from dragonc.backends.triton.emit.kernel import KernelWriter
from dragonc.backends.triton.emit.operations import FUNCTIONS
from dragonc.backends.triton.passes.descriptors import Descriptor
from dragonc.backends.triton.workarounds.accumulators import stores_by_tma_in_a_loop
from dragonc.ir.dims import Dim, format_dim, never_negative, product, symbols
from dragonc.ir.primitives import MIX_STEPS
from dragonc.ir.signature import Signature
from dragonc.ir.types import STORAGE_NAMES, DType
from dragonc.kernel_ir.kernel import Buffer, Kernel, Role
from dragonc.kernel_ir.plan import Allocate, Launch, Plan, PlanStep, Release, Repeat, all_steps, allocated_shape
from dragonc.naming import Names

_RESERVED = (
    *keyword.kwlist, "torch", "triton", "tl", "device", "launch", "INTERPRETED", "ON_NVIDIA",
    "range", "max", "min", "float", "int", "bool", "len", "list", "isinstance", "next", "ValueError", "TypeError",
    "quotient", "size_from", "first", "broadcast_size", "checked", "devices", "anywhere",
    "TmaDescriptor", "TensorDescriptor", "DragonError", "TargetError", "check_capability", "has_tensor_memory",
)  # fmt: skip
# Triton binds a kernel's arguments in generated code that has names of its own, and beside the launch's options.
_RESERVED_IN_KERNELS = (
    *_RESERVED, *FUNCTIONS, "params", "options", "backend", "specialize_impl",
    "num_warps", "num_stages", "maxnreg", "enable_fp_fusion", "debug", "instrumentation_mode",
    "fpsan_homomorphic_casts",
)  # fmt: skip


def emit_module(plan: Plan, signature: Signature | None = None, card: Card = H100) -> str:
    """The kernels and `launch(device, *arguments, *launch_sizes(plan))`, which checks nothing.

    With a signature, also a function of the op's name that checks its arguments and finds the sizes.
    """
    return emit_library([(plan, signature)], card)


def emit_library(ops: Sequence[tuple[Plan, Signature | None]], card: Card = H100) -> str:
    """Several ops in one module. Each then has a `launch_<name>` of its own."""
    shared = Names((*_RESERVED, *FUNCTIONS))
    entries = [shared.fresh(plan.name) for plan, _ in ops]
    launches = [shared.fresh(f"launch_{entry}") for entry in entries] if len(ops) > 1 else ["launch"]
    writers = [_OpWriter(plan, card, shared, *names) for (plan, _), *names in zip(ops, entries, launches, strict=True)]
    parts = [writer.parts(signature) for writer, (_, signature) in zip(writers, ops, strict=True)]
    functions = {function for writer in writers for function in writer.functions}
    template = templates("triton").get_template("module.py.j2")
    return template.render(ops=parts, functions=functions, mix_steps=MIX_STEPS, least_capability=LEAST_CAPABILITY)


def launch_sizes(plan: Plan) -> list[str]:
    """The run-time sizes and strides that a plan needs."""
    steps = list(all_steps(plan.steps))
    buffers = [*plan.results, *(step.buffer for step in steps if isinstance(step, Allocate))]
    # A descriptor holds its buffer's whole shape.
    buffers += [buffer for launch in plan.launches if launch.kernel.uses_tma for buffer in launch.kernel.reads]
    dims = [dim for buffer in buffers for dim in buffer.shape] + [
        step.count for step in steps if isinstance(step, Repeat)
    ]
    needed = [*symbols(*dims), *(size for launch in plan.launches for size in launch.kernel.sizes)]
    counters = {step.counter for step in steps if isinstance(step, Repeat)}
    return sorted(set(needed) - counters)


def torch_type(dtype: DType) -> str:
    return f"torch.{STORAGE_NAMES[dtype]}"


class _OpWriter:
    def __init__(self, plan: Plan, card: Card, shared: Names, entry: str, launch: str) -> None:
        self.plan, self.card, self.entry, self.launch = plan, card, entry, launch
        self.macros: Any = templates("triton").get_template("constructs.j2").module
        self.functions: set[str] = set()
        self.descriptors: dict[str, list[Descriptor]] = {}  # By kernel.
        self.kernels = {id(step): shared.fresh(f"{step.kernel.name}_kernel") for step in plan.launches}
        self.names = Names((*_RESERVED, launch, *self.kernels.values()))
        self.counters = [step.counter for step in all_steps(plan.steps) if isinstance(step, Repeat)]

    def parts(self, signature: Signature | None) -> dict[str, Any]:
        plan, self.is_standalone = self.plan, signature is not None
        arguments = [self.name(buffer) for buffer in plan.arguments]
        sizes = [self.names.of(size, size) for size in launch_sizes(plan)]
        kernels = [self.kernel(self.kernels[id(launch)], launch.kernel) for launch in plan.launches]
        views = [(self.name(b), torch_type(b.dtype)) for b in plan.arguments if b.in_words]
        body = [self.allocation(buffer) for buffer in plan.results] + self.steps(plan.steps)
        by_tma = {descriptor.buffer for descriptors in self.descriptors.values() for descriptor in descriptors}
        return {
            "name": self.entry,
            "launch": self.launch,
            "kernels": kernels,
            "parameters": arguments + sizes,
            "views": views,
            "body": "\n".join(body),
            "results": [(self.name(buffer), buffer.in_words) for buffer in plan.results],
            "entry": signature and describe_entry(signature, arguments, self.names, self.dim, torch_type),
            "divides": self.divides,
            "descriptors": bool(by_tma),
            "aligned": [self.name(buffer) for buffer in plan.arguments if buffer in by_tma],
        }

    divides = False

    def name(self, buffer: Buffer) -> str:
        return self.names.of(buffer, buffer.name)

    def dim(self, dim: Dim) -> str:
        """On the host, where a negative size is an empty axis."""

        def quotient(numerator: str, denominator: str) -> str:
            if denominator.isdigit():
                return f"({numerator} // {denominator})"
            self.divides = True
            return f"quotient({numerator}, {denominator})"

        text = format_dim(dim, lambda name: self.names.of(name, name), quotient)
        return text if never_negative(dim) else f"max({text}, 0)"

    def kernel(self, name: str, kernel: Kernel) -> str:
        names = Names(_RESERVED_IN_KERNELS)
        writer = KernelWriter(kernel, self.macros, names, lambda b: b in self.plan.wide, self.functions)
        body, self.descriptors[name] = writer.body(), writer.descriptors
        # Triton would compile again for each value of these that is 1 or a multiple of 16.
        changing = [b for b in writer.buffers if b.role is Role.NUMBER] + [
            s for s in kernel.sizes if s in self.counters
        ]
        unspecialised = [writer.names.of(key, "") for key in changing]
        return str(self.macros.kernel(name, writer.parameters, unspecialised, writer.takes_stages, body))

    def allocation(self, buffer: Buffer) -> str:
        shape = list(map(self.dim, allocated_shape(buffer)))
        return str(self.macros.allocate(self.name(buffer), shape, torch_type(buffer.dtype)))

    def descriptor(self, descriptor: Descriptor) -> str:
        buffer = descriptor.buffer
        shape, strides = (list(map(self.dim, dims)) for dims in (buffer.shape, buffer.strides))
        return str(self.macros.descriptor(self.name(buffer), shape, strides, descriptor.block))

    def steps(self, steps: Sequence[PlanStep]) -> list[str]:
        return list(map(self.step, steps))

    def step(self, step: PlanStep) -> str:
        match step:
            case Allocate(buffer):
                return self.allocation(buffer)
            case Release(buffer):
                return f"del {self.name(buffer)}"
            case Repeat(counter, count, steps):
                name = self.names.of(counter, counter)
                return str(self.macros.loop(name, "0", self.dim(count), "\n".join(self.steps(steps)), []))
        assert isinstance(step, Launch)
        kernel = step.kernel
        arguments = [self.name(buffer) for buffer in dict.fromkeys(kernel.reads + kernel.writes)]
        arguments += [self.names.of(size, size) for size in kernel.sizes]
        arguments += map(self.descriptor, self.descriptors[self.kernels[id(step)]])
        counts = tuple(count for _, count in kernel.grid)
        programs = (
            self.dim(product(counts))
            if all(map(never_negative, counts))
            else " * ".join(f"({self.dim(c)})" for c in counts)
        )
        warps = kernel.threads // self.card.warp
        name, stages = self.kernels[id(step)], str(kernel.stages)
        if self.is_standalone and kernel.stages > 1 and stores_by_tma_in_a_loop(kernel):
            self.functions.add("has_tensor_memory")
            stages = f"1 if has_tensor_memory(device) else {stages}"
        return str(self.macros.launch(name, programs, arguments, warps, stages, kernel.most_registers))
