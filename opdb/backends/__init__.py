"""Other implementations of an op, which run in place of PyTorch's."""
