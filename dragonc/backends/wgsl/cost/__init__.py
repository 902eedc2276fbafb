"""The cost model prices a tiling under WebGPU's default limits."""
