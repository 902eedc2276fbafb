"""Fusion decides which tensors go to memory, and which kernel stores each."""
