"""Tile programs written by hand, to reach layouts that the scheduler seldom picks."""

import itertools

import numpy as np

from dragonc.ir.bounds import UNBOUNDED
from dragonc.ir.nodes import Axis
from dragonc.ir.scalars import TRUE, as_expr
from dragonc.ir.types import STORAGE_NAMES, Kind
from dragonc.kernel_ir.kernel import Kernel, LaneReduce, Load, Role, Store, TileValue
from dragonc.kernel_ir.plan import Launch, LaunchReport, Plan
from dragonc.kernel_ir.target import Price
from dragonc.schedule.prepare.storage import dense_buffer

_DTYPES = {name: dtype for dtype, name in STORAGE_NAMES.items()}


class TileProgram:
    """One workgroup's program. Its lanes are attributes, named as the keywords."""

    def __init__(self, threads, **lanes):
        self.threads = threads
        self.lanes = tuple(Axis(name, size, 0) for name, size in lanes.items())
        vars(self).update(zip(lanes, self.lanes, strict=True))
        self.body, self.arguments, self.results = [], {}, []
        self._serials = itertools.count()

    def load(self, array, *indices):
        buffer = dense_buffer(f"in{len(self.arguments)}", Role.ARGUMENT, _DTYPES[array.dtype.name], array.shape)
        self.arguments[buffer] = array
        return Load(buffer, indices, TRUE)

    def value(self, *lanes, kind=Kind.FLOAT):
        ordered = tuple(lane for lane in self.lanes if lane in lanes)
        return TileValue("tile", next(self._serials), kind, ordered, UNBOUNDED)

    def add(self, statement):
        self.body.append(statement)
        return getattr(statement, "result", None)

    def store(self, value, *lanes, dtype=np.float32):
        shape = tuple(lane.size for lane in lanes)
        self.results.append(dense_buffer(f"out{len(self.results)}", Role.RESULT, _DTYPES[np.dtype(dtype).name], shape))
        self.body.append(Store(self.results[-1], lanes, as_expr(value), TRUE))

    @property
    def plan(self):
        reads, writes = tuple(self.arguments), tuple(self.results)
        kernel = Kernel("by_hand", (), self.lanes, tuple(self.body), reads, writes, (), self.threads, 1)
        return Plan("by_hand", reads, writes, (Launch(kernel, LaunchReport((), 0, 0, 0, (), None, Price(0.0, 1, 1))),))


def sum_of_broadcasts(summed, card):
    """The plan of `x[i, k] * w[k, j]`, summed over one lane without a matrix instruction."""
    program, matrix = TileProgram(4 * card.warp, i=16, k=16, j=16), np.zeros((16, 16), np.float32)
    terms = program.load(matrix, program.i, program.k) * program.load(matrix, program.k, program.j)
    kept = [lane for lane in program.lanes if lane.name != summed]
    program.store(program.add(LaneReduce(program.value(*kept), "sum", terms)), *kept)
    return program.plan
