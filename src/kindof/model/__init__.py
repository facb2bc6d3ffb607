"""A model as a PyTorch module and as a directory. Only `module` imports PyTorch."""
