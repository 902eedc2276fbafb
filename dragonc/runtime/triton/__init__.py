"""This package loads generated Triton modules and launches their kernels."""
