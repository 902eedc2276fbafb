"""Derives how an op can be split across devices, and the op that each of them then runs."""

from dragonc.sharding.along_time import stages_along_time
from dragonc.sharding.classes import size_of
from dragonc.sharding.local import LocalOp, local_op
from dragonc.sharding.rules import Placement, Rule, Whole, find_rules

__all__ = ["LocalOp", "Placement", "Rule", "Whole", "find_rules", "local_op", "size_of", "stages_along_time"]
