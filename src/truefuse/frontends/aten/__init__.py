"""The PyTorch frontend: turns graphs of ATen operators into the IR."""
