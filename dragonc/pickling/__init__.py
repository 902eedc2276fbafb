"""Ops as pickles, which must open in every later version."""
