"""Describes a plan as JSON data, beside its shaders. docs/wgsl.md gives the format."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from dragonc.backends.templates import templates
from dragonc.backends.wgsl.emit.shader import Shader, emit_shader, workgroup_counts
from dragonc.backends.wgsl.emit.storage import VECTOR_BYTES, Limits, StorageArray, start_symbol
from dragonc.backends.wgsl.lower.infinities import score_buffers
from dragonc.ir.conditions import Term
from dragonc.ir.dims import Atom, Dim, never_negative, symbol_and_offset, symbol_name, symbols
from dragonc.ir.signature import Parameter, Signature
from dragonc.kernel_ir.kernel import Buffer, Role
from dragonc.kernel_ir.plan import Allocate, Launch, Plan, PlanStep, Release, Repeat
from dragonc.naming import Names

FORMAT = "dragonc-wgsl"
# The buffer in which shaders report a loop that the driver cut short. No tensor can have this name.
LOOP_ALARM = "loop alarm"

Json: TypeAlias = dict[str, Any]
SizeTree: TypeAlias = int | str | list[Any]

_OPERATORS = {"add": sum, "mul": math.prod, "max": max, "floordiv": lambda pair: pair[1] and pair[0] // pair[1]}


def evaluate_size(tree: SizeTree, sizes: Mapping[str, int]) -> int:
    if isinstance(tree, list):
        return int(_OPERATORS[tree[0]]([evaluate_size(part, sizes) for part in tree[1:]]))  # type: ignore[operator]
    return sizes[tree] if isinstance(tree, str) else tree


def _node(operator: str, *parts: SizeTree) -> SizeTree:
    if all(isinstance(part, int) for part in parts):
        return evaluate_size([operator, *parts], {})
    neutral = {"add": 0, "mul": 1}.get(operator)
    kept = [part for part in parts if part != neutral]
    return kept[0] if len(kept) == 1 else [operator, *kept]


def _tree(dim: Dim) -> SizeTree:
    def atom(part: Atom) -> SizeTree:
        return part if isinstance(part, str) else _node("floordiv", _tree(part.numerator), _tree(part.denominator))

    if isinstance(dim, int):
        return dim
    return _node("add", *(_node("mul", coefficient, *map(atom, monomial)) for monomial, coefficient in dim.terms))


def _term(term: Term) -> SizeTree:
    """JavaScript would round a number beyond 2 ** 53, so that is written in two parts."""
    if isinstance(term, tuple):
        return [term[0], *map(_term, term[1:])]
    if isinstance(term, int) and abs(term) > 2**53:
        return ["add", ["mul", _term(term >> 32), 2**32], term % 2**32]
    return term


def _count(*dims: Dim) -> SizeTree:
    return _node("mul", *(_tree(dim) if never_negative(dim) else _node("max", _tree(dim), 0) for dim in dims))


def _vectors(buffer: Buffer) -> SizeTree:
    """WebGPU has no empty buffers."""
    per_vector = VECTOR_BYTES * 8 // buffer.dtype.bits
    return _node("max", _node("floordiv", _node("add", _count(*buffer.shape), per_vector - 1), per_vector), 1)


def _bytes(vectors: SizeTree) -> SizeTree:
    return _node("mul", vectors, VECTOR_BYTES)


class Description:
    """`program` holds a plan's buffers, kernels and steps, and `files` its shaders."""

    def __init__(self, plan: Plan, limits: Limits, sizes: Mapping[str, int], file_names: Names | None = None) -> None:
        self._limits, self._sizes, self._file_names = limits, sizes, file_names or Names()
        self._scores = score_buffers([launch.kernel for launch in plan.launches])
        self.files: dict[str, str] = {}
        self._buffers: Json = {}
        self._kernels: list[Json] = []
        for buffer in (*plan.arguments, *plan.results):
            if buffer.role is not Role.NUMBER:
                self._declare(buffer)
        steps = self._steps(plan.steps)
        self.program: Json = {"name": plan.name, "buffers": self._buffers, "kernels": self._kernels, "steps": steps}

    def _declare(self, buffer: Buffer) -> None:
        self._buffers[buffer.name] = {"role": buffer.role.value, "bytes": _bytes(_vectors(buffer))}

    def _steps(self, steps: Sequence[PlanStep]) -> list[Json]:
        described: list[Json] = []
        for step in steps:
            match step:
                case Allocate(buffer):
                    self._declare(buffer)
                    described.append({"op": "allocate", "buffer": buffer.name})
                case Release(buffer):
                    described.append({"op": "release", "buffer": buffer.name})
                case Repeat(counter, count, body):
                    described.append(
                        {"op": "repeat", "counter": counter, "count": _count(count), "steps": self._steps(body)}
                    )
                case Launch():
                    described += self._launch(step)
        return described

    def _launch(self, launch: Launch) -> list[Json]:
        shader = emit_shader(launch.kernel, self._limits, self._sizes, self._scores)
        file = f"{self._file_names.fresh(shader.entry_point)}.wgsl"
        self.files[file] = shader.source
        starts: dict[str, SizeTree] = {}
        before: list[Json] = []
        after: list[Json] = []
        bindings: list[Json] = []
        for array in shader.arrays:
            name = array.members[0].name if len(array.members) == 1 else self._gather(array, starts, before, after)
            bindings += self._pages(name, array)
        if shader.checks_loops:
            bindings.append({"buffer": LOOP_ALARM, "type": "storage", "offset": 0, "bytes": 8})
        numbered = [{"binding": number, **binding} for number, binding in enumerate(bindings, 1)]
        self._kernels.append(
            {"name": shader.entry_point, "file": file, "uniforms": _uniforms(shader, starts), "bindings": numbered}
        )
        workgroups = _count(*workgroup_counts(launch.kernel))
        return [*before, {"op": "dispatch", "kernel": len(self._kernels) - 1, "workgroups": workgroups}, *after]

    def _gather(self, array: StorageArray, starts: dict[str, SizeTree], before: list[Json], after: list[Json]) -> str:
        """Copy buffers that share a binding into one scratch buffer, and back again if the kernel writes them."""
        name = f"{'written' if array.writable else 'read'} by kernel {len(self._kernels)}"
        before.append({"op": "allocate", "buffer": name})
        lengths = [_vectors(member) for member in array.members]
        for position, member in enumerate(array.members):
            starts[start_symbol(member)] = start = _node("add", *lengths[:position])
            own, shared = (member.name, 0), (name, _bytes(start))
            before.append(_copy(own, shared, _bytes(lengths[position])))
            if array.writable:
                after.append(_copy(shared, own, _bytes(lengths[position])))
        after.append({"op": "release", "buffer": name})
        self._buffers[name] = {"role": Role.SCRATCH.value, "bytes": _bytes(_node("add", *lengths))}
        return name

    def _pages(self, name: str, array: StorageArray) -> list[Json]:
        page, last = self._limits.binding_bytes, array.pages - 1
        lengths = [*[page] * last, _node("add", self._buffers[name]["bytes"], -last * page)]
        access = "storage" if array.writable else "read-only-storage"
        return [{"buffer": name, "type": access, "offset": at * page, "bytes": size} for at, size in enumerate(lengths)]


def _copy(source: tuple[str, SizeTree], to: tuple[str, SizeTree], size: SizeTree) -> Json:
    return {"op": "copy", "from": source[0], "fromOffset": source[1], "to": to[0], "toOffset": to[1], "bytes": size}


def _uniforms(shader: Shader, starts: Mapping[str, SizeTree]) -> list[Json]:
    return [
        {"size": starts.get(source, source)} if isinstance(source, str) else {"parameter": source.name, "type": kind}
        for source, _, kind in shader.uniforms
    ]


def _tensor(parameter: Parameter, by_value: bool) -> Json:
    default = parameter.default
    return {
        "name": parameter.name,
        "dtype": parameter.dtype.value,
        "shape": [_tree(dim) for dim in parameter.shape],
        "packedAxis": parameter.packed_axis,
        "broadcast": [{"axis": axis, "size": own} for axis, own in parameter.broadcast],
        "default": default if default is None or math.isfinite(default) else str(default),
        "byValue": by_value,
    } | ({"inout": True} if parameter.is_inout else {})


def _interface(plan: Plan, signature: Signature) -> Json:
    numbers = {buffer.name for buffer in plan.arguments if buffer.role is Role.NUMBER}
    tensors = (*signature.parameters, *signature.results)
    return {
        "parameters": [_tensor(parameter, parameter.name in numbers) for parameter in signature.parameters],
        "results": [_tensor(result, False) for result in signature.results],
        "sizes": symbols(*(dim for tensor in tensors for dim in (*tensor.shape, *tensor.stored_shape))),
        "requirements": [
            {"dividend": _tree(needed.dividend), "divisor": _tree(needed.divisor), "text": needed.text}
            for needed in signature.requirements
        ],
        "conditions": [
            {
                "holds": _term(condition.term),
                "text": condition.text,
                "place": condition.place,
                "shown": [{"name": name, "value": _term(value)} for name, value in condition.shown],
            }
            for condition in signature.conditions
        ],
    }


def _version(signature: Signature) -> int:
    """Return the oldest version that serves.

    A reader of version 1 skips conditions, and finds no size from `N + 1`. One of version 2 would lose the writes to
    an `inout` argument that it has uploaded.
    """
    if any(parameter.is_inout for parameter in signature.parameters):
        return 3
    plain = {symbol_name(dim) for parameter in signature.parameters for dim in parameter.shape}
    given = {parts[0] for p in signature.parameters for dim in p.shape if (parts := symbol_and_offset(dim))}
    return 2 if signature.conditions or given - plain else 1


def emit_bundle(plan: Plan, signature: Signature, gradient: tuple[Plan, Signature] | None = None) -> dict[str, str]:
    """Return the text of each file, by name: the shaders, the manifest, and the ES module that carries both."""
    manifest: Json = {"format": FORMAT, "version": _version(signature), "name": signature.name}
    files: dict[str, str] = {}
    file_names = Names()
    for part, given in (("forward", (plan, signature)), ("gradient", gradient)):
        if given is not None:
            description = Description(given[0], Limits(), {}, file_names)
            manifest[part] = {"name": signature.name, **_interface(*given), **description.program}
            files |= description.files
    compact = json.dumps(manifest, separators=(",", ":"))
    template = templates("web", strip_indents=False).get_template("op.js.jinja")
    return files | {
        f"{Names().fresh(signature.name)}.json": json.dumps(manifest, indent=1) + "\n",
        f"{signature.name}.js": template.render(manifest=compact, shaders=files, literal=json.dumps),
    }
