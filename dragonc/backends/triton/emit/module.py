"""Writes a plan as a Python module that needs only torch and triton."""

import keyword
from collections.abc import Sequence
from functools import partial
from typing import Any

from dragonc.backends.templates import templates
from dragonc.backends.triton.cost.cards import H100, LEAST_CAPABILITY, Card
from dragonc.backends.triton.emit.autograd import Gradient, describe_autograd
from dragonc.backends.triton.emit.citations import Citations
from dragonc.backends.triton.emit.code import PRODUCT, Code, Line, block_text, without_needless_names
from dragonc.backends.triton.emit.entry import describe_entry
from dragonc.backends.triton.emit.expressions import ModuleContext
from dragonc.backends.triton.emit.kernel import KernelParameter, KernelSource, write_kernel
from dragonc.backends.triton.emit.operations import FUNCTIONS
from dragonc.backends.triton.emit.sizes import SizeHints, SizeWriter, floor_operator
from dragonc.backends.triton.emit.wrapping import wrap_lines
from dragonc.backends.triton.gluon.writers import ROLE_NAMES, write_roles
from dragonc.backends.triton.passes.descriptors import Descriptor
from dragonc.backends.triton.passes.reuse import reusable_arguments, with_arguments_released
from dragonc.backends.triton.workarounds.accumulators import stores_by_tma_in_a_loop
from dragonc.ir.dims import Dim, Poly, Quotient, never_negative, product, symbols
from dragonc.ir.primitives import MIX_STEPS
from dragonc.ir.signature import Signature
from dragonc.ir.types import STORAGE_NAMES, DType
from dragonc.kernel_ir.kernel import Buffer, Kernel, Role
from dragonc.kernel_ir.plan import (
    Allocate,
    Launch,
    Plan,
    PlanStep,
    Release,
    Repeat,
    all_steps,
    allocated_shape,
    launches_in,
)
from dragonc.naming import Names

_RESERVED = (
    *keyword.kwlist, "torch", "triton", "tl", "device", "launch", "INTERPRETED", "ON_NVIDIA",
    "range", "max", "min", "float", "int", "bool", "len", "list", "isinstance", "next", "ValueError", "TypeError",
    "quotient", "size_from", "first", "broadcast_size", "checked", "devices", "anywhere",
    "TmaDescriptor", "TensorDescriptor", "DragonError", "TargetError", "check_capability", "has_tensor_memory",
    "RingDescriptor", "shared_layout", "spent",
)  # fmt: skip
# Triton binds a kernel's arguments in generated code that has names of its own, and beside the launch's options.
_RESERVED_IN_KERNELS = (
    *_RESERVED, *FUNCTIONS, "params", "options", "backend", "specialize_impl",
    "num_warps", "num_stages", "maxnreg", "enable_fp_fusion", "debug", "instrumentation_mode",
    "fpsan_homomorphic_casts",
)  # fmt: skip


def emit_module(plan: Plan, signature: Signature | None = None, card: Card = H100) -> str:
    """Return the kernels and `launch(device, *arguments, *launch_sizes(plan))`, which checks nothing.
    It may overwrite and empty the arguments at the positions `spent`.

    With a signature, also a function of the op's name that checks its arguments and finds the sizes, and each kernel
    is headed by its source lines. Triton's cache key holds a kernel's line number, so without a signature the text
    depends on neither the path nor the layout of the source.
    """
    return emit_library([(plan, signature)], card)


def emit_library(
    ops: Sequence[tuple[Plan, Signature | None]], card: Card = H100, gradients: Sequence[Gradient] = ()
) -> str:
    """Several ops in one module. Each then has a `launch_<name>` of its own.

    Each of `gradients` joins two of the ops, which must have signatures, into a function `<name>_autograd`.
    """
    shared = Names((*_RESERVED, *FUNCTIONS))
    entries = [shared.fresh(plan.name) for plan, _ in ops]
    launches = [shared.fresh(f"launch_{entry}") for entry in entries] if len(ops) > 1 else ["launch"]
    writers = [_OpWriter(plan, card, shared, *names) for (plan, _), *names in zip(ops, entries, launches, strict=True)]
    parts = [writer.parts(signature) for writer, (_, signature) in zip(writers, ops, strict=True)]
    functions = {function for writer in writers for function in writer.functions}
    autograd = [
        describe_autograd(
            shared.fresh(f"{entries[gradient.op]}_autograd"), gradient, entries, [p["entry"] for p in parts]
        )
        for gradient in gradients
    ]
    template = templates("triton").get_template("module.py.j2")
    scans = sorted(function for function in functions if function.startswith("scan_"))
    text = template.render(
        ops=parts,
        autograd=autograd,
        functions=functions,
        scans=scans,
        mix_steps=MIX_STEPS,
        least_capability=LEAST_CAPABILITY,
    )
    return wrap_lines(text)


def launch_sizes(plan: Plan) -> list[str]:
    """Return the run-time sizes and strides that a plan needs."""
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


def kernel_parameters(plan: Plan, kernel: Kernel) -> list[KernelParameter]:
    """Return what the function of one of the plan's kernels takes, in order, before any `num_stages`."""
    return list(_write(kernel, _context(plan), "").parameters)


def _write(kernel: Kernel, context: ModuleContext, function: str) -> KernelSource:
    if kernel.specialises_warps:
        return write_roles(kernel, context, partial(Names, (*_RESERVED_IN_KERNELS, *ROLE_NAMES)), function)
    return write_kernel(kernel, context, Names(_RESERVED_IN_KERNELS))


def _context(plan: Plan) -> ModuleContext:
    macros = templates("triton").get_template("constructs.j2").module
    counters = tuple(step.counter for step in all_steps(plan.steps) if isinstance(step, Repeat))
    return ModuleContext(macros, set(), SizeHints(plan), counters, plan.wide.__contains__)


def torch_type(dtype: DType) -> str:
    return f"torch.{STORAGE_NAMES[dtype]}"


class _OpWriter:
    def __init__(self, plan: Plan, card: Card, shared: Names, entry: str, launch: str) -> None:
        self.plan, self.card, self.entry, self.launch = plan, card, entry, launch
        context = _context(plan)
        self.macros, self.functions = context.macros, context.functions
        self.kernel_names = {id(step): shared.fresh(f"{step.kernel.name}_kernel") for step in plan.launches}
        self.kernels = {id(s): _write(s.kernel, context, self.kernel_names[id(s)]) for s in plan.launches}
        self.names = Names((*_RESERVED, launch, *self.kernel_names.values()))
        self.counters = context.counters
        self.sizes = SizeWriter(self.names, self.divide_sizes, context.size_hints, self.counters)
        self.divides = self.is_standalone = False
        self.reusable = reusable_arguments(plan)

    def parts(self, signature: Signature | None) -> dict[str, Any]:
        plan, self.is_standalone = self.plan, signature is not None
        arguments = [self.name(buffer) for buffer in plan.arguments]
        sizes = [self.names.of(size, size) for size in launch_sizes(plan)]
        citations = signature and Citations(plan, signature.quotations)
        kernels = [self.kernel(launch, citations.heading(launch) if citations else "") for launch in plan.launches]
        views = [(self.name(b), torch_type(b.dtype)) for b in plan.arguments if b.in_words]
        allocated = _with_results_allocated(plan)
        steps = list(map(self.step, allocated if self.is_standalone else with_arguments_released(plan, allocated)))
        by_tma = {p.buffer for kernel in self.kernels.values() for p in kernel.parameters if isinstance(p, Descriptor)}
        # The entry function finds its sizes one by one, so it spells what it derives from them in place.
        in_place = partial(_extent, SizeWriter(self.names, self.divide_sizes))
        entry = signature and describe_entry(signature, arguments, self.names, in_place, torch_type)
        return {
            "name": self.entry,
            "launch": self.launch,
            "kernels": kernels,
            "parameters": arguments + sizes,
            "views": views,
            "body": block_text(without_needless_names([*self.sizes.definitions, *map(Line, steps)])),
            "results": [(self.name(buffer), buffer.in_words) for buffer in plan.results],
            "entry": entry,
            "divides": self.divides,
            "descriptors": bool(by_tma),
            "aligned": [self.name(buffer) for buffer in plan.arguments if buffer in by_tma],
            "copied_back": [self.name(buffer) for buffer in plan.written_arguments if buffer in by_tma],
        }

    def name(self, buffer: Buffer) -> str:
        return self.names.of(buffer, buffer.name)

    def divide_sizes(self, quotient: Quotient, numerator: Code, denominator: Code) -> Code:
        if isinstance(quotient.denominator, int):
            return floor_operator(numerator, denominator)
        self.divides = True
        return Code(f"quotient({numerator.text}, {denominator.text})")

    def dim(self, dim: Dim) -> str:
        return _extent(self.sizes, dim)

    def kernel(self, launch: Launch, heading: str) -> str:
        source = self.kernels[id(launch)]
        # Triton would compile again for each value of these that is 1 or a multiple of 16.
        changing = [name for parameter, name in source.parameters.items() if self.changes(parameter)]
        name, parameters = self.kernel_names[id(launch)], list(source.parameters.values())
        return str(
            self.macros.kernel(heading, name, parameters, changing, source.takes_stages, source.body, source.roles)
        )

    def changes(self, parameter: KernelParameter) -> bool:
        if isinstance(parameter, Poly):
            # A multiple of 16 stays one, and a stride's alignment is worth knowing.
            is_aligned = all(coefficient % 16 == 0 for _, coefficient in parameter.terms)
            return not is_aligned and any(name in self.plan.varying for name in symbols(parameter))
        if isinstance(parameter, Buffer):
            return parameter.role is Role.NUMBER
        return parameter in self.counters or parameter in self.plan.varying

    def allocation(self, buffer: Buffer) -> str:
        shape = list(map(self.dim, allocated_shape(buffer)))
        name, argument = self.name(buffer), self.reusable.get(buffer)
        text = str(self.macros.allocate(name, shape, torch_type(buffer.dtype)))
        if argument is None or self.is_standalone:
            return text
        return str(self.macros.reuse(name, self.name(argument), self.plan.arguments.index(argument), text))

    def argument(self, kernel: Kernel, parameter: KernelParameter) -> str:
        if isinstance(parameter, Descriptor):
            shape, strides = (list(map(self.dim, dims)) for dims in (parameter.shape, parameter.strides))
            layout = kernel.specialises_warps and (parameter.swizzled_bytes, parameter.buffer.dtype.bits, len(shape))
            return str(self.macros.descriptor(self.name(parameter.buffer), shape, strides, parameter.block, layout))
        if isinstance(parameter, Poly):
            return self.dim(parameter)
        return self.name(parameter) if isinstance(parameter, Buffer) else self.names.of(parameter, parameter)

    def step(self, step: PlanStep) -> str:
        match step:
            case Allocate(buffer):
                return self.allocation(buffer)
            case Release(buffer) if buffer.role is Role.ARGUMENT:
                return str(self.macros.release_spent(self.name(buffer), self.plan.arguments.index(buffer)))
            case Release(buffer):
                return f"del {self.name(buffer)}"
            case Repeat(counter, count, steps):
                name, body = self.names.of(counter, counter), "\n".join(map(self.step, steps))
                return str(self.macros.loop(name, "0", self.dim(count), body or "pass"))
        assert isinstance(step, Launch)
        kernel = step.kernel
        arguments = [self.argument(kernel, parameter) for parameter in self.kernels[id(step)].parameters]
        counts = tuple(count for _, count in kernel.grid)
        factors = [self.dim(count) for count in counts if not never_negative(count)]
        if (rest := product(tuple(filter(never_negative, counts)))) != 1 or not factors:
            factors.append(self.sizes.spell(rest).inside(PRODUCT) if factors else self.dim(rest))
        warps = self.card.launched_warps(kernel)
        name, stages = self.kernel_names[id(step)], str(kernel.stages)
        if self.is_standalone and kernel.stages > 1 and stores_by_tma_in_a_loop(kernel):
            self.functions.add("has_tensor_memory")
            stages = f"1 if has_tensor_memory(device) else {stages}"
        return str(self.macros.launch(name, " * ".join(factors), arguments, warps, stages, kernel.most_registers))


def _extent(sizes: SizeWriter, dim: Dim) -> str:
    """Spell a size on the host, where a negative one is an empty axis."""
    text = sizes.spell(dim).text
    return text if never_negative(dim) else f"max({text}, 0)"


def _with_results_allocated(plan: Plan) -> list[PlanStep]:
    """A result comes to life when it is first written, so that it can take the place of scratch that is done with."""
    steps: list[PlanStep] = []
    waiting = list(plan.results)
    for step in plan.steps:
        written = {buffer for launch in launches_in([step]) for buffer in launch.kernel.writes}
        steps += [*(Allocate(result) for result in waiting if result in written), step]
        waiting = [result for result in waiting if result not in written]
    return [*steps, *map(Allocate, waiting)]
