"""Running ops: binding arguments, caching plans, and the bridges to NumPy and PyTorch."""
