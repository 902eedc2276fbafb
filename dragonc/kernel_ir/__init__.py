"""The tile program, the plan and the target, which are all that a back end sees of the scheduler."""
