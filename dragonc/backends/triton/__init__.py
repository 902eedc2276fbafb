"""The Triton back end: the cost model of each card, and plans as Python modules."""

from dragonc.backends.triton.cost.cards import H100, INTERPRETER, TARGETS, Card, with_gluon
from dragonc.backends.triton.emit.autograd import Gradient
from dragonc.backends.triton.emit.module import emit_library, emit_module

__all__ = ["H100", "INTERPRETER", "TARGETS", "Card", "Gradient", "emit_library", "emit_module", "with_gluon"]
