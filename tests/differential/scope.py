"""The op being written: its sizes, its parameters with their arguments, and the tensors in scope."""

import itertools
import math

import numpy as np
from hypothesis import strategies as st

import dragonc
from dragonc.ir.types import DType
from tests.differential.terms import Tensor, Term, subscript

MOST_ELEMENTS = 10_000
MOST_POINTS = 300_000
# The sizes of groups and pairs. They are written as literals.
LITERALS = ("1", "2", "4")


@st.composite
def _as_one_draw(draw, function):
    return draw(st.just(function))()


def shrinkable(method):
    """Shows Hypothesis which choices make up one part of a program, so that it can drop the part whole."""
    return lambda self, *args, **kwargs: self.draw(_as_one_draw(lambda: method(self, *args, **kwargs)))


class Scope:
    def __init__(self, draw, sizes, rng, exact_bits):
        self.draw, self.sizes, self.rng, self.exact_bits = draw, sizes, rng, exact_bits
        self.declarations, self.arguments, self.tensors = {}, {}, []
        self.anchored = set()
        self.serials = itertools.count()

    @classmethod
    def with_drawn_sizes(cls, draw, sizes, exact_bits):
        return cls(draw, {dim: draw(st.sampled_from(sizes)) for dim in "MNT"}, np.random.default_rng(0), exact_bits)

    def pick(self, *options):
        """One of the options. Shrinking moves towards the first."""
        return options[self.draw(st.integers(0, len(options) - 1))]

    def chance(self, one_in):
        return self.draw(st.integers(0, one_in - 1)) == one_in - 1

    def name(self, prefix):
        return f"{prefix}{next(self.serials)}"

    def size(self, dim):
        return self.sizes[dim] if dim in self.sizes else int(dim)

    def points(self, dims):
        return math.prod(max(self.size(dim), 1) for dim in dims)

    def is_exact(self, term):
        return term.bits < self.exact_bits

    def new_axes(self, count, around=(), most=MOST_ELEMENTS):
        """`count` new axes, by name, that span at most `most` points together with the dimensions `around`."""
        axes = {}
        for _ in range(count):
            options = [*self.sizes, *self.sizes, *LITERALS]
            fitting = [dim for dim in options if self.points([*around, *axes.values(), dim]) <= most]
            axes[self.name("i")] = self.pick(*fitting or ["1"])
        return axes

    def some_of(self, axes, most=MOST_ELEMENTS):
        """Most of the axes, usually in their order."""
        names = [name for name in axes if not self.chance(4)]
        while self.points(axes[name] for name in names) > most:
            names.remove(self.pick(*names))
        if len(names) > 1 and self.chance(4):
            names = self.draw(st.permutations(names))
        return {name: axes[name] for name in names}

    @shrinkable
    def parameter(self, kind, dims, coarse=False):
        """Declares a parameter, in one of the forms that the language has, and makes its argument."""
        name, dims = self.name({"float": "x", "int": "k", "bool": "m"}[kind]), tuple(dims)
        written, shape = list(dims), [self.size(dim) for dim in dims]
        named = [axis for axis, dim in enumerate(dims) if dim in self.sizes]
        if named and self.chance(6):
            axis = self.pick(*named)
            written[axis], shape[axis] = f"{dims[axis]}|1", self.pick(1, shape[axis])
        make = {"float": self._floats, "int": self._integers, "bool": self._booleans}[kind]
        element, values, bound, grain = make(shape, coarse)
        if element[1:] in ("2", "4", "8") and dims and written[-1] == dims[-1] and self.chance(2):
            axis = self.pick(*(axis for axis in reversed(range(len(dims))) if written[axis] == dims[axis]))
            written[axis], values = f"packed {dims[axis]}", dragonc.pack(values, element, axis)
        elif element[1:] in ("2", "4"):
            element = f"{element[0]}8"
        self.declarations[name] = f"{element}{subscript(written)}"
        if kind == "float" and self.chance(12):
            self.declarations[name] += " = 0.5"
        else:
            self.arguments[name] = np.asfortranarray(values) if values.ndim > 1 and self.chance(6) else values
            self.anchored.update(written)
        self.tensors.append(Tensor(Term(name, bound, grain), dims, kind))
        return self.tensors[-1]

    def _floats(self, shape, coarse):
        # Coarse values tie and cancel. Fine ones show any rounding that should not be there.
        grain = self.pick(2, 2 if coarse else max(self.exact_bits - 3, 2) if self.exact_bits else 20)
        values = self.rng.integers(-(2**grain), 2**grain, shape, endpoint=True) / 2**grain
        return self.pick("float", "float", "float", "f32"), np.asarray(values, np.float32), 1, grain

    def _integers(self, shape, coarse):
        element = self.pick("i32", "i8", "u8", "i4", "u4", "i2", "u2")
        low, high = (-2, max(self.sizes.values()) + 1) if element == "i32" else DType(element).limits
        stored = np.int32 if element == "i32" else np.int8 if low else np.uint8
        return element, np.asarray(self.rng.integers(low, high, shape, endpoint=True), stored), max(-low, high), 0

    def _booleans(self, shape, coarse):
        return "bool", np.asarray(self.rng.random(shape) < 0.6), 1, 0

    def anchor_sizes(self, text):
        """Gives each dimension that is mentioned an argument in which it stands alone."""
        for dim, size in self.sizes.items():
            if dim in text + "".join(self.declarations.values()) and dim not in self.anchored:
                name = self.name("size")
                self.declarations[name], self.arguments[name] = f"bool[{dim}]", np.zeros(size, bool)
