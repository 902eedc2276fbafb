"""From a tensor program to a plan of tiled kernels."""

from dragonc.schedule.planner import schedule
from dragonc.schedule.training import split_for_training

__all__ = ["schedule", "split_for_training"]
