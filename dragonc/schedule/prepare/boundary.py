"""Declares buffers for a program's arguments and results. Packing becomes integer arithmetic on words.

before: codes[i], of the type u4[packed N]
after:  (words[i // 8] >> 4 * (i % 8)) & 15
"""

from dataclasses import replace

from dragonc.ir.dims import Dim, Shape, ceil_div, symbol
from dragonc.ir.nodes import Compute, Expr, Input, Note, Tensor
from dragonc.ir.program import Output
from dragonc.ir.scalars import apply, fresh_axis, sum_of
from dragonc.ir.tensors import axes_for, axes_of, compute, note_of, read
from dragonc.ir.types import DType, Kind
from dragonc.kernel_ir.kernel import Buffer, Role
from dragonc.kernel_ir.target import ArgumentLayouts, stride_symbol
from dragonc.schedule.graph import Graph, Place
from dragonc.schedule.prepare.storage import dense_buffer, dense_strides


def _with_size(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def declare_argument(tensor: Input, layouts: ArgumentLayouts, graph: Graph) -> Buffer:
    """Tell the graph how to read the argument."""
    name, dtype, axis = tensor.name, tensor.dtype, tensor.packed_axis
    shape = tensor.shape
    if axis is not None:
        shape = _with_size(shape, axis, ceil_div(shape[axis], dtype.lanes))
    strides = dense_strides(shape)
    if name in layouts.strides:
        strides = tuple(symbol(stride_symbol(name, a)) if s is None else s for a, s in enumerate(layouts.strides[name]))
    role = Role.NUMBER if name in layouts.numbers else Role.ARGUMENT
    if axis is None:
        buffer = Buffer(name, role, dtype, shape, strides)
        graph.given[tensor] = Place(buffer)
    elif dtype.bits == 8 and axis == len(shape) - 1 and strides[axis] == 1:
        byte_strides = (*(stride * dtype.lanes for stride in strides[:-1]), 1)
        buffer = Buffer(name, role, dtype, _with_size(shape, axis, shape[axis] * dtype.lanes), byte_strides, True)
        graph.given[tensor] = Place(buffer)
    else:
        buffer = Buffer(name, role, DType.I32, shape, strides)
        words = Input(name, shape, DType.I32, None)
        graph.given[words] = Place(buffer)
        graph.definitions[tensor] = _unpacked(tensor, words, axis)
    return buffer


def _unpacked(tensor: Input, words: Input, axis: int) -> Tensor:
    dtype, axes = tensor.dtype, axes_for(tensor.shape)
    word = read(words, [*axes[:axis], axes[axis] // dtype.lanes, *axes[axis + 1 :]])
    field = apply("bit_and", apply("shift_right", word, axes[axis] % dtype.lanes * dtype.bits), 2**dtype.bits - 1)
    sign = -dtype.limits[0]
    value = (field + sign) % 2**dtype.bits - sign if sign else field
    return Compute(axes, value, Note(tensor.name), False)


def declare_result(output: Output) -> tuple[Tensor, Buffer]:
    """Return the tensor to store, saturated and packed, and its buffer."""
    tensor, dtype, axis = output.tensor, output.dtype, output.packed_axis
    axes, note = axes_of(tensor), note_of(tensor).renamed(output.name)

    def element(indices: list[Expr]) -> Expr:
        value = read(tensor, indices)
        return apply(dtype.value, value) if dtype.kind is Kind.INT else value

    if axis is None:
        stored = compute(axes, element(list(axes)), note) if dtype.kind is Kind.INT else tensor
        return stored, dense_buffer(output.name, Role.RESULT, dtype, tensor.shape)
    count = ceil_div(tensor.shape[axis], dtype.lanes)
    if dtype.bits == 8 and axis == len(axes) - 1:
        byte = fresh_axis(axes[axis].name, count * dtype.lanes, axes[:axis])
        stored = compute((*axes[:axis], byte), element([*axes[:axis], byte]), note)
        return stored, replace(dense_buffer(output.name, Role.RESULT, dtype, stored.shape), in_words=True)
    word = fresh_axis(axes[axis].name, count, axes)
    fields = [element([*axes[:axis], word * dtype.lanes + lane, *axes[axis + 1 :]]) for lane in range(dtype.lanes)]
    shifted = (
        apply("shift_left", apply("bit_and", f, 2**dtype.bits - 1), n * dtype.bits) for n, f in enumerate(fields)
    )
    stored = compute((*axes[:axis], word, *axes[axis + 1 :]), sum_of(shifted), note)
    return stored, dense_buffer(output.name, Role.RESULT, DType.I32, stored.shape)
