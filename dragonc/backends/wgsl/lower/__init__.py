"""Lowering turns a tile program into the program of one thread."""
