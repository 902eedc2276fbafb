"""Stands in for Gluon on Triton's interpreter, which has none of it. Layouts are ignored.

Whatever is asynchronous on a GPU happens as late as it may, and a buffer is spoiled as soon as a copy into it starts.
So a missing wait or an early release gives NaN, and roles that wait for each other raise an error.
"""

import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from dragonc.backends.triton.cost.cards import H100, Card, with_gluon
from dragonc.runtime.triton import launch
from dragonc.schedule.tiling import specialised

HOPPER = with_gluon(H100)
# Each takes the interpreter some milliseconds.
_MOST_ITERATIONS = 100
_TYPES = {"float16": tl.float16, "float32": tl.float32, "int32": tl.int32, "int8": tl.int8, "uint8": tl.uint8}


def _number(value):
    return int(value.handle.data.item()) if isinstance(value, tl.tensor) else int(value)


def _tile(array):
    dtype = _TYPES[array.dtype.name]
    return tl.tensor(TensorHandle(array.copy(), dtype), tl.block_type(dtype, list(array.shape)))


class _Turns:
    """The roles run one at a time, since the interpreter is not thread-safe."""

    def __init__(self, count):
        self.order, self.idle, self.changed = list(range(count)), 0, threading.Condition()
        self.errors = []

    def run(self, number, function, arguments):
        _own.turns, _own.products, _own.stores = self, [], []
        with self.changed:
            self.changed.wait_for(lambda: self.order[0] == number)
            try:
                self.idle = 0
                function(*arguments)
            except Exception as error:
                self.errors.append(error)
            finally:
                self.idle = 0
                self.order.pop(0)
                self.changed.notify_all()

    def wait_until(self, condition):
        """The others go first even if it holds, so that the producer gets as far ahead as it may."""
        while True:
            self.order.append(number := self.order.pop(0))
            self.changed.notify_all()
            self.changed.wait_for(lambda number=number: self.order[0] == number)
            self.idle = 0 if condition() else self.idle + 1
            assert self.idle <= len(self.order), "the roles wait for each other"
            if not self.idle:
                return


_own = threading.local()


def _warp_specialize(roles, worker_num_warps, worker_num_regs):
    turns = _Turns(len(roles))
    with ThreadPoolExecutor(len(roles)) as pool:
        for number, role in enumerate(roles):
            pool.submit(turns.run, number, *role)
    if turns.errors:
        raise turns.errors[0]


class _Shared:
    def __init__(self, array):
        self.array, self.shape, self.numel = array, list(array.shape), array.size

    def index(self, position):
        return _Shared(self.array[_number(position)])

    def reshape(self, shape):
        return _Shared(self.array.reshape(shape))

    def permute(self, order):
        return _Shared(self.array.transpose(order))

    def load(self, layout):
        return _tile(self.array)

    def store(self, tile):
        assert tile.handle.data.shape == self.array.shape and tile.handle.data.dtype == self.array.dtype
        self.array[...] = tile.handle.data


def _allocate(dtype, shape, layout):
    return _Shared(np.zeros(shape, object if dtype is tl.int64 else dtype))


class _Barrier:
    def __init__(self, count):
        self.count, self.arrivals, self.phase, self.bytes, self.copies = count, 0, 0, 0, []

    def has_finished(self, parity):
        for destination, source in self.copies:
            destination[...] = source
            self.bytes -= source.nbytes
        self.copies = []
        if self.arrivals == self.count and not self.bytes:
            self.arrivals, self.phase = 0, self.phase + 1
        return self.phase % 2 != parity

    def arrive(self, expected_bytes=0):
        self.has_finished(0)
        self.arrivals, self.bytes = self.arrivals + 1, self.bytes + expected_bytes
        assert self.arrivals <= self.count


def _arrive(barrier):
    barrier.array[0].arrive()
    _own.turns.wait_until(lambda: True)


@dataclass
class _Descriptor:
    base: torch.Tensor
    shape: list
    strides: list
    block_shape: list
    layout: object

    def __post_init__(self):
        """The generated subclass has its own."""

    @property
    def dtype(self):
        return self.base.detach().numpy().dtype

    @property
    def block_type(self):
        return SimpleNamespace(shape=self.block_shape, nbytes=np.prod(self.block_shape) * self.dtype.itemsize)

    def window(self, corner):
        """Return the tensor's elements, where the tile's lie among them, and which of those are inside."""
        at = np.indices(self.block_shape).T + list(map(_number, corner))
        inside = ((at >= 0) & (at < self.shape)).all(-1)
        elements = torch.empty(0, dtype=self.base.dtype).set_(self.base.untyped_storage()).numpy()
        return elements, (at @ np.array(self.strides)).T + self.base.storage_offset(), inside.T


def _start_load(descriptor, corner, barrier, destination):
    elements, places, inside = descriptor.window(corner)
    destination.array[...] = np.nan if descriptor.dtype.kind == "f" else 99
    barrier.array[0].copies.append((destination.array, np.where(inside, elements[places * inside], 0)))


def _finish_stores(pending):
    while len(_own.stores) > pending:
        descriptor, corner, source = _own.stores.pop(0)
        elements, places, inside = descriptor.window(corner)
        elements[places[inside]] = source.array[inside]


def _start_product(left, right, total, use_acc=True, is_async=False):
    _own.products.append(product := SimpleNamespace(operands=(left, right, total), adds=use_acc))
    return product


def _finish_products(running, waited):
    while len(_own.products) > running:
        product = _own.products.pop(0)
        left, right, total = (x.array if isinstance(x, _Shared) else x.handle.data for x in product.operands)
        assert left.dtype == right.dtype == np.float16
        product.result = _tile(left.astype(np.float32) @ right.astype(np.float32) + (total if product.adds else 0))
    results = [each.result if isinstance(each, SimpleNamespace) else each for each in waited]
    return results if len(results) > 1 else results[0]


def _modules():
    def layout(*arguments, **options):
        return None

    mbarrier = SimpleNamespace(
        MBarrierLayout=layout,
        init=lambda barrier, count: barrier.array.fill(_Barrier(count)),
        expect=lambda barrier, count: barrier.array[0].arrive(count),
        arrive=_arrive,
        wait=lambda barrier, parity: _own.turns.wait_until(lambda: barrier.array[0].has_finished(_number(parity))),
    )
    tma = SimpleNamespace(
        async_copy_global_to_shared=_start_load,
        async_copy_shared_to_global=lambda *store: _own.stores.append(store),
        store_wait=_finish_stores,
    )
    hopper = SimpleNamespace(
        mbarrier=mbarrier,
        tma=tma,
        warpgroup_mma=_start_product,
        warpgroup_mma_wait=_finish_products,
        fence_async_shared=lambda: None,
    )
    language = SimpleNamespace(
        **dict.fromkeys(("NVMMASharedLayout", "NVMMADistributedLayout", "SliceLayout", "DotOperandLayout"), layout),
        constexpr=tl.constexpr,
        int64=tl.int64,
        static_range=range,
        arange=lambda start, stop, layout: tl.arange(start, stop),
        full=lambda shape, value, dtype, layout=None: tl.full(shape, value, dtype),
        convert_layout=lambda tile, layout: tile,
        allocate_shared_memory=_allocate,
        warp_specialize=_warp_specialize,
    )
    gluon = SimpleNamespace(jit=triton.jit, constexpr_function=lambda function: function, language=language)
    return {
        "triton.experimental": SimpleNamespace(gluon=gluon),
        "triton.experimental.gluon": gluon,
        "triton.experimental.gluon.language.nvidia": SimpleNamespace(hopper=hopper),
        "triton.experimental.gluon.language.nvidia.hopper": hopper,
        "triton.experimental.gluon.nvidia.hopper": SimpleNamespace(TensorDescriptor=_Descriptor),
    }


@contextmanager
def warps_specialised(seed):
    """Every kernel that can have specialised warps gets them, in a random tiling. With a GPU they run on real Gluon."""
    rng, import_source, target_for = random.Random(seed), launch.import_source, launch.target_for
    prices = Card.specialised_prices

    def with_stand_in(source):
        with patch.dict(sys.modules, _modules()):
            return import_source(source)

    def cheapest(card, work):
        is_quick = work.programs * (1 + work.iterations) <= _MOST_ITERATIONS
        return [price._replace(seconds=1e-9 * rng.random()) for price in prices(card, work) if is_quick]

    with (
        patch.object(launch, "import_source", import_source if torch.cuda.is_available() else with_stand_in),
        patch.object(launch, "target_for", lambda device: with_gluon(replace(target_for(device), processors=2))),
        patch.object(Card, "specialised_prices", cheapest),
        patch.object(specialised, "_SHORTEST_SECONDS", 0),
    ):
        yield
