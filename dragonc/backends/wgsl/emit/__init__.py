"""The emitter writes thread programs as shaders, and a plan as a manifest."""
