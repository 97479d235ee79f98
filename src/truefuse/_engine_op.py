"""The PyTorch operator that stands for an engine in an exported program."""
