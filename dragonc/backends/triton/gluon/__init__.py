"""The second lowering for Hopper: kernels in Gluon, whose warps have separate roles."""
