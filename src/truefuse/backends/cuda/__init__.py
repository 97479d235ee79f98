"""The GPU back end: Triton templates, compiled ahead of time and chosen by timing."""

from truefuse.backends.cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
