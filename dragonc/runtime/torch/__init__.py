"""The bridge to PyTorch: tensors, autograd and `torch.compile`."""
