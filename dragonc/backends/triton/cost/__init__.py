"""The cost model prices a tiling on each card."""
