"""Lowering turns a tiled nest into a tile program and its launch."""
