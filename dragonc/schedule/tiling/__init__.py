"""Tiling gives each variable of a nest its number of lanes, at the lowest price that the target names."""
