"""Opt-in tuning times plans on the device and remembers the fastest."""
