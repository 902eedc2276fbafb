"""Ops as pickles and in exported programs, which must open in every later version."""
