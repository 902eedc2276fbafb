"""Chooses the element type and layout in which each tensor is stored."""

from collections.abc import Callable, Iterable, Sequence

from dragonc.ir.analysis.products import operand_factors
from dragonc.ir.dims import Dim, Shape, ceil_div, product
from dragonc.ir.nodes import Apply, Compute, Expr, Input, Read, Reduce, Scatter, Stack, Tensor
from dragonc.ir.primitives import CASTS, COMPARISONS, ROUNDINGS
from dragonc.ir.program import SizeFacts
from dragonc.ir.scalars import is_const
from dragonc.ir.scan_forms import ScanKind
from dragonc.ir.traverse import all_tensors, reads, subexpressions
from dragonc.ir.types import COMPUTE_DTYPE, Digits, DType, Kind
from dragonc.kernel_ir.kernel import Buffer, Role
from dragonc.kernel_ir.target import Target

# These magnify the rounding of their operand: it is an angle, an exponent or the like.
_MAGNIFYING = {"exp", "expm1", "sin", "cos", "pow", "div_exact", "floordiv", "mod", *ROUNDINGS}
_MAGNIFYING |= {name for name, dtype in CASTS.items() if dtype.kind is Kind.INT}
# Below this many elements, halving a tensor saves too little to be worth its precision.
_LARGE = 2**20
# Shorter rows are not padded, since a tile may run along several of them.
_LONG_ROW = 64


def dense_buffer(name: str, role: Role, dtype: DType, shape: Shape) -> Buffer:
    return Buffer(name, role, dtype, shape, dense_strides(shape))


def dense_strides(shape: Shape) -> tuple[Dim, ...]:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


class StorageFormats:
    """With a 16-bit working precision, matrix operands and large activations are rounded to it. Nothing else is."""

    def __init__(self, roots: Sequence[Tensor], precision: DType, target: Target, sizes: SizeFacts) -> None:
        self.precision, self.target, self.sizes = precision, target, sizes
        self.roundable: set[Tensor] = set()
        self.rounded: set[Tensor] = set()
        if precision.bits == 16:
            tensors = all_tensors(roots)
            self._find_roundable(tensors)
            self._find_rounded(tensors)

    def rounding(self, tensor: Tensor) -> DType:
        """Return the type of its matrix operands. Rounding them loses little if they derive from 16-bit data."""
        if tensor not in self.roundable:
            return DType.F32
        if self._digits(tensor) is Digits.USUAL:
            return self.precision
        return DType.TF32 if DType.TF32 in self.target.least_product else DType.F32

    def adopt(self, part: Tensor, whole: Tensor) -> None:
        """`part` holds partial results of `whole`: its operands may be rounded alike, but it is not."""
        if whole in self.roundable:
            self.roundable.add(part)

    def adopt_copy(self, copy: Tensor, source: Tensor, rounded: bool) -> None:
        self.adopt(copy, source)
        if rounded:
            self.rounded.add(copy)

    def scratch(self, tensor: Tensor) -> Buffer:
        dtype, shape = self.dtype(tensor), tensor.shape
        padded = shape
        if len(shape) > 1 and self.sizes.estimate(shape[-1]) >= _LONG_ROW:
            unit = max(self.target.row_alignment * 8 // dtype.bits, 1)
            padded = (*shape[:-1], ceil_div(shape[-1], unit) * unit)
        return Buffer(tensor.label, Role.SCRATCH, dtype, shape, dense_strides(padded))

    def dtype(self, tensor: Tensor) -> DType:
        if self.target.narrow_scratch:
            if tensor.kind is Kind.INT:
                return next((t for t in (DType.I8, DType.U8) if tensor.bounds.within(*t.limits)), DType.I32)
            return self.precision if tensor in self.rounded else COMPUTE_DTYPE[tensor.kind]
        return DType.F32 if tensor.kind is Kind.FLOAT else DType.I32

    def _digits(self, tensor: Tensor) -> Digits:
        """f16 has as many digits as TF32."""
        return tensor.note.digits if isinstance(tensor, Reduce) and self.precision is DType.BF16 else Digits.USUAL

    def _find_roundable(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if isinstance(tensor, Input):
                roundable = tensor.dtype.bits < 32
            elif isinstance(tensor, Compute | Reduce | Scatter):
                roundable = any(read.tensor in self.roundable for read in reads(tensor))
            else:
                roundable = not isinstance(tensor, Stack) or tensor.value in self.roundable
            if roundable:
                self.roundable.add(tensor)

    def _find_rounded(self, tensors: list[Tensor]) -> None:
        exact: set[Tensor] = set()
        not_only_operand: set[Tensor] = set()
        read_at_all: set[Tensor] = set()
        operands_seen: set[Tensor] = set()
        decayed = _following_chunk_sweeps(tensors, subexpressions)
        for tensor in reversed(tensors):
            if not isinstance(tensor, Compute | Reduce | Scatter):
                continue
            factors = operand_factors(tensor) if tensor in self.roundable else []
            operands = [group[0] for group in factors if len(group) == 1]
            for read in reads(tensor):
                read_at_all.add(read.tensor)
                if read not in operands:
                    not_only_operand.add(read.tensor)
                else:
                    operands_seen.add(read.tensor)
            # Rounding compounds in a scan, so what its element-wise work reads, such as a decay, stays exact.
            demanding = tensor in exact or bool(tensor.loops) or tensor not in self.roundable
            demanding |= isinstance(tensor, Compute) and tensor.keep
            roots = [tensor.body] if demanding and not factors else _magnified(tensor.body)
            exact.update(part.tensor for part in subexpressions(*roots) if isinstance(part, Read))
            if factors and (digits := self._digits(tensor)) is not Digits.USUAL:
                exact.update(read.tensor for read in reads(tensor) if digits is Digits.BOTH or read.tensor in decayed)
        # A running total that is stored on its way to a gate's gradient would otherwise decide its error.
        totals = _following_chunk_sweeps(tensors, _addends)
        for tensor in tensors:
            never = isinstance(tensor, Scatter) or (isinstance(tensor, Compute) and tensor.keep)
            # The states between chunks are matrix operands, so they are rounded whatever else reads them.
            is_operand = (
                isinstance(tensor, Stack)
                and tensor.scan.form.kind is ScanKind.ACROSS_CHUNKS
                and tensor in operands_seen
            )
            if tensor.kind is Kind.FLOAT and not never and (is_operand or tensor not in exact):
                # f16 has too little range for values that nobody has scaled for it.
                large = self.precision is DType.BF16 and self.sizes.elements(tensor.shape) >= _LARGE
                if (large and tensor not in totals) or (tensor in read_at_all and tensor not in not_only_operand):
                    self.rounded.add(tensor)


def _following_chunk_sweeps(tensors: list[Tensor], parts: Callable[[Expr], Iterable[Expr]]) -> set[Tensor]:
    """Return the running sums and products within chunks, and the tensors that have such a one among their `parts`."""
    found: set[Tensor] = {t for t in tensors if isinstance(t, Stack) and t.scan.form.kind is ScanKind.WITHIN_CHUNK}
    for tensor in tensors if found else ():
        if isinstance(tensor, Compute) and any(isinstance(p, Read) and p.tensor in found for p in parts(tensor.body)):
            found.add(tensor)
    return found


def _addends(body: Expr) -> Sequence[Expr]:
    return body.args if isinstance(body, Apply) and body.op == "add" else [body]


def _magnified(body: Expr) -> list[Expr]:
    return [
        operand
        for part in subexpressions(body)
        if isinstance(part, Apply)
        if part.op in _MAGNIFYING or (part.op in COMPARISONS and not any(is_const(arg, 0) for arg in part.args))
        for operand in part.args
    ]
