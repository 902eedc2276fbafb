"""The emitter writes a plan as Python source."""
