"""A nest is one kernel before tiling: its stores, with everything that is not in memory inlined."""
