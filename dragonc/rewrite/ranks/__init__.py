"""Turns each ranking into ordinary tensors, which find only as many ranks as are read."""
